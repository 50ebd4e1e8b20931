"""The outline of a long run: transient, measurement, self-checks, and a retry with new settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from lyapjax.core.status import Status
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, BoolScalar, Codes, FloatScalar, IntScalar
from lyapjax.engine.autodiff.undefined_derivative import mark_derivative_undefined
from lyapjax.engine.diagnostics.failures import compute_retry_settings, find_failure
from lyapjax.engine.diagnostics.norm_weights import (
    compute_initial_weights,
    compute_retry_weights,
    has_unusual_scales,
)
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.engine.diagnostics.pulse_search import has_unresolved_pulse
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.resume_state import ResumeState
from lyapjax.engine.drivers.transient import run_transient
from lyapjax.engine.execution.batched_values import unmark_batched
from lyapjax.engine.qr.state import OrbitState
from lyapjax.steppers.base import AbstractStepper

_MAX_ATTEMPT_COUNT = 3


class Measurement[Result](NamedTuple):
    """The `result` of an analysis, and what the self-checks need to know about its run."""

    result: Result
    orbit: OrbitState
    diagnostics: OrbitDiagnostics
    bias: Float[AnyArray, " k"]
    """The error of each exponent that is due to the step size."""
    rank_deficient_count: Float[AnyArray, "*k"]


class TimedMeasurement[Result](NamedTuple):
    measurement: Measurement[Result]
    transient: FloatScalar


class CheckedMeasurement[Result](NamedTuple):
    result: Result
    diagnostics: OrbitDiagnostics
    transient: FloatScalar
    failure: Codes
    """A `Status` code. It is zero after an eager call, which raises instead."""


class _Settings(NamedTuple):
    """What a retry may change. Under `vmap` a carried stepper would be copied for every member."""

    weights: Float[AnyArray, " n"]
    solver_settings: AnyArray


def run_measurement[Result](
    problem: Problem,
    measure: Callable[[AbstractStepper, OrbitState], Measurement[Result]],
    *,
    transient: FloatScalar | None,
    duration: FloatScalar | None,
    allow_rescaling: bool,
) -> CheckedMeasurement[Result]:
    """Call `run_with_retries`, and fail the run if a self-check shows an uncorrected fault."""
    measurement, transient = run_with_retries(
        problem, measure, transient=transient, duration=duration, allow_rescaling=allow_rescaling
    )
    failure = check_measurement(problem, measurement)
    return CheckedMeasurement(measurement.result, measurement.diagnostics, transient, failure)


def run_with_retries[Result](
    problem: Problem,
    measure: Callable[..., Measurement[Result]],
    *,
    transient: FloatScalar | None,
    duration: FloatScalar | None,
    allow_rescaling: bool,
    resume: ResumeState | None = None,
) -> TimedMeasurement[Result]:
    """Call `measure(stepper, orbit)` after the transient, and retry with corrected settings.

    Args:
        allow_rescaling: Whether the result is independent of the norm, which may then be weighted.
        resume: The end of an earlier run. The first attempt continues from it, and passes it to
            `measure` as a third argument.
    """
    runner, unused_resume = problem.runner, resume

    def run_attempt(settings: _Settings) -> tuple[_Settings, TimedMeasurement[Result], BoolScalar]:
        nonlocal unused_resume
        stepper = dataclasses.replace(problem.stepper, **settings._asdict())
        if earlier := unused_resume:
            unused_resume = None
            timed = TimedMeasurement(measure(stepper, earlier.orbit, earlier), earlier.start_time)
        else:
            orbit = run_transient(
                problem, stepper, problem.init_orbit(stepper), transient, duration
            )
            timed = TimedMeasurement(measure(stepper, orbit), orbit.clock)
        run = stepper, timed.measurement.orbit, timed.measurement.diagnostics
        solver_settings, is_repeated, may_need_weights = runner.apply(compute_retry_settings, *run)
        weights = stepper.weights
        if allow_rescaling:
            weights, is_repeated = runner.run_where(
                may_need_weights,
                lambda: runner.apply(_update_weights, *run, is_repeated),
                (weights, is_repeated),
            )
        return _Settings(weights, solver_settings), timed, is_repeated

    source = resume or problem.stepper
    weights = source.weights
    if allow_rescaling and not resume:
        weights = runner.run_where(
            has_unusual_scales(unmark_batched(problem.start)),
            lambda: runner.apply(
                compute_initial_weights, problem.stepper, problem.t0, problem.start
            ),
            weights,
        )
    return runner.repeat(
        run_attempt, _Settings(weights, source.solver_settings), _MAX_ATTEMPT_COUNT
    )


def check_measurement[Result](
    problem: Problem, measurement: Measurement[Result], other_failure: IntScalar = 0
) -> Codes:
    """Return the run's `Status` code, or zero. An eager call raises instead.

    `other_failure` is a code from the analysis's own checks, which apply last.
    """
    stepper, runner = problem.stepper, problem.runner
    # A batched run would pass the result through compiled code for nothing.
    without_result = measurement._replace(result=None)  # type: ignore[arg-type]
    code = runner.apply(_select_failure, stepper, without_result, other_failure)
    return runner.check_failure(stepper, measurement.orbit, code).failure


def mask_with_nan(failure: IntScalar, values: AnyArray) -> AnyArray:
    """Return `values`, or NaN with an undefined derivative where a traced run has failed."""
    if not is_traced(failure):
        return values
    return mark_derivative_undefined(failure != 0, values + jnp.where(failure == 0, 0, jnp.nan))


def _update_weights(
    stepper: AbstractStepper,
    orbit: OrbitState,
    diagnostics: OrbitDiagnostics,
    is_repeated: BoolScalar,
) -> tuple[Float[AnyArray, " n"], BoolScalar]:
    weights = compute_retry_weights(stepper, orbit, diagnostics)
    return weights, is_repeated | get_namespace(weights).any(weights != 1)


def _select_failure(
    stepper: AbstractStepper, measurement: Measurement[None], other_failure: IntScalar
) -> IntScalar:
    xp, diagnostics = get_namespace(stepper, measurement, other_failure), measurement.diagnostics
    code = find_failure(
        stepper, measurement.bias, measurement.rank_deficient_count, diagnostics.time_rounding_error
    )
    has_skipped_pulse = (code == 0) & has_unresolved_pulse(stepper, measurement.orbit)
    code = xp.where(has_skipped_pulse, Status.STEP_TOO_COARSE.code, code)
    code = xp.where(code == 0, other_failure, code)
    return xp.where(diagnostics.state_range.has_underflowed, Status.UNDERFLOWED.code, code)
