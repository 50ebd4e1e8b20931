"""Choosing the parameter interval and the run length from which one derivative is estimated."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lyapjax.analysis.grid.parameter_names import Parameter
from lyapjax.analysis.response_sampling import ResponseSampler
from lyapjax.core.status import ComputationError, Status
from lyapjax.core.verdict import Verdict
from lyapjax.engine.diagnostics.classification import is_chaotic
from lyapjax.engine.drivers.stopping import TOLERANCE_BUDGET_FACTOR
from lyapjax.results.spectrum import Spectrum
from lyapjax.statistics.slope_fit import SlopeFit

_INITIAL_RELATIVE_WIDTH = 0.03
_NARROWING_FACTOR, _MAX_NARROWING_COUNT = 4, 4
_WIDENING_FACTOR, _WIDENING_BUDGETS = 3, 4
"""The interval is widened if its slope would need more than that many budgets."""
_DEFAULT_RELATIVE_ERROR = 0.01
_MAX_REGULAR_FRACTION = 0.1
"""The fraction of orbits that may lie in periodic windows, where the system itself is chaotic."""
_MAX_RELATIVE_RESIDUAL = 0.1
"""Of λ₁. A larger residual of the fit is an abrupt change of the attractor."""
_FINAL_DURATION_FRACTION = 0.8
_DURATION_MARGIN, _MIN_DURATION_GROWTH = 1.2, 2
_MAX_ERROR_RATIO = 1e3


class ResponseEstimate(NamedTuple):
    """An exponent of minus infinity has a derivative of NaN."""

    fit: SlopeFit
    half_width: float
    exponents: Float[np.ndarray, " k"]
    value: Float[np.ndarray, " k"]
    error: Float[np.ndarray, " k"]


@dataclasses.dataclass(frozen=True)
class ResponseSearch:
    """Finds an interval that is narrow enough, and then runs that are long enough."""

    sampler: ResponseSampler
    parameter: Parameter
    scale: float | None
    duration: float | None
    tolerance: float | None

    def estimate_response(self) -> ResponseEstimate:
        """Raise `ComputationError` if no interval gives a derivative."""
        half_width = self.scale or _INITIAL_RELATIVE_WIDTH * self.parameter.magnitude
        budget_factor = TOLERANCE_BUDGET_FACTOR if self.tolerance else 1
        duration = max_duration = self.duration or self.sampler.max_duration * budget_factor
        if self.tolerance or not self.duration:
            duration = min(self.sampler.first_duration, max_duration)

        outcome = self._run_attempt(half_width, duration)
        if self.scale is None and isinstance(outcome, ResponseEstimate):
            outcome = self._widen_if_weak(outcome, duration, max_duration)
            half_width = outcome.half_width
        narrowing_count = 0
        while True:
            if isinstance(outcome, str):
                if self.scale is not None or narrowing_count == _MAX_NARROWING_COUNT:
                    raise self._make_error(half_width, outcome)
                half_width, narrowing_count = half_width / _NARROWING_FACTOR, narrowing_count + 1
            else:
                factor = self._compute_duration_factor(outcome)
                if factor <= 1 or duration > _FINAL_DURATION_FRACTION * max_duration:
                    return outcome
                growth = max(_DURATION_MARGIN * factor, _MIN_DURATION_GROWTH)
                duration = min(duration * growth, max_duration)
            outcome = self._run_attempt(half_width, duration)

    def _widen_if_weak(
        self, estimate: ResponseEstimate, duration: float, max_duration: float
    ) -> ResponseEstimate:
        """Return the estimate of a wider interval, if chaos hides the slope and that is smooth."""
        if not is_chaotic(self.sampler.pilot.verdict_code) or estimate.fit.is_rough.any():
            return estimate
        if self._compute_duration_factor(estimate) * duration <= _WIDENING_BUDGETS * max_duration:
            return estimate
        wider = self._run_attempt(_WIDENING_FACTOR * estimate.half_width, duration)
        return estimate if isinstance(wider, str) or wider.fit.is_rough.any() else wider

    def _run_attempt(self, half_width: float, duration: float) -> ResponseEstimate | str:
        """Return the estimate from one interval, or the reason why it has no derivative."""
        spectra = self.sampler.compute_spectra(self.parameter, half_width, duration)
        if not np.all(spectra.ok):
            return f"orbits end as '{np.asarray(spectra.status)[np.argmin(spectra.ok)]}'"
        estimate = _fit_response(self.sampler, spectra, half_width)
        # With `scale` the user has asked for the trend, whatever lies within the interval.
        failure_reason = (
            None if self.scale else _find_irregularity(self.sampler.pilot, spectra, estimate)
        )
        return failure_reason or estimate

    def _compute_duration_factor(self, estimate: ResponseEstimate) -> float:
        """Return the factor by which the runs must lengthen to reach the target error."""
        slopes, exponents = np.nan_to_num(np.abs([estimate.value, estimate.exponents]), posinf=0)
        # A slope of zero has no scale of its own, so it takes one from the leading exponents.
        min_scale = max(slopes[0], 0.1 * np.max(exponents[:2]) / self.parameter.magnitude)
        target = self.tolerance or _DEFAULT_RELATIVE_ERROR * np.maximum(slopes, min_scale)
        # No length of run reduces the bias of a rough curve.
        target = np.maximum(target, estimate.fit.is_rough * estimate.fit.bias / 2)
        error_ratio = np.max(estimate.fit.sampling_error / (target + np.finfo(float).tiny))
        return float(min(error_ratio, _MAX_ERROR_RATIO) ** 2)

    def _make_error(self, half_width: float, reason: str) -> ComputationError:
        remedy = "Move away from that value, or pass `scale` for the trend across it"
        remedy = "Pass a smaller `scale`" if self.scale else remedy
        return ComputationError(
            f"There is no derivative in {self.parameter.name} to find: within {half_width:.2g} of "
            f"{self.parameter.value:.9g}, {reason}. {remedy}.",
            Status.NO_DERIVATIVE,
        )


def _fit_response(
    sampler: ResponseSampler, spectra: Spectrum, half_width: float
) -> ResponseEstimate:
    is_finite = np.isfinite(np.asarray(spectra.exponents)).all(axis=0)
    exponents = np.where(is_finite, spectra.exponents, 0).astype(float)
    errors = np.where(is_finite, spectra.error, 0).astype(float)
    fit = SlopeFit.fit(sampler.offsets, half_width, exponents, errors)
    error, pilot = fit.error, sampler.pilot
    has_independent_errors = sampler.has_random_phases or is_chaotic(pilot.verdict_code)
    if pilot.verdict == Verdict.FIXED_POINT or not has_independent_errors:
        # These orbits may share one error, which their scatter cannot show.
        error = np.hypot(error, np.median(errors, axis=0) / half_width)
    return ResponseEstimate(
        fit=fit,
        half_width=half_width,
        exponents=np.where(is_finite, fit.intercept, -np.inf),
        value=np.where(is_finite, fit.slope, np.nan),
        error=np.where(is_finite, error, np.nan),
    )


def _find_irregularity(
    pilot: Spectrum, spectra: Spectrum, estimate: ResponseEstimate
) -> str | None:
    """Return why the exponents are not differentiable within the interval, or None if they are."""
    fit, chaotic_fraction = estimate.fit, np.mean(is_chaotic(spectra.verdict_code))
    may_be_chaotic = is_chaotic(pilot.verdict_code) or pilot.verdict == Verdict.UNDECIDED
    if chaotic_fraction >= 1 - _MAX_REGULAR_FRACTION and may_be_chaotic:
        is_large = fit.residual_rms[0] > _MAX_RELATIVE_RESIDUAL * estimate.exponents[0]
        return "the chaos changes abruptly" if fit.has_discontinuity[0] and is_large else None
    if chaotic_fraction > 0 or is_chaotic(pilot.verdict_code):
        return "chaos and regular motion meet"
    return "the exponents have a kink or a jump" if fit.has_discontinuity.any() else None
