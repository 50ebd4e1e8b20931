"""Continuing a long average on a chaotic attractor with an ensemble of orbits."""

from __future__ import annotations

import dataclasses
import functools
from typing import cast

import numpy as np

from lyapjax.core.status import ComputationError
from lyapjax.engine.diagnostics.failures import estimate_step_bias, needs_retry
from lyapjax.engine.diagnostics.spectrum_estimate import estimate_spectrum
from lyapjax.engine.drivers.ensemble import Ensemble
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.resume_state import ResumeState
from lyapjax.engine.drivers.rounds import (
    MAX_ROUND_COUNT,
    AverageState,
    RoundResult,
    plan_windows,
    review_round,
    run_single_orbit,
)
from lyapjax.engine.drivers.stopping import (
    StoppingCriterion,
    compute_ensemble_speedup,
    compute_ensemble_threshold,
    should_use_ensemble,
)
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.engine.execution.eager import EagerRunner
from lyapjax.engine.qr.state import UNLIMITED_STEPS
from lyapjax.statistics.spectrum_estimate import SpectrumEstimate
from lyapjax.steppers.base import AbstractStepper

_DEFAULT_THRESHOLD_FACTOR = 3
"""A call with no settings should seldom wait for the ensemble's compilation."""
_DECORRELATION_GROWTH = 20
"""In e-folds of the leading exponent, after which the members count as independent."""
_MIN_DECORRELATION_STEPS = 64
_MIN_AVERAGE_TO_TRANSIENT = 4
_TRANSIENT_FRACTION = 0.01
"""The fraction of an ensemble's steps that its members' own transient takes at least."""
_FIRST_ROUND_DIVISOR = 6
"""The single orbit's errors are rough, so the first round takes only part of the steps."""
_TRIAL_STEP_RANGE = 64, 2048
_MAX_BIAS_FRACTION, _TARGET_BIAS_FRACTION = 0.45, 0.33
"""Of the target error: the step bias that is accepted, and that which a new step size aims at."""


@dataclasses.dataclass(frozen=True)
class EnsembleAverage:
    """The part of an eager average that an ensemble takes over from a single orbit."""

    problem: Problem
    runner: EagerRunner
    stepper: AbstractStepper
    criterion: StoppingCriterion
    initial: ResumeState

    @functools.cached_property
    def plan(self) -> BatchPlan:
        return BatchPlan.for_ensemble(self.stepper, self.runner.max_threads)

    def should_take_over(self, single: RoundResult) -> bool:
        """Return whether an ensemble would finish sooner than the `single` orbit."""
        round_plan, estimate = single.state.plan, single.estimate
        if not (
            round_plan.has_next_round and self.stepper.traits.is_ordinary and self.plan.size > 1
        ):
            return False
        threshold = compute_ensemble_threshold(self.stepper, self.plan)
        if self.criterion.tolerance is None:
            threshold *= _DEFAULT_THRESHOLD_FACTOR
        return bool(
            should_use_ensemble(estimate, round_plan.required_steps, threshold)
            and round_plan.required_steps > self._count_min_steps(estimate)
        )

    def run_rounds(self, single: RoundResult) -> RoundResult:
        """Return the last round of the ensemble that starts from the `single` orbit."""
        try:
            return self._run_rounds(single, allow_fixed_step=True)
        except ComputationError:  # A rare event may have been too fast for a fixed step.
            return self._run_rounds(single, allow_fixed_step=False)

    def _run_rounds(self, single: RoundResult, *, allow_fixed_step: bool) -> RoundResult:
        ensemble, stepper = self._start_ensemble(single, allow_fixed_step)
        member_count = self.plan.size
        diagnostics, single_plan = single.diagnostics, single.state.plan
        speedup = compute_ensemble_speedup(self.stepper, self.plan)
        first_steps = max(
            float(single_plan.required_steps) / _FIRST_ROUND_DIVISOR,
            self._count_min_steps(single.estimate),
        )
        state = single.state._replace(
            plan=single_plan._replace(
                step_count=first_steps, restarts=True, solver_settings=stepper.solver_settings
            )
        )
        for _ in range(MAX_ROUND_COUNT):
            stepper = dataclasses.replace(stepper, solver_settings=state.plan.solver_settings)
            series = state.series
            if state.plan.restarts:
                ensemble.restart_average(stepper)
                series = series.make_empty()
            lengths, max_steps = plan_windows(stepper, self.criterion, state, member_count)
            latest = ensemble.advance(stepper, lengths, max_steps, "spectrum")
            state = state._replace(orbit=ensemble.summarize(), series=series.concatenate(latest))
            estimate = estimate_spectrum(
                stepper,
                state.orbit,
                state.series,
                diagnostics,
                member_count,
                ensemble.get_member_exponents(),
            )
            must_stop = needs_retry(self.stepper, state.orbit, diagnostics)
            state = review_round(
                stepper,
                self.criterion,
                state,
                estimate,
                latest,
                must_stop=must_stop,
                speedup=speedup,
            )
            outlier = ensemble.find_outlier(estimate.error)
            if outlier is not None and not (estimate.is_conservative or must_stop):
                # The chaos was transient, or has several regimes. Follow the member that left it.
                step_count = state.series.step_count / member_count
                plan = single_plan._replace(step_count=step_count, restarts=True)
                state = state._replace(orbit=ensemble.get_member(outlier), plan=plan)
                return run_single_orbit(self.problem, self.stepper, self.criterion, state)
            if not state.plan.has_next_round:
                break
        return single._replace(state=state, estimate=estimate)

    def _start_ensemble(
        self, single: RoundResult, allow_fixed_step: bool
    ) -> tuple[Ensemble, AbstractStepper]:
        """Return an ensemble that has run its own transient, and the stepper to continue with."""
        state, adaptive = single.state, self._configure_stepper(single.state)
        # Members decorrelate long before they forget their initial phases. What remains of those
        # biases the mean by as much as the ends of the runs scatter it.
        step_count = _TRANSIENT_FRACTION * state.plan.required_steps / self.plan.size
        min_steps = self._count_decorrelation_steps(single.estimate)
        transient_steps = int(np.clip(step_count, min_steps, UNLIMITED_STEPS - 1))

        def run_transient(stepper: AbstractStepper) -> Ensemble:
            ensemble = Ensemble.from_orbit(
                self.runner,
                self.plan,
                state.orbit,
                single.windows,
                adaptive.time_unit,
                int(self.problem.seed),
            )
            ensemble.restart_average(stepper)
            ensemble.advance(stepper, np.array([np.inf]), transient_steps, "transient")
            return ensemble

        if allow_fixed_step and adaptive.make_fixed_stepper(1.0):
            # Error control doubles the cost of a step. So a fixed step is faster if it is accurate
            # enough at over half the mean size.
            mean_size, size = self._measure_step_sizes(state, adaptive)
            target = self.criterion.get_target_errors(single.estimate)
            while size > mean_size / 2 and (fixed := adaptive.make_fixed_stepper(size)):
                ensemble = run_transient(fixed)
                bias_fraction = np.max(estimate_step_bias(fixed, ensemble.summarize()) / target)
                if bias_fraction < _MAX_BIAS_FRACTION:
                    return ensemble, fixed
                size *= (_TARGET_BIAS_FRACTION / bias_fraction) ** 0.2  # The method has order 5.
        return run_transient(adaptive), adaptive

    def _configure_stepper(self, state: AverageState) -> AbstractStepper:
        """Return the members' stepper, with the accuracy of one orbit that took all their steps."""
        required_steps = state.plan.required_steps
        stepper = dataclasses.replace(
            self.stepper, layout=self.plan.layout, solver_settings=state.plan.solver_settings
        )
        accuracy = stepper.accuracy
        factor = accuracy.get_tolerance(required_steps) / accuracy.get_tolerance(0)
        stepper = dataclasses.replace(stepper, solver_settings=accuracy.scale_tolerance(factor))
        # A map of one variable has so few states that this many steps visit some twice. Members
        # would then repeat each other, which their scatter cannot show, unless they are dithered.
        max_distinct_steps = np.finfo(stepper.dtype).eps ** -0.5 / 4
        if stepper.traits.dimension == 1 and required_steps > max_distinct_steps:
            settings = stepper.accuracy.correct_settings(
                has_spurious_cycle=np.True_, can_drift=np.False_
            )
            stepper = dataclasses.replace(stepper, solver_settings=settings)
        return stepper

    def _measure_step_sizes(
        self, state: AverageState, adaptive: AbstractStepper
    ) -> tuple[float, float]:
        """Return the mean adaptive step size, and the fixed one with the same mean error."""
        stepper = dataclasses.replace(self.stepper, solver_settings=adaptive.solver_settings)
        lengths = np.full(int(np.clip(state.series.step_count / 16, *_TRIAL_STEP_RANGE)), np.inf)
        _, trial = self.runner.advance(stepper, state.orbit, lengths, np.int32(1), label="spectrum")
        mean_size = np.sum(trial.elapsed) / np.sum(trial.step_count)
        relative_sizes = trial.elapsed[(trial.step_count == 1) & (trial.elapsed > 0)] / mean_size
        # The error per unit time goes as size⁴, so the shortest steps decide.
        return mean_size, mean_size * (len(relative_sizes) / np.sum(relative_sizes**-4.0)) ** 0.25

    def _count_decorrelation_steps(self, estimate: SpectrumEstimate) -> float:
        """Return the steps in which the members' tangents align and their states decorrelate."""
        series, initial = estimate.series, self.initial
        steps_per_e_fold = cast(
            float, series.step_count / (series.duration * estimate.exponents[0])
        )
        alignment_steps = float(initial.orbit.total_step_count - initial.series.step_count) / 2
        return max(
            alignment_steps, _DECORRELATION_GROWTH * steps_per_e_fold, _MIN_DECORRELATION_STEPS
        )

    def _count_min_steps(self, estimate: SpectrumEstimate) -> float:
        return (
            _MIN_AVERAGE_TO_TRANSIENT * self.plan.size * self._count_decorrelation_steps(estimate)
        )
