"""The rounds of an open-ended average, and the rules that a single orbit and an ensemble share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar, IntScalar
from lyapjax.engine.diagnostics.classification import (
    classify_motion,
    count_forcing_cycles,
    needs_longer_run,
)
from lyapjax.engine.diagnostics.failures import MAX_TIME_ROUNDING_ERROR, find_failure, needs_retry
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics, diagnose_orbit
from lyapjax.engine.diagnostics.spectrum_estimate import estimate_spectrum
from lyapjax.engine.drivers.fixed_duration import count_blocks, divide_into_blocks
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.stopping import Expenditure, RoundPlan, StoppingCriterion
from lyapjax.engine.qr.state import UNLIMITED_STEPS, OrbitState, WindowResults
from lyapjax.statistics.growth_series import GrowthSeries
from lyapjax.statistics.spectrum_estimate import SpectrumEstimate
from lyapjax.steppers.base import AbstractStepper

MAX_ROUND_COUNT = 48

_MIN_FORCING_CYCLES = 8
_MAX_ROUNDING_GROWTH = 20
"""The factor by which one more round may increase the rounding error of a time or an angle."""


class AverageState(NamedTuple):
    """An average between two rounds."""

    orbit: OrbitState
    series: GrowthSeries
    plan: RoundPlan
    spent: Expenditure


class RoundResult(NamedTuple):
    state: AverageState
    estimate: SpectrumEstimate
    diagnostics: OrbitDiagnostics
    windows: WindowResults


def run_single_orbit(
    problem: Problem,
    stepper: AbstractStepper,
    criterion: StoppingCriterion,
    state: AverageState,
    should_stop: Callable[[RoundResult], bool] = lambda _: False,
) -> RoundResult:
    """Run rounds of one orbit until `criterion` ends them or `should_stop` holds."""
    runner = problem.runner

    def run_round(state: AverageState) -> tuple[AverageState, RoundResult, BoolScalar]:
        configured = dataclasses.replace(stepper, solver_settings=state.plan.solver_settings)
        state, lengths, max_steps = runner.apply(_begin_round, configured, criterion, state)
        orbit, windows = runner.advance(
            configured, state.orbit, lengths, max_steps, label="spectrum"
        )
        state, estimate, diagnostics = runner.apply(
            _end_round, stepper, criterion, problem.start, state._replace(orbit=orbit), windows
        )
        result = RoundResult(state, estimate, diagnostics, windows)
        return state, result, np.False_ if should_stop(result) else state.plan.has_next_round

    return runner.repeat(run_round, state, MAX_ROUND_COUNT)


def plan_windows(
    stepper: AbstractStepper, criterion: StoppingCriterion, state: AverageState, member_count: int
) -> tuple[Float[AnyArray, " blocks"], IntScalar]:
    """Return the window lengths of the next round, and the step count at which each window ends."""
    xp, block_count = get_namespace(state, criterion), state.series.block_count
    step_count = state.plan.step_count / member_count
    used_count = count_blocks(stepper, step_count, block_count)
    max_steps = xp.clip(xp.ceil(step_count / used_count), 1, UNLIMITED_STEPS).astype(np.int32)
    if criterion.duration is None:
        is_used = divide_into_blocks(stepper, block_count, used_count, block_count) > 0
        return xp.where(is_used, np.inf, 0), max_steps
    length = (criterion.duration - state.spent.duration) / (stepper.time_unit * member_count)
    if stepper.traits.has_integer_windows:
        length = xp.maximum(xp.round(length), 1)
    return divide_into_blocks(stepper, length, used_count, block_count), max_steps


def review_round(
    stepper: AbstractStepper,
    criterion: StoppingCriterion,
    state: AverageState,
    estimate: SpectrumEstimate,
    latest: GrowthSeries,
    *,
    must_stop: BoolScalar,
    needs_more_data: BoolScalar = False,
    speedup: float = 1,
) -> AverageState:
    """Return `state`, with the `latest` round charged to the budget and the next one planned."""
    spent = Expenditure(
        step_count=state.spent.step_count + latest.step_count / speedup,
        duration=state.spent.duration + latest.duration * estimate.members,
    )
    plan = criterion.plan_round(stepper, estimate, spent, speedup, needs_more_data=needs_more_data)
    can_continue = (state.orbit.failure == 0) & ~must_stop
    can_continue &= find_failure(stepper, estimate.bias, estimate.series.rank_deficient_count) == 0
    plan = plan._replace(has_next_round=plan.has_next_round & can_continue)
    return state._replace(plan=plan, spent=spent)


def _begin_round(
    stepper: AbstractStepper, criterion: StoppingCriterion, state: AverageState
) -> tuple[AverageState, Float[AnyArray, " blocks"], IntScalar]:
    xp = get_namespace(state)
    orbit, series = jax.tree.map(
        lambda restarted, continued: xp.where(state.plan.restarts, restarted, continued),
        (state.orbit.reset_monitor(stepper), state.series.make_empty()),
        (state.orbit, state.series),
    )
    return state._replace(orbit=orbit, series=series), *plan_windows(stepper, criterion, state, 1)


def _end_round(
    initial_stepper: AbstractStepper,
    criterion: StoppingCriterion,
    start: Float[AnyArray, " n"],
    state: AverageState,
    windows: WindowResults,
) -> tuple[AverageState, SpectrumEstimate, OrbitDiagnostics]:
    stepper = dataclasses.replace(initial_stepper, solver_settings=state.plan.solver_settings)
    latest = GrowthSeries.from_windows(windows, stepper.time_unit)
    state = state._replace(series=state.series.concatenate(latest))
    diagnostics = diagnose_orbit(stepper, start, state.orbit, windows, latest.block_count)
    estimate = estimate_spectrum(stepper, state.orbit, state.series, diagnostics)

    must_stop = needs_retry(initial_stepper, state.orbit, diagnostics)
    must_stop |= diagnostics.state_range.has_underflowed | diagnostics.boundedness.is_running_away
    # Another round might make the clock so coarse that the run fails.
    must_stop |= _MAX_ROUNDING_GROWTH * diagnostics.time_rounding_error > MAX_TIME_ROUNDING_ERROR
    needs_more_data = count_forcing_cycles(estimate, diagnostics) < _MIN_FORCING_CYCLES
    if criterion.tolerance is None:
        classification = classify_motion(stepper, estimate, diagnostics)
        needs_more_data |= needs_longer_run(stepper, estimate, diagnostics, classification)
    state = review_round(
        stepper,
        criterion,
        state,
        estimate,
        latest,
        must_stop=must_stop,
        needs_more_data=needs_more_data,
    )
    return state, estimate, diagnostics
