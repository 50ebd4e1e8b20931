"""The loop over a known number of steps, for maps and for all equations with a fixed step size."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from lyapjax.steppers.tape import Tape, TapeEntry


class _Carry[State](NamedTuple):
    tape: Tape | None
    step_index: Int[Array, ""]
    state: State


def run_fixed_steps[State](
    take_step: Callable[[Int[Array, ""], State], State],
    make_tape_entry: Callable[[Int[Array, ""], State], TapeEntry],
    state: State,
    step_count: Int[Array, ""],
    tape: Tape | None,
) -> tuple[State, Tape | None]:
    """Apply `state = take_step(index, state)` for each index below `step_count`.

    If there is a `tape`, `make_tape_entry(index, state)` is appended to it before each step.
    The lanes of a batch must share `step_count`, so that the loop needs no masks. `take_step` has
    to make the surplus steps of a lane harmless, for example by giving them a size of zero.
    """

    def run_iteration(carry: _Carry[State]) -> _Carry[State]:
        tape = carry.tape and carry.tape.write(make_tape_entry(carry.step_index, carry.state))
        return _Carry(tape, carry.step_index + 1, take_step(carry.step_index, carry.state))

    end = jax.lax.while_loop(
        lambda carry: carry.step_index < step_count,
        run_iteration,
        _Carry(tape, jnp.int32(0), state),
    )
    return end.state, end.tape
