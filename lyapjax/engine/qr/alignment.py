"""Measures of how closely the tangents have converged to the backward Lyapunov vectors.

Over an interval in which tangent i grows by gᵢ e-folds, the subspace of the first i tangents
converges by a factor of about exp(gᵢ₊₁ − gᵢ). The gaps gᵢ − gᵢ₊₁ therefore measure the alignment.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray

if TYPE_CHECKING:
    from jaxtyping import Float


def compute_min_gap(
    growth: Float[AnyArray, "*batch k"], *, include_leading_growth: bool = False
) -> Float[AnyArray, "*batch"]:
    """Return the smallest gap gᵢ − gᵢ₊₁ between neighboring tangents, in e-folds.

    With `include_leading_growth` the result is at most |g₀|, by which the state itself converges.
    A single tangent has no neighbor, and |g₀| is the best estimate of the gap below it.
    """
    xp = get_namespace(growth)
    if growth.shape[-1] == 1:
        return xp.abs(growth[..., 0])
    min_gap = xp.min(_compute_gaps(growth), axis=-1)
    return xp.minimum(min_gap, xp.abs(growth[..., 0])) if include_leading_growth else min_gap


def estimate_misalignment(growth: Float[np.ndarray, " k"]) -> Float[np.ndarray, " k"]:
    """Return the approximate error of each tangent after `growth`, as an angle in radians.

    It is exp(−gap), at most 1, for the smaller of the gaps to the tangent's two neighbors.
    """
    gaps = np.concatenate([[np.inf], _compute_gaps(growth), [np.inf]])
    return np.exp(-np.maximum(np.minimum(gaps[:-1], gaps[1:]), 0))


def _compute_gaps(growth: Float[AnyArray, "*batch k"]) -> Float[AnyArray, "*batch k-1"]:
    return growth[..., :-1] - growth[..., 1:]
