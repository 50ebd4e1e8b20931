"""Averaging the growth of the tangents along one orbit, for a given duration."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.engine.diagnostics.classification import Classification, classify_motion
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics, diagnose_orbit
from lyapjax.engine.diagnostics.spectrum_estimate import estimate_spectrum
from lyapjax.engine.drivers.measurement import Measurement
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.resume_state import ResumeState
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.statistics.growth_series import GrowthSeries
from lyapjax.statistics.spectrum_estimate import SpectrumEstimate
from lyapjax.steppers.base import AbstractStepper

_MIN_COSTLY_STEP = 5000
"""In the units of `CompilationHints.cost`. The QR step that ends each block then matters."""
_MIN_STEPS_PER_COSTLY_BLOCK, _MIN_BLOCK_COUNT = 32, 8
_ASSUMED_STEP_COUNT = 512
"""For an adaptive run that has no step size yet."""
_EDGE_JITTER = 0.9
"""The range over which the edges of adaptive blocks are displaced, as a fraction of a block."""
_GOLDEN_FRACTION = (5**0.5 - 1) / 2


class AverageResult(NamedTuple):
    estimate: SpectrumEstimate
    classification: Classification
    discarded_time: FloatScalar
    """The time after the transient that was measured, and then left out of the average."""
    resume_state: ResumeState

    def to_measurement(
        self, orbit: OrbitState, diagnostics: OrbitDiagnostics
    ) -> Measurement[AverageResult]:
        bias, series = self.estimate.bias, self.estimate.series
        return Measurement(self, orbit, diagnostics, bias, series.rank_deficient_count)


def measure_fixed_duration(
    problem: Problem,
    stepper: AbstractStepper,
    orbit: OrbitState,
    duration: FloatScalar,
    earlier: ResumeState | None = None,
) -> Measurement[AverageResult]:
    """Average over `duration` from `orbit`, together with any `earlier` run that ended there."""
    runner, block_count = problem.runner, problem.block_count
    lengths = runner.apply(_plan_blocks, stepper, orbit, duration, block_count=block_count)
    if isinstance(lengths, np.ndarray) and np.count_nonzero(lengths) > 1 and _is_costly(stepper):
        lengths = lengths[lengths > 0]  # Even an empty window copies the whole state.
    end, windows = runner.advance(stepper, orbit, lengths, label="spectrum")
    series, diagnostics, estimate, classification = runner.apply(
        _analyze_run,
        stepper,
        problem.start,
        end,
        windows,
        earlier.series if earlier else None,
        block_count=block_count,
    )
    start_time = earlier.start_time if earlier else orbit.clock
    resume_state = ResumeState(stepper.weights, stepper.solver_settings, end, series, start_time)
    result = AverageResult(estimate, classification, 0.0, resume_state)
    return result.to_measurement(end, diagnostics)


def count_blocks(stepper: AbstractStepper, step_count: FloatScalar, max_count: int) -> FloatScalar:
    """Return the number of blocks into which to divide `step_count` steps."""
    if not _is_costly(stepper):
        return max_count
    count = step_count // _MIN_STEPS_PER_COSTLY_BLOCK
    return get_namespace(step_count).clip(count, _MIN_BLOCK_COUNT, max_count)


def divide_into_blocks(
    stepper: AbstractStepper, length: FloatScalar, used_count: FloatScalar, block_count: int
) -> Float[AnyArray, " blocks"]:
    """Return `block_count` lengths that add up to `length`, of which `used_count` are not zero."""
    xp = get_namespace(length, used_count)
    indices = np.arange(1, block_count) * used_count // block_count
    if stepper.traits.has_integer_windows:
        # Whole steps leave the orbit exactly as it would be without blocks.
        edges = xp.floor(indices / used_count * length)
    else:
        # Equal blocks alias an oscillation of nearly their length into a slow random walk.
        jitter = _EDGE_JITTER * ((indices**2 * _GOLDEN_FRACTION + 0.5) % 1 - 0.5)
        edges = (indices + jitter) / used_count * length
    return xp.diff(edges, prepend=0, append=length)


def _is_costly(stepper: AbstractStepper) -> bool:
    return stepper.hints.cost >= _MIN_COSTLY_STEP


def _plan_blocks(
    stepper: AbstractStepper, orbit: OrbitState, duration: FloatScalar, *, block_count: int
) -> Float[AnyArray, " blocks"]:
    length = step_count = stepper.to_time_units(duration)
    if stepper.traits.is_adaptive:
        step_count = get_namespace(orbit, length).where(
            orbit.total_step_count > 0, length / orbit.point.step_size, _ASSUMED_STEP_COUNT
        )
    used_count = count_blocks(stepper, step_count, block_count)
    return divide_into_blocks(stepper, length, used_count, block_count)


def _analyze_run(
    stepper: AbstractStepper,
    start: Float[AnyArray, " n"],
    orbit: OrbitState,
    windows: WindowResults,
    earlier: GrowthSeries | None,
    *,
    block_count: int,
) -> tuple[GrowthSeries, OrbitDiagnostics, SpectrumEstimate, Classification]:
    series = GrowthSeries.from_windows(windows, stepper.time_unit).pad(block_count)
    series = earlier.concatenate(series) if earlier else series
    diagnostics = diagnose_orbit(stepper, start, orbit, windows, series.block_count)
    estimate = estimate_spectrum(stepper, orbit, series, diagnostics)
    return series, diagnostics, estimate, classify_motion(stepper, estimate, diagnostics)
