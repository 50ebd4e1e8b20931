"""Finishing the cells of a sweep that need so many steps that each can fill the lanes by itself.

In their batch they would leave most lanes idle. An ensemble can also take cheaper, fixed steps.
"""

from __future__ import annotations

import dataclasses

import jax
import numpy as np

from lyapjax.analysis.spectrum_measurement import measure_spectrum
from lyapjax.core.progress import Progress
from lyapjax.core.status import ComputationError, Status
from lyapjax.core.verdict import Reason, Verdict
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.resume_state import ResumeState
from lyapjax.engine.drivers.stopping import StoppingCriterion
from lyapjax.engine.execution.batched import BatchedRunner
from lyapjax.engine.execution.batched_values import mark_batched, take_members, unmark_batched
from lyapjax.engine.execution.eager import EagerRunner
from lyapjax.results.spectrum import Spectrum

_MIN_CHAOTIC_ERRORS = 3
"""An ensemble needs chaos: a leading exponent this many standard errors above zero."""


def finish_in_ensembles(
    problem: Problem,
    runner: BatchedRunner,
    criterion: StoppingCriterion,
    transient: float | None,
    spectrum: Spectrum,
    state: ResumeState,
) -> tuple[Spectrum, ResumeState]:
    """Continue each chaotic cell of the batch `spectrum` that has not reached its tolerance."""
    cells = jax.tree.map(lambda x: x[: runner.cell_count], unmark_batched(spectrum))
    is_unfinished = cells.status_code == Status.TOLERANCE_NOT_REACHED.code
    is_chaotic = cells.exponents[:, 0] > _MIN_CHAOTIC_ERRORS * cells.error[:, 0]
    pending = np.flatnonzero(is_unfinished & is_chaotic)
    if not len(pending):
        return spectrum, state

    batch, host_loop = (spectrum, state), runner.batch_loop.host_loop
    checkpoint = host_loop.open_checkpoint(criterion, batch)
    finished_count, outputs = checkpoint.load((0, jax.tree.map(np.array, unmark_batched(batch))))
    for count, cell in enumerate(pending[finished_count:], finished_count + 1):
        inputs = problem.stepper, problem.start, problem.t0, batch
        stepper, start, t0, earlier = unmark_batched(take_members(inputs, cell))
        # One thread, because the other cores have batches of their own.
        cell_runner = EagerRunner(
            runner.batch_loop.loop, problem.block_count, start, Progress(False), host_loop, 1
        )
        cell_problem = dataclasses.replace(
            problem, stepper=stepper, runner=cell_runner, start=start, t0=t0
        )
        output = _continue_cell(cell_problem, criterion, transient, *earlier)
        for table, value in zip(*map(jax.tree.leaves, (outputs, output)), strict=True):
            table[cell] = value
        checkpoint.save_if_due((count, outputs), is_final=False)
    return mark_batched(outputs)


def _continue_cell(
    problem: Problem,
    criterion: StoppingCriterion,
    transient: float | None,
    spectrum: Spectrum,
    state: ResumeState,
) -> tuple[Spectrum, ResumeState]:
    try:
        spectrum, state = measure_spectrum(problem, criterion, transient, (criterion.length, state))
    except ComputationError as error:
        code = np.int32((error.status or Status.DIVERGED).code)
        spectrum = dataclasses.replace(
            spectrum,
            exponents=np.full_like(spectrum.exponents, np.nan),
            error=np.full_like(spectrum.error, np.nan),
            status_code=code,
            verdict_code=np.int32(Verdict.UNDECIDED.code),
            reason_code=np.int32(Reason.FAILED.code),
        )
        state = state._replace(orbit=state.orbit._replace(failure=code))
    return dataclasses.replace(spectrum, running=None, running_times=None), state
