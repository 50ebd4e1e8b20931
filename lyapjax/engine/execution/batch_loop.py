"""Running a batch of orbits to the end of their windows, so that slow orbits delay no others."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.layout import choose_layout
from lyapjax.core.devices import use_cpu
from lyapjax.core.typing import AnyArray
from lyapjax.engine.execution import cost_model
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.engine.execution.batched_values import (
    map_batched,
    mark_batched,
    take_members,
    unmark_batched,
)
from lyapjax.engine.execution.host_loop import ChunkOutcome, HostLoop
from lyapjax.engine.execution.lanes import BatchProgram, advance_batch_chunk
from lyapjax.engine.execution.load_balancing import (
    FIRST_SAMPLE_STEPS,
    RemainingWork,
    StepRateHistory,
    find_stragglers,
)
from lyapjax.engine.execution.threads import map_parallel
from lyapjax.engine.qr.cycle import QRLoop
from lyapjax.engine.qr.state import UNLIMITED_STEPS
from lyapjax.engine.qr.window_loop import ChunkState, WindowSchedule
from lyapjax.steppers.base import AbstractStepper

_MAX_CHUNK_GROWTH = 1.3
"""An adaptive chunk takes at most this multiple of the steps so far, to catch runaways early."""


class BatchState(NamedTuple):
    """Every leaf is `Batched`."""

    chunk: ChunkState
    history: StepRateHistory


@dataclasses.dataclass(frozen=True)
class BatchLoop:
    """The host loop of a batch. No decision reads a clock, so a resumed run repeats them all."""

    plan: BatchPlan
    loop: QRLoop
    capacity: int
    """The maximum number of windows in one schedule."""
    max_steps: float
    """An orbit whose projected step count exceeds this fails."""
    host_loop: HostLoop = dataclasses.field(default_factory=HostLoop)

    def run_schedule(
        self,
        stepper: AbstractStepper,
        schedule: WindowSchedule,
        start: BatchState,
        report_time: Callable[[float], None],
    ) -> BatchState:
        """Run until every orbit has completed `schedule` or failed.

        After each chunk, `report_time` gets the mean time of the unfinished orbits.
        """
        checkpoint = self.host_loop.open_checkpoint(
            stepper, start.chunk.orbit, start.chunk.completed_count, schedule
        )
        stepper = dataclasses.replace(stepper, layout=self.plan.layout)
        state = checkpoint.load(start)
        work = RemainingWork.measure(stepper, state.chunk, schedule)
        if state is start:
            state, work = self._rebalance(stepper, schedule, state, work)

        def advance_chunk(state: BatchState) -> ChunkOutcome[BatchState]:
            nonlocal work
            if work:
                chunk = self._run_compiled_loop(stepper, state.chunk, schedule, work)
                previous, work = work, RemainingWork.measure(stepper, chunk, schedule)
                state = state._replace(chunk=chunk)
                state, work = self._rebalance(stepper, schedule, state, work, previous)
            if not work:
                return ChunkOutcome(state, 0.0, is_finished=True)
            times = work.elapsed * np.asarray(unmark_batched(stepper.time_unit))
            return ChunkOutcome(state, float(np.mean(times[work.is_active])), is_finished=False)

        return self.host_loop.run_chunks(advance_chunk, state, report_time, checkpoint)

    def _run_compiled_loop(
        self,
        stepper: AbstractStepper,
        chunk: ChunkState,
        schedule: WindowSchedule,
        work: RemainingWork,
    ) -> ChunkState:
        plan = self.plan
        is_active = work.is_active.reshape(plan.device_count, -1, plan.lane_count)
        group_count = int(is_active.any(axis=2).sum(axis=1).max())
        budget = cost_model.compute_step_budget(stepper.hints.cost, plan.lane_count, group_count)
        if stepper.traits.is_adaptive:
            step_count = np.max(work.step_count[work.is_active])
            budget = min(budget, max(2 * FIRST_SAMPLE_STEPS, _MAX_CHUNK_GROWTH * step_count))
        step_budget = np.int32(np.clip(min(budget, self.max_steps), 1, UNLIMITED_STEPS))
        compiled = get_backend().compile_chunk(advance_batch_chunk, stepper.hints, stepper.layout)
        program = BatchProgram(self.loop, plan.lane_count, plan.mesh)
        chunk = compiled(program, stepper, chunk, schedule, step_budget)
        return jax.tree.map(np.asarray, chunk) if plan.is_on_host else chunk

    def _rebalance(
        self,
        stepper: AbstractStepper,
        schedule: WindowSchedule,
        state: BatchState,
        work: RemainingWork | None,
        previous: RemainingWork | None = None,
    ) -> tuple[BatchState, RemainingWork | None]:
        """Fail the orbits that would exceed `max_steps`, and finish the stragglers separately."""
        if work is None:
            return state, None
        orbit, history = state.chunk.orbit, unmark_batched(state.history)
        if stepper.traits.is_adaptive:
            states = unmark_batched(orbit.point.state)
            history = history.update(work.is_active, work.elapsed, work.step_count, states)
        remaining_steps = work.predict_steps(previous)
        codes = work.find_failures(schedule, remaining_steps, history, self.max_steps)
        orbit = orbit._replace(failure=map_batched(lambda x: x + codes, orbit.failure))
        state = BatchState(state.chunk._replace(orbit=orbit), mark_batched(history))

        remaining_steps = np.where(codes, 0, remaining_steps)
        stragglers = find_stragglers(remaining_steps, self.plan.lane_count, stepper.hints.cost)
        if len(stragglers):
            state = self._finish_stragglers(stepper, schedule, state, stragglers)
        if len(stragglers) or codes.any():
            return state, RemainingWork.measure(stepper, state.chunk, schedule)
        return state, work

    def _finish_stragglers(
        self,
        stepper: AbstractStepper,
        schedule: WindowSchedule,
        state: BatchState,
        indices: Int[np.ndarray, " stragglers"],
    ) -> BatchState:
        """Run the orbits at `indices` to the end of `schedule`, each alone on a CPU core."""
        stragglers = jax.tree.map(np.asarray, take_members((stepper, schedule, state), indices))
        layout = choose_layout(stepper.layout.state_size, stepper.layout.tangent_count)

        def finish_orbit(index: int) -> BatchState:
            with use_cpu() as device:
                single = dataclasses.replace(self, plan=BatchPlan(1, layout, 1, (device,)))
                stepper, schedule, start = take_members(stragglers, [index])
                return single.run_schedule(stepper, schedule, start, lambda _: None)

        def scatter_results(batch: AnyArray, *results: np.ndarray) -> AnyArray:
            if isinstance(batch, jax.Array):
                return batch.at[indices].set(np.concatenate(results))
            batch = batch.copy()
            batch[indices] = np.concatenate(results)
            return batch

        return map_batched(scatter_results, state, *map_parallel(finish_orbit, range(len(indices))))
