"""Further evidence for a verdict, from the orbit beyond the end of the average.

Nothing here changes the exponents or their errors.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import jax
import numpy as np

from lyapjax.core.status import Status
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import BoolScalar
from lyapjax.core.verdict import Reason, Verdict
from lyapjax.engine.diagnostics.classification import (
    Classification,
    count_traversals,
    needs_longer_run,
)
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.engine.drivers.fixed_duration import AverageResult, measure_fixed_duration
from lyapjax.engine.drivers.measurement import Measurement
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.recurrence import measure_recurrence
from lyapjax.engine.execution.batched_values import mark_batched, unmark_batched
from lyapjax.engine.qr.state import OrbitState
from lyapjax.statistics.spectrum_estimate import SpectrumEstimate
from lyapjax.steppers.base import AbstractStepper

_EXTENSION_FACTOR = 3
_MAX_EXTENSION_COUNT = 3
_MAX_EXTENSION_WORK = 2e7
"""In the units of `CompilationHints.cost`."""
_MIN_EXTENDED_TRAVERSALS = 50
"""The orbit must have crossed its extent this many times. A shorter run stays undecided."""


class _Evidence(NamedTuple):
    classification: Classification
    orbit: OrbitState
    diagnostics: OrbitDiagnostics

    @classmethod
    def from_measurement(cls, measurement: Measurement[AverageResult]) -> _Evidence:
        result = measurement.result
        return cls(result.classification, result.resume_state.orbit, measurement.diagnostics)


def confirm_classification(
    problem: Problem, measurement: Measurement[AverageResult], duration: float | None
) -> Classification:
    """Follow an undecided orbit beyond a fixed `duration`, and test a torus for recurrence."""
    runner, resume_state = problem.runner, measurement.result.resume_state
    stepper = resume_state.configure_stepper(problem.stepper)
    evidence = _Evidence.from_measurement(measurement)
    if problem.is_traced:
        stepper, evidence = jax.lax.stop_gradient((stepper, evidence))
    elif duration is not None and stepper.forcing.samples is None:
        evidence = _extend_run(problem, stepper, evidence, measurement.result.estimate, duration)
    classification, orbit, diagnostics = evidence
    if stepper.traits.is_driven:
        return classification

    def test_recurrence() -> Classification:
        result = _reclassify(*measure_recurrence(problem, stepper, orbit, diagnostics))
        return mark_batched(result) if problem.is_batched else result

    verdict, failure = unmark_batched((classification.verdict, orbit.failure))
    is_torus = (verdict == Verdict.QUASI_PERIODIC.code) & (failure == 0)
    return runner.run_where(is_torus, test_recurrence, classification)


def _extend_run(
    problem: Problem,
    stepper: AbstractStepper,
    first: _Evidence,
    estimate: SpectrumEstimate,
    duration: float,
) -> _Evidence:
    """Return the evidence of the first further segment that decides, or else of the last."""
    runner = problem.runner
    durations = (duration * _EXTENSION_FACTOR**power for power in itertools.count(1))

    def measure_segment(orbit: OrbitState) -> tuple[OrbitState, _Evidence, BoolScalar]:
        latest = measure_fixed_duration(
            problem, stepper, orbit.reset_monitor(stepper), next(durations)
        )
        evidence = _Evidence.from_measurement(latest)
        classification, is_extended = runner.apply(
            _review_segment, stepper, evidence, latest.result.estimate, np.True_
        )
        return latest.orbit, evidence._replace(classification=classification), is_extended

    # One compiled review serves the first run too, so a sweep compiles nothing when it extends.
    _, is_extended = runner.apply(_review_segment, stepper, first, estimate, np.False_)
    return runner.run_where(
        is_extended,
        lambda: runner.repeat(measure_segment, first.orbit, _MAX_EXTENSION_COUNT),
        first,
    )


def _review_segment(
    stepper: AbstractStepper,
    evidence: _Evidence,
    estimate: SpectrumEstimate,
    is_extension: BoolScalar,
) -> tuple[Classification, BoolScalar]:
    """Return the classification of an extension, and whether another segment is required."""
    xp, orbit, diagnostics = get_namespace(evidence), evidence.orbit, evidence.diagnostics
    verdict, reason = evidence.classification
    has_failed = (orbit.failure != 0) | diagnostics.boundedness.is_running_away
    has_failed |= diagnostics.state_range.has_underflowed
    # A change of regime in an extension is beyond the user's run; the next segment starts after it.
    is_open = has_failed | (is_extension & (reason == Reason.REGIME_CHANGE.code))
    has_escaped = (orbit.failure == Status.DIVERGED.code) | diagnostics.boundedness.is_escaping
    open_reason = xp.where(has_escaped, Reason.UNBOUNDED.code, Reason.TOO_SHORT.code)
    classification = Classification(
        xp.where(is_open, Verdict.UNDECIDED.code, verdict).astype(np.int32),
        xp.where(is_open, open_reason, reason).astype(np.int32),
    )
    is_extended = needs_longer_run(stepper, estimate, diagnostics, classification) & ~has_failed
    is_extended &= count_traversals(estimate, diagnostics) > _MIN_EXTENDED_TRAVERSALS
    work = _EXTENSION_FACTOR * estimate.series.step_count * stepper.hints.cost
    return classification, is_extended & (work < _MAX_EXTENSION_WORK)


def _reclassify(is_nearly_periodic: BoolScalar, is_periodic: BoolScalar) -> Classification:
    xp = get_namespace(is_nearly_periodic, is_periodic)
    is_marginal = is_nearly_periodic & ~is_periodic
    verdict = xp.where(is_periodic, Verdict.PERIODIC.code, Verdict.QUASI_PERIODIC.code)
    return Classification(
        xp.where(is_marginal, Verdict.UNDECIDED.code, verdict).astype(np.int32),
        xp.where(is_marginal, Reason.MARGINAL.code, Reason.NONE.code).astype(np.int32),
    )
