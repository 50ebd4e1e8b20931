"""The loop over windows, compiled in chunks.

A *chunk* is one compiled call with a limited step budget. Between two chunks, the host can report
progress, handle Ctrl-C and write a checkpoint.

Two other loops also advance through windows, and share `finish_window` with this one. They are
separate because they compile to different programs. `execution.traced` never pauses, so it is a
`lax.scan` of static length that can return intermediate orbits. `autodiff.replay` pauses when its
tape is full, so it is a single loop over cycles.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from lyapjax.compiler.fusion import run_as_kernel
from lyapjax.compiler.layout import select_tree
from lyapjax.core.typing import AnyArray, BoolScalar, IntScalar
from lyapjax.engine.qr.cycle import QRLoop, WindowProgress, add_compensated
from lyapjax.engine.qr.state import Amplification, OrbitState, encode_window_row, run_in_layout
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

MAX_WINDOW_COUNT = 2**14
"""The most windows in a schedule. XLA does not fuse the loop if `window_lengths` is much larger."""

read_row = functools.partial(
    jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
)
write_row = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)


class WindowSchedule(NamedTuple):
    """The windows through which an orbit is to advance."""

    window_lengths: Float[AnyArray, " windows"]
    """The length of each window, in time units."""
    window_count: IntScalar
    """The number of windows to run. Any further entries of the arrays are padding."""
    max_steps: IntScalar
    """The step count at which a window ends early."""
    override_states: Float[AnyArray, "windows n"] | None = None
    """The states that replace the orbit's own at the end of each window, if any."""


class ChunkState(NamedTuple):
    """The progress of an orbit through a `WindowSchedule`."""

    orbit: OrbitState
    table: Float[AnyArray, "windows width"]
    """One row from `encode_window_row` per window. The first `completed_count` rows are valid."""
    completed_count: Int[AnyArray, ""]


class _ChunkCarry(NamedTuple):
    state: ChunkState
    step_budget: IntScalar


def advance_chunk(
    is_fused: bool,
    loop: QRLoop,
    stepper: AbstractStepper,
    state: ChunkState,
    schedule: WindowSchedule,
    step_budget: IntScalar,
) -> ChunkState:
    """Advance until `schedule` ends, every lane has failed, or `step_budget` is used up.

    If `is_fused`, the whole loop of one orbit is one kernel. For lanes each window is, because
    their rows are too large to be written inside a single kernel.
    """
    has_lanes = bool(loop.loops.axis_name)

    def should_continue(carry: _ChunkCarry) -> BoolScalar:
        has_work = (carry.state.completed_count < schedule.window_count) & (carry.step_budget > 0)
        return has_work & loop.loops.any(carry.state.orbit.failure == 0)

    def run_window(carry: _ChunkCarry) -> _ChunkCarry:
        index = carry.state.completed_count
        length = read_row(schedule.window_lengths, index)

        def advance() -> WindowProgress:
            return loop.advance_window(
                stepper, carry.state.orbit, length, schedule.max_steps, carry.step_budget
            )

        progress = run_as_kernel(advance, is_fused=is_fused and has_lanes)
        next_orbit, row = finish_window(stepper, progress.orbit, schedule.override_states, index)
        # The row of an incomplete window is overwritten by the next chunk.
        table = write_row(carry.state.table, row, index, 0)
        orbit = select_tree(progress.is_complete, next_orbit, progress.orbit)
        next_state = ChunkState(orbit, table, index + progress.is_complete)
        return _ChunkCarry(next_state, progress.step_budget)

    def run_windows(orbit: OrbitState) -> tuple[OrbitState, tuple[AnyArray, AnyArray]]:
        initial = _ChunkCarry(state._replace(orbit=orbit), step_budget)
        end = jax.lax.while_loop(should_continue, run_window, initial).state
        return end.orbit, (end.table, end.completed_count)

    run_chunk = functools.partial(run_in_layout, stepper, run_windows, state.orbit)
    orbit, (table, completed_count) = run_as_kernel(run_chunk, is_fused=is_fused and not has_lanes)
    return ChunkState(orbit, table, completed_count)


def finish_window(
    stepper: AbstractStepper,
    orbit: OrbitState,
    override_states: Float[AnyArray, "windows n"] | None,
    index: IntScalar,
) -> tuple[OrbitState, Float[Array, " width"]]:
    """Return the orbit at the start of the next window, and the row of results of window `index`.

    If there are `override_states`, row `index` of them first replaces the state of `orbit`.
    """
    if override_states is not None:
        state = stepper.layout.split(read_row(override_states, index))
        orbit = orbit._replace(point=orbit.point._replace(state=state))
    row = encode_window_row(stepper, orbit)
    return _start_next_window(stepper, orbit), row


def _start_next_window(stepper: AbstractStepper, orbit: OrbitState) -> OrbitState:
    """Add the current window to the totals of `orbit`, and reset the per-window sums."""
    clock, clock_compensation = add_compensated(
        orbit.clock, orbit.elapsed * stepper.time_unit, orbit.clock_compensation
    )
    assert clock_compensation is not None
    amplification, triangular_factor = orbit.amplification, orbit.triangular_factor
    if amplification is not None:
        current, peak = amplification
        current = jnp.maximum(current + orbit.growth[0], 0)
        amplification = Amplification(current, jnp.maximum(current, peak))
    if triangular_factor is not None:
        triangular_factor = triangular_factor.start_window(stepper.layout)
    return orbit._replace(
        clock=clock,
        clock_compensation=clock_compensation,
        amplification=amplification,
        triangular_factor=triangular_factor,
        previous_step_count=orbit.total_step_count,
        compensation=_make_zeros_like(orbit.compensation),
        elapsed=_make_zeros_like(orbit.elapsed),
        growth=_make_zeros_like(orbit.growth),
        rank_deficient_count=_make_zeros_like(orbit.rank_deficient_count),
        step_count=_make_zeros_like(orbit.step_count),
    )


def _make_zeros_like[Tree](tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, tree)
