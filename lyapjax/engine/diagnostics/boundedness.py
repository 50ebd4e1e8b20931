"""Tests of whether an orbit is unbounded.

An angle may grow without bound while the motion is recurrent, so a growing state alone proves
nothing. The speed or the Jacobian must grow with it.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Shaped

_MIN_TOTAL_INCREASE = 10
"""The factor by which an unbounded quantity must exceed its value at the start."""
_MIN_QUARTERLY_INCREASE = 1.03
"""The factor by which its maximum must grow from each quarter of the samples to the next."""
_MIN_SIGNIFICANT_INCREASE = 2
"""In standard errors: the increase of its mean logarithm from the first quarter to the last."""
_MIN_ESCAPE_INCREASE = 1e3
"""The factor of increase, in the state or in the Jacobian, that alone proves an escape."""
_MIN_FEEDBACK_INCREASE = 1.2
"""The factor by which the feedback must grow for a growing Jacobian to affect the exponents."""
_MIN_RATE_INCREASE = 2
"""The factor of increase in speed / state that shows growth faster than exponential."""
_GROWTH_RELATIVE_TOLERANCE = 0.1
_GROWTH_ABSOLUTE_TOLERANCE = 3
"""In e-folds. Within these tolerances, the state grows like the leading tangent."""


class Magnitudes(NamedTuple):
    """A value for each of three maximum norms, at one state or at a series of states."""

    state: Shaped[AnyArray, "*samples"]
    velocity: Shaped[AnyArray, "*samples"]
    jacobian: Shaped[AnyArray, "*samples"]


class Boundedness(NamedTuple):
    is_escaping: Bool[AnyArray, ""]
    grows_exponentially: Bool[AnyArray, ""]
    """Whether the state escapes at the rate of the leading tangent."""
    is_running_away: Bool[AnyArray, ""]
    """Whether the Jacobian is unbounded too, so that the exponents have no limit."""


def assess_boundedness(
    samples: Magnitudes,
    start: Magnitudes,
    leading_growth: Float[AnyArray, ""],
    feedback: Float[AnyArray, " samples"],
) -> Boundedness:
    """Return the evidence that an orbit is unbounded, by comparing the quarters of `samples`.

    Args:
        leading_growth: Of the fastest tangent from the first sample to the last, in e-folds.
        feedback: The largest √|Jᵢⱼ Jⱼᵢ| at each sample. An entry of J can grow without it, as
            where a phase variable modulates a growing amplitude, and then changes no exponent.
    """
    xp = get_namespace(samples, start, leading_growth)
    quarter = len(samples.state) // 4
    # The axes are the fields of `Magnitudes`, the quarters, and the samples within a quarter.
    quarters = xp.stack(samples)[:, -4 * quarter :].reshape(len(samples), 4, quarter)
    peaks = xp.max(quarters, axis=2)
    first_peak, last_peak = Magnitudes(*peaks[:, 0]), Magnitudes(*peaks[:, -1])
    is_increasing = xp.all(peaks[:, 1:] > _MIN_QUARTERLY_INCREASE * peaks[:, :-1], axis=1)
    # Spikes can make the peaks of a bounded orbit increase, but its mean does not exceed them.
    is_increasing &= xp.mean(Magnitudes(*quarters[:, -1]).state) > first_peak.state
    is_large = peaks[:, -1] > _MIN_TOTAL_INCREASE * xp.stack(start)
    is_unbounded = Magnitudes(*(is_increasing & is_large))

    # The peaks of a diffusing angle and of an intermittent speed may rise by chance, unlike means.
    has_risen, last_log_mean = _compare_log_means(xp, quarters)
    has_unbounded_velocity = is_unbounded.velocity & has_risen.velocity
    has_unbounded_jacobian = is_unbounded.jacobian & has_risen.jacobian
    is_escaping = is_unbounded.state & (has_unbounded_velocity | has_unbounded_jacobian)
    is_escaping |= xp.min(samples.state[-2:]) > _MIN_ESCAPE_INCREASE * first_peak.state

    state_growth = xp.log(samples.state[-1]) - xp.log(samples.state[0])
    tolerance = _GROWTH_RELATIVE_TOLERANCE * leading_growth + _GROWTH_ABSOLUTE_TOLERANCE
    is_exponential = xp.abs(state_growth - leading_growth) < tolerance

    is_stiffening = last_peak.jacobian > _MIN_TOTAL_INCREASE * first_peak.jacobian
    is_stiffening |= is_unbounded.jacobian
    first_feedback, last_feedback = xp.max(feedback[:quarter]), xp.max(feedback[-quarter:])
    is_stiffening &= last_feedback > _MIN_FEEDBACK_INCREASE * first_feedback
    min_last_rate = _MIN_RATE_INCREASE * first_peak.velocity / first_peak.state
    is_stiffening |= last_peak.velocity / last_peak.state > min_last_rate
    late_jacobian = xp.maximum(xp.exp(last_log_mean.jacobian), xp.min(samples.jacobian[-2:]))
    has_large_jacobian = late_jacobian > _MIN_ESCAPE_INCREASE * start.jacobian
    return Boundedness(
        is_escaping=is_escaping,
        grows_exponentially=is_escaping & is_exponential & ~is_stiffening,
        is_running_away=is_escaping & is_stiffening & has_large_jacobian,
    )


def _compare_log_means(
    xp: ModuleType, quarters: Float[AnyArray, "3 4 samples"]
) -> tuple[Magnitudes, Magnitudes]:
    """Return whether each mean logarithm rises significantly, and its value in the last quarter.

    This is Welch's test between the first and the last quarter.
    """
    logarithms = xp.log(quarters[:, ::3] + np.finfo(quarters.dtype).tiny)
    first_means, last_means = xp.mean(logarithms, axis=2).T
    standard_errors = xp.sqrt(xp.sum(xp.var(logarithms, axis=2), axis=1) / quarters.shape[-1])
    has_risen = last_means - first_means > _MIN_SIGNIFICANT_INCREASE * standard_errors
    return Magnitudes(*has_risen), Magnitudes(*last_means)
