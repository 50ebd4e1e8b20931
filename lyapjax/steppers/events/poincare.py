"""Stepping a flow from one crossing of a surface to the next."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lyapjax.compiler.layout import Vector, find_max_element, select_tree, sum_elements
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.pytree import pytree, static
from lyapjax.steppers.accuracy import ToleranceControl
from lyapjax.steppers.base import AdvanceRequest, AdvanceResult, PhasePoint, StepFault
from lyapjax.steppers.events.base import AbstractEventStepper
from lyapjax.steppers.events.loop import is_at_rest, make_phase_point, run_event_loop
from lyapjax.steppers.events.root_search import Sample, any_flag
from lyapjax.steppers.events.state import EventLoopState, Sides, TriggeredEvent
from lyapjax.steppers.tape import TapeEntry
from lyapjax.steppers.traits import SystemTraits
from lyapjax.steppers.typing import StateAndTangents

_MAX_STEPS_PER_CROSSING = 2**20
_MIN_STEPS_BEFORE_REST = 100
"""In fewer steps, the step size may not have grown enough to tell whether the state moves."""
_BIAS_FACTOR = 10
"""The assumed error of an exponent in units of the tolerance, since no monitor measures it."""


@pytree
class PoincareStepper(AbstractEventStepper):
    """One time unit is one crossing. Between two crossings, the time is a half-integer.

    `event_counter` is the number of steps since the last crossing.
    """

    direction: int = static(kw_only=True)
    """The sign of the guard's rate at a crossing that counts, or 0 for both signs."""

    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        def get_fractional_time(event_counter: Float[Array, ""]) -> Float[Array, ""]:
            return jnp.where(event_counter > 0, 0.5, 0).astype(self.dtype)

        start_fraction = get_fractional_time(point.stepper_state.event_counter)
        flow_request = request._replace(
            max_time=jnp.where(request.max_time > 0, np.inf, 0).astype(self.dtype),
            # The step limits would mistake the number of crossings for the flow's time.
            time=jnp.zeros_like(request.time),
        )
        max_events = request.max_time + start_fraction
        end, tape = run_event_loop(self, point, flow_request, max_events, loops)
        # At an equilibrium, any crossing would be rounding error.
        is_resting = is_at_rest(end) & (request.total_step_count > _MIN_STEPS_BEFORE_REST)
        has_no_crossing = is_resting | (end.event_counter > _MAX_STEPS_PER_CROSSING)
        fault = jnp.where(has_no_crossing, np.int32(StepFault.NO_CROSSING), end.fault)
        elapsed = end.event_count + get_fractional_time(end.event_counter) - start_fraction
        end_point = make_phase_point(self, end)
        return AdvanceResult(end_point, elapsed, end.attempt_count, tape=tape, fault=fault)

    def replay_step(self, entry: TapeEntry, loops: LoopContext) -> StateAndTangents:
        # The step of an idle lane must not project its tangents.
        return select_tree(entry.step_size != 0, super().replay_step(entry, loops), entry.y)

    @property
    def accuracy(self) -> ToleranceControl:
        bias_factor = _BIAS_FACTOR if self.dt is None else 0
        return ToleranceControl(self.solver_settings, self.is_automatic, bias_factor)

    def find_armed_guards(self, sides: Sides) -> Bool[Array, "*guards"]:
        return (sides == (self.direction < 0)) | (self.direction == 0)

    def update_event_counter(
        self, previous: EventLoopState, h: Float[Array, ""], triggered: Bool[Array, "*guards"]
    ) -> Float[Array, ""]:
        has_crossed = any_flag(triggered & ~self.guards.is_switch)
        return jnp.where(has_crossed, 0, previous.event_counter + 1)

    def compute_initial_sides(
        self,
        stored_sides: Float[Array, "*guards"],
        guard_sample: Sample,
        time_tolerance: Float[Array, ""],
        event_counter: Float[Array, ""],
    ) -> Sides:
        """A state on the surface is on the side towards which it moves."""
        is_between_crossings = event_counter > 0
        return jnp.where(
            is_between_crossings,
            stored_sides > 0,
            guard_sample.value + time_tolerance * guard_sample.rate > 0,
        )

    def project_tangents(self, t: Float[Array, ""], y: StateAndTangents) -> StateAndTangents | None:
        """Remove each tangent's component along the flow, whose rounding would hide the rest."""
        if not self.layout.tangent_count:
            return None
        layout, tiny = self.layout, jnp.finfo(self.dtype).tiny
        state, tangents = y
        weights = layout.split(self.weights)
        slope = layout.split(self.evaluate(t, layout.join(state)))
        speed = find_max_element(jax.tree.map(lambda f, w: jnp.abs(f) * w, slope, weights)) + tiny
        direction = jax.tree.map(lambda f: f / speed, slope)

        def dot_with_direction(vector: Vector) -> Float[Array, ""]:
            return sum_elements(lambda v, f, w: (v * w) * (f * w), vector, direction, weights)

        def project(tangent: Vector) -> Vector:
            coefficient = dot_with_direction(tangent) / (dot_with_direction(direction) + tiny)
            return jax.tree.map(lambda v, f: v - coefficient * f, tangent, direction)

        return state, layout.map_tangents(project, tangents)

    def _cross_guard(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent, *, is_replay: bool
    ) -> Float[Array, " n"]:
        _, root = self._locate_root(t, x, event)
        return root

    def _compute_traits(self) -> SystemTraits:
        traits = super()._compute_traits()
        return traits._replace(
            dimension=self.layout.state_size - 1,
            is_sampled=True,
            has_neutral_direction=False,
            is_monitored=False,
        )
