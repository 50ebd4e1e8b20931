"""Stepping a flow through its events for a given time, and detecting chattering."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.pytree import pytree
from lyapjax.steppers.base import AdvanceRequest, AdvanceResult, PhasePoint, StepFault
from lyapjax.steppers.events.base import AbstractEventStepper
from lyapjax.steppers.events.loop import is_at_rest, make_phase_point, run_event_loop
from lyapjax.steppers.events.root_search import any_flag, get_overshoot_fraction
from lyapjax.steppers.events.state import EventLoopState, Sides, TriggeredEvent
from lyapjax.steppers.step_limit import LAYER_STEP_FRACTION
from lyapjax.steppers.traits import SystemTraits

_MAX_EXTRA_SIMULTANEOUS_EVENTS = 12
"""The number of events at almost the same time, beyond one per guard, that is not chattering."""
_STALLED_STEP_FRACTION = 1e-15
"""A step this much smaller than the time cannot advance it."""


@pytree
class HybridStepper(AbstractEventStepper):
    """Counts the flow's own time. Used directly, its only events are the field's switches.

    `event_counter` is the number of events since the last step of significant size.
    """

    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        request = self.limit_max_time(point, request, loops)
        end, tape = run_event_loop(self, point, request, np.inf, loops)
        elapsed = jnp.where(end.remaining_time > 0, end.elapsed, request.max_time)
        # The engine compares half steps with full ones at equal times. Next to an event, a layer
        # or a jump, only one may have passed it, so an elapsed time of zero cancels the comparison.
        is_ambiguous = end.event_counter > 0
        if self.features:
            next_size = loops.evaluate_fused(lambda: self._compute_next_step_size(request, end))
            is_ambiguous |= next_size < LAYER_STEP_FRACTION * elapsed
        elapsed = jnp.where(request.is_half_step & is_ambiguous, 0, elapsed)
        fault = jnp.where(self._is_chattering(end), np.int32(StepFault.CHATTERING), end.fault)
        is_step_negligible = end.step_size < _STALLED_STEP_FRACTION * jnp.abs(request.time)
        has_stalled = is_step_negligible & is_at_rest(end)
        return AdvanceResult(
            make_phase_point(self, end),
            elapsed,
            end.attempt_count,
            has_solver_failed=has_stalled,
            tape=tape,
            fault=fault,
        )

    def find_armed_guards(self, sides: Sides) -> Bool[Array, "*guards"]:
        return jnp.ones_like(sides)

    def update_event_counter(
        self, previous: EventLoopState, h: Float[Array, ""], triggered: Bool[Array, "*guards"]
    ) -> Float[Array, ""]:
        is_negligible = h < get_overshoot_fraction(self.dtype) * previous.step_size
        keeps_count = is_negligible | self._is_chattering(previous)
        return jnp.where(keeps_count, previous.event_counter, 0) + any_flag(triggered)

    def _cross_guard(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent, *, is_replay: bool
    ) -> Float[Array, " n"]:
        return self._cross_switch(t, x, event)

    def _compute_traits(self) -> SystemTraits:
        return super()._compute_traits()._replace(has_spikes=True, can_collapse=True)

    def _compute_next_step_size(
        self, request: AdvanceRequest, end: EventLoopState
    ) -> Float[Array, ""]:
        """Return the size of the step from `end`, if the request did not end there."""
        frozen, unbounded = self.with_modes(end.modes), end._replace(remaining_time=end.step_size)
        return frozen.clip_step_size(request, unbounded, frozen.find_step_limit(request, unbounded))

    def _is_chattering(self, current: EventLoopState) -> Bool[Array, ""]:
        return current.event_counter > _MAX_EXTRA_SIMULTANEOUS_EVENTS + np.prod(self.guards.shape)
