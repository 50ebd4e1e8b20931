"""Batched execution: one driver, run for many cells of a grid at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PyTree

from lyapjax.compiler.backend import Workload, jit_for_workload
from lyapjax.core.typing import AnyArray, BoolScalar, Codes, IntScalar
from lyapjax.engine.diagnostics.failures import mark_failed
from lyapjax.engine.execution.batch_loop import BatchLoop, BatchState
from lyapjax.engine.execution.batched_values import (
    Batched,
    broadcast_shared,
    map_batched,
    mark_batched,
    take_members,
    unmark_batched,
    vmap_members,
)
from lyapjax.engine.execution.host_loop import iterate_slices
from lyapjax.engine.execution.load_balancing import (
    RemainingWork,
    StepRateHistory,
    sort_by_workload,
)
from lyapjax.engine.execution.runner import AbstractRunner, LoopBody
from lyapjax.engine.qr.state import UNLIMITED_STEPS, OrbitState, WindowResults
from lyapjax.engine.qr.window_loop import ChunkState, WindowSchedule
from lyapjax.steppers.base import AbstractStepper


class BatchedRunner(AbstractRunner):
    """Runs a batch of orbits, in which every value that differs between them is `Batched`.

    An orbit is inactive if it has left a loop or a branch that the others are still in, or if it
    only pads the batch beyond `cell_count`. Inactive orbits take no steps.
    """

    is_batched = True

    def __init__(
        self,
        batch_loop: BatchLoop,
        cell_count: int,
        start: Float[AnyArray, " n"] | Batched,
        report_time: Callable[[float], None],
        max_steps: float | None,
    ) -> None:
        self.batch_loop = batch_loop
        self.cell_count = cell_count
        self.max_steps = max_steps
        self._plan = batch_loop.plan
        self._start = start
        self._report_time = report_time
        self._is_active = np.arange(self._plan.size) < cell_count
        self._history: StepRateHistory = mark_batched(StepRateHistory.init(self._plan.size))
        self._growth_spread = np.zeros(self._plan.size)

    @property
    def xp(self) -> ModuleType:
        """Arrays stay on their devices, unless the only device is a CPU."""
        return np if self._plan.is_on_host else jnp

    def apply[Result](
        self, function: Callable[..., Result], *arguments: PyTree, **static: Hashable
    ) -> Result:
        workload = Workload.ONE_OFF if self._plan.is_small_grid else Workload.POSTPROCESSING
        compiled = _compile_for_batch(function, workload, **static)
        return jax.tree.map(self.xp.asarray, compiled(Batched(self._is_active), arguments))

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
        lengths = unmark_batched(window_lengths)
        step_limits = unmark_batched(broadcast_shared(max_steps, self._plan.size))
        tables = []
        for columns in iterate_slices(lengths.shape[-1], self.batch_loop.capacity):
            orbit, table = self._run_schedule(stepper, orbit, lengths[..., columns], step_limits)
            tables.append(table)
        table = tables[0] if len(tables) == 1 else self.xp.concatenate(tables, axis=1)
        windows = WindowResults.from_rows(stepper, table)
        if self._plan.can_regroup and stepper.layout.tangent_count > 1:
            spread = np.ptp(windows.growth[:, -1], axis=1) / windows.step_count[:, -1]
            self._growth_spread = np.where(self._is_active, spread, self._growth_spread)
        return orbit, mark_batched(windows)

    def repeat[Carry, Output](
        self, body: LoopBody[Carry, Output], carry: Carry, max_count: int
    ) -> Output:
        was_active = self._is_active
        carry = broadcast_shared(carry, self._plan.size)
        output: PyTree = None
        for _ in range(max_count):
            next_carry, latest, is_repeated = body(carry)
            output = latest if output is None else map_batched(self._select_active, latest, output)
            self._is_active = self._is_active & np.asarray(unmark_batched(is_repeated))
            if not self._is_active.any():
                break
            carry = map_batched(self._select_active, next_carry, carry)
        self._is_active = was_active
        return output

    def run_where[Output](
        self, condition: BoolScalar, compute: Callable[[], Output], default: Output
    ) -> Output:
        was_active, output = self._is_active, default
        self._is_active = was_active & np.asarray(unmark_batched(condition))
        if self._is_active.any():
            outputs = broadcast_shared((compute(), default), self._plan.size)
            output = map_batched(self._select_active, *outputs)
        self._is_active = was_active
        return output

    def check_failure(
        self, stepper: AbstractStepper, orbit: OrbitState, code: IntScalar
    ) -> OrbitState:
        codes = map_batched(self.xp.int32, broadcast_shared(code, self._plan.size))
        return orbit._replace(failure=self.apply(_combine_failures, orbit, self._start, codes))

    def _select_active(self, new: AnyArray, old: AnyArray) -> AnyArray:
        mask = self._is_active.reshape(-1, *[1] * (new.ndim - 1))
        return self.xp.where(mask, new, old).astype(old.dtype)

    def _run_schedule(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        window_lengths: Float[AnyArray, "*members windows"],
        max_steps: Int[AnyArray, " members"],
    ) -> tuple[OrbitState, Float[AnyArray, "members windows width"]]:
        """Run at most `capacity` windows, and return the orbits and their rows."""
        xp, size, capacity = self.xp, self._plan.size, self.batch_loop.capacity
        count = window_lengths.shape[-1]
        # Padding to one shape lets one compilation serve the transient and all later stages.
        lengths = xp.atleast_2d(window_lengths).astype(stepper.dtype)
        lengths = xp.pad(lengths, ((0, 0), (0, capacity - count)))
        lengths = mark_batched(xp.broadcast_to(lengths, (size, capacity)))
        step_limits = mark_batched(max_steps.astype(np.int32))
        row_width = WindowResults.get_row_width(stepper, orbit)
        table = mark_batched(xp.zeros((size, capacity, row_width), stepper.dtype))
        completed_count = mark_batched(np.where(self._is_active, 0, count).astype(np.int32))
        schedule = WindowSchedule(lengths, np.int32(count), step_limits)
        start = BatchState(ChunkState(orbit, table, completed_count), self._history)

        order = self._sort_orbits(stepper, start.chunk, schedule)
        arguments = take_members((stepper, schedule, start), order)
        end = self.batch_loop.run_schedule(*arguments, self._report_time)
        table = map_batched(lambda x: x[:, :count], end.chunk.table)
        inverse = None if order is None else np.argsort(order)
        orbit, table, self._history = take_members((end.chunk.orbit, table, end.history), inverse)
        return orbit, unmark_batched(table)

    def _sort_orbits(
        self, stepper: AbstractStepper, state: ChunkState, schedule: WindowSchedule
    ) -> Int[np.ndarray, " members"] | None:
        work = RemainingWork.measure(stepper, state, schedule) if self._plan.can_regroup else None
        if work is None:
            return None
        steps = work.predict_steps()
        return sort_by_workload(steps, self._growth_spread, self._plan, stepper.hints.cost)


def _combine_failures(orbit: OrbitState, start: jax.Array, code: jax.Array) -> Codes:
    return mark_failed(orbit, start, code).failure


@functools.cache
def _compile_for_batch[Result](
    function: Callable[..., Result], workload: Workload, **static: Hashable
) -> Callable[..., Result]:
    # The mask gives `vmap` the batch size even if all the arguments are shared.
    def apply_to_member(_is_active: jax.Array, arguments: tuple[PyTree, ...]) -> Result:
        return function(*arguments, **static)

    return jit_for_workload(functools.partial(vmap_members, apply_to_member), workload)
