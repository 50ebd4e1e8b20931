"""The events of a flow, and their effect on the state and the tangents.

An event is a map of the point just past the zero of a guard: back along the flow to the guard,
through the event itself, and forwards again. Its Jacobian is therefore the saltation matrix. Both
displacements are of order 2, so that the derivatives of exponents are correct too.

The guards are those of the part "guard", followed by those of the field's own discontinuities. An
event of the second type is a *switch*: it changes the modes in which the field is frozen.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PyTree

from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.layout import ScalarLayout, Vector, select_tree, sum_elements
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.core.pytree import pytree, static
from lyapjax.core.typing import AnyArray
from lyapjax.equations.discontinuities.frozen_field import Discontinuities
from lyapjax.equations.features.groups import FeatureKind, Features
from lyapjax.steppers.adaptive_base import AbstractAdaptiveStepper
from lyapjax.steppers.base import PhasePoint
from lyapjax.steppers.events.guard_set import GuardSet
from lyapjax.steppers.events.root_search import RootBracket, Sample, any_flag
from lyapjax.steppers.events.state import (
    UNKNOWN_MODE,
    UNKNOWN_SIDE,
    EventLoopState,
    EventState,
    Modes,
    Sides,
    TriggeredEvent,
)
from lyapjax.steppers.methods.base import VectorField
from lyapjax.steppers.tape import TapeEntry
from lyapjax.steppers.traits import SystemTraits
from lyapjax.steppers.typing import StateAndTangents

_LOCATED_KINDS = FeatureKind.JUMP, FeatureKind.KINK, FeatureKind.WRAP
_PARALLEL_RTOL_FACTOR = 4
"""Normals that agree to this multiple of sqrt(eps) belong to the same surface."""


@pytree
class AbstractEventStepper(AbstractAdaptiveStepper):
    """Steps that end at each event. A subclass defines the events and calls `run_event_loop`."""

    dt: Float[AnyArray, ""] | None
    """The size of a step without an event, or None for error control."""
    discontinuities: Discontinuities | None = static(default=None, kw_only=True)
    modes: Modes | None = dataclasses.field(default=None, kw_only=True)
    """The branches that `evaluate` uses. Only `with_modes` sets them, within a step."""

    # The definition of the events

    @abc.abstractmethod
    def find_armed_guards(self, sides: Sides) -> Bool[Array, "*guards"]:
        """Return for each guard whether leaving its current side is an event."""

    @abc.abstractmethod
    def update_event_counter(
        self, previous: EventLoopState, h: Float[Array, ""], triggered: Bool[Array, "*guards"]
    ) -> Float[Array, ""]:
        """Return `event_counter` after a step of size `h`."""

    @abc.abstractmethod
    def _cross_guard(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent, *, is_replay: bool
    ) -> Float[Array, " n"]:
        """Return the state after the event of a user's guard, which the step to `x` has passed."""

    def get_field(self, sides: Sides | None) -> VectorField:
        """Return the vector field that applies while the guards are on these `sides`."""
        return self.evaluate

    def project_tangents(self, t: Float[Array, ""], y: StateAndTangents) -> StateAndTangents | None:
        """Return a replacement for `y` at the end of every step, or None to keep it."""
        return None

    def compute_initial_sides(
        self,
        stored_sides: Float[Array, "*guards"],
        guard_sample: Sample,
        time_tolerance: Float[Array, ""],
        event_counter: Float[Array, ""],
    ) -> Sides:
        """Return the sides at the start of a request.

        The engine may have replaced the state, so `stored_sides` apply only within
        `time_tolerance` of a zero, and to guards that do not depend on the state.
        """
        is_clear = jnp.abs(guard_sample.value) > time_tolerance * jnp.abs(guard_sample.rate)
        _, reads_state, *_ = self.equations.parts["guard"].program.reads
        is_clear &= reads_state
        is_recomputed = is_clear | (stored_sides == UNKNOWN_SIDE)
        return jnp.where(is_recomputed, guard_sample.value > 0, stored_sides > 0)

    def compute_sides_after_event(
        self, t: Float[Array, ""], current: EventLoopState, event: TriggeredEvent
    ) -> Sides:
        return event.sides ^ event.triggered

    def _compute_modes_after_event(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent, *, is_replay: bool
    ) -> Modes | None:
        """Return the modes after an event that is not a switch."""
        return self.modes

    # The stepper interface

    def init(
        self, start: Float[AnyArray, " n"], t0: ArrayLike, tangents: Float[AnyArray, "k n"]
    ) -> PhasePoint:
        dtype, modes = start.dtype, None
        if self.discontinuities:
            modes = np.full(self.discontinuities.shape, UNKNOWN_MODE, dtype)
        stepper_state = EventState(
            sides=np.full(self.guards.shape, UNKNOWN_SIDE, dtype),
            event_counter=dtype.type(0),
            bracket=RootBracket.make_inactive(dtype),
            modes=modes,
        )
        return super().init(start, t0, tangents)._replace(stepper_state=stepper_state)

    def evaluate(self, t: ArrayLike, x: Float[Array, " n"], part: str | None = None) -> Array:
        """With `modes`, freeze the field's branches, and append the switches to the guards."""
        if not self.discontinuities or self.modes is None or part not in (None, "guard"):
            return super().evaluate(t, x, part)
        arguments = self.equations, cast(Array, t), x, self.modes
        scalarize = isinstance(self.layout, ScalarLayout)
        if part is None:
            return self.discontinuities.compute_field(*arguments, scalarize=scalarize)
        switches = self.discontinuities.compute_guards(*arguments, scalarize=scalarize)
        if not self.guards.user_count:
            return switches
        return jnp.append(super().evaluate(t, x, part), switches)

    def get_tape_extras(self, point: PhasePoint) -> PyTree[Array]:
        return point.stepper_state.sides, point.stepper_state.modes

    @staticmethod
    def encode_tape_extras(event: TriggeredEvent, modes: Modes | None) -> PyTree[Array]:
        """Return the sides, the modes, and 0, 1 or 2 for each guard: 2 is an event at a root."""
        return event.sides, modes, event.triggered * (1 + event.is_at_root)

    def replay_step(self, entry: TapeEntry, loops: LoopContext) -> StateAndTangents:
        count, shape = self.guards.size, self.guards.shape
        sides, codes = entry.extras[:count].reshape(shape), entry.extras[-count:].reshape(shape)
        frozen = self
        if self.discontinuities:
            frozen = self.with_modes(entry.extras[count:-count].reshape(self.discontinuities.shape))
        event = TriggeredEvent(sides > 0, codes > 0, any_flag(codes > 1))
        t0, h = cast(Array, entry.time), cast(Array, entry.step_size)
        t = t0 + h
        method = frozen.make_diffrax_method(frozen.get_field(event.sides), loops, is_adaptive=False)
        y = method.step(t0, h, entry.y, method.init(t0, entry.y)).y
        y = frozen.project_tangents(t, y) or y

        def apply_event() -> StateAndTangents:
            end_y, _ = frozen.apply_event(t, y, event, is_replay=True)
            return end_y

        return jax.lax.cond(any_flag(event.triggered), apply_event, lambda: y)

    @property
    def is_linear(self) -> bool:
        return False

    def _compute_traits(self) -> SystemTraits:
        traits = super()._compute_traits()
        return traits._replace(follows_divergence=False, locates_jumps=bool(self.discontinuities))

    def _compute_hints(self, evaluation_count: int = 1) -> CompilationHints:
        hints, guards = super()._compute_hints(evaluation_count), self.guards
        return hints._replace(
            is_scalarizable=hints.is_scalarizable and guards.is_scalar,
            primitives=hints.primitives | (set() if guards.is_scalar else {"reduce_or"}),
            cost=hints.cost + 60 + 10 * guards.size,
            tape_extra_count=3 * guards.size - guards.user_count,
        )

    def _select_features(self) -> Features:
        """Omit the jumps and kinks in the state, which are either events or harmless."""
        features = super()._select_features()
        if any(group.kind is FeatureKind.PHASE for group in features.jaxprs):
            return features  # The guards' interpolant misses a narrow interval at a sine's peak.
        return features.select_groups(
            group
            for group in features.jaxprs
            if not (group.reads_state and group.kind in _LOCATED_KINDS)
        )

    # Guards and modes

    @functools.cached_property
    def guards(self) -> GuardSet:
        guard = self.equations.parts.get("guard")
        return GuardSet(guard.program if guard else None, self.discontinuities)

    def with_modes(self, modes: Modes | None) -> Self:
        return self if modes is None else dataclasses.replace(self, modes=modes)

    def sample_guards(
        self, t: Float[Array, ""], x: Float[Array, " n"], slope: Float[Array, " n"]
    ) -> Sample:
        """Return the guards at (`t`, `x`), and their derivatives in the direction (1, `slope`)."""
        compute_guards = functools.partial(self.evaluate, part="guard")
        return Sample(*jax.jvp(compute_guards, (t, x), (jnp.ones_like(t), slope)))

    def sample_orbit(
        self, t: Float[Array, ""], state: Vector, sides: Sides | None
    ) -> tuple[Vector, Sample]:
        """Return the vector field at `state`, and the guards with their rates along it."""
        slope = self.get_field(sides)(t, self.layout.join(state))
        return self.layout.split(slope), self.sample_guards(t, self.layout.join(state), slope)

    def compute_initial_modes(
        self, t: Float[Array, ""], state: Vector, time_tolerance: Float[Array, ""]
    ) -> Modes:
        """Return the modes at `state`, but keep `modes` within `time_tolerance` of a switch."""
        _, sample = self.sample_orbit(t, state, None)
        is_clear = jnp.abs(sample.value) > time_tolerance * jnp.abs(sample.rate)
        is_released = self.guards.get_switch_entries(is_clear) | (self.modes == UNKNOWN_MODE)
        return self._update_modes(t, self.layout.join(state), is_released)

    def _update_modes(
        self, t: Float[Array, ""], x: Float[Array, " n"], is_released: Bool[Array, "*switches"]
    ) -> Modes:
        """Return `modes`, with the released entries recomputed at (`t`, `x`)."""
        assert self.discontinuities
        assert self.modes is not None
        scalarize = isinstance(self.layout, ScalarLayout)
        return self.discontinuities.update_modes(
            self.equations, t, x, self.modes, is_released, scalarize=scalarize
        )

    # Saltation

    def apply_event(
        self, t: Float[Array, ""], y: StateAndTangents, event: TriggeredEvent, *, is_replay: bool
    ) -> tuple[StateAndTangents, Modes | None]:
        """Return `y` and the modes after an event of either type."""
        state, tangents = y
        x = self.layout.join(state)
        is_switch = any_flag(event.triggered & self.guards.is_switch)
        if self.discontinuities:
            modes: Modes | None = self._update_modes(t, x, self._find_coincident(t, x, event))
            if self.guards.user_count:
                guard_modes = self._compute_modes_after_event(t, x, event, is_replay=is_replay)
                modes = select_tree(is_switch, modes, guard_modes)
            event = event._replace(next_modes=modes)

        def cross_surface(x: Float[Array, " n"]) -> Float[Array, " n"]:
            if not self.guards.user_count:
                return self._cross_switch(t, x, event)
            end = self._cross_guard(t, x, event, is_replay=is_replay)
            if self.discontinuities:
                return jnp.where(is_switch, self._cross_switch(t, x, event), end)
            return end

        return self.layout.apply_jvp(cross_surface, state, tangents), event.next_modes

    def _locate_root(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent
    ) -> tuple[Float[Array, ""], Float[Array, " n"]]:
        """Return the time since the triggered guard was zero, and the state at that time.

        The time comes from two Newton iterations, and the state from the midpoint rule.
        """

        def select_triggered(values: Float[Array, "*guards"]) -> Float[Array, ""]:
            return sum_elements(
                lambda value: jnp.where(event.triggered & event.is_at_root, value, 0), values
            )

        field = self.get_field(event.sides)
        slope = field(t, x)
        value, rate = map(select_triggered, self.sample_guards(t, x, slope))
        rate = jnp.where(rate == 0, 1, rate)
        lag = value / rate
        slope = field(t - lag / 2, x - lag / 2 * slope)
        lag += select_triggered(self.evaluate(t - lag, x - lag * slope, "guard")) / rate
        return lag, x - lag * slope

    def _cross_switch(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent
    ) -> Float[Array, " n"]:
        """Return the state at `t` if the field had switched on the guard that `x` has passed."""
        lag, root = self._locate_root(t, x, event)
        field = self.with_modes(event.next_modes).evaluate
        # The midpoint is predicted from `x`, since a field such as v / abs(v) is NaN at `root`.
        return root + lag * field(t - lag / 2, root + lag / 2 * field(t, x))

    def _find_coincident(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent
    ) -> Bool[Array, "*switches"]:
        """Return the triggered switch, and those that were crossed on the same surface.

        These must change together, because the field between them is not one of the user's: for
        example, `(x > 0) * a + (x <= 0) * b` is then 0. Other surfaces trigger separate events.
        """
        if self.guards.is_scalar:
            return event.triggered
        sample = self.sample_guards(t, x, self.evaluate(t, x))
        factors = hash_to_uniform(jnp.arange(1, x.size + 1, dtype=np.uint32), x.dtype)
        direction = factors * (jnp.abs(x) + jnp.finfo(x.dtype).tiny ** 0.25)
        # The change of each crossing time under a generic displacement identifies the normal.
        _, change = jax.jvp(lambda x: self.evaluate(t, x, "guard"), (x,), (direction,))
        shift = change / sample.rate
        triggered_shift = jnp.sum(jnp.where(event.triggered, shift, 0))
        rtol = _PARALLEL_RTOL_FACTOR * np.sqrt(np.finfo(x.dtype).eps)
        tolerance = rtol * jnp.abs(triggered_shift)
        is_parallel = jnp.abs(shift - triggered_shift) <= tolerance
        return self.guards.get_switch_entries(event.triggered | ((sample.value > 0) & is_parallel))
