"""Extraction of the plain arrays from which `lyapjax.statistics` estimates a spectrum."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.engine.diagnostics.failures import estimate_step_bias, is_singular
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.engine.qr.state import OrbitState
from lyapjax.statistics.growth_series import GrowthSeries
from lyapjax.statistics.neutral_exponent import NeutralDirection
from lyapjax.statistics.spectrum_estimate import (
    MotionSummary,
    RunSummary,
    SpectrumEstimate,
    compute_spectrum_estimate,
)
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Float


def estimate_spectrum(
    stepper: AbstractStepper,
    orbit: OrbitState,
    series: GrowthSeries,
    diagnostics: OrbitDiagnostics,
    members: int = 1,
    member_exponents: Float[np.ndarray, "members k"] | None = None,
) -> SpectrumEstimate:
    """Return the spectrum of the run that produced `series` and ended at `orbit`.

    Args:
        members: The number of orbits over which `series` is averaged.
        member_exponents: The exponents of each, if there are enough to estimate a variance.
    """
    xp = get_namespace(stepper, orbit, series)
    traits, rates = stepper.traits, series.mean
    is_annihilated = is_singular(stepper, series.rank_deficient_count, series.step_count)
    is_annihilated |= xp.max(rates) - rates > stepper.accuracy.max_exponent_gap
    step_bias = estimate_step_bias(stepper, orbit)
    if traits.is_discrete:
        step_bias = step_bias * xp.sqrt(_compute_relative_offset(xp, stepper, orbit, diagnostics))
    run = RunSummary(
        step_bias=step_bias,
        is_singular=is_annihilated,
        qr_interval=orbit.schedule.qr_interval,
        total_time=orbit.clock,
        is_flow=not traits.is_discrete,
        is_full_spectrum=stepper.layout.tangent_count == traits.dimension,
        is_stiff=traits.is_stiff,
        is_compensated=orbit.compensation is not None,
        member_count=members,
        member_exponents=member_exponents,
    )
    motion = MotionSummary(
        characteristic_rate=diagnostics.characteristic_rate,
        is_resting=diagnostics.is_resting,
        is_slowly_drifting=diagnostics.is_slowly_drifting,
        preserves_volume=diagnostics.preserves_volume,
        has_incomplete_contraction=diagnostics.has_incomplete_contraction,
        divergence=None if traits.is_discrete or traits.is_sampled else diagnostics.divergence,
        has_neutral_direction=traits.has_neutral_direction,
        neutral_direction=_describe_neutral_direction(xp, stepper, orbit, diagnostics),
    )
    return compute_spectrum_estimate(xp, series, run, motion)


def _compute_relative_offset(
    xp: ModuleType, stepper: AbstractStepper, orbit: OrbitState, diagnostics: OrbitDiagnostics
) -> Float[AnyArray, ""]:
    """Return the state's norm over the orbit's extent, or 1 if that is larger.

    A dither is proportional to the norm, so this ratio amplifies its effect on the orbit.
    """
    norm = xp.max(xp.abs(orbit.point.state) * stepper.weights)
    is_offset = (norm > diagnostics.extent) & (diagnostics.extent > 0) & ~diagnostics.is_resting
    return xp.where(is_offset, norm / diagnostics.extent, 1)


def _describe_neutral_direction(
    xp: ModuleType, stepper: AbstractStepper, orbit: OrbitState, diagnostics: OrbitDiagnostics
) -> NeutralDirection | None:
    traits = stepper.traits
    if not traits.has_neutral_direction or traits.is_driven:
        return None
    weights = stepper.weights[: traits.variable_count]
    norm = xp.max(xp.abs(orbit.point.state[: traits.variable_count]) * weights)
    is_escaping = diagnostics.boundedness.is_escaping
    return NeutralDirection(
        speed=diagnostics.characteristic_rate * norm,
        max_norm=xp.max(diagnostics.peaks * weights),
        is_recurrent=~(diagnostics.is_resting | diagnostics.is_slowly_drifting | is_escaping),
    )
