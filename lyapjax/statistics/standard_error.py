"""The statistics of a growth series: the standard error of its mean, its trend and its drift."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.statistics.change_point import estimate_growth_shift
from lyapjax.statistics.growth_series import BLOCK_COUNT, GrowthSeries
from lyapjax.statistics.long_run_variance import estimate_growth_error

if TYPE_CHECKING:
    from jaxtyping import Float

_CHANGE_POINT_BATCH_COUNT = 32
"""Blocks are merged into this many batches for the F test, which assumes independence."""
_MIN_LONG_RUN_GROWTH = 4 * BLOCK_COUNT
"""In e-folds of the leading tangent. Below it, fluctuations hide most of the random walk."""


class GrowthStatistics(NamedTuple):
    """Statistics of each column of a `GrowthSeries`. All but `fluctuation_range` are rates."""

    error: Float[AnyArray, " k"]
    """The standard error of the mean, allowing for correlations between blocks."""
    drift: Float[AnyArray, " k"]
    """The distance of the mean from the mean after a change of regime, or 0 if there is none."""
    fluctuation_range: Float[AnyArray, " k"]
    """The range of G(t) − G(T) t / T, in e-folds."""
    bounded_error: Float[AnyArray, " k"]
    """The standard error of the mean if G is known to be stationary about a line: √2 σ / T for
    the RMS residual σ, since only the two end points contribute."""
    trend: Float[AnyArray, " k"]
    """The least-squares slope of G(t), which depends less on the end points than the mean does."""


def compute_growth_statistics(series: GrowthSeries, *, is_flow: bool = False) -> GrowthStatistics:
    """Return the statistics of `series`. `is_flow` selects the prior for its correlations."""
    xp = get_namespace(series)
    # With the normalized time s = t / T nothing overflows, whatever the system's time scale.
    s = series.times / series.duration
    bridge = series.growth - s[:, None] * series.growth[-1]

    # The least-squares slope of the bridge B is 12 ∫ (s − 1/2) B(s) ds, summed over the blocks.
    ds = xp.diff(s)[:, None]
    centered_times = s[1:, None] + s[:-1, None] - 1
    slope = 3 * xp.sum(ds * centered_times * (bridge[1:] + bridge[:-1]), axis=0)
    residuals = bridge[1:] - (s[1:, None] - 0.5) * slope
    residuals = residuals - xp.sum(ds * residuals, axis=0)
    is_long_run = xp.max(series.growth[-1]) > _MIN_LONG_RUN_GROWTH
    end_variance = 2 * xp.sum(ds * residuals**2, axis=0) + np.finfo(s.dtype).tiny

    growth_error = estimate_growth_error(s, bridge, is_flow=is_flow, is_long_run=is_long_run)
    growth_shift = estimate_growth_shift(series.downsample(_CHANGE_POINT_BATCH_COUNT))
    return GrowthStatistics(
        error=growth_error / series.duration,
        drift=growth_shift / series.duration,
        fluctuation_range=xp.max(bridge, axis=0) - xp.min(bridge, axis=0),
        bounded_error=xp.sqrt(end_variance) / series.duration,
        trend=series.mean + slope / series.duration,
    )
