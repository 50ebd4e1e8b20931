"""The result of `vectors`, and the angles and dimensions derived from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.pytree import pytree, static
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import check_indices
from lyapjax.results.base import Result
from lyapjax.results.display import (
    Summary,
)
from lyapjax.results.registry import register_result
from lyapjax.statistics.kaplan_yorke import compute_kaplan_yorke_dimension

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree

_MAX_RESOLVED_ERROR = 1e-3
"""The summary flags each vector whose angular error exceeds this, in radians."""


@register_result("Vectors")
@pytree
class Vectors(Result):
    """k Lyapunov vectors at the start of each of m windows of an orbit with n variables."""

    times: Float[AnyArray, " m"]
    """The time at the start of each window. Shape (m,)."""
    states: PyTree[AnyArray]
    """The state at each of `times`: the structure of `x0`, with a leading axis of length m."""
    vectors: Float[AnyArray, "m n k"]
    """The vectors, as columns of unit length over the flattened state. Shape (m, n, k)."""
    exponents: Float[AnyArray, "m k"]
    """The growth rate of each vector over the next window, or over its `horizon`. Shape (m, k)."""
    error: Float[AnyArray, " k"]
    """The estimated angular error of each vector, in radians. Shape (k,).

    It applies to the less converged end of the run.
    """
    kind: str = static()
    """The `kind` argument of `vectors`, such as "covariant"."""

    def angles(
        self, first: int | Sequence[int] = 0, second: int | Sequence[int] = 1
    ) -> Float[np.ndarray, " m"]:
        """Return the angle between two vectors, or the smallest angle between two subspaces.

        Args:
            first: The index of a vector, or a list of indices whose vectors span a subspace.
            second: The other vector or subspace.

        Returns:
            The angle at each time, in radians from 0 to π/2. Shape (m,).
        """
        return self.principal_angles(first, second)[:, 0]

    def principal_angles(
        self, first: int | Sequence[int], second: int | Sequence[int]
    ) -> Float[np.ndarray, "m angles"]:
        """Return all principal angles between two subspaces, which are specified as for `angles`.

        Returns:
            The angles at each time, in radians and in ascending order. Shape (m, d), where d is
            the dimension of the smaller subspace.
        """
        k = self.vectors.shape[-1]
        index_lists = check_indices("first", first, k), check_indices("second", second, k)
        smaller_basis, larger_basis = (
            _orthonormalize(self.vectors[..., indices]) for indices in sorted(index_lists, key=len)
        )
        overlaps = larger_basis.mT @ smaller_basis
        # The arccosine alone is inaccurate for small angles, which are the ones of interest.
        sines = _compute_singular_values(smaller_basis - larger_basis @ overlaps)[:, ::-1]
        return np.arctan2(sines, _compute_singular_values(overlaps))

    @property
    def kaplan_yorke(self) -> Float[AnyArray, " m"]:
        """The local Kaplan-Yorke dimension, from the growth rates of each window. Shape (m,).

        It is NaN where k is too small to determine it.
        """
        return compute_kaplan_yorke_dimension(-np.sort(-self.exponents), self.vectors.shape[-2])

    def _format_values(self) -> Summary:
        window_count, n, k = self.vectors.shape
        unresolved = np.flatnonzero(self.error > _MAX_RESOLVED_ERROR)
        with np.printoptions(precision=4, threshold=8, suppress=True):
            rows = [("mean growth", str(self.exponents.mean(axis=0)))]
            if len(unresolved):
                rows.append(("unresolved", f"columns {unresolved}: their exponents are too close"))
        times = f"{window_count} times from t = {self.times[0]:.6g} to {self.times[-1]:.6g}"
        return f"{self.kind.capitalize()} vectors: {k} of {n}, at {times}", rows


def _orthonormalize(columns: Float[AnyArray, "m n d"]) -> Float[AnyArray, "m n d"]:
    if columns.shape[-1] == 1:
        return columns / np.linalg.norm(columns, axis=1, keepdims=True)
    return np.linalg.qr(columns).Q


def _compute_singular_values(matrices: Float[AnyArray, "m n d"]) -> Float[np.ndarray, "m d"]:
    if matrices.shape[-1] == 1:
        return np.linalg.norm(matrices, axis=1)
    return np.linalg.svd(matrices, compute_uv=False)
