"""The loop that steps a flow from one zero of its guards to the next."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from lyapjax.compiler.layout import Vector, select_tree, sum_elements
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.typing import FloatScalar
from lyapjax.steppers.base import AdvanceRequest, PhasePoint, StepFault
from lyapjax.steppers.controller import TARGET_ERROR_RATIO, AbstractStepSizeController
from lyapjax.steppers.events.base import AbstractEventStepper
from lyapjax.steppers.events.root_search import (
    HermiteCubic,
    RootBracket,
    Sample,
    SearchResult,
    any_flag,
    get_overshoot_fraction,
    update_root_search,
)
from lyapjax.steppers.events.state import EventLoopState, EventState, Modes, Sides, TriggeredEvent
from lyapjax.steppers.methods.base import AbstractStepMethod
from lyapjax.steppers.step_limit import StepLimit
from lyapjax.steppers.tape import Tape, TapeEntry, TapeEvent
from lyapjax.steppers.typing import StateAndTangents

_EVENT_PROXIMITY = 100
"""In allowed overshoots. Within this time of a zero, the sign of a guard is not trusted."""
_MAX_INTERPOLATION_ERROR_RATIO = 100
_TIME_ROUNDING_ULPS = 16
_MIN_RESOLVED_STEP_ULPS = 1e3
"""A step that changes the time or the state by less is not checked for interpolation error."""
_REST_ULPS = 64
"""A state that moves by less in one step is at rest."""


class EventLoopResult(NamedTuple):
    state: EventLoopState
    tape: Tape | None


class _Trial(NamedTuple):
    """The end of a step that has not been accepted yet."""

    y: StateAndTangents
    solver_state: PyTree[Array]
    fault: Int[Array, ""]
    layer_step_size: Float[Array, ""]
    """Zero unless the step has crossed a thin layer as a discontinuity."""
    tape_size: Float[Array, ""]


class _Attempt(NamedTuple):
    state: EventLoopState
    event: TriggeredEvent
    tape_size: Float[Array, ""]
    """The size of the step, or zero if it was rejected."""


def run_event_loop(
    stepper: AbstractEventStepper,
    point: PhasePoint,
    request: AdvanceRequest,
    max_events: FloatScalar,
    loops: LoopContext,
) -> EventLoopResult:
    """Advance by `request.max_time` of the flow's own time, or by at most `max_events`."""
    loop = _EventLoop(stepper, stepper.make_controller(request), request, max_events, loops)
    start = loops.evaluate_fused(lambda: loop.init_state(point))
    return jax.lax.while_loop(
        loop.is_active, loop.run_iteration, EventLoopResult(start, request.tape)
    )


def make_phase_point(stepper: AbstractEventStepper, end: EventLoopState) -> PhasePoint:
    split = stepper.layout.split
    sides = split(end.sides.astype(stepper.dtype))
    modes = None if end.modes is None else split(end.modes)
    stepper_state = EventState(sides, end.event_counter, end.bracket, modes)
    return PhasePoint(*end.y, end.step_size, stepper_state)


def is_at_rest(current: EventLoopState) -> Bool[Array, ""]:
    """Return whether a step moves the state by no more than rounding error."""
    displacement = current.step_size * sum_elements(jnp.abs, current.slope)
    magnitude = sum_elements(jnp.abs, current.state)
    return displacement <= _REST_ULPS * jnp.finfo(magnitude.dtype).eps * magnitude


@dataclasses.dataclass(frozen=True, eq=False)
class _EventLoop:
    """The attempts that serve one request.

    It is separate from the loop of `AdaptiveStepper`, whose common path is a single branch that
    skips the controller. Here the root search may also reject a step, and choose the next size.
    """

    stepper: AbstractEventStepper
    controller: AbstractStepSizeController
    request: AdvanceRequest
    max_events: FloatScalar
    loops: LoopContext

    def init_state(self, point: PhasePoint) -> EventLoopState:
        stepper, request, t = self.stepper, self.request, self.request.time
        stored = point.stepper_state
        size = point.step_size if stepper.dt is None else stepper.dt
        size = jnp.where(request.is_half_step, size / 2, size)
        zero = jnp.zeros_like(request.max_time)
        stored_sides = stepper.layout.join(stored.sides)
        time_tolerance = _EVENT_PROXIMITY * get_overshoot_fraction(stepper.dtype) * size
        modes = None
        if stepper.discontinuities:
            previous = stepper.with_modes(stepper.layout.join(stored.modes))
            modes = previous.compute_initial_modes(t, point.state, time_tolerance)
        frozen = self._with_modes(modes)
        sides: Sides = np.zeros(stepper.guards.shape, bool)  # type: ignore[assignment]
        if stepper.guards.user_count:
            _, sample = frozen.stepper.sample_orbit(t, point.state, stored_sides > 0)
            sides = stepper.compute_initial_sides(
                stored_sides, sample, time_tolerance, stored.event_counter
            )
            sides &= ~stepper.guards.is_switch
        solver_state = frozen._make_method(sides).init(t, point.y)
        slope, guard_sample = frozen.stepper.sample_orbit(t, point.state, sides)
        return EventLoopState(
            attempt_count=jnp.int32(0),
            event_count=zero,
            remaining_time=request.max_time,
            elapsed=zero,
            step_size=size,
            y=point.y,
            solver_state=solver_state,
            slope=slope,
            guard_sample=guard_sample,
            sides=jnp.asarray(sides),
            event_counter=stored.event_counter,
            bracket=stored.bracket,
            modes=modes,
            fault=jnp.int32(StepFault.NONE),
        )

    def is_active(self, carry: EventLoopResult) -> Bool[Array, ""]:
        has_attempts = carry.state.attempt_count < self.request.max_steps
        return self.loops.any(has_attempts & self._is_unfinished(carry.state))

    def run_iteration(self, carry: EventLoopResult) -> EventLoopResult:
        loops, current, tape = self.loops, carry.state, carry.tape
        frozen = self._with_modes(current.modes)
        attempt = loops.evaluate_fused(lambda: frozen._attempt_step(current))
        if tape:
            extras = self.stepper.encode_tape_extras(attempt.event, current.modes)
            t = self.request.time + current.elapsed
            entry = TapeEntry(TapeEvent.STEP, t, attempt.tape_size, current.y, extras)
            tape = tape.write(entry, is_kept=loops.any(attempt.tape_size != 0))
        has_event = any_flag(attempt.event.triggered)

        def process_event() -> EventLoopState:
            processed = frozen._process_event(attempt.state, attempt.event)
            return (
                select_tree(has_event, processed, attempt.state) if loops.axis_name else processed
            )

        state = jax.lax.cond(
            loops.any(has_event), lambda: loops.evaluate_fused(process_event), lambda: attempt.state
        )
        return EventLoopResult(state, tape)

    def _is_unfinished(self, current: EventLoopState) -> Bool[Array, ""]:
        return (current.remaining_time > 0) & (current.event_count < self.max_events)

    def _with_modes(self, modes: Modes | None) -> Self:
        return dataclasses.replace(self, stepper=self.stepper.with_modes(modes))

    def _make_method(self, sides: Sides) -> AbstractStepMethod:
        field, is_adaptive = self.stepper.get_field(sides), self.stepper.dt is None
        return self.stepper.make_diffrax_method(field, self.loops, is_adaptive=is_adaptive)

    def _attempt_step(self, current: EventLoopState) -> _Attempt:
        """Try one step, which both the error control and the root search must accept."""
        stepper, request, controller = self.stepper, self.request, self.controller
        is_unfinished = self._is_unfinished(current)
        t, method = request.time + current.elapsed, self._make_method(current.sides)
        limit = stepper.find_step_limit(request, current)
        h = jnp.minimum(stepper.clip_step_size(request, current, limit), current.bracket.trial_size)
        step_index = request.get_step_index(current.attempt_count)
        result = method.step(t, h, current.y, current.solver_state, step_index)
        trial = _Trial(result.y, result.solver_state, current.fault, 0 * h, h)
        is_forced = jnp.bool_(False)
        if limit:
            trial, is_forced = self._cross_features(method, current, h, trial, limit)
            result = result._replace(y=trial.y)
        end_state, _ = trial.y
        slope, guard_sample = stepper.sample_orbit(t + h, end_state, current.sides)

        is_accurate = is_unfinished & ~result.has_failed
        if stepper.dt is None:
            ratio = controller.compute_error_ratio(current.state, result, h, limit)
            guard_ratio = self._compute_guard_error(t, h, current, end_state, slope, guard_sample)
            ratio = jnp.maximum(ratio, guard_ratio)
            is_forced &= ~result.has_failed
            ratio = jnp.where(is_forced, jnp.minimum(ratio, TARGET_ERROR_RATIO), ratio)
            inflated_ratio = controller.inflate_error_ratio(ratio, current.attempt_count)
            next_size = controller.adapt_step_size(h, current.step_size, ratio, inflated_ratio)
            is_accurate &= ratio <= 1
        else:  # The engine reports a step size of zero as a failure of the solver.
            next_size = jnp.where(result.has_failed, 0, current.step_size)

        search = self._search_root(t, h, current, guard_sample)
        is_accepted = is_accurate & search.is_accepted
        event = TriggeredEvent(current.sides, search.triggered & is_accepted, search.is_at_root)
        event = self._classify_switch(current, event, guard_sample)
        y, solver_state = trial.y, trial.solver_state
        if (projected := stepper.project_tangents(t + h, y)) is not None:
            y, solver_state = projected, method.init(t + h, projected)
        accepted = current._replace(
            remaining_time=current.remaining_time - h,
            elapsed=current.elapsed + h,
            y=y,
            solver_state=solver_state,
            slope=slope,
            guard_sample=guard_sample,
            sides=current.sides ^ search.flipped,
            event_counter=stepper.update_event_counter(current, h, event.triggered),
            fault=trial.fault,
        )
        selected = select_tree(is_accepted, accepted, current)
        attempt_count = current.attempt_count + is_unfinished
        # A step that only the root search has rejected leaves the proposed size unchanged.
        updates_size = is_accepted | (is_unfinished & ~is_accurate)
        state = selected._replace(
            attempt_count=attempt_count,
            step_size=jnp.where(updates_size, next_size, current.step_size),
            bracket=select_tree(is_accurate, search.bracket, RootBracket.make_inactive(h.dtype)),
        )
        return _Attempt(state, event, jnp.where(is_accepted, trial.tape_size, 0))

    def _cross_features(
        self,
        method: AbstractStepMethod,
        current: EventLoopState,
        h: Float[Array, ""],
        trial: _Trial,
        limit: StepLimit,
    ) -> tuple[_Trial, Bool[Array, ""]]:
        """Treat a jump in time or a thin layer within `trial` as `AdaptiveStepper` does.

        Return the step, and whether it must be accepted regardless of its error.
        """
        stepper, (end_state, _) = self.stepper, trial.y
        is_forced = limit.crosses_time & (stepper.norm(end_state) < np.inf)
        if not stepper.crosses_layers:
            return trial, is_forced
        is_crossing = limit.crosses_state & (h == jnp.minimum(limit.size, current.remaining_time))

        def cross_layer() -> _Trial:
            # Computing the limit again spares the branch all of its fields as operands.
            limit = stepper.find_step_limit(self.request, current)
            assert limit is not None
            # The field is that of the current sides and modes, whose own switch is not a layer.
            step = stepper.step_across_layer(stepper.get_field(current.sides), current, limit)
            solver_state = method.init(limit.time + step.size, step.y)
            fault = step.update_fault(current.fault)
            tape_size = step.update_tape_size(h)
            crossed = _Trial(step.y, solver_state, fault, step.size, tape_size)
            crossed = select_tree(step.is_jump, crossed, trial)._replace(tape_size=tape_size)
            return select_tree(is_crossing, crossed, trial)

        if self.loops.axis_name:
            selected = cross_layer()
        else:
            selected = jax.lax.cond(is_crossing, cross_layer, lambda: trial)
        return selected, is_forced | (selected.layer_step_size > 0)

    def _compute_guard_error(
        self,
        t: Float[Array, ""],
        h: Float[Array, ""],
        current: EventLoopState,
        end_state: Vector,
        end_slope: Vector,
        end_sample: Sample,
    ) -> Float[Array, ""] | int:
        """Return the error ratio of the guards' interpolant, lest a step span two zeros."""
        stepper, join = self.stepper, self.stepper.layout.join
        if stepper.guards.is_linear:
            return 0
        start = Sample(join(current.state), join(current.slope))
        orbit = HermiteCubic(start, Sample(join(end_state), join(end_slope)), h)
        midpoint = stepper.sample_guards(t + h / 2, *orbit.evaluate(0.5))
        ratio = HermiteCubic(current.guard_sample, end_sample, h).compute_error_ratio(midpoint)
        ratio = jnp.minimum(ratio, _MAX_INTERPOLATION_ERROR_RATIO)
        # No step is short enough for a discontinuous guard, so one at the rounding level passes.
        rounding = _MIN_RESOLVED_STEP_ULPS * jnp.finfo(stepper.dtype).eps
        if stepper.guards.reads_time:
            is_shortest = h <= rounding * jnp.abs(t)
        else:
            displacement = h * sum_elements(jnp.abs, end_slope)
            is_shortest = displacement <= rounding * sum_elements(jnp.abs, end_state)
        # From a state of exactly 0 at time 0, no step is short relative to either.
        is_shortest |= (sum_elements(jnp.abs, current.state) == 0) & (t == 0)
        return jnp.where(is_shortest | jnp.isnan(ratio), 0, ratio)

    def _search_root(
        self, t: Float[Array, ""], h: Float[Array, ""], current: EventLoopState, end_sample: Sample
    ) -> SearchResult:
        stepper, sides = self.stepper, current.sides
        cubic = HermiteCubic(current.guard_sample.orient(sides), end_sample.orient(sides), h)
        rounding_error: FloatScalar = 0
        if stepper.guards.reads_time:
            rounding_error = _TIME_ROUNDING_ULPS * jnp.finfo(stepper.dtype).eps * jnp.abs(t + h)
        is_armed = stepper.find_armed_guards(sides) | stepper.guards.is_switch
        return update_root_search(
            cubic, is_armed, current.bracket, current.step_size, rounding_error
        )

    def _classify_switch(
        self, current: EventLoopState, event: TriggeredEvent, end_sample: Sample
    ) -> TriggeredEvent:
        """Return `event`, with `is_at_root` corrected for the field's own discontinuities."""
        discontinuities, guards = self.stepper.discontinuities, self.stepper.guards
        if not discontinuities or current.modes is None:
            return event
        # An orbit that leaves a surface has not crossed it, so it gets no saltation matrix.
        is_on_surface = discontinuities.is_on_surface(current.modes)
        is_leaving = any_flag(is_on_surface & guards.get_switch_entries(event.triggered))
        is_at_root = event.is_at_root
        if not guards.reads_time:  # Such switches are continuous, but rounding can overshoot them.
            is_near = end_sample.value < current.step_size * end_sample.rate
            is_at_root |= any_flag(event.triggered & guards.is_switch & is_near)
        return event._replace(is_at_root=is_at_root & ~is_leaving)

    def _process_event(self, current: EventLoopState, event: TriggeredEvent) -> EventLoopState:
        """Apply `event` to `current`, which is the end of the step that triggered it."""
        stepper, guards = self.stepper, self.stepper.guards
        t = self.request.time + current.elapsed
        y, modes = stepper.apply_event(t, current.y, event, is_replay=False)
        if guards.user_count:
            event = event._replace(sides=current.sides, next_modes=modes)
            sides = stepper.compute_sides_after_event(t, current, event)
            is_switch = any_flag(event.triggered & guards.is_switch)
            sides = jnp.where(is_switch | guards.is_switch, current.sides, sides)
            current = current._replace(event_count=current.event_count + ~is_switch, sides=sides)
        frozen, (state, _) = self._with_modes(modes), y
        solver_state = frozen._make_method(current.sides).init(t, y)
        slope, guard_sample = frozen.stepper.sample_orbit(t, state, current.sides)
        return current._replace(
            y=y, solver_state=solver_state, slope=slope, guard_sample=guard_sample, modes=modes
        )
