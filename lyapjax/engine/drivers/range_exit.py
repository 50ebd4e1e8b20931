"""Exponents of an orbit whose state overflows or underflows, from the part before it does."""

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar
from lyapjax.engine.diagnostics.state_range import get_underflow_threshold
from lyapjax.engine.drivers.fixed_duration import AverageResult, measure_fixed_duration
from lyapjax.engine.drivers.measurement import Measurement, TimedMeasurement
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.transient import run_transient
from lyapjax.steppers.base import AbstractStepper

_MAX_ATTEMPT_COUNT = 16
_TRANSIENT_FRACTION = 0.25
_MAX_RELATIVE_ERROR = 0.05
"""Exponents with larger standard errors have not converged."""
_MIN_STEP_COUNT = 8
_OVERFLOW_TIME_FRACTION = 0.9
"""Steps are already inaccurate shortly before an overflow."""
_MAX_RETRY_FRACTION = 0.7
"""The largest ratio of one attempt's length to that of the one before."""

type _TimedAverage = TimedMeasurement[AverageResult]


def measure_within_range(
    problem: Problem, first: _TimedAverage, transient: float | None
) -> _TimedAverage:
    """Repeat a run that left the floating-point range, ending it before that happens.

    Returns `first`, with its failure, unless the exponents of the shorter run have converged.
    """
    runner, measurement = problem.runner, first.measurement
    resume_state, diagnostics = measurement.result.resume_state, measurement.diagnostics
    stepper = resume_state.configure_stepper(problem.stepper)

    def run_attempt(max_time: FloatScalar) -> tuple[FloatScalar, _TimedAverage, BoolScalar]:
        new_transient, duration = runner.apply(_split_run, stepper, max_time, transient)
        orbit = run_transient(
            problem, stepper, problem.init_orbit(stepper), new_transient, duration
        )
        latest = measure_fixed_duration(problem, stepper, orbit, duration)
        max_time, is_repeated, is_converged = runner.apply(
            _review_attempt, stepper, measurement, latest, max_time
        )
        output = runner.run_where(
            is_converged, lambda: TimedMeasurement(latest, orbit.clock), first
        )
        return max_time, output, is_repeated

    def shorten_run() -> _TimedAverage:
        max_time = runner.apply(_get_time_in_range, measurement)
        return runner.repeat(run_attempt, max_time, _MAX_ATTEMPT_COUNT)

    return runner.run_where(diagnostics.state_range.has_left_range, shorten_run, first)


def _get_time_in_range(measurement: Measurement[AverageResult]) -> FloatScalar:
    xp, orbit = get_namespace(measurement), measurement.orbit
    fraction = xp.where(orbit.failure != 0, _OVERFLOW_TIME_FRACTION, 1)
    return fraction * measurement.diagnostics.state_range.time_in_range


def _split_run(
    stepper: AbstractStepper, max_time: AnyArray, transient: float | None
) -> tuple[FloatScalar, FloatScalar]:
    """Return a transient and a duration that add up to at most `max_time`."""
    xp = get_namespace(stepper, max_time, transient)
    length = _TRANSIENT_FRACTION * max_time
    if transient is not None:
        length = xp.minimum(transient, 2 * length)
    if stepper.traits.has_integer_windows:
        length, max_time = (
            xp.floor(x / stepper.time_unit) * stepper.time_unit for x in (length, max_time)
        )
    return length.astype(stepper.dtype), (max_time - length).astype(stepper.dtype)


def _review_attempt(
    stepper: AbstractStepper,
    first: Measurement[AverageResult],
    latest: Measurement[AverageResult],
    max_time: FloatScalar,
) -> tuple[FloatScalar, BoolScalar, BoolScalar]:
    """Return the next `max_time`, whether to try it, and whether `latest` can be returned."""
    xp = get_namespace(stepper, first, latest)
    estimate, diagnostics = latest.result.estimate, latest.diagnostics
    has_overflowed = first.orbit.failure != 0
    moduli = xp.abs(latest.orbit.point.state[: stepper.traits.variable_count])
    is_in_range = xp.any(
        first.diagnostics.state_range.is_vanished
        & (moduli > get_underflow_threshold(stepper.dtype))
    )
    is_in_range = (is_in_range | has_overflowed) & (latest.orbit.failure == 0)
    is_in_range &= ~diagnostics.state_range.is_trapped_at_zero

    max_error = _MAX_RELATIVE_ERROR * estimate.scales
    is_converged = is_in_range & xp.all(estimate.error <= max_error) & ~estimate.is_unsettled
    # An orbit that escapes after transient chaos has converged exponents, but no attractor.
    is_converged &= diagnostics.boundedness.grows_exponentially | ~has_overflowed

    is_long_enough = latest.orbit.total_step_count >= _MIN_STEP_COUNT
    max_time = xp.minimum(_get_time_in_range(latest), _MAX_RETRY_FRACTION * max_time)
    return max_time, ~is_in_range & is_long_enough, is_converged & is_long_enough
