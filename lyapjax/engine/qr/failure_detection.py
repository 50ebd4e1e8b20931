"""The failures that the QR loop detects at the end of each cycle."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.layout import Vector, reduce_elements, sum_elements
from lyapjax.core.status import Status
from lyapjax.core.typing import BoolScalar
from lyapjax.engine.qr.state import OrbitState
from lyapjax.steppers.base import AbstractStepper, AdvanceResult, StepFault

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_MIN_RELATIVE_STEP = 1e-15
"""The ratio of step size to time since the start below which an adaptive solver has stalled."""
_MIN_RELATIVE_SPIKE_STEP = 1e-30
"""The same ratio for an autonomous system with spikes, whose steps the clock need not resolve."""
_UNDERFLOW_MARGIN = 1e3
"""The smallest step size at time zero, as a multiple of the smallest normal float."""
_OVERFLOW_EXPONENT = 0.75
"""A float32 state is about to overflow if its 1-norm exceeds the largest float to this power."""


def detect_failure(
    stepper: AbstractStepper, orbit: OrbitState, result: AdvanceResult, loss_ratio: Float[Array, ""]
) -> Int[Array, ""]:
    """Return the `Status` code of the cycle from `orbit` to `result`, or zero if it succeeded.

    Where several failures apply, the one that is tested last takes precedence.
    """
    has_stalled = _has_solver_stalled(stepper, orbit, result, loss_ratio.dtype)
    code = jnp.where(loss_ratio == jnp.inf, Status.DIVERGED.code, 0)
    code = jnp.where(has_stalled, Status.SOLVER_FAILED.code, code)
    if result.fault is not None:
        for fault in StepFault:
            if fault is not StepFault.NONE:
                code = jnp.where(result.fault == fault, Status[fault.name].code, code)
    if stepper.forcing.samples:
        end_time = orbit.get_time(stepper) + result.elapsed * stepper.time_unit
        code = jnp.where(stepper.is_past_input(end_time), Status.INPUT_RAN_OUT.code, code)
    return code.astype(jnp.int32)


def update_tiny_state_flag(orbit: OrbitState, state: Vector) -> BoolScalar | None:
    """Return `orbit.has_tiny_state` after a cycle that ended at `state`."""
    if orbit.has_tiny_state is None:
        return None
    # The QR interval limits the contraction in one cycle, so no variable can skip this range.
    threshold = float(jnp.finfo(orbit.clock.dtype).tiny) ** 0.5
    is_tiny = jax.tree.map(lambda x: (jnp.abs(x) < threshold) & (x != 0), state)
    return orbit.has_tiny_state | reduce_elements(jnp.logical_or, jnp.any, is_tiny)


def _has_solver_stalled(
    stepper: AbstractStepper, orbit: OrbitState, result: AdvanceResult, dtype: np.dtype
) -> BoolScalar:
    """Return whether the solver reports a failure, or its step size has collapsed or is NaN."""
    if not stepper.traits.is_adaptive:
        return result.has_solver_failed
    limits, step_size = jnp.finfo(dtype), result.point.step_size
    allows_spikes = stepper.traits.has_spikes and stepper.equations.is_autonomous
    min_relative_step = _MIN_RELATIVE_SPIKE_STEP if allows_spikes else _MIN_RELATIVE_STEP
    time_since_start = orbit.clock + orbit.elapsed
    min_step_size = min_relative_step * time_since_start + _UNDERFLOW_MARGIN * limits.tiny
    has_stalled = result.has_solver_failed | ~(step_size >= min_step_size)
    if dtype == np.float32:
        # Near overflow, steps shrink only until rounding absorbs them, not to `min_step_size`.
        state_norm = sum_elements(jnp.abs, result.point.state)
        is_near_overflow = state_norm > float(limits.max) ** _OVERFLOW_EXPONENT
        is_step_absorbed = step_size < limits.eps / 8 * time_since_start
        has_stalled |= is_near_overflow & is_step_absorbed
    return has_stalled
