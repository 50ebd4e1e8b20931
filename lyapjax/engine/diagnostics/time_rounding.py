"""The sensitivity of the equations to the rounding of a large time or of an unwrapped angle."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.engine.diagnostics.angles import can_lose_phase
from lyapjax.engine.diagnostics.field_samples import FieldSamples, sample_field
from lyapjax.equations.phases import count_phase_cycles
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_RELATIVE_CHANGE_PER_CYCLE = 0.5
"""The typical relative change in the equations from a shift of their forcing, per cycle."""


def measure_time_rounding_error(
    stepper: AbstractStepper,
    times: Float[AnyArray, " points"],
    states: Float[AnyArray, "points n"],
    is_angle: Bool[AnyArray, " n"],
    table: Float[AnyArray, "5 points"],
    sample_count: int,
) -> Float[AnyArray, ""]:
    """Return the mean relative change in the equations when the time or the state moves by 1 ULP.

    Args:
        table: The result of `sample_field` for the preceding arguments.
        sample_count: The number of leading points that lie on the orbit. The others are passed
            only so that `sample_field` is not compiled for another shape.
    """
    traits, equations = stepper.traits, stepper.equations
    is_forced_flow = not (traits.is_discrete or traits.is_sampled or equations.is_autonomous)
    has_imprecise_phase = can_lose_phase(stepper)
    error = states.dtype.type(0)
    if not (is_forced_flow or has_imprecise_phase):
        return error
    xp = get_namespace(stepper, times, states)
    eps = np.finfo(states.dtype).eps

    def compute_change(time_ulps: int, state_ulps: int) -> Float[AnyArray, "5 points"]:
        time_factor, state_factor = 1 + eps * np.array([time_ulps, state_ulps], eps.dtype)
        perturbed = sample_field(stepper, times * time_factor, states * state_factor, is_angle)
        return xp.abs(xp.asarray(perturbed) - table)

    def compute_mean_change(time_ulps: int, state_ulps: int) -> FieldSamples:
        backward = compute_change(-time_ulps, -state_ulps)
        forward = compute_change(time_ulps, state_ulps)
        # The minimum ignores a sample next to a discontinuity, which changes on one side only.
        return FieldSamples(*xp.mean(xp.minimum(backward, forward)[:, :sample_count], axis=1))

    means = xp.mean(table[:, :sample_count], axis=1)
    scales = FieldSamples(*xp.where(means > 0, means, 1))
    if is_forced_flow:
        change = compute_mean_change(time_ulps=1, state_ulps=0)
        error = xp.maximum(change.speed / scales.speed, change.jacobian_norm / scales.jacobian_norm)
    if has_imprecise_phase:
        # The speed is not compared: near a fixed point, one rounding changes it entirely.
        change = compute_mean_change(time_ulps=0, state_ulps=1)
        error = xp.maximum(error, change.jacobian_projection / scales.jacobian_norm)
    if has_imprecise_phase and traits.is_discrete and equations.properties.reads_time:
        # A map's `t` is an exact integer, but its product with a frequency is rounded.
        first, last = (xp.zeros_like(times[0]), states[0]), (xp.max(xp.abs(times)), states[0])
        cycle_count = count_phase_cycles(equations, first, last, only_sinusoids=True)
        error = xp.maximum(error, _RELATIVE_CHANGE_PER_CYCLE * eps * xp.asarray(cycle_count))
    return error
