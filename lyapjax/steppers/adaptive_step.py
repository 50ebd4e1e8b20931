"""Stepping a flow under error control."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from lyapjax.compiler.layout import select_tree
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.pytree import pytree
from lyapjax.core.typing import FloatScalar
from lyapjax.steppers.adaptive_base import AbstractAdaptiveStepper
from lyapjax.steppers.base import AdvanceRequest, AdvanceResult, PhasePoint, StepFault
from lyapjax.steppers.controller import TARGET_ERROR_RATIO, AbstractStepSizeController
from lyapjax.steppers.fixed_step import FixedStepStepper
from lyapjax.steppers.methods.base import AbstractStepMethod, StepResult
from lyapjax.steppers.step_limit import StepLimit
from lyapjax.steppers.tape import Tape, TapeEntry, TapeEvent
from lyapjax.steppers.typing import StateAndTangents

_MAX_CROSSING_ERROR = 0.05
"""The allowed relative error of the tangents in the shortest step across a jump in time."""
_MAX_NARROW_STEP = 0.1
"""In typical steps. A shorter step limit marks a narrow feature."""
_MIN_COMPARABLE_STEP = 0.1
"""In mean steps of the request. A shorter last step marks an end that is next to a layer."""


class AdaptiveLoopState(NamedTuple):
    attempt_count: Int[Array, ""]
    remaining_time: Float[Array, ""]
    elapsed: Float[Array, ""]
    step_size: Float[Array, ""]
    """The size proposed for the next attempt."""
    y: StateAndTangents
    solver_state: PyTree[Array]
    fault: Int[Array, ""] | None = None
    """None, like `last_step_size`, unless the field may have layers."""
    last_step_size: Float[Array, ""] | None = None
    """The size of the last accepted step."""


class _Attempt(NamedTuple):
    state: AdaptiveLoopState
    tape_size: Float[Array, ""] | None
    """The size of the step, or zero if it was rejected. None if there is no tape."""


class _Carry(NamedTuple):
    state: AdaptiveLoopState
    tape: Tape | None


@pytree
class AdaptiveStepper(AbstractAdaptiveStepper):
    """Steps that hold the relative errors of the state and of the tangents to a tolerance."""

    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        request = self.limit_max_time(point, request, loops)
        method, controller = self._make_method(loops), self.make_controller(request)
        end, tape = _AdaptiveLoop(self, method, controller, request, loops).run(point)
        elapsed = jnp.where(end.remaining_time > 0, end.elapsed, request.max_time)
        if end.last_step_size is not None:
            # The engine compares half steps with full ones at equal times. Next to a layer, only
            # one of them may have passed it, so an elapsed time of zero cancels the comparison.
            size = jnp.minimum(end.step_size, end.last_step_size)
            is_near_layer = size * end.attempt_count < _MIN_COMPARABLE_STEP * elapsed
            elapsed = jnp.where(request.is_half_step & is_near_layer, 0, elapsed)
        return AdvanceResult(
            PhasePoint(*end.y, end.step_size),
            elapsed,
            end.attempt_count,
            tape=tape,
            fault=end.fault,
            growth=self._get_growth(end.solver_state),
        )

    def make_fixed_stepper(self, size: FloatScalar) -> FixedStepStepper | None:
        if not self.is_automatic:
            return None
        dtype = self.solver_settings.dtype
        return FixedStepStepper(
            equations=self.equations,
            layout=self.layout,
            time_unit=dtype.type(size),
            weights=self.weights,
            solver_settings=dtype.type(0),
            solver=self.solver,
            periods=self.periods,
        )

    def _make_method(self, loops: LoopContext) -> AbstractStepMethod:
        return self.make_diffrax_method(self.evaluate, loops, is_adaptive=True)

    def _get_growth(self, solver_state: PyTree[Array]) -> Float[Array, " k"] | None:
        """Return `AdvanceResult.growth`, if the method accumulates it in its `solver_state`."""
        return None


@dataclasses.dataclass(frozen=True, eq=False)
class _AdaptiveLoop:
    """The attempts that serve one request."""

    stepper: AbstractAdaptiveStepper
    method: AbstractStepMethod
    controller: AbstractStepSizeController
    request: AdvanceRequest
    loops: LoopContext

    def run(self, point: PhasePoint) -> _Carry:
        request, features = self.request, self.stepper.features
        size = jnp.where(request.is_half_step, point.step_size / 2, point.step_size)
        zero = jnp.zeros_like(request.max_time)
        solver_state = self.loops.evaluate_fused(lambda: self.method.init(request.time, point.y))
        start = AdaptiveLoopState(jnp.int32(0), request.max_time, zero, size, point.y, solver_state)
        if features or features.has_unlocated_switch:
            start = start._replace(fault=jnp.int32(StepFault.NONE), last_step_size=size)
        return jax.lax.while_loop(self._is_active, self._run_iteration, _Carry(start, request.tape))

    def _is_active(self, carry: _Carry) -> Bool[Array, ""]:
        has_attempts = carry.state.attempt_count < self.request.max_steps
        return self.loops.any(has_attempts & (carry.state.remaining_time > 0))

    def _run_iteration(self, carry: _Carry) -> _Carry:
        stepper, request, loops = self.stepper, self.request, self.loops
        current, tape = carry.state, carry.tape
        # In one kernel with the step, XLA would compute the limit again for each of its uses.
        limit = loops.evaluate_fused(lambda: stepper.find_step_limit(request, current))
        attempt = loops.evaluate_fused(lambda: self._attempt_step(current, limit))
        if limit and stepper.crosses_layers:
            attempt = jax.lax.cond(
                loops.any(limit.crosses_state),
                lambda: loops.evaluate_fused(lambda: self._cross_layer(current, attempt, limit)),
                lambda: attempt,
            )
        if tape and attempt.tape_size is not None:
            t = request.time + current.elapsed
            entry = TapeEntry(TapeEvent.STEP, t, attempt.tape_size, current.y)
            tape = tape.write(entry, is_kept=loops.any(attempt.tape_size != 0))
        return _Carry(attempt.state, tape)

    def _attempt_step(self, current: AdaptiveLoopState, limit: StepLimit | None) -> _Attempt:
        request, controller = self.request, self.controller
        h = self.stepper.clip_step_size(request, current, limit)
        t = request.time + current.elapsed
        step_index = request.get_step_index(current.attempt_count)
        result = self.method.step(t, h, current.y, current.solver_state, step_index)
        state, _ = current.y
        error_ratio = controller.compute_error_ratio(state, result, h, limit)
        fault = current.fault
        if limit:
            error_ratio, fault = self._accept_time_jump(current, result, error_ratio, limit)
        inflated_ratio = controller.inflate_error_ratio(error_ratio, current.attempt_count)
        accepted = AdaptiveLoopState(
            attempt_count=current.attempt_count + (current.remaining_time > 0),
            remaining_time=current.remaining_time - h,
            elapsed=current.elapsed + h,
            step_size=current.step_size,
            y=result.y,
            solver_state=result.solver_state,
            fault=fault,
            last_step_size=None if current.last_step_size is None else h,
        )

        def adapt_step_size() -> AdaptiveLoopState:
            size = controller.adapt_step_size(h, current.step_size, error_ratio, inflated_ratio)
            selected = select_tree(error_ratio <= 1, accepted, current)
            return selected._replace(attempt_count=accepted.attempt_count, step_size=size)

        tape_size = jnp.where(error_ratio <= 1, h, 0) if request.tape else None
        if self.loops.axis_name:
            return _Attempt(adapt_step_size(), tape_size)
        # Most steps keep their size. With a branch, the CPU starts the next step speculatively,
        # before the error ratio is known.
        keeps_size = controller.can_keep_step_size(error_ratio, inflated_ratio)
        return _Attempt(jax.lax.cond(keeps_size, lambda: accepted, adapt_step_size), tape_size)

    def _accept_time_jump(
        self,
        current: AdaptiveLoopState,
        result: StepResult,
        error_ratio: Float[Array, ""],
        limit: StepLimit,
    ) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """Return the error ratio and the fault, given that a step across a jump in time must pass.

        No shorter step can locate such a jump more precisely than the floating-point time does.
        """
        assert current.fault is not None
        norm, (end_state, _) = self.stepper.norm, result.y
        is_forced = limit.crosses_time & ~result.has_failed & (norm(end_state) < np.inf)
        error_ratio = jnp.where(
            is_forced, jnp.minimum(error_ratio, TARGET_ERROR_RATIO), error_ratio
        )
        is_clock_coarse = is_forced & (norm.compute_tangent_error(result) > _MAX_CROSSING_ERROR)
        # Away from a narrow feature, a phase may legitimately be stationary at a turning point.
        is_narrow = limit.size < _MAX_NARROW_STEP * limit.typical_step
        is_clock_coarse |= is_narrow & (current.step_size < limit.phase_resolution)
        fault = jnp.where(is_clock_coarse, np.int32(StepFault.CLOCK_TOO_COARSE), current.fault)
        return error_ratio, fault

    def _cross_layer(
        self, current: AdaptiveLoopState, attempt: _Attempt, limit: StepLimit
    ) -> _Attempt:
        """Replace `attempt` by a step with a saltation matrix, if the field jumps within it."""
        assert current.fault is not None
        step = self.stepper.step_across_layer(self.stepper.evaluate, current, limit)
        crossed = current._replace(
            attempt_count=attempt.state.attempt_count,
            remaining_time=current.remaining_time - step.size,
            elapsed=current.elapsed + step.size,
            y=step.y,
            last_step_size=step.size,
            solver_state=self.method.init(limit.time + step.size, step.y),
            fault=step.update_fault(current.fault),
        )
        tape_size = None if attempt.tape_size is None else step.update_tape_size(attempt.tape_size)
        return _Attempt(select_tree(step.is_jump, crossed, attempt.state), tape_size)
