"""From a `Problem` to its `Spectrum`, in every mode of execution."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
from jaxtyping import Float

from lyapjax.core.run_length import RunLength
from lyapjax.core.status import Status
from lyapjax.core.tracers import attach_derivative, get_namespace, is_traced
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.core.verdict import Reason, Verdict
from lyapjax.engine.autodiff.undefined_derivative import mark_derivative_undefined
from lyapjax.engine.diagnostics.angles import can_lose_phase
from lyapjax.engine.diagnostics.classification import Classification, compute_zero_tolerance
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.engine.drivers.adaptive_duration import measure_adaptive_duration
from lyapjax.engine.drivers.confirmation import confirm_classification
from lyapjax.engine.drivers.fixed_duration import AverageResult, measure_fixed_duration
from lyapjax.engine.drivers.measurement import (
    Measurement,
    check_measurement,
    mask_with_nan,
    run_with_retries,
)
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.range_exit import measure_within_range
from lyapjax.engine.drivers.resume_state import ResumeState
from lyapjax.engine.drivers.spectrum_derivative import (
    attach_finite_time_derivative,
    attach_long_time_derivative,
)
from lyapjax.engine.drivers.stopping import StoppingCriterion
from lyapjax.engine.qr.state import OrbitState, make_random_tangents
from lyapjax.equations.periods import find_periods
from lyapjax.results.spectrum import Spectrum
from lyapjax.statistics.spectrum_estimate import SpectrumEstimate
from lyapjax.steppers.base import AbstractStepper
from lyapjax.steppers.stiff import make_stiff_stepper

_STIFF_BUDGET_DIVISOR = 4
"""An orbit that still drifts after the budget divided by this is repeated with a stiff method."""


def measure_spectrum(
    problem: Problem,
    criterion: StoppingCriterion,
    transient: float | None,
    resume: tuple[RunLength, ResumeState] | None = None,
) -> tuple[Spectrum, ResumeState]:
    """Return the spectrum, and the state from which a longer run can continue.

    `resume` is the length and the final state of an earlier run to continue.
    """
    if problem.stepper.is_linear and not problem.stepper.traits.is_ordinary:
        # The exponents do not depend on the state, which could overflow from any other start.
        start = jax.tree.map(get_namespace(problem.start).zeros_like, problem.start)
        problem = dataclasses.replace(problem, start=start)
    differentiable_problem = problem
    if problem.is_traced and criterion.is_open_ended:
        problem = problem.stop_gradient()
        criterion, transient = _stop_gradient((criterion, transient))
    problem = _enable_angle_wrapping(problem)
    stiff_stepper = None
    if criterion.is_open_ended and problem.eager_runner:
        stiff_stepper = make_stiff_stepper(problem.stepper)
    if stiff_stepper:
        criterion = criterion._replace(stiff_threshold=criterion.budget / _STIFF_BUDGET_DIVISOR)
    fixed_duration = None if criterion.is_open_ended else criterion.duration
    resumed_length, resumed_state = resume or (RunLength(), None)

    def measure_average(
        stepper: AbstractStepper, orbit: OrbitState, earlier: ResumeState | None = None
    ) -> Measurement[AverageResult]:
        if fixed_duration is None:
            return measure_adaptive_duration(problem, stepper, orbit, criterion, earlier)
        duration = fixed_duration - (resumed_length.duration or 0) if earlier else fixed_duration
        return measure_fixed_duration(problem, stepper, orbit, duration, earlier)

    timed = run_with_retries(
        problem,
        measure_average,
        transient=transient,
        duration=fixed_duration,
        allow_rescaling=True,
        resume=resumed_state,
    )
    # A longer run continues from here, even if the result comes from a shortened one.
    resume_state = timed.measurement.result.resume_state
    if not problem.is_traced:
        timed = measure_within_range(problem, timed, transient)
    measurement, runner = timed.measurement, problem.runner
    average, diagnostics = measurement.result, measurement.diagnostics
    estimate = average.estimate
    failure = check_measurement(
        problem, measurement, runner.apply(_find_limit_failure, estimate, diagnostics)
    )
    if stiff_stepper and estimate.is_slowly_drifting:
        return _measure_stiff(problem, stiff_stepper, criterion.length, transient), resume_state
    if problem.is_traced:
        is_limit = fixed_duration is None
        attach = attach_long_time_derivative if is_limit else attach_finite_time_derivative
        estimate = estimate._replace(exponents=attach(differentiable_problem, average, diagnostics))

    result = runner.apply(
        _make_spectrum,
        estimate,
        confirm_classification(problem, measurement, fixed_duration),
        failure,
        timed.transient,
        average.discarded_time,
        criterion.tolerance,
        dimension=problem.stepper.traits.dimension,
        has_running=not problem.is_batched,
    )
    return result, resume_state


def make_resume_template(problem: Problem) -> ResumeState:
    """Return a `ResumeState` with the structure, shapes and dtypes of an eager `problem`'s."""
    stepper = problem.stepper
    tangents = make_random_tangents(stepper, problem.seed, stepper.dtype)
    orbit = OrbitState.init(stepper, problem.start, problem.t0, tangents)
    return ResumeState.init(stepper, orbit, problem.block_count)


def _enable_angle_wrapping(problem: Problem) -> Problem:
    """Return `problem` with its periodic variables wrapped, which changes no exponent.

    In float32 an unwrapped angle soon loses the precision that its sine needs.
    """
    stepper = problem.stepper
    if not can_lose_phase(stepper) or stepper.equations.parts:
        return problem
    periods = problem.runner.apply(_find_periods, stepper, problem.start)
    return dataclasses.replace(problem, stepper=dataclasses.replace(stepper, periods=periods))


def _find_periods(stepper: AbstractStepper, start: Float[AnyArray, " n"]) -> Float[jax.Array, " n"]:
    periods = find_periods(stepper.equations, start, is_discrete=stepper.traits.is_discrete)
    return get_namespace(stepper, start).asarray(periods)


def _find_limit_failure(estimate: SpectrumEstimate, diagnostics: OrbitDiagnostics) -> IntScalar:
    """Return the `Status` code of a run that cannot give the long-time exponents, else zero."""
    xp = get_namespace(estimate, diagnostics)
    is_direction_lost = estimate.neutral_residual > compute_zero_tolerance(estimate, diagnostics)
    code = xp.where(is_direction_lost, Status.DIRECTION_LOST.code, 0)
    return xp.where(diagnostics.boundedness.is_running_away, Status.RAN_AWAY.code, code)


def _measure_stiff(
    problem: Problem, stiff_stepper: AbstractStepper, length: RunLength, transient: float | None
) -> Spectrum:
    """Repeat the run with `stiff_stepper`, and drop the extra exponent that it may compute."""
    criterion = StoppingCriterion.from_length(stiff_stepper, length)
    stiff_problem = dataclasses.replace(problem, stepper=stiff_stepper)
    result, _ = measure_spectrum(stiff_problem, criterion, transient)
    k = problem.stepper.layout.tangent_count
    exponents, error, running = jax.tree.map(
        lambda x: x[..., :k], (result.exponents, result.error, result.running)
    )
    return dataclasses.replace(result, exponents=exponents, error=error, running=running)


def _stop_gradient[Tree](tree: Tree) -> Tree:
    """Unlike `jax.lax.stop_gradient`, this leaves Python numbers concrete under `jit`."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


def _make_spectrum(
    estimate: SpectrumEstimate,
    classification: Classification,
    failure: IntScalar,
    transient: FloatScalar,
    discarded_time: FloatScalar,
    tolerance: float | None,
    *,
    dimension: int,
    has_running: bool,
) -> Spectrum:
    xp, series = get_namespace(estimate, failure, tolerance), estimate.series
    dtype, is_ok = estimate.exponents.dtype, failure == 0
    status = _choose_status(estimate, classification, tolerance)
    verdict_code = xp.where(is_ok, classification.verdict, Verdict.UNDECIDED.code)
    result = Spectrum(
        exponents=mask_with_nan(failure, estimate.exponents),
        error=mask_with_nan(failure, _stop_gradient(estimate.error).astype(dtype)),
        running=None,
        running_times=None,
        duration=series.duration,
        transient=xp.add(transient, discarded_time),
        members=estimate.members,
        verdict_code=verdict_code.astype(np.int32),
        status_code=xp.where(is_ok, status, failure).astype(np.int32),
        variables=dimension,
        partial_sum_error=_stop_gradient(estimate.partial_sum_error).astype(dtype),
        reason_code=xp.where(is_ok, classification.reason, Reason.FAILED.code).astype(np.int32),
    )
    if not has_running:
        return result
    # The blocks that a short run left empty repeat the first one that is not.
    rows = xp.maximum(np.arange(1, len(series.times)), xp.argmax(series.times > 0))
    running = mask_with_nan(failure, series.growth[rows] / series.times[rows, None])
    if is_traced(running):  # Its derivative is NaN whenever the exponents have one.
        running = attach_derivative(xp.broadcast_to(estimate.exponents, running.shape), running)
        running = mark_derivative_undefined(True, running)
    return dataclasses.replace(result, running=running, running_times=series.times[rows])


def _choose_status(
    estimate: SpectrumEstimate, classification: Classification, tolerance: float | None
) -> IntScalar:
    """Return the `Status` code of a run that has not failed."""
    xp = get_namespace(estimate, classification, tolerance)
    is_drifting = estimate.is_drifting & (classification.verdict == Verdict.UNDECIDED.code)
    is_imprecise = tolerance is not None and xp.any(estimate.error > tolerance)
    is_unsettled = estimate.is_unsettled | (classification.reason == Reason.SLOW_FORCING.code)
    status = xp.where(is_drifting, Status.UNSETTLED.code, Status.OK.code)
    status = xp.where(is_imprecise, Status.TOLERANCE_NOT_REACHED.code, status)
    return xp.where(is_unsettled, Status.UNSETTLED.code, status)
