"""Classification of the motion from a spectrum, its errors, and the diagnostics of the orbit.

The verdict comes from an ordered list of rules, of which the first that applies is used.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar, IntScalar
from lyapjax.core.verdict import Reason, Verdict
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.statistics.growth_series import MAX_NEUTRAL_GROWTH
from lyapjax.statistics.spectrum_estimate import MIN_CHAOTIC_GROWTH, SpectrumEstimate
from lyapjax.steppers.base import AbstractStepper
from lyapjax.steppers.traits import SystemTraits

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

_MIN_SUSTAINED_GROWTH = 200
"""In e-folds. With more total growth, slow growth at the end does not imply transient chaos."""
_MIN_LATE_RATE_FRACTION = 0.25
"""Of λ₁. If the growth rate over the last quarter of a short run is less, the chaos has ended."""
_MIN_CYCLE_CONTRACTION = 50
"""In e-folds of the first non-zero exponent: the evidence that a cycle attracts."""
_MIN_TORUS_CONTRACTION = 3000
"""In e-folds of the first non-zero exponent. It replaces `SpectrumEstimate.is_long`."""
_MIN_SADDLE_GROWTH = 3
"""In e-folds over the last quarter of the run: the evidence that a resting state is unstable."""
_MAX_UNVERIFIED_CONTRACTION = 12
"""In e-folds of λ₁. After more, an orbit that approaches a fixed point has visibly slowed down."""
_MAX_SLOWING_RATE_RATIO = 10
"""The largest characteristic rate of an orbit that has slowed down, as a multiple of |λ₁|."""
_MIN_TORUS_TRAVERSALS = 4000
"""Before this many traversals, a flow's weakly attracting cycle may be classified as a torus."""
_MIN_CYCLE_TRAVERSALS = 2
"""A closed orbit crosses its extent at least twice."""
_MIN_CYCLE_PATH_LENGTH = 0.25
"""As a fraction of the state's norm: the path length that replaces `_MIN_CYCLE_TRAVERSALS`."""
_MAX_TORUS_RATE = 1e-3
"""The largest zero exponent of a torus, as a fraction of the rate of traversals."""
_MAX_ZERO_ERROR = 0.02
"""The largest error of a zero exponent, as a fraction of the fastest rate in the dynamics."""


class Classification(NamedTuple):
    """The codes of a `Verdict` and of its `Reason`."""

    verdict: Int[AnyArray, ""]
    reason: Int[AnyArray, ""]


class _Rule(NamedTuple):
    condition: BoolScalar
    verdict: Verdict
    reason_code: IntScalar = Reason.NONE.code


class _Instability(NamedTuple):
    """The evidence for exponential separation of nearby orbits."""

    is_unstable: Bool[AnyArray, ""]
    """Whether λ₁ is positive, and its growth is large and not transient."""
    chaotic_count: Int[AnyArray, ""]
    """The number of positive exponents within the orbit's invariant subspace, if `is_unstable`."""
    reason_code: Int[AnyArray, ""]
    """`Reason.TRANSVERSELY_UNSTABLE` if a positive exponent is transverse to that subspace."""

    def list_rules(self) -> list[_Rule]:
        return [
            _Rule(self.chaotic_count > 1, Verdict.HYPERCHAOTIC, self.reason_code),
            _Rule(self.chaotic_count > 0, Verdict.CHAOTIC, self.reason_code),
            _Rule(self.is_unstable, Verdict.UNSTABLE, self.reason_code),
        ]


def is_chaotic(code: IntScalar) -> BoolScalar:
    """Return, elementwise, whether a verdict `code` is chaotic or hyperchaotic."""
    return (code == Verdict.CHAOTIC.code) | (code == Verdict.HYPERCHAOTIC.code)


def count_forcing_cycles(
    estimate: SpectrumEstimate, diagnostics: OrbitDiagnostics
) -> Float[AnyArray, ""]:
    """Return the number of periods of the slowest forcing in the average, or infinity if none."""
    return diagnostics.min_frequency * estimate.series.duration


def count_traversals(
    estimate: SpectrumEstimate, diagnostics: OrbitDiagnostics
) -> Float[AnyArray, ""]:
    """Return the path length of the averaged orbit divided by its extent."""
    return diagnostics.speed * estimate.series.duration / diagnostics.extent


def compute_zero_tolerance(
    estimate: SpectrumEstimate, diagnostics: OrbitDiagnostics
) -> Float[AnyArray, ""]:
    """Return the largest error at which an exponent can count as zero."""
    xp = get_namespace(estimate, diagnostics)
    # The samples of a relaxation oscillation miss its jumps, but its exponents show their rate.
    magnitudes = xp.where(xp.isinf(estimate.exponents), 0, xp.abs(estimate.exponents))
    rate = xp.where(diagnostics.extent > 0, diagnostics.speed / diagnostics.extent, np.inf)
    return _MAX_ZERO_ERROR * xp.maximum(rate, xp.max(magnitudes))


def classify_motion(
    stepper: AbstractStepper, estimate: SpectrumEstimate, diagnostics: OrbitDiagnostics
) -> Classification:
    """Return `classify_spectrum` for the system of `stepper`."""
    # Determining linearity takes a trace, and it does not affect an ordinary system's verdict.
    is_linear = not stepper.traits.is_ordinary and stepper.is_linear
    return classify_spectrum(stepper.traits, estimate, diagnostics, is_linear=is_linear)


def needs_longer_run(
    stepper: AbstractStepper,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    classification: Classification,
) -> Bool[AnyArray, ""]:
    """Return `is_provisional` for the system of `stepper`."""
    return is_provisional(stepper.traits, estimate, diagnostics, classification)


def is_provisional(
    traits: SystemTraits,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    classification: Classification,
) -> Bool[AnyArray, ""]:
    """Return whether a longer run is likely to change `classification`."""
    xp = get_namespace(estimate)
    # A flow's tangents fluctuate so much that a weakly attracting cycle first resembles a torus.
    may_be_cycle = classification.verdict == Verdict.QUASI_PERIODIC.code
    may_be_cycle &= count_traversals(estimate, diagnostics) < _MIN_TORUS_TRAVERSALS
    may_be_cycle &= not traits.is_discrete
    # An exponent whose sign is undetermined, other than the neutral one, may be positive.
    unsigned_count = xp.sum(~estimate.is_positive & ~estimate.is_negative)
    may_be_hyperchaotic = classification.verdict == Verdict.CHAOTIC.code
    may_be_hyperchaotic &= unsigned_count > traits.has_neutral_direction
    is_too_short = classification.reason == Reason.TOO_SHORT.code
    return is_too_short | ((may_be_cycle | may_be_hyperchaotic) & ~estimate.is_conservative)


def classify_spectrum(
    traits: SystemTraits,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    *,
    is_linear: bool,
) -> Classification:
    """Return the first verdict for which there is evidence, or else `Reason.TOO_SHORT`.

    `is_linear` states that the Jacobian does not depend on the state.
    """
    xp = get_namespace(estimate, diagnostics)
    growth = estimate.exponents * estimate.series.duration
    is_resolved = estimate.error <= compute_zero_tolerance(estimate, diagnostics)
    has_slow_forcing = count_forcing_cycles(estimate, diagnostics) < 1
    rules = [
        _Rule(has_slow_forcing, Verdict.UNDECIDED, Reason.SLOW_FORCING.code),
        _Rule(estimate.is_unsettled, Verdict.UNDECIDED, Reason.REGIME_CHANGE.code),
    ]
    if traits.is_driven:
        rules += _list_driven_rules(xp, estimate, diagnostics, growth, is_linear)
    elif is_linear and traits.has_history:
        rules += _list_linear_delay_rules(traits, estimate, diagnostics, growth)
    else:
        rules += _list_general_rules(xp, traits, estimate, diagnostics, growth)
        rules += _list_regular_rules(xp, traits, estimate, diagnostics, growth, is_resolved)
    rules += _list_undecided_rules(xp, traits, estimate, is_resolved)
    return _select_first_rule(xp, rules)


def _select_first_rule(xp: ModuleType, rules: list[_Rule]) -> Classification:
    verdict_code, reason_code = xp.int32(Verdict.UNDECIDED.code), xp.int32(Reason.TOO_SHORT.code)
    for rule in reversed(rules):
        verdict_code = xp.where(rule.condition, rule.verdict.code, verdict_code)
        reason_code = xp.where(rule.condition, rule.reason_code, reason_code)
    return Classification(verdict_code.astype(np.int32), reason_code.astype(np.int32))


def _assess_instability(
    xp: ModuleType,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    growth: Float[AnyArray, " k"],
) -> _Instability:
    min_late_growth = _MIN_LATE_RATE_FRACTION * estimate.exponents[0] * diagnostics.late_duration
    has_ended = diagnostics.late_growth < min_late_growth
    is_unstable = estimate.is_positive[0] & (growth[0] > MIN_CHAOTIC_GROWTH)
    is_unstable &= ~has_ended | (growth[0] > _MIN_SUSTAINED_GROWTH)
    positive_count = xp.sum(estimate.is_positive)
    transverse_count = xp.sum(estimate.is_positive & diagnostics.subspace.is_transverse)
    return _Instability(
        is_unstable=is_unstable,
        chaotic_count=xp.where(is_unstable, positive_count - transverse_count, 0),
        reason_code=xp.where(
            transverse_count > 0, Reason.TRANSVERSELY_UNSTABLE.code, Reason.NONE.code
        ),
    )


def _is_approaching_rest(
    traits: SystemTraits,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    growth: Float[AnyArray, " k"],
) -> Bool[AnyArray, ""]:
    """Return whether an autonomous flow has λ₁ < 0, and slows down accordingly.

    If it does not slow down, the negative λ₁ is the zero exponent with an error.
    """
    is_slowing = growth[0] > -_MAX_UNVERIFIED_CONTRACTION
    is_slowing |= diagnostics.characteristic_rate < -_MAX_SLOWING_RATE_RATIO * estimate.exponents[0]
    is_slowing |= estimate.members > 1  # The diagnostics do not cover an ensemble's states.
    return estimate.is_negative[0] & is_slowing & traits.has_neutral_direction


def _list_driven_rules(
    xp: ModuleType,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    growth: Float[AnyArray, " k"],
    is_linear: bool,
) -> list[_Rule]:
    """Test the dependence on the initial state, since a driven orbit does not recur."""
    instability = _assess_instability(xp, estimate, diagnostics, growth)
    is_exponential = instability.is_unstable & diagnostics.boundedness.grows_exponentially
    is_exponential |= estimate.is_positive[0] & (diagnostics.is_resting | is_linear)
    return [
        _Rule(estimate.is_negative[0], Verdict.STABLE),
        _Rule(is_exponential, Verdict.UNSTABLE),
        *instability.list_rules(),
    ]


def _list_linear_delay_rules(
    traits: SystemTraits,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    growth: Float[AnyArray, " k"],
) -> list[_Rule]:
    """Test only λ₁, since the orbit of a linear delay equation starts at 0 instead of `x0`."""
    is_stable = estimate.is_negative[0]
    return [
        _Rule(estimate.is_positive[0], Verdict.UNSTABLE, Reason.UNBOUNDED.code),
        _Rule(estimate.is_zero[0] & estimate.is_long, Verdict.UNDECIDED, Reason.MARGINAL.code),
        _Rule(is_stable & diagnostics.is_resting, Verdict.FIXED_POINT),
        _Rule(_is_approaching_rest(traits, estimate, diagnostics, growth), Verdict.FIXED_POINT),
        _Rule(is_stable & (not traits.has_neutral_direction), Verdict.PERIODIC),
    ]


def _list_general_rules(
    xp: ModuleType,
    traits: SystemTraits,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    growth: Float[AnyArray, " k"],
) -> list[_Rule]:
    """Test for an escape or an equilibrium before chaos, since they too can have λ₁ > 0."""
    instability = _assess_instability(xp, estimate, diagnostics, growth)
    boundedness, subspace = diagnostics.boundedness, diagnostics.subspace
    is_exponential = instability.is_unstable & boundedness.grows_exponentially
    is_at_saddle = diagnostics.is_resting & (diagnostics.late_growth > _MIN_SADDLE_GROWTH)
    is_at_saddle &= ~(subspace.is_transverse[0] & subspace.contains_start)
    is_at_rest = diagnostics.is_resting | _is_approaching_rest(
        traits, estimate, diagnostics, growth
    )
    return [
        _Rule(is_exponential, Verdict.UNSTABLE, Reason.UNBOUNDED.code),
        _Rule(boundedness.is_escaping, Verdict.UNDECIDED, Reason.UNBOUNDED.code),
        _Rule(is_at_saddle, Verdict.UNDECIDED, Reason.NEAR_SADDLE.code),
        _Rule(is_at_rest, Verdict.FIXED_POINT, instability.reason_code),
        *instability.list_rules(),
    ]


def _list_regular_rules(
    xp: ModuleType,
    traits: SystemTraits,
    estimate: SpectrumEstimate,
    diagnostics: OrbitDiagnostics,
    growth: Float[AnyArray, " k"],
    is_resolved: Bool[AnyArray, " k"],
) -> list[_Rule]:
    """Distinguish a cycle from a torus by the number of leading zero exponents."""
    n, k = traits.dimension, len(growth)
    # An autonomous flow has one zero exponent along its orbit, whatever the type of motion.
    neutral_count = int(traits.has_neutral_direction)
    zero_count = xp.sum(xp.cumprod(estimate.is_zero & is_resolved))
    next_index = xp.minimum(zero_count, k - 1)
    is_contracting = estimate.is_negative[next_index]
    contraction = xp.where(is_contracting, -growth[next_index], 0)
    # In a short run, weak chaos cannot be distinguished from a further zero exponent.
    excludes_chaos = ((zero_count == k) | is_contracting) & estimate.is_long
    excludes_chaos |= contraction > _MIN_TORUS_CONTRACTION

    is_cycle = (zero_count == neutral_count) & (contraction > _MIN_CYCLE_CONTRACTION)
    if traits.has_neutral_direction:
        # A slow approach to a fixed point has the same exponents, but a short path.
        path_length = diagnostics.characteristic_rate * estimate.series.duration
        has_turned = count_traversals(estimate, diagnostics) > _MIN_CYCLE_TRAVERSALS
        is_cycle &= has_turned | (path_length > _MIN_CYCLE_PATH_LENGTH)
        if n <= 2:  # A flow in the plane has no quasi-periodic orbits.
            is_cycle |= (zero_count == n) & excludes_chaos

    # A further zero exponent must be small in itself, and not only relative to a large step bias.
    is_small = xp.abs(estimate.exponents) * diagnostics.extent < _MAX_TORUS_RATE * diagnostics.speed
    has_small_zeros = xp.all(~estimate.is_zero | is_small | (xp.abs(growth) < MAX_NEUTRAL_GROWTH))
    is_torus = (zero_count > neutral_count) & excludes_chaos & has_small_zeros
    return [_Rule(is_cycle, Verdict.PERIODIC), _Rule(is_torus, Verdict.QUASI_PERIODIC)]


def _list_undecided_rules(
    xp: ModuleType,
    traits: SystemTraits,
    estimate: SpectrumEstimate,
    is_resolved: Bool[AnyArray, " k"],
) -> list[_Rule]:
    """Test for the causes of an undecided verdict that a longer run would not remove."""
    k = len(estimate.exponents)
    may_be_only_neutral = k < traits.dimension and k <= traits.has_neutral_direction
    is_only_neutral = xp.all(estimate.is_zero) & is_resolved[0] & may_be_only_neutral
    is_biased = xp.any(~is_resolved & estimate.is_zero & (estimate.bias > estimate.sampling_error))
    return [
        _Rule(is_only_neutral, Verdict.UNDECIDED, Reason.TOO_FEW_EXPONENTS.code),
        _Rule(is_biased, Verdict.UNDECIDED, Reason.STEP_ERROR.code),
    ]
