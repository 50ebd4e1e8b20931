"""Forward Lyapunov vectors: Benettin's algorithm on the transposed steps, in reverse order."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.layout import Vector
from lyapjax.core.typing import IntScalar
from lyapjax.engine.autodiff.replay import RecordedRun, Replay, Visitor
from lyapjax.engine.qr.cycle import QRLoop
from lyapjax.engine.qr.factorization import Tangents, orthonormalize
from lyapjax.engine.qr.state import make_random_tangents
from lyapjax.engine.qr.window_loop import read_row
from lyapjax.engine.vectors.recording import (
    DeferredVectors,
    ForwardRecording,
    RecordedSegment,
    SegmentVectors,
    pad_rows,
)
from lyapjax.steppers.tape import TapeEntry, TapeEvent

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


class AdjointPass:
    """Computes forward vectors. Call it on each segment of `recording`, from last to first."""

    def __init__(self, recording: ForwardRecording, seed: IntScalar) -> None:
        self._recording = recording
        self._frame = make_random_tangents(recording.stepper, seed, recording.stepper.dtype)

    def __call__(self, segment: RecordedSegment) -> DeferredVectors:
        capacity, window_count = self._recording.capacity, segment.window_count
        run = RecordedRun(
            self._recording.stepper,
            part_starts=jax.tree.map(lambda x: np.asarray(x)[None], segment.orbit),
            window_lengths=pad_rows(segment.windows.elapsed, capacity),
            # Resetting the replay to the recorded states keeps it from diverging under chaos.
            override_states=pad_rows(segment.windows.states, capacity),
        )
        table = np.asarray(_propagate_backward(run, np.int32(window_count), self._frame))
        growth, frames = table[:window_count, :, 0], table[: window_count + 1, :, 1:]
        self._frame = frames[0]
        return lambda: SegmentVectors(frames.mT, growth)


class _AdjointState(NamedTuple):
    frame: Tangents
    table: Float[Array, "boundaries k 1+n"]


@jax.jit
def _propagate_backward(
    run: RecordedRun, window_count: IntScalar, final_frame: Float[Array, "k n"]
) -> Float[Array, "boundaries k 1+n"]:
    """Return, for each boundary and vector, the growth over the next window and then the vector."""
    stepper, layout = run.stepper, run.stepper.layout
    state_layout = dataclasses.replace(layout, tangent_count=0)
    state_stepper = dataclasses.replace(stepper, layout=state_layout)
    replay = Replay(QRLoop(), run, max_window_count=window_count)

    def visit_step(carry: _AdjointState, entry: TapeEntry) -> _AdjointState:
        recorded_state, recorded_tangents = entry.y

        def advance_state(state: Vector) -> Vector:
            y = state, recorded_tangents[:0]
            time, step_size = jnp.asarray(entry.time), jnp.asarray(entry.step_size)
            next_state, _ = state_stepper.step(time, step_size, y, replay.loops)
            return next_state

        _, vjp = jax.vjp(advance_state, recorded_state)
        return carry._replace(frame=layout.map_tangents(lambda v: vjp(v)[0], carry.frame))

    def store_frame(carry: _AdjointState, boundary: IntScalar) -> _AdjointState:
        factors = orthonormalize(layout, carry.frame, stepper.weights)
        growth = read_row(carry.table, boundary)[:, 0] + layout.join(factors.growth)
        row = jnp.concatenate([growth[:, None], layout.join(factors.tangents)], axis=1)
        table = jax.lax.dynamic_update_index_in_dim(carry.table, row, boundary, 0)
        return _AdjointState(factors.tangents, table)

    def visit_qr(
        carry: _AdjointState, entry: TapeEntry, window_index: Int[Array, ""]
    ) -> _AdjointState:
        # A frame from inside a window goes to the row of its start, and is overwritten later.
        return store_frame(carry, window_index + (entry.event == TapeEvent.LAST_QR))

    shape = len(run.window_lengths) + 1, layout.tangent_count, 1 + layout.state_size
    table = jnp.zeros(shape, final_frame.dtype)
    initial = _AdjointState(layout.split(final_frame), table)
    return store_frame(replay.visit_backward(Visitor(visit_step, visit_qr), initial), 0).table
