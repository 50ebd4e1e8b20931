"""The records of the event loop."""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int, PyTree

from lyapjax.compiler.layout import Vector
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.steppers.events.root_search import RootBracket, Sample
from lyapjax.steppers.typing import StateAndTangents

type Sides = Bool[Array, "*guards"]
"""Whether each guard is above zero. The entries of switches are always false."""
type Modes = Float[Array, "*switches"]
"""The branch on which each discontinuity of the field is evaluated."""

UNKNOWN_SIDE = -1
UNKNOWN_MODE = 0.5
"""The values in the `EventState` of an orbit that has not taken a step."""


class EventState(NamedTuple):
    """The `stepper_state` of an event stepper. Checkpoints store it."""

    sides: PyTree[AnyArray]
    """1 for each guard above zero. Next to an event, rounding may give the guard the wrong sign."""
    event_counter: FloatScalar
    """A count that each subclass defines in `update_event_counter`."""
    bracket: RootBracket
    modes: PyTree[AnyArray] | None = None


class TriggeredEvent(NamedTuple):
    """The event at the end of a step. There is none if no entry of `triggered` is true."""

    sides: Sides
    """The sides before the event."""
    triggered: Bool[Array, "*guards"]
    is_at_root: Bool[Array, ""]
    """False if the guard has jumped over zero, so that the event's time has no derivative."""
    next_modes: Modes | None = None


class EventLoopState(NamedTuple):
    attempt_count: Int[Array, ""]
    event_count: Float[Array, ""]
    """The number of events of the user's guards since the start of the request."""
    remaining_time: Float[Array, ""]
    elapsed: Float[Array, ""]
    step_size: Float[Array, ""]
    """The size proposed for the next attempt, regardless of events."""
    y: StateAndTangents
    solver_state: PyTree[Array]
    slope: Vector
    """The vector field at `state`."""
    guard_sample: Sample
    sides: Sides
    event_counter: Float[Array, ""]
    bracket: RootBracket
    modes: Modes | None
    fault: Int[Array, ""]

    @property
    def state(self) -> Vector:
        state, _ = self.y
        return state
