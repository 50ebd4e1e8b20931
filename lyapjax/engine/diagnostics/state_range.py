"""Detection of a state that has left the floating-point range.

The underflow of a variable that decays to a stable 0 of a smooth function is harmless. It changes
the exponents if the exact orbit would return from there, or if the Jacobian is discontinuous at 0.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.statistics.growth_series import MAX_NEUTRAL_GROWTH
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_EXPONENTIAL_PRIMITIVES = frozenset({"exp", "exp2", "pow", "logistic", "erfc"})
"""These can underflow from an argument of ordinary size."""
_UNDERFLOW_POWER = 0.9
"""Below this power of the smallest normal number, a variable is treated as underflowing."""
_OVERFLOW_POWER = 0.3
"""Above this power of the largest finite number, a cubic term is close to overflow."""
_PERTURBATION_SIZE = 1024
"""In multiples of the smallest normal number, so that a product with it is not flushed to 0."""
_MIN_TANGENT_FRACTION = 1e-3
"""Of a tangent's largest component: the size at which it has a component along a variable."""
_MAX_JACOBIAN_GROWTH = 1e3
"""If the Jacobian has grown by a larger factor at an overflow, the exponents have no limit."""


class StateRange(NamedTuple):
    is_vanished: Bool[AnyArray, " n"]
    """Which variables end at or near 0."""
    is_trapped_at_zero: Bool[AnyArray, ""]
    """Whether a variable has underflowed to a 0 that is unstable."""
    has_underflowed: Bool[AnyArray, ""]
    """Whether an underflow has changed the growth of the tangents."""
    has_left_range: Bool[AnyArray, ""]
    """Whether `has_underflowed`, or the state has overflowed while the Jacobian is moderate."""
    time_in_range: Float[AnyArray, ""]
    """From the start of the orbit until then. An upper bound if that was before the windows."""


def get_underflow_threshold(dtype: np.dtype) -> float:
    """Return the magnitude below which the increments of a step may be flushed to zero."""
    limits = np.finfo(dtype)
    return max(float(limits.tiny) ** _UNDERFLOW_POWER, float(limits.tiny) / float(limits.eps))


def find_vanished_variables(states: Float[AnyArray, "samples n"]) -> Bool[AnyArray, " n"]:
    """Return which variables end below the underflow threshold, and are not increasing."""
    previous, last = get_namespace(states).abs(states[-2:])
    return (previous < get_underflow_threshold(states.dtype)) & (last <= previous)


def perturb_vanished_variables(states: Float[AnyArray, "samples n"]) -> Float[AnyArray, "2 n"]:
    """Return the last state with its vanished variables just above 0, and just below 0."""
    signs = np.array([[1], [-1]], states.dtype)
    offsets = _PERTURBATION_SIZE * np.finfo(states.dtype).tiny * signs
    return get_namespace(states).where(find_vanished_variables(states), offsets, states[-1])


def assess_state_range(
    stepper: AbstractStepper,
    start: Float[AnyArray, " n"],
    orbit: OrbitState,
    windows: WindowResults,
    *,
    is_discontinuous: Bool[AnyArray, ""],
    jacobian_growth: Float[AnyArray, ""],
) -> StateRange:
    """Return whether and when the state underflowed or overflowed, in a run that ends at `orbit`.

    Args:
        is_discontinuous: Whether the Jacobian changes under `perturb_vanished_variables`.
        jacobian_growth: The Jacobian's norm at `orbit` over that at `start`.
    """
    xp = get_namespace(start, orbit, windows)
    has_failed = orbit.failure != 0
    end_state = orbit.point.state[: stepper.traits.variable_count]
    end_time = orbit.clock + orbit.elapsed * stepper.time_unit
    is_huge = xp.max(xp.abs(end_state)) > np.finfo(stepper.dtype).max ** _OVERFLOW_POWER
    has_overflowed = has_failed & is_huge & (jacobian_growth < _MAX_JACOBIAN_GROWTH)
    last_states = windows.states[np.array([-min(2, len(windows.states)), -1])]
    is_vanished = find_vanished_variables(last_states) & ~has_failed
    if xp is np and not is_vanished.any():
        return StateRange(
            is_vanished=is_vanished,
            is_trapped_at_zero=xp.asarray(False),
            has_underflowed=xp.asarray(False),
            has_left_range=has_overflowed,
            time_in_range=end_time,
        )

    is_tiny = xp.abs(windows.states) < get_underflow_threshold(stepper.dtype)
    is_trapped = _is_trapped_at_zero(xp, stepper, start, orbit, windows, is_vanished, is_tiny)
    has_underflowed = is_trapped
    if orbit.has_tiny_state is not None:
        has_reached_jump = orbit.has_tiny_state & xp.any(is_vanished) & is_discontinuous
        has_underflowed = is_trapped | has_reached_jump

    elapsed = xp.cumsum(windows.elapsed)
    times = end_time - (elapsed[-1] - elapsed) * stepper.time_unit
    is_in_range = xp.any(is_vanished & ~is_tiny, axis=1)
    last_time_in_range = xp.max(xp.where(is_in_range, times, times[0]))
    return StateRange(
        is_vanished=is_vanished,
        is_trapped_at_zero=is_trapped,
        has_underflowed=has_underflowed,
        has_left_range=has_underflowed | has_overflowed,
        time_in_range=xp.where(has_failed, end_time, last_time_in_range),
    )


def _is_trapped_at_zero(
    xp: ModuleType,
    stepper: AbstractStepper,
    start: Float[AnyArray, " n"],
    orbit: OrbitState,
    windows: WindowResults,
    is_vanished: Bool[AnyArray, " n"],
    is_tiny: Bool[AnyArray, "windows n"],
) -> Bool[AnyArray, ""]:
    """Return whether a tangent along an underflowed variable has grown exponentially since."""
    min_start = get_underflow_threshold(stepper.dtype) / np.finfo(stepper.dtype).eps
    has_underflowed = is_vanished & (xp.abs(start) > min_start)
    has_exponential = not stepper.hints.primitives.isdisjoint(_EXPONENTIAL_PRIMITIVES)
    if orbit.has_tiny_state is not None and not has_exponential:
        has_underflowed &= orbit.has_tiny_state  # Otherwise the function has clipped it to 0.
    is_after_underflow = xp.any(has_underflowed & is_tiny, axis=1)
    growth = xp.sum(xp.where(is_after_underflow[:, None], windows.growth, 0), axis=0)
    tangents = xp.abs(orbit.point.tangents * stepper.weights)[:, : stepper.traits.variable_count]
    components = xp.max(tangents * has_underflowed, axis=1)
    has_component = components > _MIN_TANGENT_FRACTION * xp.max(tangents, axis=1)
    return xp.any(has_component & (growth > MAX_NEUTRAL_GROWTH))
