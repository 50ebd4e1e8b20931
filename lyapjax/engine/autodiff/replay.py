"""Replay of a finished run, forward or backward, in memory that is independent of its length.

The run is recomputed in *segments*, each of which fills one tape, and a `Visitor` is called for
every event on the tape. The original run has stored its orbit at the start of a few *parts*. To
traverse a part of many segments backward, a cache holds the orbit at the start of some of them:
every recent one, and earlier ones at geometrically growing spacing. The others are recomputed from
the nearest cached start, as in multilevel gradient checkpointing.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.backend import run_traced_loop
from lyapjax.compiler.layout import select_tree
from lyapjax.compiler.loop_context import ENCLOSING_VMAP_AXES, LoopContext
from lyapjax.core.memory import require_memory
from lyapjax.core.typing import AnyArray, BoolScalar, IntScalar
from lyapjax.engine.qr.cycle import MAX_ADVANCE_STEPS, QRLoop
from lyapjax.engine.qr.state import UNLIMITED_STEPS, OrbitState, run_in_layout
from lyapjax.engine.qr.window_loop import finish_window, read_row
from lyapjax.steppers.base import AbstractStepper
from lyapjax.steppers.tape import Tape, TapeEntry, TapeEvent

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_TAPE_ELEMENT_COUNT = 2**17
"""The target size of a tape, summed over the members of a `vmap`."""
_SEGMENT_ROW_RANGE = 64, 2048
"""The bounds on the number of tape rows after which a segment ends."""
_MAX_CYCLE_ROWS = MAX_ADVANCE_STEPS + 1
"""The rows that one cycle can write: its steps and its factorization."""
_CACHE_ELEMENT_COUNT = 2**15
"""The target size of the cache's slots for recent segments, summed over the members."""
_RECENT_SLOT_RANGE = 16, 256
"""The bounds on the number of those slots."""
_CACHE_LEVEL_COUNT = 3
_SLOTS_PER_LEVEL = 8
"""The slots of each level of older segments, and the factor by which the spacing grows."""


class RecordedRun(NamedTuple):
    """Everything that is needed to repeat one call of a runner's `advance`."""

    stepper: AbstractStepper
    part_starts: OrbitState
    """The orbit at the start of each part, along a leading axis. Only the last part is shorter."""
    window_lengths: Float[AnyArray, " windows"]
    """The time units that each window actually covered."""
    override_states: Float[AnyArray, "windows n"] | None


class Visitor[Carry](NamedTuple):
    """The functions that update a carry at each event of a replay."""

    visit_step: Callable[[Carry, TapeEntry], Carry]
    visit_qr: Callable[[Carry, TapeEntry, Int[Array, ""]], Carry]
    """Its last argument is the index of the window."""


class _Cursor(NamedTuple):
    """A position in the run, between two cycles."""

    orbit: OrbitState
    window_index: Int[Array, ""]


class _SegmentCache(NamedTuple):
    """The starts of some segments of one part, along a leading axis. Slot 0 holds the first."""

    segment_indices: Int[Array, " slots"]
    cursors: _Cursor

    def store(self, slot: IntScalar, segment_index: IntScalar, cursor: _Cursor) -> _SegmentCache:
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=slot, axis=0)
        return jax.tree.map(write, self, _SegmentCache(jnp.int32(segment_index), cursor))

    def find_latest(self, max_index: IntScalar) -> tuple[Int[Array, ""], _Cursor]:
        """Return the index and the start of the last cached segment up to `max_index`."""
        slot = jnp.argmax(jnp.where(self.segment_indices <= max_index, self.segment_indices, -1))
        return jax.tree.map(lambda x: read_row(x, slot), (self.segment_indices, self.cursors))


class _RecordingState(NamedTuple):
    cursor: _Cursor
    tape: Tape


class _ForwardState[Carry](NamedTuple):
    cursor: _Cursor
    tape: Tape
    carry: Carry


class _PartLoopState[Carry](NamedTuple):
    part_index: Int[Array, ""]
    cached_cursors: _Cursor
    """The cache's buffers, which every part reuses."""
    tape: Tape
    carry: Carry


class _SegmentLoopState[Carry](NamedTuple):
    target_index: IntScalar
    """The segment to visit next. It is `UNLIMITED_STEPS` until the part's last one is found."""
    cache: _SegmentCache
    tape: Tape
    carry: Carry


class _TapeLoopState[Carry](NamedTuple):
    entry_index: Int[Array, ""]
    window_index: Int[Array, ""]
    carry: Carry


@dataclasses.dataclass(frozen=True)
class Replay:
    """Visits the steps and the factorizations of `run`, in either order."""

    loop: QRLoop
    run: RecordedRun
    member_count: int = 1
    """The size of the caller's `vmap`, whose members fill their tapes in lockstep."""
    max_window_count: IntScalar = UNLIMITED_STEPS
    """The number of leading windows that `visit_backward` covers."""

    @property
    def loops(self) -> LoopContext:
        return LoopContext(ENCLOSING_VMAP_AXES if self.member_count > 1 else None)

    def visit_forward[Carry](self, visitor: Visitor[Carry], carry: Carry) -> Carry:
        """Return `carry` after `visitor` has seen every event, from the first to the last."""

        def visit_segment(state: _ForwardState[Carry]) -> _ForwardState[Carry]:
            end, tape = self._record_segment(state.cursor, self._window_count, state.tape)

            def visit_cycle(position: _TapeLoopState[Carry]) -> _TapeLoopState[Carry]:
                index, carry = self._visit_steps(
                    visitor, tape, position.entry_index, position.carry, direction=1
                )
                entry = self._read_entry(tape, index)
                next_window = position.window_index + (entry.event == TapeEvent.LAST_QR)
                return _TapeLoopState(
                    index + 1, next_window, visitor.visit_qr(carry, entry, position.window_index)
                )

            final = jax.lax.while_loop(
                lambda position: position.entry_index < tape.entry_count,
                visit_cycle,
                _TapeLoopState(jnp.int32(0), state.cursor.window_index, state.carry),
            )
            return _ForwardState(end, tape, final.carry)

        return self._run_fused_loop(
            lambda state: state.cursor.window_index < self._window_count,
            visit_segment,
            _ForwardState(self._get_part_start(0), self._allocate_tape(), carry),
        ).carry

    def visit_backward[Carry](self, visitor: Visitor[Carry], carry: Carry) -> Carry:
        """Return `carry` after `visitor` has seen every event, from the last to the first."""
        first_cursor = self._get_part_start(0)
        slot_size = self.member_count * sum(x.size for x in jax.tree.leaves(first_cursor))
        recent_slot_count = int(np.clip(_CACHE_ELEMENT_COUNT // slot_size, *_RECENT_SLOT_RANGE))
        slot_count = 1 + recent_slot_count + _CACHE_LEVEL_COUNT * _SLOTS_PER_LEVEL

        def visit_part(state: _PartLoopState[Carry]) -> _PartLoopState[Carry]:
            cache = _SegmentCache(jnp.zeros(slot_count, jnp.int32), state.cached_cursors)
            cache = cache.store(0, 0, self._get_part_start(state.part_index))
            end_window = (state.part_index + 1) * self._windows_per_part
            end_window = jnp.minimum(end_window, self._window_count)
            end_window = jnp.minimum(end_window, self.max_window_count)
            final = jax.lax.while_loop(
                lambda inner: inner.target_index >= 0,
                functools.partial(self._seek_and_visit, visitor, recent_slot_count, end_window),
                _SegmentLoopState(UNLIMITED_STEPS, cache, state.tape, state.carry),
            )
            return _PartLoopState(
                state.part_index - 1, final.cache.cursors, final.tape, final.carry
            )

        buffers = jax.tree.map(lambda x: jnp.zeros((slot_count, *x.shape), x.dtype), first_cursor)
        return self._run_fused_loop(
            lambda state: state.part_index >= 0,
            visit_part,
            _PartLoopState(jnp.int32(self._part_count - 1), buffers, self._allocate_tape(), carry),
        ).carry

    def _seek_and_visit[Carry](
        self,
        visitor: Visitor[Carry],
        recent_slot_count: int,
        end_window: Int[Array, ""],
        state: _SegmentLoopState[Carry],
    ) -> _SegmentLoopState[Carry]:
        """Recompute the cached segment nearest to the target, and visit it if it is the target."""
        segment_index, start = state.cache.find_latest(state.target_index)
        end, tape = self._record_segment(start, end_window, state.tape)
        is_target = (segment_index == state.target_index) | (end.window_index == end_window)

        def visit_cycle(position: _TapeLoopState[Carry]) -> _TapeLoopState[Carry]:
            entry = self._read_entry(tape, position.entry_index)
            window_index = position.window_index - (entry.event == TapeEvent.LAST_QR)
            carry = visitor.visit_qr(position.carry, entry, window_index)
            index, carry = self._visit_steps(
                visitor, tape, position.entry_index - 1, carry, direction=-1
            )
            return _TapeLoopState(index, window_index, carry)

        last_entry = jnp.where(is_target, tape.entry_count - 1, -1)
        final = jax.lax.while_loop(
            lambda position: position.entry_index >= 0,
            visit_cycle,
            _TapeLoopState(last_entry, end.window_index, state.carry),
        )
        next_index = segment_index + 1
        cache = state.cache.store(_compute_slot(next_index, recent_slot_count), next_index, end)
        target_index = jnp.where(is_target, segment_index - 1, state.target_index)
        return _SegmentLoopState(target_index, cache, tape, final.carry)

    def _visit_steps[Carry](
        self,
        visitor: Visitor[Carry],
        tape: Tape,
        index: Int[Array, ""],
        carry: Carry,
        *,
        direction: int,
    ) -> tuple[Int[Array, ""], Carry]:
        """Visit the steps from `index` until a factorization or the start of the tape."""

        def is_step(state: tuple[Array, Carry]) -> BoolScalar:
            index, _ = state
            return (index >= 0) & (self._read_entry(tape, index).event == TapeEvent.STEP)

        def visit_step(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            index, carry = state
            return index + direction, visitor.visit_step(carry, self._read_entry(tape, index))

        return jax.lax.while_loop(is_step, visit_step, (index, carry))

    def _record_segment(
        self, start: _Cursor, end_window: IntScalar, tape: Tape
    ) -> tuple[_Cursor, Tape]:
        """Overwrite `tape` with the run from `start`, until it is full or `end_window` begins."""
        loop, run = dataclasses.replace(self.loop, loops=self.loops), self.run
        max_entry_count = len(tape.rows) - _MAX_CYCLE_ROWS

        def should_continue(state: _RecordingState) -> BoolScalar:
            has_windows = state.cursor.window_index < end_window
            return has_windows & (state.tape.entry_count < max_entry_count)

        def record_cycle(state: _RecordingState) -> _RecordingState:
            index = state.cursor.window_index
            orbit, tape, is_last = loop.record_cycle(
                run.stepper, state.cursor.orbit, read_row(run.window_lengths, index), state.tape
            )
            next_orbit, _ = finish_window(run.stepper, orbit, run.override_states, index)
            cursor = _Cursor(select_tree(is_last, next_orbit, orbit), index + is_last)
            return _RecordingState(cursor, tape)

        def record_cycles(orbit: OrbitState) -> tuple[OrbitState, tuple[Array, Tape]]:
            empty_tape = tape._replace(entry_count=jnp.int32(0))
            initial = _RecordingState(start._replace(orbit=orbit), empty_tape)
            final = jax.lax.while_loop(should_continue, record_cycle, initial)
            return final.cursor.orbit, (final.cursor.window_index, final.tape)

        orbit, (window_index, full_tape) = run_in_layout(run.stepper, record_cycles, start.orbit)
        return _Cursor(orbit, window_index), full_tape

    def _run_fused_loop[State](
        self,
        should_continue: Callable[[State], BoolScalar],
        body: Callable[[State], State],
        state: State,
    ) -> State:
        # The buffers in `state` are allocated outside the kernel. XLA would initialize them on
        # several threads, which prevents fusion.
        stepper = self.run.stepper
        return run_traced_loop(
            lambda: jax.lax.while_loop(should_continue, body, state), stepper.hints, stepper.layout
        )

    def _get_part_start(self, part_index: IntScalar) -> _Cursor:
        orbit = jax.tree.map(lambda x: read_row(x, part_index), self.run.part_starts)
        if self.member_count > 1:
            # The members must share one schedule, to which no member's monitor is synchronized.
            schedule = jax.tree.map(lambda x: self.loops.max(jnp.maximum(x, 0)), orbit.schedule)
            orbit = orbit._replace(schedule=schedule, monitor=None)
        return _Cursor(orbit, jnp.int32(part_index * self._windows_per_part))

    def _allocate_tape(self) -> Tape:
        stepper = self.run.stepper
        width = Tape.get_row_width(stepper.layout, stepper.hints.tape_extra_count)
        row_size = self.member_count * width
        segment_rows = int(np.clip(_TAPE_ELEMENT_COUNT // row_size, *_SEGMENT_ROW_RANGE))
        capacity = segment_rows + _MAX_CYCLE_ROWS
        remedy = "Reduce `k` or the batch size"
        require_memory(1.5 * capacity * row_size, stepper.dtype, "Replaying the steps", remedy)
        return Tape.allocate(width, capacity, stepper.dtype)

    def _read_entry(self, tape: Tape, index: Int[Array, ""]) -> TapeEntry:
        stepper = self.run.stepper
        entry = tape.read(
            index, stepper.layout, self.run.part_starts.get_equation_time(stepper).dtype
        )
        # All members have the same event. The reduction tells `vmap` so, which avoids masking.
        return entry._replace(event=self.loops.max(jnp.asarray(entry.event)))

    @property
    def _window_count(self) -> int:
        return len(self.run.window_lengths)

    @property
    def _part_count(self) -> int:
        return len(self.run.part_starts.clock)

    @property
    def _windows_per_part(self) -> int:
        return divide_rounding_up(self._window_count, self._part_count)


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _compute_slot(segment_index: Int[Array, ""], recent_slot_count: int) -> Int[Array, ""]:
    """Return the cache slot for the start of a segment.

    The recent slots and each level are ring buffers. A segment goes to the highest level whose
    spacing divides its index, where it is overwritten least often.
    """
    slot = 1 + segment_index % recent_slot_count
    spacing, level_start = recent_slot_count, 1 + recent_slot_count
    for _ in range(_CACHE_LEVEL_COUNT):
        remainder = segment_index % spacing
        level_slot = level_start + segment_index // spacing % _SLOTS_PER_LEVEL
        slot = jnp.where(remainder, slot, level_slot)
        spacing *= _SLOTS_PER_LEVEL
        level_start += _SLOTS_PER_LEVEL
    return slot
