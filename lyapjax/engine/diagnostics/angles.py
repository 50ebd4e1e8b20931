"""Detection of variables that are unwrapped angles, such as the clock of a forced oscillator.

An angle grows without bound, so in a norm it would hide the motion of all other variables.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.equations.phases import count_phase_cycles
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_MAX_NONLINEARITY = 0.05
"""The deviation of an angle from uniform growth, as a fraction of its total change."""
_MIN_CYCLE_COUNT = 4
"""The cycles by which the uniformly growing variables must advance a phase to count as angles."""
_MIN_LATE_RANGE = 0.05
"""A moving variable's range in the last quarter of the samples, relative to its whole range."""
_MIN_RELATIVE_RANGE = 1e-3
"""The same range relative to the variable's magnitude. Less may be due to step errors."""


class Angles(NamedTuple):
    is_excluded: Bool[AnyArray, " n"]
    """Which variables to exclude from norms: the angles, if another variable keeps moving."""
    cycle_count: Float[AnyArray, ""]
    """The cycles of the angles over the samples, if no other variable moves. Otherwise 0."""


def can_lose_phase(stepper: AbstractStepper) -> bool:
    """Return whether a growing angle could exhaust the floating-point precision within a run."""
    return stepper.dtype == np.float32 and stepper.equations.properties.has_phases


def find_angles(
    stepper: AbstractStepper,
    times: Float[AnyArray, " samples"],
    states: Float[AnyArray, "samples n"],
) -> Angles:
    """Return the variables that grow uniformly and advance the argument of a periodic function.

    `states` lie on one orbit, at increasing `times`.
    """
    xp = get_namespace(stepper, times, states)
    no_angles = Angles(xp.zeros(stepper.traits.variable_count, bool), states.dtype.type(0))
    if not stepper.equations.properties.has_phases:
        return no_angles
    change = states[-1] - states[0]
    fractions = (times - times[0]) / (times[-1] - times[0])
    residual = xp.max(xp.abs(states - states[0] - fractions[:, None] * change), axis=0)
    is_uniform = residual < _MAX_NONLINEARITY * xp.abs(change)
    if xp is np and not is_uniform.any():  # This avoids compiling `count_phase_cycles`.
        return no_angles

    late_states = states[-len(states) // 4 :]
    min_range = xp.maximum(
        _MIN_LATE_RANGE * xp.ptp(states, axis=0),
        _MIN_RELATIVE_RANGE * xp.max(xp.abs(late_states), axis=0),
    )
    has_other_motion = xp.any(~is_uniform & (xp.ptp(late_states, axis=0) > min_range))
    # These two points differ only in the uniformly growing variables.
    first = times[-1], xp.where(is_uniform, states[0], states[-1])
    last = times[-1], states[-1]
    cycle_count = xp.asarray(count_phase_cycles(stepper.equations, first, last))
    is_angle = is_uniform & (cycle_count > _MIN_CYCLE_COUNT)
    return Angles(
        is_excluded=is_angle & has_other_motion,
        cycle_count=xp.where(has_other_motion, 0, cycle_count),
    )
