"""The off-diagonal part of R, which Lyapunov vectors and alignment indices need.

Over an interval, the tangent dynamics map the frame Q to Q' D U, where D = diag(exp(growth)) and U
is upper triangular with a unit diagonal. Unlike R = D U, U stays of moderate size however long the
interval is. A further factorization with R' = D' U' updates it to (D⁻¹ U' D) U.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.layout import AbstractLayout, ScalarLayout, sum_elements
from lyapjax.core.typing import AnyArray, IntScalar
from lyapjax.engine.qr.factorization import (
    MAX_UNROLLED_SIZE,
    QRFactors,
    Tangents,
    TangentValues,
    orthonormalize,
)
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_MAX_DEFERRED_FRACTION = 0.5
"""The fraction of the QR interval over which short windows may skip their factorizations."""


class Deferral(NamedTuple):
    """The state that lets a window much shorter than the QR interval skip its factorization."""

    step_count: Float[AnyArray, ""]
    """The steps since the last factorization."""
    max_fraction: Float[AnyArray, ""]
    """The fraction of the QR interval at which `step_count` makes a factorization due."""


class TriangularFactor(NamedTuple):
    """U, accumulated either over the current window or over the whole run."""

    upper: Tangents
    """U, of shape (k, k), with its rows in the layout of the tangents."""
    deferral: Deferral | None = None
    """None for a cumulative factor, which needs no branch and can therefore run in lanes."""
    cumulative_growth: Float[AnyArray, " k"] | None = None
    """ln D for a cumulative factor. A per-window factor uses the window's own growth."""

    @classmethod
    def init_per_window(cls, stepper: AbstractStepper, *, allow_deferral: bool) -> Self:
        """Return a factor that is reset to the identity at the start of each window."""
        convert = stepper.dtype.type
        max_fraction = _MAX_DEFERRED_FRACTION if allow_deferral else 0
        identity = np.eye(stepper.layout.tangent_count, dtype=stepper.dtype)
        return cls(identity, deferral=Deferral(convert(0), convert(max_fraction)))

    @classmethod
    def init_cumulative(cls, stepper: AbstractStepper) -> Self:
        """Return a factor that accumulates over all windows."""
        k = stepper.layout.tangent_count
        return cls(np.eye(k, dtype=stepper.dtype), cumulative_growth=np.zeros(k, stepper.dtype))

    def start_window(self, layout: AbstractLayout) -> Self:
        if self.deferral is None:
            return self
        identity = jnp.eye(layout.tangent_count, dtype=self.deferral.step_count.dtype)
        return self._replace(upper=layout.split(identity))

    def factorize(
        self,
        stepper: AbstractStepper,
        tangents: Tangents,
        window_growth: TangentValues,
        step_count: Float[Array, ""],
        qr_interval: IntScalar,
    ) -> tuple[QRFactors, Self]:
        """Return the QR factors of `tangents`, and the updated triangular factor.

        `window_growth` is the growth before this cycle, and `step_count` is the length of the
        cycle, or infinity to forbid deferral. A deferred factorization returns `tangents` as they
        are, with zero growth.
        """
        layout, deferral = stepper.layout, self.deferral
        if deferral is None:
            assert self.cumulative_growth is not None
            factors = orthonormalize(layout, tangents, stepper.weights)
            update = _update_scalars if isinstance(layout, ScalarLayout) else _update_matrix
            upper = update(layout, self.upper, self.cumulative_growth, tangents, factors)
            growth = jax.tree.map(jnp.add, self.cumulative_growth, factors.growth)
            return factors, self._replace(upper=upper, cumulative_growth=growth)

        def factorize_now() -> tuple[QRFactors, Self]:
            factors = orthonormalize(layout, tangents, stepper.weights)
            upper = _update_matrix(layout, self.upper, window_growth, tangents, factors)
            reset = deferral._replace(step_count=0 * deferral.step_count)
            return factors, self._replace(upper=upper, deferral=reset)

        def defer() -> tuple[QRFactors, Self]:
            zeros = jax.tree.map(jnp.zeros_like, window_growth)
            ones = jax.tree.map(jnp.ones_like, window_growth)
            factors = QRFactors(tangents, zeros, cancellation=ones, rank_deficient_count=zeros)
            extended = deferral._replace(step_count=deferral.step_count + step_count)
            return factors, self._replace(deferral=extended)

        can_defer = deferral.step_count + step_count < deferral.max_fraction * qr_interval
        return jax.lax.cond(can_defer, defer, factorize_now)


def _update_matrix(
    layout: AbstractLayout,
    upper: Tangents,
    growth: TangentValues,
    tangents: Tangents,
    factors: QRFactors,
) -> Tangents:
    """Return (D⁻¹ U' D) U, where D = exp(`growth`) and U' comes from `factors` of `tangents`."""
    r = multiply_matrices(layout.join(factors.tangents), layout.join(tangents).T)
    log_d = layout.join(growth)
    off_diagonal = jnp.triu(r * compute_scale_ratios(log_d, log_d + layout.join(factors.growth)), 1)
    matrix = layout.join(upper)
    return layout.split(matrix + multiply_matrices(off_diagonal, matrix))


def _update_scalars(
    layout: AbstractLayout,
    upper: Tangents,
    growth: TangentValues,
    tangents: Tangents,
    factors: QRFactors,
) -> Tangents:
    """Compute `_update_matrix` without arrays, which lanes of scalars in registers require.

    The two functions round differently, so neither can replace the other without changing results.
    """
    k = layout.tangent_count
    rows = [list(row) for row in upper]
    for i, j in itertools.combinations(range(k), 2):
        ratio = jnp.exp(growth[j] - growth[i] - factors.growth[i])
        off_diagonal = sum_elements(jnp.multiply, factors.tangents[i], tangents[j]) * ratio
        rows[i][j] += off_diagonal
        for column in range(j + 1, k):
            rows[i][column] += off_diagonal * upper[j][column]
    return tuple(map(tuple, rows))


def compute_scale_ratios(
    column_logs: Float[Array, " k"], row_logs: Float[Array, " k"]
) -> Float[Array, "k k"]:
    """Return the matrix of exp(column_logs[j] − row_logs[i]) for j > i, and 1 elsewhere.

    The entries below the diagonal are not needed, and could overflow.
    """
    k = len(row_logs)
    if k > MAX_UNROLLED_SIZE:
        return jnp.exp(jnp.triu(column_logs[None, :] - row_logs[:, None], 1))
    indices = itertools.product(range(k), repeat=2)
    entries = [jnp.exp(column_logs[j] - row_logs[i]) if j > i else 1 for i, j in indices]
    return jnp.array(entries, row_logs.dtype).reshape(k, k)


def multiply_matrices(left: Float[Array, "a b"], right: Float[Array, "b c"]) -> Float[Array, "a c"]:
    """Return `left @ right` at full precision, unrolled if the inner dimension is small."""
    if left.shape[1] <= MAX_UNROLLED_SIZE:
        terms = (left[:, i, None] * right[i] for i in range(left.shape[1]))
        return sum(terms)  # type: ignore[return-value]
    return jnp.matmul(left, right, precision=None if get_backend().has_exact_matmul else "highest")
