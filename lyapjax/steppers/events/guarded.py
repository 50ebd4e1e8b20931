"""Steppers for flows whose guards the user declares: switched fields and resets."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from lyapjax.core.pytree import pytree
from lyapjax.steppers.events.hybrid import HybridStepper
from lyapjax.steppers.events.root_search import any_flag, get_overshoot_fraction
from lyapjax.steppers.events.state import EventLoopState, Modes, Sides, TriggeredEvent
from lyapjax.steppers.methods.base import VectorField


@pytree
class _GuardedStepper(HybridStepper):
    """The equations have a part "flagged", whose argument is the state and a flag per guard."""

    def _evaluate_flagged(
        self, t: Float[Array, ""], x: Float[Array, " n"], flags: Bool[Array, "*guards"]
    ) -> Float[Array, " n"]:
        user_flags = flags.astype(x.dtype).reshape(-1)[: self.guards.user_count]
        return self.evaluate(t, jnp.concatenate([x, user_flags]), "flagged")

    def _advance_from_root(
        self, t: Float[Array, ""], lag: Float[Array, ""], x: Float[Array, " n"], sides: Sides | None
    ) -> Float[Array, " n"]:
        """Return the state at `t` from the state `x` at `t - lag`, by the midpoint rule."""
        field = self.get_field(sides)
        return x + lag * field(t - lag / 2, x + lag / 2 * field(t - lag, x))


@pytree
class SwitchStepper(_GuardedStepper):
    """The part "flagged" is the vector field, and the flags are the sides of the guards."""

    def get_field(self, sides: Sides | None) -> VectorField:
        assert sides is not None
        return lambda t, x: self._evaluate_flagged(t, x, sides)

    def _cross_guard(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent, *, is_replay: bool
    ) -> Float[Array, " n"]:
        lag, root = self._locate_root(t, x, event)
        return self._advance_from_root(t, lag, root, event.sides ^ event.triggered)


class _ResetCascade(NamedTuple):
    """The progress of simultaneous resets, each of which may move other guards above zero."""

    x: Float[Array, " n"]
    applied: Bool[Array, "*guards"]
    pending: Bool[Array, "*guards"]


@pytree
class ResetStepper(_GuardedStepper):
    """The part "flagged" is the reset map, and the flags mark the triggered guards."""

    def find_armed_guards(self, sides: Sides) -> Bool[Array, "*guards"]:
        return ~sides

    def compute_sides_after_event(
        self, t: Float[Array, ""], current: EventLoopState, event: TriggeredEvent
    ) -> Sides:
        lag, root = self._locate_root(t, self.layout.join(current.state), event)
        event_time, fraction = t - lag, get_overshoot_fraction(self.dtype)
        x, applied = self._apply_resets(event_time, root, event, is_replay=False)
        slope = self.with_modes(event.next_modes).evaluate(event_time, x)
        sample = self.sample_guards(event_time, x, slope)
        speed = jnp.abs(current.guard_sample.rate)
        # An impact leaves the state on its guard, so the guard's rate decides the side.
        is_on_guard = applied & (
            jnp.abs(sample.value) <= (fraction * current.step_size + lag) * speed
        )
        is_above = jnp.where(is_on_guard, sample.rate > fraction * speed, sample.value > 0)
        has_changed = applied | (sample.value != self.evaluate(event_time, root, "guard"))
        return jnp.where(has_changed, is_above, event.sides)

    def _cross_guard(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent, *, is_replay: bool
    ) -> Float[Array, " n"]:
        lag, root = self._locate_root(t, x, event)
        x, _ = self._apply_resets(t - lag, root, event, is_replay=is_replay)
        return self.with_modes(event.next_modes)._advance_from_root(t, lag, x, None)

    def _compute_modes_after_event(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent, *, is_replay: bool
    ) -> Modes:
        lag, root = self._locate_root(t, x, event)
        x, _ = self._apply_resets(t - lag, root, event, is_replay=is_replay)
        has_changed = self.evaluate(t - lag, x, "guard") != self.evaluate(t - lag, root, "guard")
        is_released = self.guards.get_switch_entries(has_changed)
        frozen = self.with_modes(self._update_modes(t - lag, x, is_released))
        # A reset that ends exactly on a switch takes the side to which the orbit then moves.
        return frozen._update_modes(t, frozen._advance_from_root(t, lag, x, None), is_released)

    def _apply_resets(
        self, t: Float[Array, ""], x: Float[Array, " n"], event: TriggeredEvent, *, is_replay: bool
    ) -> tuple[Float[Array, " n"], Bool[Array, "*guards"]]:
        """Return the state after a reset and all those that it triggers, and their guards."""
        if self.guards.is_scalar:
            return self._evaluate_flagged(t, x, event.triggered), event.triggered
        is_armed = ~(event.sides | self.guards.is_switch)

        def apply_pending(cascade: _ResetCascade) -> _ResetCascade:
            x = self._evaluate_flagged(t, cascade.x, cascade.pending)
            applied = cascade.applied | cascade.pending
            before, after = self.evaluate(t, cascade.x, "guard"), self.evaluate(t, x, "guard")
            return _ResetCascade(x, applied, (after > 0) & (after != before) & is_armed & ~applied)

        def has_pending(cascade: _ResetCascade) -> Bool[Array, ""]:
            return any_flag(cascade.pending)

        def apply_if_pending(_: Int[Array, ""], cascade: _ResetCascade) -> _ResetCascade:
            return jax.lax.cond(has_pending(cascade), apply_pending, lambda same: same, cascade)

        start = _ResetCascade(x, jnp.zeros_like(event.triggered), event.triggered)
        if is_replay:  # Reverse-mode differentiation needs a loop of fixed length.
            end = jax.lax.fori_loop(0, self.guards.user_count, apply_if_pending, start)
        else:
            end = jax.lax.while_loop(has_pending, apply_pending, start)
        return end.x, end.applied
