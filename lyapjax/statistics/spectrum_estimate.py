"""The estimate of a spectrum from its growth series: exponents, standard errors and signs.

Each exponent is a mean growth rate. Its error is √(sampling² + bias² + rounding²), where

- the sampling error covers the finite duration: the variance of the growth, a change of regime,
  tangents that have not aligned, and shear;
- the bias covers the step size, as measured by half steps, by Liouville's theorem, and by the
  exponent that is known to be zero;
- the rounding error covers the sums and the QR factorizations.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.statistics.error_components import (
    add_divergence_bias,
    add_shear_error,
    estimate_alignment_error,
    estimate_cancellation_error,
    estimate_rounding_error,
)
from lyapjax.statistics.growth_series import MAX_NEUTRAL_GROWTH, GrowthSeries
from lyapjax.statistics.kaplan_yorke import compute_partial_sum_weights, propagate_errors
from lyapjax.statistics.neutral_exponent import (
    NeutralDirection,
    NeutralExponent,
    assess_neutral_exponent,
)
from lyapjax.statistics.standard_error import GrowthStatistics, compute_growth_statistics

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

MIN_CHAOTIC_GROWTH = 10
"""In e-folds: the total growth from which a positive exponent is evidence of chaos."""
_SIGNIFICANCE_THRESHOLD = 3
"""In multiples of an error: the distance from zero at which the sign of an exponent is known."""
_MAX_ZERO_GROWTH_RATIO = 2
"""The total growth of a zero exponent, relative to the range of its fluctuation."""
_ZERO_GROWTH_MARGIN = 3
"""In e-folds: further growth that counts as zero, for a series that hardly fluctuates."""
_MIN_IRREGULAR_FLUCTUATION = 1
"""In e-folds: the fluctuation above which an expanding orbit's rounding errors are random."""
_MIN_RELATIVE_DRIFT = 0.01
"""As a fraction of the exponent or of λ₁, if that is larger. A smaller drift is negligible."""
_MAX_CONSERVATIVE_IMBALANCE = 0.01
"""The largest |Σλ| / Σ|λ| of a full spectrum that counts as volume-preserving."""
_MIN_LONG_PATH_LENGTH = 1000
"""In multiples of the state's norm: the path length after which weak chaos would be visible."""


class RunSummary(NamedTuple):
    """The numerical properties of the run that produced a growth series."""

    step_bias: Float[AnyArray, " k"]
    """The estimated error of each exponent that is due to the step size."""
    is_singular: Bool[AnyArray, " k"]
    """Which tangents were annihilated, so that their exponents are minus infinity."""
    qr_interval: IntScalar
    """The number of steps between QR factorizations."""
    total_time: FloatScalar
    """The duration of the orbit, including its transient."""
    is_flow: bool
    is_full_spectrum: bool
    is_stiff: bool = False
    is_compensated: bool = False
    """Whether the growth was accumulated by compensated summation."""
    member_count: int = 1
    member_exponents: Float[np.ndarray, "members k"] | None = None
    """The exponents of each member, if an ensemble is large enough to estimate their variance."""


class MotionSummary(NamedTuple):
    """What is known about an orbit from its states, independently of its tangents."""

    characteristic_rate: Float[AnyArray, ""]
    """The mean speed divided by the norm of the state."""
    is_resting: Bool[AnyArray, ""]
    is_slowly_drifting: Bool[AnyArray, ""]
    """Whether a stiff orbit has not yet completed an oscillation."""
    preserves_volume: Bool[AnyArray, ""]
    has_incomplete_contraction: Bool[AnyArray, ""]
    """Whether volumes contract, but too slowly for an attractor to have been reached."""
    divergence: Float[AnyArray, ""] | None = None
    """The constant divergence of a flow, or NaN if it varies. None for any other system."""
    has_neutral_direction: bool = False
    """Whether a shift along the orbit gives another orbit."""
    neutral_direction: NeutralDirection | None = None
    """None unless the exponent of that direction can be used to measure the step bias."""


class SpectrumEstimate(NamedTuple):
    """A spectrum in descending order.

    If the error leaves the sign of an exponent undetermined, `is_positive`, `is_zero` and
    `is_negative` are all false.
    """

    exponents: Float[AnyArray, " k"]
    error: Float[AnyArray, " k"]
    sampling_error: Float[AnyArray, " k"]
    """The component of `error` that a longer run reduces."""
    bias: Float[AnyArray, " k"]
    """The component of `error` that a smaller step reduces."""
    is_positive: Bool[AnyArray, " k"]
    is_zero: Bool[AnyArray, " k"]
    is_negative: Bool[AnyArray, " k"]
    is_long: Bool[AnyArray, ""]
    """Whether the orbit is at rest, or so long that weak chaos would have been detected."""
    is_conservative: Bool[AnyArray, ""]
    """If so there is no attractor, and a change of regime is only sticking near a torus."""
    is_drifting: Bool[AnyArray, ""]
    """Whether a change of regime shifts any exponent by more than its bias and rounding error."""
    is_unsettled: Bool[AnyArray, ""]
    """Whether the average probably includes a transient."""
    is_slowly_drifting: Bool[AnyArray, ""]
    """Whether a stiff orbit has not yet completed an oscillation, and is not hyperchaotic."""
    series: GrowthSeries
    """With its columns in the order of `exponents`."""
    members: IntScalar
    """The number of orbits in the average."""
    neutral_residual: Float[AnyArray, ""]
    """Measured bias: the distance from zero of the nearest exponent, if a moving orbit of an
    autonomous flow must have a zero among these exponents and shows none. Otherwise 0."""
    partial_sum_error: Float[AnyArray, ""]
    """The standard error of the sum of the exponents up to the Kaplan-Yorke dimension."""

    @property
    def scales(self) -> Float[AnyArray, " k"]:
        """The magnitudes to which relative tolerances refer.

        Each is |λᵢ|, but at least the magnitude of the first finite, non-zero exponent.
        """
        xp = get_namespace(self.exponents, self.is_zero)
        magnitudes = xp.where(self.is_zero | xp.isinf(self.exponents), 0, xp.abs(self.exponents))
        return xp.maximum(magnitudes, magnitudes[xp.argmax(magnitudes > 0)])


class _ErrorBudget(NamedTuple):
    """The components of the error of each exponent, in the order of the series."""

    sampling: Float[AnyArray, " k"]
    bias: Float[AnyArray, " k"]
    rounding: Float[AnyArray, " k"]
    is_zero: Bool[AnyArray, " k"]


def compute_spectrum_estimate(
    xp: ModuleType, series: GrowthSeries, run: RunSummary, motion: MotionSummary
) -> SpectrumEstimate:
    """Return the exponents of `series` with their errors and signs, computed with `xp`."""
    rates, duration, is_singular = series.mean, series.duration, run.is_singular
    exponents = xp.where(is_singular, -np.inf, rates)
    order = xp.argsort(-exponents, stable=True)
    sum_weights = compute_partial_sum_weights(exponents[order])[xp.argsort(order)]
    statistics, sum_sampling_error = _compute_statistics(series, sum_weights, run)

    budget = _estimate_errors(xp, rates, series, statistics, run, motion)
    # This precedes the neutral exponent's bias: its neighbor has the opposite one, so they cancel.
    sum_systematic_error = propagate_errors(sum_weights, xp.hypot(budget.bias, budget.rounding))
    if motion.neutral_direction is None:
        neutral = NeutralExponent.empty(xp, rates)
    else:
        neutral = assess_neutral_exponent(
            xp, series, statistics, budget.is_zero, motion.neutral_direction, is_stiff=run.is_stiff
        )
    budget = _apply_neutral_exponent(xp, budget, neutral)
    budget = _add_convergence_errors(xp, rates, budget, statistics, neutral, run)
    if run.is_stiff and motion.has_neutral_direction:
        budget = _add_stiff_neutral_error(xp, rates, budget, run, motion)

    systematic_error = xp.hypot(budget.bias, budget.rounding)
    error = xp.hypot(budget.sampling, systematic_error)
    is_nonzero = ~budget.is_zero & (xp.abs(rates) > _SIGNIFICANCE_THRESHOLD * error)

    drift = xp.where(is_singular, 0, statistics.drift)
    # A short run of a large system may not complete an oscillation either, but it is hyperchaotic.
    chaotic_count = xp.sum(is_nonzero & (rates * duration > MIN_CHAOTIC_GROWTH))
    is_slowly_drifting = motion.is_slowly_drifting & (chaotic_count < 2)
    is_long = motion.is_resting | (motion.characteristic_rate * duration > _MIN_LONG_PATH_LENGTH)
    is_unsettled = _has_relevant_drift(xp, rates, drift, duration) | is_slowly_drifting
    is_unsettled |= is_long & motion.has_incomplete_contraction

    def sort_errors(errors: AnyArray) -> AnyArray:
        return xp.where(is_singular, 0, errors)[order]

    return SpectrumEstimate(
        exponents=exponents[order],
        error=sort_errors(error),
        sampling_error=sort_errors(budget.sampling),
        bias=sort_errors(budget.bias),
        is_positive=(is_nonzero & (exponents > 0))[order],
        is_zero=(budget.is_zero & ~is_singular)[order],
        is_negative=(is_singular | (is_nonzero & (rates < 0)))[order],
        is_long=is_long,
        is_conservative=_is_conservative(xp, rates, run, motion),
        is_drifting=xp.any(drift > systematic_error),
        is_unsettled=is_unsettled,
        is_slowly_drifting=is_slowly_drifting,
        series=series._replace(
            growth=xp.where(is_singular, -np.inf, series.growth)[:, order],
            rank_deficient_count=series.rank_deficient_count[order],
        ),
        members=np.int32(run.member_count),
        neutral_residual=neutral.residual,
        partial_sum_error=xp.hypot(sum_sampling_error, sum_systematic_error),
    )


def _compute_statistics(
    series: GrowthSeries, sum_weights: Float[AnyArray, " k"], run: RunSummary
) -> tuple[GrowthStatistics, Float[AnyArray, ""]]:
    """Return the statistics of the exponents, and the sampling error of their weighted sum.

    The sum has a series of its own, so its error allows for correlations between the exponents.
    In a large ensemble, the standard errors come from the variance between the members.
    """
    xp = get_namespace(series, sum_weights)

    def append_sum(columns: AnyArray) -> AnyArray:
        weighted_sum = xp.sum(columns * sum_weights, axis=1, keepdims=True)
        return xp.concatenate([columns, weighted_sum], axis=1)

    extended_series = series._replace(growth=append_sum(series.growth))
    statistics = compute_growth_statistics(extended_series, is_flow=run.is_flow)
    if run.member_exponents is not None:
        deviation = np.std(append_sum(run.member_exponents), axis=0, ddof=1)
        error = deviation / len(run.member_exponents) ** 0.5
        statistics = statistics._replace(error=error, bounded_error=error)
    sum_error = xp.hypot(statistics.error[-1], statistics.drift[-1])
    return GrowthStatistics._make(field[:-1] for field in statistics), sum_error


def _estimate_errors(
    xp: ModuleType,
    rates: Float[AnyArray, " k"],
    series: GrowthSeries,
    statistics: GrowthStatistics,
    run: RunSummary,
    motion: MotionSummary,
) -> _ErrorBudget:
    """Return the errors and the zero exponents that follow without assuming a neutral one."""
    bias = run.step_bias
    if run.is_full_spectrum and motion.divergence is not None:
        bias = add_divergence_bias(xp, rates, bias, motion.divergence)

    fluctuation = statistics.fluctuation_range
    rounding = estimate_rounding_error(
        xp, rates, series, member_count=run.member_count, is_compensated=run.is_compensated
    )
    is_irregular = (xp.max(rates) > 0) & (xp.max(fluctuation) > _MIN_IRREGULAR_FLUCTUATION)
    cancellation = estimate_cancellation_error(
        xp, rates, series, member_count=run.member_count, qr_interval=run.qr_interval
    )
    rounding = rounding + xp.where(is_irregular, 0, cancellation)

    # Growth that stays within its own fluctuation, after allowing for bias, is not exponential.
    min_growth = (xp.abs(rates) - _SIGNIFICANCE_THRESHOLD * bias) * series.duration
    is_zero = (fluctuation < MAX_NEUTRAL_GROWTH) & (
        min_growth < _MAX_ZERO_GROWTH_RATIO * fluctuation + _ZERO_GROWTH_MARGIN
    )
    return _ErrorBudget(sampling=statistics.error, bias=bias, rounding=rounding, is_zero=is_zero)


def _apply_neutral_exponent(
    xp: ModuleType, budget: _ErrorBudget, neutral: NeutralExponent
) -> _ErrorBudget:
    return _ErrorBudget(
        sampling=xp.where(neutral.is_neutral, neutral.sampling_error, budget.sampling),
        bias=xp.maximum(budget.bias, neutral.bias),
        rounding=budget.rounding,
        is_zero=budget.is_zero | neutral.is_neutral,
    )


def _add_convergence_errors(
    xp: ModuleType,
    rates: Float[AnyArray, " k"],
    budget: _ErrorBudget,
    statistics: GrowthStatistics,
    neutral: NeutralExponent,
    run: RunSummary,
) -> _ErrorBudget:
    """Increase the sampling error for a change of regime, unaligned tangents, and shear."""
    sampling = xp.hypot(budget.sampling, statistics.drift)
    sampling = xp.maximum(sampling, estimate_alignment_error(rates, run.total_time))
    may_have_shear = budget.is_zero & ~neutral.is_neutral
    sampling = xp.where(may_have_shear, add_shear_error(xp, rates, sampling), sampling)
    return budget._replace(sampling=sampling)


def _add_stiff_neutral_error(
    xp: ModuleType,
    rates: Float[AnyArray, " k"],
    budget: _ErrorBudget,
    run: RunSummary,
    motion: MotionSummary,
) -> _ErrorBudget:
    """Mark the exponent nearest to zero as zero, and add its magnitude to every error.

    The fast jumps of a stiff oscillation amplify the error along the orbit.
    """
    includes_zero = run.is_full_spectrum | (xp.min(rates) < 0)
    is_oscillating = ~motion.is_resting & ~motion.is_slowly_drifting
    magnitudes = xp.abs(rates)
    is_neutral = is_oscillating & includes_zero & (magnitudes == xp.min(magnitudes))
    return budget._replace(
        rounding=budget.rounding + xp.sum(magnitudes * is_neutral),
        is_zero=budget.is_zero | is_neutral,
    )


def _has_relevant_drift(
    xp: ModuleType,
    rates: Float[AnyArray, " k"],
    drift: Float[AnyArray, " k"],
    duration: FloatScalar,
) -> Bool[AnyArray, ""]:
    scales = xp.maximum(xp.abs(rates), xp.abs(xp.max(rates)))
    return xp.any((drift * duration > MAX_NEUTRAL_GROWTH) & (drift > _MIN_RELATIVE_DRIFT * scales))


def _is_conservative(
    xp: ModuleType, rates: Float[AnyArray, " k"], run: RunSummary, motion: MotionSummary
) -> Bool[AnyArray, ""]:
    if run.is_full_spectrum:
        return xp.abs(xp.sum(rates)) < _MAX_CONSERVATIVE_IMBALANCE * xp.sum(xp.abs(rates))
    return motion.preserves_volume & run.is_flow
