"""The Kaplan-Yorke dimension and its standard error.

The dimension D is where the cumulative sum of the exponents, interpolated linearly, reaches zero.
So its error follows from that of one weighted sum of the exponents: the partial sum at D.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray

if TYPE_CHECKING:
    from jaxtyping import Float

_INTERVAL_HALF_WIDTH = 2
"""In standard errors: the confidence interval whose coverage the error of D preserves."""


def compute_kaplan_yorke_dimension(
    exponents: Float[AnyArray, "*batch k"], variable_count: int
) -> Float[AnyArray, "*batch"]:
    """Return D = j + (λ₁ + … + λⱼ) / |λⱼ₊₁|, for the largest j whose sum is non-negative.

    `exponents` are in descending order. If the sum of all k is non-negative, D is k for a full
    spectrum (k equals `variable_count`), and NaN for a partial one.
    """
    xp = get_namespace(exponents)
    k = exponents.shape[-1]
    partial_sums = xp.cumsum(exponents, axis=-1)
    j = xp.sum(partial_sums >= 0, axis=-1)
    offsets = np.arange(k) - j[..., None]
    last_sum = xp.sum(xp.where(offsets == -1, partial_sums, 0), axis=-1)
    next_magnitude = xp.sum(xp.where(offsets == 0, -exponents, 0), axis=-1)
    dimension = j + last_sum / xp.where(next_magnitude > 0, next_magnitude, np.inf)
    return xp.where((j < k) | (k == variable_count), dimension, np.nan)


def compute_partial_sum_weights(
    exponents: Float[AnyArray, "*batch k"],
) -> Float[AnyArray, "*batch k"]:
    """Return the weight of each of the descending `exponents` in the partial sum at D.

    The first weight is always 1, since the sign of λ₁ decides between D = 0 and D ≥ 1.
    """
    xp = get_namespace(exponents)
    k = exponents.shape[-1]
    dimension = xp.maximum(compute_kaplan_yorke_dimension(exponents, k), 1)
    return xp.clip(dimension[..., None] - np.arange(k), 0, 1).astype(exponents.dtype)


def propagate_errors(
    weights: Float[AnyArray, "*batch k"], errors: Float[AnyArray, "*batch k"]
) -> Float[AnyArray, "*batch"]:
    """Return √Σ (wᵢ σᵢ)², the standard error of a weighted sum of independent terms.

    A term with zero weight is ignored even if its error is not finite.
    """
    xp = get_namespace(weights, errors)
    return xp.sqrt(xp.sum((weights * xp.where(weights > 0, errors, 0)) ** 2, axis=-1))


def compute_dimension_error(
    exponents: Float[AnyArray, "*batch k"],
    partial_sum_error: Float[AnyArray, "*batch"],
    variable_count: int,
) -> Float[AnyArray, "*batch"]:
    """Return the standard error of D, given that of the partial sum at D.

    The slope of D changes at each integer, so the derivative at the estimate can be far too small.
    Instead the sum is shifted by two standard errors either way, and the larger change is halved.
    """
    xp = get_namespace(exponents, partial_sum_error)
    is_first = np.arange(exponents.shape[-1]) == 0
    is_finite = xp.isfinite(partial_sum_error)
    shift = _INTERVAL_HALF_WIDTH * xp.where(is_finite, partial_sum_error, 0)[..., None] * is_first
    lower, center, upper = (
        compute_kaplan_yorke_dimension(exponents + sign * shift, variable_count)
        for sign in (-1, 0, 1)
    )
    # `upper` is NaN if it lies beyond a partial spectrum.
    error = xp.fmax(center - lower, upper - center) / _INTERVAL_HALF_WIDTH
    return xp.where(is_finite, error, partial_sum_error + center)
