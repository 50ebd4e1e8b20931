"""The Lyapunov spectrum."""

from __future__ import annotations

import dataclasses
import os
import warnings

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from lyapjax.analysis.spectrum_measurement import make_resume_template, measure_spectrum
from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.run_length import RunLength
from lyapjax.core.status import Status
from lyapjax.core.tracers import is_traced
from lyapjax.core.validation import check_positive
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.checkpointing import open_run_checkpoint
from lyapjax.engine.drivers.options import RunOptions, RunSpec
from lyapjax.engine.drivers.problem import Problem, check_system, prepare_problem
from lyapjax.engine.drivers.stopping import StoppingCriterion
from lyapjax.results.spectrum import Spectrum, restore_spectrum
from lyapjax.steppers.base import Accuracy
from lyapjax.steppers.controller import MAX_TOLERANCE
from lyapjax.storage.checkpoint import Part
from lyapjax.storage.records import from_records, to_records

ACCURACY = Accuracy(short_run=1e-9, long_run=MAX_TOLERANCE)

_MAX_SMALL_STATE_SIZE = 8
_SMALL_STATE_TOLERANCE_FACTOR = 2**-5
"""This halves the steps of a fifth-order method."""


@support_shard_map
def spectrum(
    system: System,
    x0: PyTree = None,
    *,
    duration: float | None = None,
    transient: float | None = None,
    k: int | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Spectrum:
    """Compute the Lyapunov exponents of the attractor that `x0` leads to, by Benettin's QR method.

    The tangent vectors follow M' = J M, and are orthonormalized, M = QR, as often as precision
    requires. Exponent i is the mean of ln Rᵢᵢ per unit of time.

    Args:
        system: A `Flow`, a `Map` or any other type of system.
        x0: The initial state. By default, that of the system.
        duration: Average one orbit for exactly this long. By default the run chooses its length.
            Together with `tolerance`, it is the maximum time to average over.
        transient: The time to discard first. By default, enough to align the tangent vectors.
        k: The number of leading exponents. By default, all.
        seed: Selects the initial tangent vectors, the members of an ensemble, and any noise.
        tolerance: Run until every standard error is below this.
        dtype: "float32" or "float64". The default is float64 wherever that is available.
        progress: Whether to show a progress bar. By default, only long runs do.
        checkpoint: A directory that stores the work. The same call resumes from it, and a call
            with a longer `duration` or a smaller `tolerance` extends it.

    Raises:
        ComputationError: If the result of a call outside `jit`, `vmap` and `grad` is unreliable.

    Example:
        >>> import lyapjax as lj
        >>> result = lj.spectrum(lj.systems.henon())
        >>> result.verdict, result.exponents.round(2)
        ('chaotic', array([ 0.42, -1.62]))
    """
    duration = check_positive("duration", duration)
    tolerance = check_positive("tolerance", tolerance)
    transient = check_positive("transient", transient, allow_zero=True)
    check_system(system)
    duration, transient = system.allot(duration, transient)
    length = RunLength(duration, tolerance)
    options = RunOptions(k=k, seed=seed, dtype=dtype, progress=progress, checkpoint=checkpoint)
    result = compute_spectrum(system, x0, length, transient, options)
    if is_traced(result):
        return result
    if not length.is_fixed and result.status != Status.OK:
        message = f"{result.status}: the largest error is {np.max(result.error):.2g}."
        warnings.warn(message, stacklevel=3)
    return _remove_repeated_times(result)


def compute_spectrum(
    system: System, x0: PyTree, length: RunLength, transient: float | None, options: RunOptions
) -> Spectrum:
    """Return the spectrum of one orbit, for arguments that have been validated."""
    lengths = {"duration": length.duration, "transient": transient}
    spec = RunSpec(ACCURACY, lengths, other_inputs=length.tolerance)
    with prepare_problem(system, x0, spec, options) as problem:
        if length.duration is None and length.tolerance is None:
            problem = _tighten_tolerance(problem)
        criterion = StoppingCriterion.from_length(problem.stepper, length)
        if options.max_steps is not None:
            criterion = criterion.limit_steps(options.max_steps)
        if options.checkpoint is None:
            return measure_spectrum(problem, criterion, transient)[0]
        return _measure_with_checkpoint(system, problem, criterion, transient, options.checkpoint)


def _tighten_tolerance(problem: Problem) -> Problem:
    """Halve a small system's steps, whose errors can shift its attractor without being detected."""
    stepper = problem.stepper
    if stepper.layout.state_size > _MAX_SMALL_STATE_SIZE:
        return problem
    settings = stepper.accuracy.scale_tolerance(_SMALL_STATE_TOLERANCE_FACTOR)
    return dataclasses.replace(
        problem, stepper=dataclasses.replace(stepper, solver_settings=settings)
    )


def _measure_with_checkpoint(
    system: System,
    problem: Problem,
    criterion: StoppingCriterion,
    transient: float | None,
    path: str | os.PathLike[str],
) -> Spectrum:
    length, settings = criterion.length, {"transient": transient}
    checkpoint = open_run_checkpoint(path, system, problem, "spectrum", settings, length)

    def compute_part(earlier: Part | None) -> Part:
        resume = None
        if earlier and earlier.resume_states is not None:
            template = make_resume_template(problem)
            resume = earlier.length, from_records(earlier.resume_states, template)
        result, resume_state = measure_spectrum(problem, criterion, transient, resume)
        return Part(length, to_records(result), to_records(resume_state))

    with checkpoint.explain_write_errors():
        records = checkpoint.load_or_compute(0, compute_part)
    fields = {name: records[name][()] for name in records.dtype.names or ()}
    return restore_spectrum(Spectrum, fields | {"variables": problem.stepper.traits.dimension})


def _remove_repeated_times(result: Spectrum) -> Spectrum:
    """Drop the running estimates of the blocks that a short run left empty."""
    running, times = result.running, result.running_times
    if running is None or times is None or np.all(np.diff(times) > 0):
        return result
    _, rows = np.unique(times, return_index=True)
    return dataclasses.replace(result, running=running[rows], running_times=times[rows])
