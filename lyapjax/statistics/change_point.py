"""A test for one change in the mean growth rate, as at the end of a transient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.statistics.growth_series import MAX_NEUTRAL_GROWTH, GrowthSeries

if TYPE_CHECKING:
    from jaxtyping import Float

_CRITICAL_F_STATISTIC = 40.0
"""Stationary data exceed it in about one run of 10,000, per exponent."""
_MAX_UNTESTED_BATCH_COUNT = 4
"""With so few batches, the residual variance is too uncertain for the test."""
_END_FRACTION = 0.1
"""The final fraction of a run in which a small change may be one close approach to a saddle."""


def estimate_growth_shift(batches: GrowthSeries) -> Float[AnyArray, " k"]:
    """Return T |mean after the change point − overall mean| in e-folds, or 0 without a change.

    Let s = t / T, and B(s) = G(t) − s G(T). Separate means before and after s reduce the sum of
    squares of the increments by B(s)² / (s (1 − s)). The change point maximizes that reduction,
    and must pass an F test. The shift is then |B(s)| / (1 − s).
    """
    xp = get_namespace(batches)
    s = (batches.times / batches.duration)[:, None]
    bridge = batches.growth - s * batches.growth[-1]
    ds = xp.diff(s, axis=0)
    batch_count = xp.sum(ds > 0)
    total_squares = xp.sum(xp.diff(bridge, axis=0) ** 2 / xp.where(ds > 0, ds, 1), axis=0)

    is_interior = (s > 0) & (s < 1)
    remaining = xp.where(is_interior, 1 - s, 1)
    reductions = xp.where(is_interior, bridge**2 / (xp.where(is_interior, s, 1) * remaining), 0)
    explained_squares = xp.max(reductions, axis=0)
    residual_squares = total_squares - explained_squares
    has_changed = (batch_count > _MAX_UNTESTED_BATCH_COUNT) & (
        explained_squares * (batch_count - 2) > _CRITICAL_F_STATISTIC * residual_squares
    )

    # A few e-folds at the very end need not be a new regime, so they are not extrapolated.
    is_end_fluctuation = (xp.abs(bridge) < MAX_NEUTRAL_GROWTH) & (remaining < _END_FRACTION)
    shifts = xp.abs(bridge) / xp.where(is_end_fluctuation, 1, remaining)
    shift = xp.take_along_axis(shifts, xp.argmax(reductions, axis=0)[None], axis=0)[0]
    return xp.where(has_changed, shift, 0)
