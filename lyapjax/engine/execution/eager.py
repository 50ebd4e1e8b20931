"""Eager execution: NumPy between compiled chunks of the QR loop.

One compilation serves every run length, because the chunk's shapes are fixed.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from lyapjax.compiler.backend import get_backend
from lyapjax.core.progress import Progress
from lyapjax.core.status import Status, make_computation_error
from lyapjax.core.typing import AnyArray, IntScalar
from lyapjax.engine.diagnostics.failures import mark_failed
from lyapjax.engine.execution import cost_model
from lyapjax.engine.execution.host_loop import ChunkOutcome, HostLoop
from lyapjax.engine.execution.lanes import vectorize_lanes
from lyapjax.engine.execution.load_balancing import StepRateHistory
from lyapjax.engine.execution.runner import AbstractRunner, LoopBody
from lyapjax.engine.qr.cycle import QRLoop
from lyapjax.engine.qr.state import (
    MAX_TOTAL_STEPS,
    MEMBER_AXES,
    UNLIMITED_STEPS,
    OrbitState,
    WindowResults,
)
from lyapjax.engine.qr.window_loop import ChunkState, WindowSchedule, advance_chunk
from lyapjax.steppers.base import AbstractStepper

_MIN_PROJECTION_STEPS = 1e6
"""The steps that an orbit must have taken before its total step count is extrapolated."""
_MAX_FLOAT32_STEPS = 2e9
_MAX_RUNAWAY_STEPS = 1e9
"""A runaway orbit fails if it needs more steps than this even at its present step size."""
_BUDGET_FACTOR_RANGE = 0.1, 4
"""The limits on the change of the step budget from one chunk to the next."""


@dataclasses.dataclass
class EagerRunner(AbstractRunner):
    """Runs one orbit, or one group of an ensemble's lanes, from Python."""

    loop: QRLoop
    capacity: int
    """The maximum number of windows in one chunk."""
    start: Float[AnyArray, " n"]
    progress: Progress
    host_loop: HostLoop = dataclasses.field(default_factory=HostLoop)
    max_threads: int = 16
    """The limit for an ensemble that takes over from this run."""
    max_steps: float | None = None

    @property
    def xp(self) -> ModuleType:
        return np

    def advance(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        window_lengths: Float[AnyArray, " windows"],
        max_steps: IntScalar = UNLIMITED_STEPS,
        *,
        label: str,
        override_states: Float[AnyArray, "windows n"] | None = None,
    ) -> tuple[OrbitState, WindowResults]:
        schedule = WindowSchedule(window_lengths, len(window_lengths), max_steps, override_states)
        run = _EagerRun(self, stepper, orbit, schedule)
        state = _RunState(orbit, run.rows[:0])
        checkpoint = None
        if self.host_loop.checkpoints.is_enabled:
            # Equal windows are identified without their count, so a longer run resumes from them.
            is_uniform = np.all(window_lengths == window_lengths[0])
            lengths = window_lengths[0] if is_uniform else window_lengths
            inputs = stepper, orbit, lengths, max_steps, override_states, self.max_steps
            checkpoint = self.host_loop.open_checkpoint(*inputs)
            state = run.restore(checkpoint.load(state))
        report_progress = functools.partial(self.progress.report, label)
        state = self.host_loop.run_chunks(run.advance_chunk, state, report_progress, checkpoint)
        return state.orbit, WindowResults.from_rows(stepper, run.rows)

    def repeat[Carry, Output](
        self, body: LoopBody[Carry, Output], carry: Carry, max_count: int
    ) -> Output:
        for _ in range(max_count):
            carry, output, is_repeated = body(carry)
            if not is_repeated:
                break
        return output

    def check_failure(
        self, stepper: AbstractStepper, orbit: OrbitState, code: IntScalar
    ) -> OrbitState:
        if failure := np.max(mark_failed(orbit, self.start, code).failure):
            raise make_computation_error(
                Status.decode(failure),
                float(np.min(orbit.get_time(stepper))),
                is_discrete=stepper.traits.is_discrete,
                is_adaptive=stepper.traits.is_adaptive,
            )
        return orbit


class _RunState(NamedTuple):
    orbit: OrbitState
    completed_rows: Float[np.ndarray, "completed *members width"]


class _EagerRun:
    """The buffers and the step budget of one call of `EagerRunner.advance`."""

    def __init__(
        self,
        runner: EagerRunner,
        stepper: AbstractStepper,
        orbit: OrbitState,
        schedule: WindowSchedule,
    ) -> None:
        self._runner, self._stepper, self._schedule = runner, stepper, schedule
        self._window_count = len(schedule.window_lengths)
        member_shape, dtype = np.shape(orbit.clock), orbit.clock.dtype
        row_width = WindowResults.get_row_width(stepper, orbit)
        self.rows = np.empty((self._window_count, *member_shape, row_width), dtype)
        self._lengths = np.zeros(runner.capacity, dtype)
        self._overrides = None
        if schedule.override_states is not None:
            self._overrides = np.zeros((runner.capacity, stepper.layout.state_size), dtype)
        self._step_budget = cost_model.compute_step_budget(stepper.hints.cost, np.size(orbit.clock))
        self._history: StepRateHistory | None = None

    def restore(self, state: _RunState) -> _RunState:
        """Copy the rows of a stored `state` into the output."""
        count = len(state.completed_rows)
        if count > self._window_count:
            raise ValueError(
                f"The checkpoint holds a longer run, of {count:,} windows against "
                f"{self._window_count:,}. Pass that `duration`, or a new `checkpoint`."
            )
        self.rows[:count] = state.completed_rows
        return state

    def advance_chunk(self, state: _RunState) -> ChunkOutcome[_RunState]:
        orbit, start = state.orbit, len(state.completed_rows)
        if start == self._window_count:
            return ChunkOutcome(state, 1.0, is_finished=True)

        orbit, new_rows = self._run_compiled_loop(orbit, start)
        stop = start + len(new_rows)
        if self._schedule.max_steps == UNLIMITED_STEPS and not np.any(orbit.failure):
            orbit = self._check_step_count(orbit, stop)
        if np.any(orbit.failure):
            self.rows[start:] = np.nan
            return ChunkOutcome(_RunState(orbit, self.rows[:start]), 1.0, is_finished=True)

        if len(new_rows) == self._window_count and orbit.triangular_factor:
            self.rows = new_rows  # Rows that hold the tangents are too large to copy.
        else:
            self.rows[start:stop] = new_rows
        state = _RunState(orbit, self.rows[:stop])
        if stop == self._window_count:
            return ChunkOutcome(state, 1.0, is_finished=True)
        window_fraction = max(
            np.max(orbit.elapsed) / (self._schedule.window_lengths[stop] or 1),
            np.max(orbit.step_count) / self._schedule.max_steps,
        )
        fraction = float((stop + window_fraction) / self._window_count)
        return ChunkOutcome(state, fraction, is_finished=False)

    def _run_compiled_loop(self, orbit: OrbitState, start: int) -> tuple[OrbitState, np.ndarray]:
        """Return the orbit after one chunk from window `start`, and the rows that it completed."""
        runner, stepper, schedule = self._runner, self._stepper, self._schedule
        count = min(runner.capacity, self._window_count - start)
        self._lengths[:count] = schedule.window_lengths[start : start + count]
        if self._overrides is not None and schedule.override_states is not None:
            self._overrides[:count] = schedule.override_states[start : start + count]
        step_budget = min(self._step_budget, runner.max_steps or np.inf, UNLIMITED_STEPS)
        # One array, because each argument adds to the overhead of a call.
        limits = np.array([count, schedule.max_steps, max(step_budget, 1)], np.int32)

        compiled = get_backend().compile_chunk(_advance_eager_chunk, stepper.hints, stepper.layout)
        start_time = time.perf_counter()
        chunk = compiled(runner.loop, stepper, orbit, self._lengths, limits, self._overrides)
        chunk = jax.tree.map(np.asarray, chunk)
        if chunk.completed_count < count:
            factor = cost_model.CHUNK_SECONDS / (time.perf_counter() - start_time)
            self._step_budget *= np.clip(factor, *_BUDGET_FACTOR_RANGE)
        return chunk.orbit, chunk.table[: chunk.completed_count]

    def _check_step_count(self, orbit: OrbitState, completed_count: int) -> OrbitState:
        """Return `orbit`, marked as failed if it exceeds `max_steps` or is running away."""
        step_count, max_steps = np.max(orbit.total_step_count), self._runner.max_steps
        if max_steps is not None and step_count > max_steps:
            return orbit._replace(failure=np.full_like(orbit.failure, Status.TOO_SLOW.code))
        if step_count <= _MIN_PROJECTION_STEPS or completed_count == self._window_count:
            return orbit

        window_length = self._schedule.window_lengths[completed_count]
        remaining_time = float(window_length) * (self._window_count - completed_count)
        _check_projected_steps(orbit, remaining_time)
        if not self._stepper.traits.is_adaptive or np.ndim(orbit.clock):
            return orbit
        self._history = (self._history or StepRateHistory.init(1)).update(
            np.ones(1, bool),
            np.array([orbit.clock + orbit.elapsed], float),
            np.array([step_count], float),
            orbit.point.state[None],
        )
        remaining_steps = self._history.rate * (remaining_time - orbit.elapsed)
        if np.any(self._history.is_running_away & (remaining_steps > _MAX_RUNAWAY_STEPS)):
            return orbit._replace(failure=np.int32(Status.RAN_AWAY.code))
        return orbit


def _check_projected_steps(orbit: OrbitState, remaining_time: float) -> None:
    """Raise `ValueError` if the run would exceed the step limit at its present step size."""
    step_count, elapsed = float(np.max(orbit.step_count)), float(np.min(orbit.elapsed))
    is_float32 = orbit.clock.dtype == np.float32
    max_steps = _MAX_FLOAT32_STEPS if is_float32 else MAX_TOTAL_STEPS
    is_exceeded = max_steps * elapsed < step_count * remaining_time < np.inf
    if step_count > _MIN_PROJECTION_STEPS and is_exceeded:
        hint = " Rounding may also limit the steps in float32, so try float64."
        raise ValueError(
            f"At its present step size the run would take over {max_steps:g} steps. Reduce "
            f"`duration`, or check `params` and `x0`.{hint if is_float32 else ''}"
        )


def _advance_eager_chunk(
    is_fused: bool,
    loop: QRLoop,
    stepper: AbstractStepper,
    orbit: OrbitState,
    window_lengths: Float[jax.Array, " capacity"],
    limits: Int[jax.Array, " 3"],
    override_states: Float[jax.Array, "capacity n"] | None,
) -> ChunkState:
    """Run one chunk of a single orbit or of an ensemble's lanes, into a new table."""
    window_count, max_steps, step_budget = limits
    schedule = WindowSchedule(window_lengths, window_count, max_steps, override_states)

    def advance_orbit(loop: QRLoop, orbit: OrbitState) -> ChunkState:
        shape = len(window_lengths), WindowResults.get_row_width(stepper, orbit)
        state = ChunkState(orbit, jnp.zeros(shape, window_lengths.dtype), jnp.int32(0))
        return advance_chunk(is_fused, loop, stepper, state, schedule, step_budget)

    if not np.ndim(orbit.clock):
        return advance_orbit(loop, orbit)
    out_axes = ChunkState(MEMBER_AXES, 1, None)  # type: ignore[arg-type]
    return vectorize_lanes(advance_orbit, is_fused, loop, (MEMBER_AXES,), out_axes)(orbit)
