"""The grid driver: one task for every cell, in batches on all cores, devices and hosts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable

import jax
import numpy as np

from lyapjax.analysis.grid.batch_problem import (
    check_cell_derivatives,
    make_batch,
    plan_batch,
)
from lyapjax.analysis.grid.parameter_grid import CellValues, Grid
from lyapjax.analysis.grid.task import AbstractGridTask
from lyapjax.core.progress import ProgressAggregator
from lyapjax.core.run_length import RunLength
from lyapjax.core.tracers import is_inside_jit, is_traced
from lyapjax.core.typing import Json
from lyapjax.engine.drivers.fingerprint import compute_fingerprint
from lyapjax.engine.drivers.options import RunOptions
from lyapjax.engine.drivers.problem import Problem, prepare_problem
from lyapjax.engine.execution import distributed
from lyapjax.engine.execution.batch_loop import BatchLoop
from lyapjax.engine.execution.batched_values import unmark_batched
from lyapjax.engine.execution.eager import EagerRunner
from lyapjax.engine.execution.threads import map_parallel
from lyapjax.storage.checkpoint import Checkpoint, Part
from lyapjax.storage.digest import compute_digest
from lyapjax.storage.fingerprint import Fingerprint, format_exact_fields
from lyapjax.storage.records import from_records, to_records

DEFAULT_MAX_STEPS = 1e8
"""For a cell whose step count is not known in advance."""

_CHECKPOINT_INTERVAL_SECONDS = 10.0
"""Most batches finish sooner, and write no intermediate state."""
_MAX_UNFINISHED_FRACTION = 0.99

_compiled_programs: set[Hashable] = set()
"""The hashes of the batches that this process has compiled."""


def run_grid[Output](task: AbstractGridTask[Output], grid: Grid, options: RunOptions) -> Output:
    """Return the output of `task` for every cell, with the grid's axes leading.

    A failed cell has a non-zero status code. A grid without axes is a single run, whose failure an
    eager call raises. If any input is traced, the cells run under `vmap`.
    """
    spec = task.spec
    grid.allocate_time(spec.lengths.get("duration"), spec.lengths["transient"])
    if not grid.axes:
        return task.measure_system(grid.system, options)

    outputs = None
    inputs = grid.system, grid.targets, spec.lengths, spec.other_inputs, options.seed
    if not (is_traced(inputs) or is_inside_jit()):
        with prepare_problem(grid.make_sample_system(), None, spec, options, grid.size) as sample:
            if runner := sample.eager_runner:  # The function may close over a tracer.
                outputs = _GridRun(task, grid, options, sample, runner).run_batches()
    if outputs is None:

        def measure_cell(values: CellValues) -> Output:
            return task.measure_system(grid.make_system(values), options, grid.size)

        outputs = jax.vmap(measure_cell)(grid.get_cell_values(np.arange(grid.size)))
    return jax.tree.map(lambda x: x.reshape(*grid.shape, *x.shape[1:]), outputs)


class _GridRun[Output]:
    """One eager run of a grid. `sample` is the problem of the grid's sample system."""

    def __init__(
        self,
        task: AbstractGridTask[Output],
        grid: Grid,
        options: RunOptions,
        sample: Problem,
        runner: EagerRunner,
    ) -> None:
        self._task, self._grid, self._options, self._sample = task, grid, options, sample
        self._length = task.length or RunLength()
        self._is_distributed = options.distributed and distributed.has_several_processes()
        check_cell_derivatives(grid, sample)
        plan, capacity = task.plan_batches(plan_batch(grid, sample), sample.stepper, grid.size)

        self._checkpoint, self._batch_size = None, plan.size
        if options.checkpoint is not None:
            self._checkpoint = Checkpoint(
                options.checkpoint, self._fingerprint, self._length, plan.size
            )
            self._batch_size = self._checkpoint.part_size
        self._batch_loop = BatchLoop(
            plan.resize(self._batch_size), runner.loop, capacity, self._choose_max_steps()
        )

        batch_count = math.ceil(grid.size / self._batch_size)
        self._local_batches = range(batch_count)
        if self._is_distributed:
            self._local_batches = distributed.select_local_batches(batch_count)
        self._progress = ProgressAggregator(runner.progress, task.name, len(self._local_batches))
        self._template = task.make_template(sample)
        self._outputs = jax.tree.map(
            lambda x: np.zeros((batch_count, self._batch_size, *np.shape(x)), x.dtype),
            self._template,
        )

    def run_batches(self) -> Output:
        """Return the outputs, with one leading axis over all cells."""
        # A checkpoint makes the same check without waiting, so a process may restart until the end.
        if self._is_distributed and not self._checkpoint:
            distributed.check_same_call(self._compute_call_digest())

        jobs: list[Callable[[], None]] = [
            functools.partial(self._run_batch, index) for index in self._local_batches
        ]
        if self._should_precompile():
            jobs.insert(1, self._precompile)
        checkpoint = self._checkpoint
        with checkpoint.explain_write_errors() if checkpoint else contextlib.nullcontext():
            try:
                # Devices that share a batch must receive their work in one order.
                map_jobs = map_parallel if self._batch_loop.plan.is_on_host else map
                list(map_jobs(operator.call, jobs))
            finally:  # After an error or Ctrl-C, the other threads would finish their batches.
                self._batch_loop.host_loop.stop_event.set()

        outputs = self._gather_outputs() if self._is_distributed else self._outputs
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self._grid.size], outputs)

    def _run_batch(self, index: int) -> None:
        """Write the output of batch `index` into `_outputs`, from the checkpoint if it is there."""
        start = index * self._batch_size
        cells = np.arange(start, min(start + self._batch_size, self._grid.size))
        report_time = functools.partial(self._report_time, index)
        if checkpoint := self._checkpoint:
            host_loop = dataclasses.replace(
                self._batch_loop.host_loop,
                checkpoints=checkpoint.get_partial_checkpoints(index, _CHECKPOINT_INTERVAL_SECONDS),
            )
            batch_loop = dataclasses.replace(self._batch_loop, host_loop=host_loop)

            def compute_part(earlier: Part | None) -> Part:
                output, resume_states = self._measure_cells(cells, batch_loop, report_time, earlier)
                return Part(self._length, to_records(output, cells.shape), resume_states)

            output = from_records(checkpoint.load_or_compute(index, compute_part), self._template)
        else:
            output, _ = self._measure_cells(cells, self._batch_loop, report_time)
        for table, values in zip(*map(jax.tree.leaves, (self._outputs, output)), strict=True):
            table[index, : len(cells)] = values
        self._progress.report(index, 1)

    def _measure_cells(
        self,
        cells: np.ndarray,
        batch_loop: BatchLoop,
        report_time: Callable[[float], None],
        earlier: Part | None = None,
    ) -> tuple[Output, np.ndarray | None]:
        batch = make_batch(self._grid, self._sample, cells, batch_loop, report_time)
        output, resume_states = self._task.measure_batch(batch, earlier)
        output = jax.tree.map(lambda x: np.asarray(x)[: len(cells)], unmark_batched(output))
        return output, resume_states

    def _should_precompile(self) -> bool:
        plan, stepper = self._batch_loop.plan, self._sample.stepper
        if not (self._task.has_costly_postprocessing and plan.is_on_host):
            return False
        key = hash((jax.tree.structure(stepper), plan, self._length.is_fixed))
        is_new = key not in _compiled_programs
        _compiled_programs.add(key)
        return is_new and not (self._checkpoint and self._checkpoint.has_parts)

    def _precompile(self) -> None:
        """Run an empty batch, which skips the QR loop and so compiles all the code around it."""
        self._measure_cells(np.arange(0), self._batch_loop, lambda _: None)

    def _gather_outputs(self) -> Output:
        distributed.check_same_call(self._compute_call_digest())
        records = to_records(self._outputs, jax.tree.leaves(self._outputs)[0].shape[:2])
        distributed.gather_batches(records)
        return from_records(records, self._template)

    def _choose_max_steps(self) -> float:
        is_fixed = self._task.length is None or self._task.length.is_fixed
        is_known = is_fixed and not self._sample.stepper.traits.is_adaptive
        return self._options.max_steps or (math.inf if is_known else DEFAULT_MAX_STEPS)

    def _report_time(self, index: int, time: float) -> None:
        """Report that batch `index` has reached `time`. Only a fixed run has a known end."""
        lengths = self._task.spec.lengths
        fraction = 0.0
        if (duration := lengths.get("duration")) and not self._length.tolerance:
            fraction = time / float(duration + (lengths["transient"] or 0))
        self._progress.report(index, min(fraction, _MAX_UNFINISHED_FRACTION))

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        task, grid = self._task, self._grid
        settings: dict[str, Json] = {
            "grid": grid.compute_digest(),
            **task.settings,
            "max_steps": self._options.max_steps,
        }
        if task.length is None:  # The checkpoint cannot be extended.
            settings["duration"] = task.spec.lengths.get("duration")
        return compute_fingerprint(grid.make_sample_system(), self._sample, task.name, settings)

    def _compute_call_digest(self) -> str:
        fingerprint = format_exact_fields(self._fingerprint)
        return compute_digest(
            fingerprint, str(self._length), self._batch_size, not self._checkpoint
        )
