"""The exponent along an autonomous flow's orbit, which is exactly zero and so measures step bias.

Where the flow direction comes close to a neighboring Lyapunov vector, small step errors transfer
growth from one exponent to the other. Repeating one QR cycle at half the step cannot detect that.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar
from lyapjax.statistics.growth_series import MAX_NEUTRAL_GROWTH, GrowthSeries
from lyapjax.statistics.standard_error import GrowthStatistics

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_TREND_WEIGHT = 0.77
"""The fraction of a measured trend that enters the error. With it, two standard errors cover 93 to
98% for any bias up to three times the sampling error."""
_MIN_SIGNIFICANT_TREND = 3
"""In standard errors. A larger trend of the neutral exponent counts as bias."""


class NeutralDirection(NamedTuple):
    """The evidence that an autonomous flow still moves, and so must have a zero exponent."""

    speed: FloatScalar
    """The norm of the vector field near the end of the run."""
    max_norm: FloatScalar
    """The largest norm of the state along the orbit."""
    is_recurrent: BoolScalar
    """Whether the orbit is neither at rest, nor drifting slowly, nor escaping."""


class NeutralExponent(NamedTuple):
    """The exponent that is known to be zero, and the errors that follow, in the series' order."""

    is_neutral: Bool[AnyArray, " k"]
    """True for at most one exponent: a chaotic flow's only zero, or a zero displaced by bias."""
    sampling_error: Float[AnyArray, " k"]
    """Valid where `is_neutral`."""
    bias: Float[AnyArray, " k"]
    """The measured bias of the neutral exponent, and of the neighbor with the opposite error."""
    residual: Float[AnyArray, ""]
    """The distance from zero of a neutral exponent that its growth does not show as zero, or 0."""

    @classmethod
    def empty(cls, xp: ModuleType, exponents: Float[AnyArray, " k"]) -> Self:
        """Return the result for a system without a neutral direction."""
        zeros = xp.zeros_like(exponents)
        return cls(is_neutral=zeros > 0, sampling_error=zeros, bias=zeros, residual=zeros[0])


def assess_neutral_exponent(
    xp: ModuleType,
    series: GrowthSeries,
    statistics: GrowthStatistics,
    is_zero: Bool[AnyArray, " k"],
    direction: NeutralDirection,
    *,
    is_stiff: bool,
) -> NeutralExponent:
    """Identify the neutral exponent, and convert the trend of its growth into a bias.

    `is_zero` marks the exponents whose growth stays within its own fluctuation.
    """
    exponents = series.mean
    nearest_index = xp.argmin(xp.abs(exponents))
    distance = xp.abs(exponents[nearest_index])
    is_nearest = np.arange(len(exponents)) == nearest_index
    is_chaotic = xp.max(xp.where(is_nearest, 0, exponents)) * series.duration > MAX_NEUTRAL_GROWTH
    is_only_zero = (
        is_zero & (xp.sum(is_zero) == 1) & is_chaotic & xp.any(~is_zero & (exponents < 0))
    )

    # On a regular orbit, fewer e-folds may be a slow approach to a fixed point.
    is_displaced = is_chaotic | (distance * series.duration > MAX_NEUTRAL_GROWTH)
    is_displaced &= ~xp.any(is_zero) & (xp.min(exponents) < 0) & (not is_stiff)
    is_displaced &= xp.max(statistics.drift) * series.duration < MAX_NEUTRAL_GROWTH
    # The largest norm is the reference, because the present one shrinks on a spiral into 0.
    is_displaced &= (direction.speed > distance * direction.max_norm) & direction.is_recurrent
    is_neutral = is_only_zero | (is_nearest & is_displaced)

    trend = xp.where(is_neutral, statistics.trend, 0)
    is_biased = xp.abs(trend) > _MIN_SIGNIFICANT_TREND * statistics.error
    bias = xp.where(is_biased, _TREND_WEIGHT * xp.abs(trend), 0)
    # The tangent along the orbit is proportional to the speed, so its growth is bounded. A trend
    # that may be noise is kept out of `bias`, where it would cause a reduction of the step size.
    sampling_error = xp.hypot(statistics.bounded_error, _TREND_WEIGHT * xp.abs(trend) - bias)

    # A negative trend has gone to the next larger exponent, and a positive one to the next smaller.
    gaps = (exponents - exponents[nearest_index]) * -xp.sign(xp.sum(trend))
    gaps = xp.where(gaps > 0, gaps, np.inf)
    is_neighbor = xp.isfinite(gaps) & (gaps == xp.min(gaps))
    return NeutralExponent(
        is_neutral=is_neutral,
        sampling_error=sampling_error,
        bias=xp.where(is_neighbor, xp.sum(bias) / _TREND_WEIGHT, bias),
        residual=xp.where(is_displaced, distance, 0),
    )
