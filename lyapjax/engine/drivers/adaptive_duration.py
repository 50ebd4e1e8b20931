"""Averaging for an open length: rounds that grow until the standard errors are small enough.

Rounds are measured in steps and not in time, so the plan is the same on every time scale. A round
in which the regime changed is discarded, and so becomes part of the transient.
"""

from __future__ import annotations

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import FloatScalar
from lyapjax.engine.diagnostics.classification import Classification, classify_motion
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.engine.drivers.ensemble_average import EnsembleAverage
from lyapjax.engine.drivers.fixed_duration import AverageResult
from lyapjax.engine.drivers.measurement import Measurement
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.resume_state import ResumeState
from lyapjax.engine.drivers.rounds import AverageState, run_single_orbit
from lyapjax.engine.drivers.stopping import Expenditure, RoundPlan, StoppingCriterion
from lyapjax.engine.qr.state import OrbitState
from lyapjax.statistics.spectrum_estimate import SpectrumEstimate
from lyapjax.steppers.base import AbstractStepper

_MIN_RESUMED_DIVISOR = 8
"""The first round of a resumed run has at least the stored steps divided by this."""


def measure_adaptive_duration(
    problem: Problem,
    stepper: AbstractStepper,
    orbit: OrbitState,
    criterion: StoppingCriterion,
    earlier: ResumeState | None = None,
) -> Measurement[AverageResult]:
    """Average from `orbit` until `criterion` is met or its budget is spent.

    An `earlier` run that ended at `orbit` counts toward both.
    """
    runner = problem.runner
    initial = earlier or ResumeState.init(stepper, orbit, problem.block_count)
    state = runner.apply(_init_average, initial, stepper.dtype.type(criterion.first_round_steps))
    if eager_runner := problem.eager_runner:
        ensemble = EnsembleAverage(problem, eager_runner, stepper, criterion, initial)
        single = run_single_orbit(problem, stepper, criterion, state, ensemble.should_take_over)
        last = ensemble.run_rounds(single) if ensemble.should_take_over(single) else single
    else:
        last = single = run_single_orbit(problem, stepper, criterion, state)

    end = last.state.orbit
    classification, discarded_time = runner.apply(
        _conclude_average, stepper, end, last.estimate, last.diagnostics, initial.start_time
    )
    # An ensemble's step size suits only this criterion, so a longer run resumes the single orbit.
    resume_state = initial._replace(
        solver_settings=single.state.plan.solver_settings,
        orbit=single.state.orbit,
        series=single.state.series,
    )
    result = AverageResult(last.estimate, classification, discarded_time, resume_state)
    return result.to_measurement(end, last.diagnostics)


def _init_average(initial: ResumeState, step_count: FloatScalar) -> AverageState:
    xp, series = get_namespace(initial, step_count), initial.series
    step_count = xp.maximum(step_count, series.step_count / _MIN_RESUMED_DIVISOR)
    plan = RoundPlan(
        np.True_, step_count, step_count, series.step_count == 0, initial.solver_settings
    )
    return AverageState(
        initial.orbit, series, plan, Expenditure(series.step_count, series.duration)
    )


def _conclude_average(
    stepper: AbstractStepper,
    end: OrbitState,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    start_time: FloatScalar,
) -> tuple[Classification, FloatScalar]:
    """Return the classification, and the time that was discarded after the transient."""
    xp = get_namespace(end, estimate)
    discarded_time = xp.maximum(end.clock - start_time - estimate.series.duration, 0)
    return classify_motion(stepper, estimate, diagnostics), discarded_time
