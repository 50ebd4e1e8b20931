"""A direct test of whether an orbit returns to its own state."""

from __future__ import annotations

import operator

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.execution.batched_values import unmark_batched
from lyapjax.engine.qr.state import OrbitState
from lyapjax.statistics.growth_series import BLOCK_COUNT
from lyapjax.steppers.base import AbstractStepper

_MAX_MAP_PERIOD = 32
_FLOW_SAMPLE_COUNT = 4 * BLOCK_COUNT
_SAMPLE_SPACING = 0.15
"""The distance between a flow's samples at its mean speed, as a fraction of the orbit's extent."""
_EMBEDDING_LAG = 5
"""In samples. A forced orbit can cross itself, so two states this far apart must both return."""
_INTERPOLATION_ERROR = 3e-4
"""As a fraction of the orbit's extent."""
_ROUNDING_ULPS = 100
_MAX_DRIFT = 2.0
"""An orbit is nearly periodic if its return error, summed over the run, is this many extents."""


def measure_recurrence(
    problem: Problem, stepper: AbstractStepper, orbit: OrbitState, diagnostics: OrbitDiagnostics
) -> tuple[BoolScalar, BoolScalar]:
    """Return whether the orbit from `orbit` on is nearly periodic, and whether exactly so.

    A sweep's cells lie on a leading axis and are evaluated in NumPy, so nothing new is compiled.
    """
    xp = np if problem.is_batched else problem.runner.xp
    variable_count = stepper.traits.variable_count
    scalars = diagnostics.extent, diagnostics.speed, stepper.time_unit, orbit.clock
    extent, speed, time_unit, clock = map(xp.asarray, unmark_batched(scalars))
    is_map = stepper.traits.is_discrete or stepper.traits.is_sampled
    sample_count = _MAX_MAP_PERIOD if is_map else _FLOW_SAMPLE_COUNT
    if problem.is_traced:  # The same shape as the average's reuses its traced loop.
        sample_count = problem.block_count
    if is_map:
        window_lengths = np.arange(sample_count) < _MAX_MAP_PERIOD
    else:
        spacing = _SAMPLE_SPACING * extent / (speed * time_unit)
        spacing = xp.where(xp.isfinite(spacing), spacing, 0)
        window_lengths = spacing[..., None] * np.ones(sample_count, spacing.dtype)
    window_lengths = window_lengths.astype(stepper.dtype)
    _, windows = problem.runner.advance(stepper, orbit, window_lengths, label="recurrence")

    values = orbit.point.state, windows.states, stepper.weights, diagnostics.is_angle
    first, later, weights, is_angle = map(xp.asarray, unmark_batched(values))
    scales = (weights[..., :variable_count] * ~is_angle)[..., None, :] / extent[..., None, None]
    states = xp.concatenate([first[..., None, :variable_count], later], axis=-2) * scales
    if is_map:
        offsets = states[..., 1:, :] - states[..., :1, :]
        distance = xp.min(xp.max(xp.abs(offsets), axis=-1), axis=-1)
        rounding_error = _ROUNDING_ULPS * np.finfo(stepper.dtype).eps
        return distance < _MAX_DRIFT / clock, distance < rounding_error
    cycle_count = clock * speed / (np.pi * extent)
    threshold = xp.maximum(_MAX_DRIFT / cycle_count, _INTERPOLATION_ERROR)
    lagged = states[..., _EMBEDDING_LAG:, :], states[..., :-_EMBEDDING_LAG, :]
    is_nearly_periodic = _compute_return_distance(xp.concatenate(lagged, axis=-1)) < threshold
    return is_nearly_periodic, xp.zeros_like(is_nearly_periodic)


def _compute_return_distance(samples: AnyArray) -> AnyArray:
    """Return the distance of sample 1 from the closest later crossing of its normal plane.

    `samples` has shape (..., m, n), and is interpolated by cubics.
    """
    xp, interval_count = get_namespace(samples), samples.shape[-2] - 5
    offsets = samples - samples[..., 1:2, :]
    normal = offsets[..., 2:3, :] - offsets[..., :1, :]
    heights = xp.sum(offsets * normal, axis=-1, keepdims=True)

    def interpolate(values: AnyArray, s: AnyArray | int) -> AnyArray:
        """Row i of the result lies the fraction `s` from sample i + 3 to sample i + 4."""
        outer, inner = s * (s - 1) / 6, (s + 1) * (s - 2) / 2
        weights = outer * (2 - s), inner * (s - 1), -inner * s, outer * (s + 1)
        rows = (values[..., first : first + interval_count, :] for first in range(2, 6))
        return xp.asarray(sum(map(operator.mul, weights, rows)))

    before, after = interpolate(heights, 0), interpolate(heights, 1)
    is_crossing = (before <= 0) & (after > 0)
    slope = xp.where(is_crossing, after - before, np.inf)
    position = xp.zeros_like(slope)
    for _ in range(4):  # The chord method converges fast, since the heights are nearly linear.
        position -= interpolate(heights, position) / slope
    distances = xp.max(xp.abs(interpolate(offsets, position)), axis=-1)
    return xp.min(xp.where(is_crossing[..., 0], distances, np.inf), axis=-1)
