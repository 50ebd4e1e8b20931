"""QR factorization of the tangents, which makes them orthonormal and measures their growth.

There are three implementations, because each is the fastest in its range of sizes: unrolled
modified Gram-Schmidt, the same algorithm as a loop, and LAPACK's Householder method.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.layout import AbstractLayout, ArrayLayout, Vector, select_tree, sum_elements
from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

MAX_UNROLLED_SIZE = 3
"""The largest tangent count for which linear algebra is unrolled into straight-line code."""
_MAX_LOOP_WORK = 32**3
"""The value of n k² up to which a LAPACK call costs more than it saves."""
_NOISE_FACTOR = 16
"""A vector v that is orthogonalized to zero leaves a residue of squared norm < this × n ε² |v|²."""
_SEED_MULTIPLIER = np.uint32(0x9E3779B9)
"""2³² divided by the golden ratio, which maps consecutive seeds to distant hash inputs."""

type Tangents = AnyArray | tuple[Vector, ...]
"""The k tangents in a layout: an array of shape (k, n), or a tuple of vectors."""
type TangentValues = AnyArray | tuple[jax.Array, ...]
"""One number per tangent in a layout: an array of shape (k,), or a tuple of scalars."""
type _RescaleFunction = Callable[[Vector], tuple[Vector, FloatScalar]]


class QRFactors(NamedTuple):
    """The factor Q, and three values per tangent that describe the diagonal of R."""

    tangents: Tangents
    growth: TangentValues
    """ln Rᵢᵢ."""
    cancellation: TangentValues
    """The ratio of squared norms before and after orthogonalization: 1 if no digit was lost."""
    rank_deficient_count: TangentValues
    """1 where only rounding error remained, so that `growth` is an upper bound, and 0 elsewhere."""


class FactorizeFunction(Protocol):
    """The signature of `orthonormalize` and `normalize_tangents`."""

    def __call__(
        self,
        layout: AbstractLayout,
        tangents: Tangents,
        weights: Float[AnyArray, " n"],
        *,
        is_bounded: bool = False,
    ) -> QRFactors: ...


def orthonormalize(
    layout: AbstractLayout,
    tangents: Tangents,
    weights: Float[AnyArray, " n"],
    *,
    is_bounded: bool = False,
) -> QRFactors:
    """Return the QR factors of `tangents` in the norm |v| = ‖weights * v‖₂.

    If `is_bounded`, the caller guarantees that the squared norms neither overflow nor underflow.
    """
    rescale = _keep_scale if is_bounded else _scale_into_range
    if not isinstance(layout, ArrayLayout):
        return _run_unrolled_gram_schmidt(layout, tangents, weights, rescale)
    if layout.tangent_count <= MAX_UNROLLED_SIZE:
        factors = _run_unrolled_gram_schmidt(layout, tangents, weights, rescale)
        return QRFactors(*map(jnp.stack, factors))  # type: ignore[arg-type]

    rows, log_scales = jax.vmap(rescale)(layout.join(tangents) * weights)
    columns = layout.join(rows).T
    initial_squares = jnp.sum(columns**2, axis=0)
    if layout.state_size * layout.tangent_count**2 > _MAX_LOOP_WORK:
        q, squares = _run_householder(columns)
    else:
        q, squares = _run_gram_schmidt_loop(columns, initial_squares)
    squares, is_deficient = _clip_to_noise_floor(initial_squares, squares, layout.state_size)
    growth = jnp.log(squares) / 2 + log_scales
    return QRFactors(q.T / weights, growth, initial_squares / squares, is_deficient.astype(q.dtype))


def normalize_tangents(
    layout: AbstractLayout,
    tangents: Tangents,
    weights: Float[AnyArray, " n"],
    *,
    is_bounded: bool = False,
) -> QRFactors:
    """Rescale the tangents without rotating them, to follow columns of the fundamental matrix."""
    del weights, is_bounded

    def compute_norm(vector: Vector) -> Float[Array, ""]:
        # Unlike a sum of squares, the 1-norm neither overflows nor underflows.
        norm = sum_elements(jnp.abs, vector)
        return jnp.where(norm == 0, 1, norm)

    def divide_vector(vector: Vector, norm: Float[Array, ""]) -> Vector:
        return jax.tree.map(lambda x: x / norm, vector)

    norms = layout.map_tangents(compute_norm, tangents)
    return QRFactors(
        tangents=layout.map_tangents(divide_vector, tangents, norms),
        growth=jax.tree.map(jnp.log, norms),
        cancellation=jax.tree.map(jnp.ones_like, norms),
        rank_deficient_count=jax.tree.map(jnp.zeros_like, norms),
    )


def make_generic_frame(
    seed: IntScalar, count: int, size: int, dtype: np.dtype, xp: ModuleType = np
) -> Float[AnyArray, "count size"]:
    """Return `count` orthonormal rows of length `size`, in general position.

    A coordinate axis can lie in an invariant subspace, and would then miss the leading exponent.
    The entries come from an integer hash, so that NumPy and `jax.jit` give the same frame.
    """
    bits = xp.arange(1, count * size + 1, dtype=np.uint32).reshape(size, count)
    bits = bits + xp.asarray(seed).astype(np.uint32).reshape(1) * _SEED_MULTIPLIER
    entries = 2 * hash_to_uniform(bits, dtype) - 1
    return (xp.linalg.qr(entries)[0] if count else entries).T.astype(dtype)


def _keep_scale(vector: Vector) -> tuple[Vector, float]:
    return vector, -0.0  # Unlike adding +0.0, adding -0.0 is an identity, which XLA removes.


def _scale_into_range(vector: Vector) -> tuple[Vector, Float[Array, ""]]:
    """Return `vector / scale` and ln(scale), such that the squared norm is a normal number.

    The scale is a power of two, so the division is exact. It is 1 if the norm is in the middle
    third of the exponent range.
    """
    norm = sum_elements(jnp.abs, vector)
    max_exponent = jnp.finfo(norm.dtype).maxexp // 3
    is_small = (norm < 2.0**-max_exponent) & (norm > 0)
    is_large = norm > 2.0**max_exponent

    def select_value(if_small: float, if_large: float, otherwise: float) -> Float[Array, ""]:
        convert = norm.dtype.type
        value = jnp.where(is_large, convert(if_large), convert(otherwise))
        return jnp.where(is_small, convert(if_small), value)

    factor = select_value(4.0**max_exponent, 4.0**-max_exponent, 1)
    log_scale = max_exponent * math.log(4)
    return jax.tree.map(lambda x: x * factor, vector), select_value(-log_scale, log_scale, 0)


def _run_householder(
    columns: Float[Array, "n k"],
) -> tuple[Float[Array, "n k"], Float[Array, " k"]]:
    """Return Q, with the signs that make Rᵢᵢ positive, and Rᵢᵢ²."""
    q, r = jnp.linalg.qr(columns)
    return jnp.where(jnp.diagonal(r) < 0, -q, q), jnp.diagonal(r) ** 2


def _run_gram_schmidt_loop(
    columns: Float[Array, "n k"], initial_squares: Float[Array, " k"]
) -> tuple[Float[Array, "n k"], Float[Array, " k"]]:
    """Return Q and Rᵢᵢ² by modified Gram-Schmidt, given the squared norms of `columns`."""
    n, k = columns.shape
    take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)

    def project_out(i: Int[Array, ""], columns: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """Remove the component along column i from every later column."""
        column = take(columns, i, axis=1)
        products = jnp.sum(columns * column, axis=0)
        square, is_deficient = _clip_to_noise_floor(take(initial_squares, i), take(products, i), n)
        coefficients = jnp.where((jnp.arange(k) > i) & ~is_deficient, products / square, 0)
        return columns - column * coefficients

    columns = jax.lax.fori_loop(0, k - 1, project_out, columns)
    squares = jnp.sum(columns**2, axis=0)
    clipped_squares, is_deficient = _clip_to_noise_floor(initial_squares, squares, n)
    replacements = make_generic_frame(0, k, n, columns.dtype).T
    return jnp.where(is_deficient, replacements, columns * jax.lax.rsqrt(clipped_squares)), squares


def _run_unrolled_gram_schmidt(
    layout: AbstractLayout,
    tangents: Tangents,
    weights: Float[AnyArray, " n"],
    rescale: _RescaleFunction,
) -> QRFactors:
    """Return the factors as tuples, by modified Gram-Schmidt in straight-line code."""
    n, k = layout.state_size, layout.tangent_count
    scales, inverse_scales = layout.split(weights), layout.split(1 / weights)
    replacements = make_generic_frame(0, k, n, weights.dtype)
    # The basis holds (u, 1 / |u|²), not u / |u|, which keeps square roots off the critical path.
    basis: list[tuple[Vector, jax.Array]] = []
    factors_by_tangent = []
    for tangent, replacement in zip(tangents, replacements, strict=True):
        vector, log_scale = rescale(jax.tree.map(jnp.multiply, tangent, scales))
        initial_square = sum_elements(jnp.square, vector)
        for basis_vector, inverse_square in basis:
            coefficient = sum_elements(jnp.multiply, vector, basis_vector) * inverse_square
            vector = _subtract_multiple(vector, coefficient, basis_vector)
            vector = jax.lax.optimization_barrier(vector)
        square = sum_elements(jnp.square, vector)
        clipped_square, is_deficient = _clip_to_noise_floor(initial_square, square, n)

        # Rounding residue has no meaningful direction, and any generic direction will realign.
        vector = select_tree(is_deficient, layout.split(replacement), vector)
        square = jnp.where(is_deficient, 1, square)
        inverse_square = 1 / square
        basis.append((vector, inverse_square))

        unit_vector = _scale_vector(vector, inverse_scales, jnp.sqrt(square) * inverse_square)
        growth = jnp.log(clipped_square) / 2 + log_scale
        cancellation = initial_square / clipped_square
        factors_by_tangent.append(
            (unit_vector, growth, cancellation, is_deficient.astype(clipped_square.dtype))
        )
    return QRFactors(*zip(*factors_by_tangent, strict=True))


def _subtract_multiple(vector: Vector, coefficient: Float[Array, ""], other: Vector) -> Vector:
    return jax.tree.map(lambda x, y: x - coefficient * y, vector, other)


def _scale_vector(vector: Vector, scales: Vector, factor: Float[Array, ""]) -> Vector:
    return jax.tree.map(lambda x, scale: x * scale * factor, vector, scales)


def _clip_to_noise_floor(
    initial_square: Float[Array, "*k"], square: Float[Array, "*k"], n: int
) -> tuple[Float[Array, "*k"], Bool[Array, "*k"]]:
    """Return `square` raised to the level of rounding error, and whether it was below that level.

    The arguments are the squared norms of an n-vector before and after orthogonalization.
    """
    limits = jnp.finfo(square.dtype)
    noise = _NOISE_FACTOR * n * float(limits.eps) ** 2
    is_deficient = square <= noise * initial_square
    floor = jnp.where(noise * initial_square > limits.tiny, noise * initial_square, noise)
    return jnp.where(is_deficient, floor, square), is_deficient
