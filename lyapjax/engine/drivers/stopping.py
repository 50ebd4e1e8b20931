"""When a run of open length stops, and how long its next round is.

Budgets are amounts of *work*: a step count times `CompilationHints.cost`. They are part of the
definition of a default result, so nothing here reads a clock or `execution.cost_model`.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from lyapjax.compiler.backend import get_backend
from lyapjax.core.run_length import RunLength
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.statistics.spectrum_estimate import SpectrumEstimate
from lyapjax.steppers.base import AbstractStepper

TOLERANCE_BUDGET_FACTOR = 60
"""An explicit `tolerance` may take this many times the default budget."""

_DEFAULT_RELATIVE_ERROR = 1e-3
_DEFAULT_WORK = 1.5e9
_MIN_DEFAULT_STEPS = 256
"""Fewer steps give no standard error, so the default budget allows these whatever they cost."""
_MIN_PARTIAL_BUDGET = 4096
"""In steps. No fraction of the default budget falls below this, unless the whole budget does."""
_CACHED_ELEMENTS, _UNCACHED_COST_FACTOR = 2**15, 2.5
"""With more elements in its state and tangents, a flow's step is up to that much costlier."""
_CELL_ERROR_FACTOR, _CELL_BUDGET_FACTOR = 10, 1 / 64
"""The default error and budget of a sweep's cell, relative to those of a single run."""
_FIRST_ROUND_FRACTION, _FIRST_ROUND_STEP_RANGE = 1 / 256, (1024, 16384)
_MAX_ROUND_GROWTH = 10
"""The largest ratio of a round's steps to those averaged so far."""
_EXTRAPOLATION_MARGIN, _MIN_TOTAL_GROWTH = 1.03, 1.1
_UNDECIDED_GROWTH = 4
"""The factor by which a run and its budget grow while chaos is neither shown nor excluded."""
_NEUTRAL_BUDGET_DIVISOR = 8
"""A run whose exponents are all zero gains little from more steps."""
_UNREACHABLE_FACTOR = 1000
"""A tolerance that needs this many times its budget gets only the default one."""
_MIN_TOLERANCE_FACTOR = 1e-3
"""The largest reduction of the solver's tolerance in one round."""
_MIN_RESTART_FRACTION, _MIN_EXTENSION_FRACTION = 0.5, 0.05
"""The remaining budget, relative to the steps so far, that justifies a restart or another round."""
_ENSEMBLE_MARGIN = 0.75

_ENSEMBLE_WORK, _ENSEMBLE_REFERENCE_ELEMENTS = 2e8, 12
"""The work that repays compiling an ensemble whose orbits have that many elements each."""
_CPU_LANES_PER_STEP, _ACCELERATOR_LANES_PER_STEP = 5, 500
"""The number of lanes whose steps are charged to the budget as one step."""
_MIN_ACCELERATOR_STEP_WORK = 15_000


def compute_default_budget(stepper: AbstractStepper) -> float:
    """Return the number of steps that a call with no settings may average over."""
    element_count = stepper.layout.state_size * (stepper.layout.tangent_count + 1)
    factor = np.clip(element_count / _CACHED_ELEMENTS, 1, _UNCACHED_COST_FACTOR)
    cost = stepper.hints.cost * (1 if stepper.traits.is_discrete else float(factor))
    return max(_DEFAULT_WORK / cost, _MIN_DEFAULT_STEPS)


def compute_lane_work(cost: float, lane_count: int) -> float:
    """Return the work that a budget is charged for one step of `lane_count` orbits in lockstep."""
    if get_backend().is_host:
        return cost * max(lane_count / _CPU_LANES_PER_STEP, 1)
    return max(cost * lane_count / _ACCELERATOR_LANES_PER_STEP, _MIN_ACCELERATOR_STEP_WORK)


def compute_ensemble_speedup(stepper: AbstractStepper, plan: BatchPlan) -> float:
    """Return the number of an ensemble's steps that are charged as one step of a single orbit."""
    cost = stepper.hints.cost
    return plan.size / (compute_lane_work(cost, plan.lane_count) / compute_lane_work(cost, 1))


def compute_ensemble_threshold(stepper: AbstractStepper, plan: BatchPlan) -> float:
    """Return the step count that repays an ensemble, whose compilation is quadratic in its size."""
    layout = plan.layout
    element_count = layout.state_size * (layout.tangent_count + 1) if plan.lane_count > 1 else 0
    relative_size = max(element_count / _ENSEMBLE_REFERENCE_ELEMENTS, 1)
    return _ENSEMBLE_WORK * relative_size**2 / stepper.hints.cost


def should_use_ensemble(
    estimate: SpectrumEstimate, required_steps: FloatScalar, threshold: float
) -> BoolScalar:
    """Return whether an ensemble should take the remaining `required_steps`."""
    xp, averaged_steps = get_namespace(estimate, required_steps), estimate.series.step_count
    # A short run overstates its errors, and so the steps that remain.
    certain_steps = xp.clip(20 * averaged_steps, required_steps / 10, required_steps)
    # Copies of a regular orbit would only repeat it.
    is_mixing = estimate.is_positive[0] & ~estimate.is_drifting & ~estimate.is_unsettled
    return is_mixing & (certain_steps > threshold) & (required_steps > 3 * averaged_steps)


class RoundPlan(NamedTuple):
    has_next_round: BoolScalar
    step_count: FloatScalar
    """Of the next round, summed over the members."""
    required_steps: FloatScalar
    """The further steps that the criterion appears to need, within the budget."""
    restarts: BoolScalar
    """Whether the next round discards the average so far."""
    solver_settings: AnyArray


class Expenditure(NamedTuple):
    """What a run has used so far, including the rounds that it discarded."""

    step_count: FloatScalar
    """An ensemble's steps are divided by its speedup."""
    duration: FloatScalar
    """Summed over the members."""


class StoppingCriterion(NamedTuple):
    """The standard errors to reach, and the budget for them."""

    tolerance: float | None
    duration: float | None
    relative_error: float
    """The target if there is no `tolerance`."""
    budget: float
    """The steps of a single orbit that a call with no settings may take."""
    max_steps: float
    """The steps that a `tolerance` may take."""
    ensemble_threshold: float = math.inf
    """A sweep's cell that needs more steps than this stops, so that an ensemble can take over."""
    stiff_threshold: float = math.inf
    """An orbit that still drifts slowly after this many steps stops, for a stiff method."""

    @classmethod
    def from_length(cls, stepper: AbstractStepper, length: RunLength) -> Self:
        # The transient and any repeats must fit within the clock's range too.
        budget = min(compute_default_budget(stepper), stepper.traits.max_steps / 10)
        max_steps = TOLERANCE_BUDGET_FACTOR * budget if length.duration is None else math.inf
        return cls(length.tolerance, length.duration, _DEFAULT_RELATIVE_ERROR, budget, max_steps)

    @property
    def length(self) -> RunLength:
        return RunLength(self.duration, self.tolerance)

    @property
    def is_open_ended(self) -> bool:
        return not self.length.is_fixed

    @property
    def first_round_steps(self) -> float:
        min_steps, max_steps = _FIRST_ROUND_STEP_RANGE
        steps = self.budget * _FIRST_ROUND_FRACTION
        return float(np.clip(steps, min(min_steps, self.budget), max_steps))

    def for_cell(self, max_steps: float) -> Self:
        """Return the looser criterion of one cell of a sweep."""
        budget = max(_CELL_BUDGET_FACTOR * self.budget, min(_MIN_PARTIAL_BUDGET, self.budget))
        relative_error = _CELL_ERROR_FACTOR * self.relative_error
        return self._replace(relative_error=relative_error, budget=budget).limit_steps(max_steps)

    def limit_steps(self, max_steps: float) -> Self:
        return self._replace(budget=min(self.budget, max_steps), max_steps=max_steps)

    def get_target_errors(self, estimate: SpectrumEstimate) -> Float[AnyArray, " k"]:
        if self.tolerance is None:
            return self.relative_error * estimate.scales
        return self.tolerance * get_namespace(estimate, self.tolerance).ones_like(estimate.error)

    def plan_round(
        self,
        stepper: AbstractStepper,
        estimate: SpectrumEstimate,
        spent: Expenditure,
        speedup: float = 1,
        *,
        needs_more_data: BoolScalar = False,
    ) -> RoundPlan:
        """Return whether to run another round, and its length and solver settings.

        If `needs_more_data`, the run continues within its budget even if the errors are small.
        """
        xp = get_namespace(stepper, estimate, spent, self.tolerance, needs_more_data)
        averaged_steps, target = estimate.series.step_count, self.get_target_errors(estimate)
        solver_settings = self._refine_settings(stepper, estimate, target, speedup)
        is_refined = xp.any(solver_settings != stepper.solver_settings)

        error_ratio = _compute_error_ratio(estimate, target, is_refined)
        # Errors fall as 1 / T on a regular orbit, and as 1 / √T on a chaotic one.
        is_regular = xp.all(estimate.is_zero | estimate.is_negative)
        growth = xp.where(is_regular, error_ratio, error_ratio**2)
        is_done = ((error_ratio == 0) & ~is_refined) | xp.all(estimate.error <= target)
        # Exponents that are all zero so far may still turn out to be weak chaos.
        is_undecided = xp.all(estimate.is_zero) & ~estimate.is_long & (self.tolerance is None)
        is_undecided = is_undecided | needs_more_data
        growth = xp.where(is_undecided, xp.maximum(growth, _UNDECIDED_GROWTH), growth)
        is_done &= ~estimate.is_unsettled & ~is_undecided

        restarts = (estimate.is_drifting & ~estimate.is_conservative) | is_refined
        growth = xp.maximum(_EXTRAPOLATION_MARGIN * growth, _MIN_TOTAL_GROWTH)
        required = averaged_steps * (growth - xp.where(restarts, 0, 1))
        required = xp.where(estimate.is_drifting, 2 * averaged_steps, required)
        is_neutral = xp.all(estimate.is_zero) & xp.logical_not(needs_more_data)
        available = self._count_available_steps(
            stepper, estimate, spent, speedup, required, is_neutral
        )
        min_fraction = xp.where(restarts, _MIN_RESTART_FRACTION, _MIN_EXTENSION_FRACTION)
        is_affordable = available > averaged_steps * min_fraction

        # A long extrapolation tends to overshoot, so the round covers only half of it.
        step_count = xp.minimum(required, xp.maximum(2 * averaged_steps, required / 2))
        step_count = xp.minimum(
            xp.minimum(step_count, _MAX_ROUND_GROWTH * averaged_steps), available
        )
        required = xp.minimum(required, available)
        is_delegated = should_use_ensemble(
            estimate, _ENSEMBLE_MARGIN * required, self.ensemble_threshold
        )
        is_delegated |= estimate.is_slowly_drifting & (
            spent.step_count + step_count > self.stiff_threshold
        )
        has_next_round = ~is_done & is_affordable & ~is_delegated
        return RoundPlan(has_next_round, step_count, required, restarts, solver_settings)

    def _refine_settings(
        self,
        stepper: AbstractStepper,
        estimate: SpectrumEstimate,
        target: Float[AnyArray, " k"],
        speedup: float,
    ) -> AnyArray:
        """Return settings that reduce a step bias above half the target to a quarter of it."""
        xp, bias_scale = get_namespace(stepper, estimate, target), target
        if self.tolerance is None:
            # New settings restart the average, which is wasted if the sampling error will dominate.
            spent_fraction = xp.minimum(estimate.series.step_count / (self.budget * speedup), 1)
            bias_scale = xp.maximum(target, estimate.sampling_error * spent_fraction)
        is_biased = estimate.bias > bias_scale / 2
        factor = xp.min(xp.where(is_biased, bias_scale / (4 * estimate.bias), 1))
        factor = xp.where(xp.all(target > 0), xp.maximum(factor, _MIN_TOLERANCE_FACTOR), 1)
        return stepper.accuracy.scale_tolerance(factor)

    def _count_available_steps(
        self,
        stepper: AbstractStepper,
        estimate: SpectrumEstimate,
        spent: Expenditure,
        speedup: float,
        required_steps: FloatScalar,
        is_neutral: BoolScalar,
    ) -> FloatScalar:
        xp, series = get_namespace(stepper, estimate, spent), estimate.series
        if self.duration is not None:
            step_rate = series.step_count / (series.duration * estimate.members)
            return xp.minimum(
                (self.duration - spent.duration) * step_rate,
                (self.max_steps - spent.step_count) * speedup,
            )
        if self.tolerance is None:
            is_decided = estimate.is_positive[0] | estimate.is_negative[0] | estimate.is_long
            factor = xp.where(is_decided, 1, _UNDECIDED_GROWTH)
            factor = factor / xp.where(is_neutral, _NEUTRAL_BUDGET_DIVISOR, 1)
            min_budget = min(_MIN_PARTIAL_BUDGET, compute_default_budget(stepper))
            budget = xp.maximum(self.budget * factor, min_budget)
        else:
            is_unreachable = required_steps > _UNREACHABLE_FACTOR * self.max_steps
            budget = xp.where(is_unreachable, self.budget, self.max_steps)
        # After a late change of regime, the new one gets a budget of its own.
        return (budget * xp.where(estimate.is_unsettled, 2, 1) - spent.step_count) * speedup


def _compute_error_ratio(
    estimate: SpectrumEstimate, target: Float[AnyArray, " k"], is_refined: BoolScalar
) -> FloatScalar:
    """Return the largest ratio of a sampling error to its allowance, or 0 if none exceeds it.

    The allowance is √(target² − systematic²). It is at least a third of the systematic error, below
    which a longer run would hardly change the total.
    """
    xp, sampling_error = get_namespace(estimate, target, is_refined), estimate.sampling_error
    systematic = xp.sqrt(xp.maximum(estimate.error**2 - sampling_error**2, 0))
    expected_systematic = xp.where(is_refined, target / 4, systematic)
    allowance = xp.sqrt(xp.maximum(target**2 - expected_systematic**2, 0))
    allowance = xp.maximum(allowance, xp.where(is_refined, 0, systematic / 3))
    return xp.max(xp.where(sampling_error > allowance, sampling_error / allowance, 0))
