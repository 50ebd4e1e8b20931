"""The Lyapunov spectrum as a grid task."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import numpy as np

from lyapjax.analysis.grid.batch_problem import Batch
from lyapjax.analysis.grid.ensemble_cells import finish_in_ensembles
from lyapjax.analysis.grid.task import AbstractGridTask
from lyapjax.analysis.spectrum import compute_spectrum
from lyapjax.analysis.spectrum_measurement import make_resume_template, measure_spectrum
from lyapjax.core.run_length import RunLength
from lyapjax.core.typing import Json
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.options import RunOptions, RunSpec
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.resume_state import ResumeState
from lyapjax.engine.drivers.stopping import StoppingCriterion, compute_ensemble_threshold
from lyapjax.engine.execution import cost_model
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.engine.execution.batched_values import mark_batched, unmark_batched
from lyapjax.results.spectrum import Spectrum
from lyapjax.steppers.base import AbstractStepper, Accuracy
from lyapjax.steppers.controller import MAX_TOLERANCE
from lyapjax.storage.checkpoint import Part
from lyapjax.storage.records import from_records, to_records

_ACCURACY = Accuracy(MAX_TOLERANCE, MAX_TOLERANCE)
"""The tight first steps that cost a single run nothing would double the time of a sweep."""
_BLOCK_COUNT = 32
"""The number of partial sums of a cell. More would cost as much as a short run."""
_MIN_RECOMPUTED_CELLS, _MAX_RECOMPUTED_SECONDS = 1024, 5e-5
"""A batch of so many cells, each so cheap, is recomputed as fast as its state could be stored."""


@dataclasses.dataclass(frozen=True)
class SpectrumTask(AbstractGridTask[Spectrum]):
    run_length: RunLength
    transient: float | None
    name: str = "sweep"
    has_costly_postprocessing: ClassVar[bool] = True

    @property
    def spec(self) -> RunSpec:
        lengths = {"duration": self.run_length.duration, "transient": self.transient}
        return RunSpec(
            _ACCURACY, lengths, block_count=_BLOCK_COUNT, other_inputs=self.run_length.tolerance
        )

    @property
    def settings(self) -> Mapping[str, Json]:
        return {"transient": self.transient}

    @property
    def length(self) -> RunLength:
        return self.run_length

    def make_template(self, problem: Problem) -> Spectrum:
        stepper = problem.stepper
        code, time = np.int32(0), stepper.dtype.type(0)
        exponents = np.zeros(stepper.layout.tangent_count, stepper.dtype)
        return Spectrum(
            status_code=code,
            exponents=exponents,
            error=exponents,
            running=None,
            running_times=None,
            duration=time,
            transient=time,
            members=code,
            verdict_code=code,
            variables=stepper.traits.dimension,
            partial_sum_error=stepper.dtype.type(np.nan),
            reason_code=code,
        )

    def measure(self, problem: Problem) -> Spectrum:
        criterion = StoppingCriterion.from_length(problem.stepper, self.run_length)
        return measure_spectrum(problem, criterion, self.transient)[0]

    def plan_batches(
        self, plan: BatchPlan, stepper: AbstractStepper, cell_count: int
    ) -> tuple[BatchPlan, int]:
        return plan, _BLOCK_COUNT

    def measure_system(self, system: System, options: RunOptions, orbit_count: int = 1) -> Spectrum:
        return compute_spectrum(system, None, self.run_length, self.transient, options)

    def measure_batch(
        self, batch: Batch, earlier: Part | None
    ) -> tuple[Spectrum, np.ndarray | None]:
        problem, runner, batch_loop = batch.problem, batch.runner, batch.runner.batch_loop
        stepper = problem.stepper
        criterion = StoppingCriterion.from_length(stepper, self.run_length)
        criterion = batch_criterion = criterion.for_cell(batch_loop.max_steps)
        ensemble = BatchPlan.for_ensemble(stepper, max_threads=1)
        has_ensembles = (
            criterion.tolerance and ensemble.lane_count > 1 and batch_loop.plan.is_on_host
        )
        if has_ensembles:
            threshold = compute_ensemble_threshold(stepper, ensemble)
            batch_criterion = criterion._replace(ensemble_threshold=threshold)

        resume = None
        if earlier and earlier.resume_states is not None:
            records = np.resize(earlier.resume_states, batch_loop.plan.size)
            template = make_resume_template(batch.sample)
            resume = earlier.length, mark_batched(from_records(records, template))
        spectrum, state = measure_spectrum(problem, batch_criterion, self.transient, resume)
        if has_ensembles:
            spectrum, state = finish_in_ensembles(
                problem, runner, criterion, self.transient, spectrum, state
            )
        if not batch_loop.host_loop.checkpoints.is_enabled:
            return spectrum, None
        return spectrum, _encode_resume_state(stepper, state, runner.cell_count)


def _encode_resume_state(
    stepper: AbstractStepper, state: ResumeState, cell_count: int
) -> np.ndarray | None:
    """Return the records of a batch's `state`, or None if recomputing it is as fast."""
    state = jax.tree.map(lambda x: np.asarray(x)[:cell_count], unmark_batched(state))
    mean_cost = np.mean(state.orbit.previous_step_count) * stepper.hints.cost
    is_cheap = cost_model.estimate_cpu_seconds(mean_cost) < _MAX_RECOMPUTED_SECONDS
    if is_cheap and cell_count >= _MIN_RECOMPUTED_CELLS:
        return None
    return to_records(state, (cell_count,))
