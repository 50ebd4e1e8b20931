"""Checks after a run: which problems a repeat with other settings corrects, and which are fatal."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lyapjax.core.status import Status
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar, IntScalar
from lyapjax.engine.diagnostics.norm_weights import compute_retry_weights, may_need_weights
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.engine.qr.monitors import CycleMonitor, StepErrorMonitor
from lyapjax.engine.qr.state import OrbitState
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

MAX_TIME_ROUNDING_ERROR = 0.01
"""The largest relative change in the equations that one rounding of the time may cause."""
_MAX_GROWTH_ERROR_PER_STEP = 0.01
"""In e-folds: the largest error in the growth of a tangent that one fixed step may make."""
_MIN_SINGULAR_FRACTION = 0.2
"""The fraction of rank-deficient steps from which an exponent is minus infinity."""
_MIN_DIVERGED_NORM_RATIO = 1e6
"""The ratio of the state's norm to its initial norm above which a solver failure is divergence."""
_MIN_DRIFT_STEP_COUNT = 500
"""Fewer steps do not accumulate enough error to move an orbit."""


class RetrySettings(NamedTuple):
    """The corrections that the diagnostics of a run call for."""

    solver_settings: AnyArray
    has_changed: BoolScalar
    """Whether the run must be repeated because `solver_settings` differ from those it used."""
    may_need_weights: Bool[AnyArray, ""]
    """Whether `compute_retry_weights` may call for a repeat too."""


def estimate_step_bias(stepper: AbstractStepper, orbit: OrbitState) -> Float[AnyArray, " k"]:
    """Return the error in each exponent that is due to the step size.

    It is twice the difference between the growth rates at the full and at half the step size,
    because halving the step removes at least half of the error, whatever the method's order.
    Without a `StepErrorMonitor`, it is the bias that the stepper declares.
    """
    xp = get_namespace(stepper, orbit)
    monitor, k = orbit.monitor, stepper.layout.tangent_count
    if not isinstance(monitor, StepErrorMonitor):
        return xp.full(k, stepper.accuracy.known_bias, orbit.clock.dtype)
    discrepancy = xp.sum(monitor.discrepancy.reshape(-1, k), axis=0)
    monitored_time = xp.sum(monitor.elapsed) * stepper.time_unit
    return 2 * discrepancy / xp.where(monitored_time > 0, monitored_time, 1)


def find_failure(
    stepper: AbstractStepper,
    bias: Float[AnyArray, " k"],
    rank_deficient_count: Float[AnyArray, "*windows k"],
    time_rounding_error: FloatScalar = 0,
) -> IntScalar:
    """Return the `Status` code of a run that finished but is inaccurate, or else 0."""
    if not stepper.layout.tangent_count:
        return 0
    xp = get_namespace(stepper, bias, rank_deficient_count, time_rounding_error)
    traits, code = stepper.traits, 0
    if not traits.is_discrete:
        has_lost_precision = xp.any(rank_deficient_count > 0) & (not traits.can_collapse)
        code = xp.where(has_lost_precision, Status.PRECISION_LOST.code, code)
        is_step_too_coarse = xp.max(bias) * stepper.time_unit > _MAX_GROWTH_ERROR_PER_STEP
        is_step_too_coarse &= not traits.is_adaptive
        code = xp.where(is_step_too_coarse, Status.STEP_TOO_COARSE.code, code)
    is_clock_too_coarse = time_rounding_error > MAX_TIME_ROUNDING_ERROR
    return xp.where(is_clock_too_coarse, Status.CLOCK_TOO_COARSE.code, code)


def mark_failed(orbit: OrbitState, start: Float[AnyArray, " n"], code: IntScalar) -> OrbitState:
    """Return `orbit` with the failure `code`, unless it has failed already or `code` is 0."""
    xp = get_namespace(orbit, start, code)
    failure = xp.where(orbit.failure == 0, code, orbit.failure)
    norm, initial_norm = xp.max(xp.abs(orbit.point.state)), xp.max(xp.abs(start))
    is_huge = norm > _MIN_DIVERGED_NORM_RATIO * initial_norm
    has_diverged = (failure == Status.SOLVER_FAILED.code) & is_huge
    failure = xp.where(has_diverged, Status.DIVERGED.code, failure)
    return orbit._replace(failure=failure.astype(np.int32))


def is_singular(
    stepper: AbstractStepper,
    rank_deficient_count: Float[AnyArray, "*windows k"],
    step_count: FloatScalar,
) -> Bool[AnyArray, "*windows k"]:
    """Return which tangents were rank-deficient so often that their exponent is minus infinity."""
    is_frequent = rank_deficient_count >= _MIN_SINGULAR_FRACTION * step_count
    return (rank_deficient_count > 0) & (stepper.traits.can_collapse | is_frequent)


def compute_retry_settings(
    stepper: AbstractStepper, orbit: OrbitState, diagnostics: OrbitDiagnostics
) -> RetrySettings:
    """Return the solver settings for another attempt, and whether one is required."""
    xp = get_namespace(stepper, orbit, diagnostics)
    # Rounding may confine some variables while the others keep the whole state from recurring.
    has_spurious_cycle = diagnostics.subspace.is_repelling & ~diagnostics.subspace.contains_start
    if isinstance(orbit.monitor, CycleMonitor):
        has_spurious_cycle = xp.any(orbit.monitor.has_spurious_cycle) | has_spurious_cycle
    # Step errors accumulate without dissipation. They may also be the cause of a failure.
    can_drift = diagnostics.preserves_volume | (orbit.failure != 0)
    can_drift &= orbit.total_step_count > _MIN_DRIFT_STEP_COUNT
    solver_settings = stepper.accuracy.correct_settings(
        has_spurious_cycle=has_spurious_cycle, can_drift=can_drift
    )
    can_retry = (orbit.failure != Status.TOO_SLOW.code) & (orbit.failure != Status.RAN_AWAY.code)
    return RetrySettings(
        solver_settings=solver_settings,
        has_changed=xp.any(solver_settings != stepper.solver_settings) & can_retry,
        may_need_weights=may_need_weights(stepper, orbit, diagnostics) & can_retry,
    )


def needs_retry(
    stepper: AbstractStepper, orbit: OrbitState, diagnostics: OrbitDiagnostics
) -> BoolScalar:
    """Return whether the run is certain to be repeated, so that further rounds would be wasted."""
    retry = compute_retry_settings(stepper, orbit, diagnostics)
    # Under a trace, computing the weights here would slow down every compilation.
    if is_traced(retry.may_need_weights) or not retry.may_need_weights:
        return retry.has_changed
    return retry.has_changed | np.any(compute_retry_weights(stepper, orbit, diagnostics) != 1)
