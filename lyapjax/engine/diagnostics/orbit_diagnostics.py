"""Properties of an orbit, from the equations and their Jacobian at a sample of its states."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.engine.diagnostics.angles import find_angles
from lyapjax.engine.diagnostics.boundedness import Boundedness, Magnitudes, assess_boundedness
from lyapjax.engine.diagnostics.field_samples import (
    MAX_DENSE_JACOBIAN_SIZE,
    FieldSamples,
    sample_field,
)
from lyapjax.engine.diagnostics.state_range import (
    StateRange,
    assess_state_range,
    perturb_vanished_variables,
)
from lyapjax.engine.diagnostics.subspace import Subspace, assess_subspace
from lyapjax.engine.diagnostics.time_rounding import measure_time_rounding_error
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.equations.phases import compute_min_frequency
from lyapjax.statistics.growth_series import BLOCK_COUNT, MAX_NEUTRAL_GROWTH
from lyapjax.steppers.base import AbstractStepper
from lyapjax.steppers.traits import SystemTraits

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_LARGE_VARIABLE_COUNT = 512
_LARGE_SYSTEM_SAMPLE_COUNT = 32
"""The limit on the samples for more than `_LARGE_VARIABLE_COUNT` variables, to bound the cost."""
_MAX_SUMMED_WINDOWS = 1024
"""Of more windows, a subsample of about this size gives the growth accurately enough."""
_OFF_ORBIT_FACTORS = np.array([-3, 0.01, 0.3, 10])
"""The first samples are multiplied by these, to test the divergence away from the orbit."""
_PHASE_SAMPLE_POSITIONS = np.array([0, 0.29, 0.47, 0.83, 1])
"""Fractions of the samples, unevenly spaced so that a periodic phase cannot appear linear."""

_ROUNDING_ULPS = 100
"""A speed, a range or a divergence within this many ULPs of its scale is rounding error."""
_MAX_RESTING_SPEED_RATIO = 1e-3
"""The speed in the last quarter relative to the initial speed, on an approach to a fixed point."""
_MIN_RESTING_RANGE_REDUCTION = 20
"""The range of all samples relative to that of the last quarter, on such an approach."""
_MAX_DIVERGENCE_MEAN_TO_STD = 0.25
"""A mean divergence below this fraction of its standard deviation is consistent with zero."""

_MAX_DRIFT_PATH_LENGTH = 10
"""In multiples of the state's norm. An orbit with a longer path is not drifting slowly."""
_MIN_DRIFT_STIFFNESS = 1000
"""The Jacobian's norm times the orbit's duration: the number of elapsed fast time scales."""
_MIN_DRIFT_TO_ROUNDING_RATIO = 10
"""The range of a drifting quantity, as a multiple of its rounding error."""
_MAX_DRIFT_VARIATION = 8
"""The total variation of a quantity over its range. More means that it oscillates."""
_MAX_STEP_NOISE = 2e-4
"""Of the state's norm. At the stability limit, steps make a fast variable oscillate by less."""


class OrbitDiagnostics(NamedTuple):
    """What the sampled states show about an orbit. Norms are weighted maximum norms."""

    peaks: Float[AnyArray, " n"]
    """The largest absolute value of each variable."""
    characteristic_rate: Float[AnyArray, ""]
    """The mean speed over the state's norm, or the frequency of a pure rotation if larger."""
    is_resting: Bool[AnyArray, ""]
    """Whether the orbit is at a fixed point, or has nearly converged to one."""
    is_slowly_drifting: Bool[AnyArray, ""]
    """Whether a stiff orbit has not completed an oscillation, even if its growth looks steady."""
    preserves_volume: Bool[AnyArray, ""]
    has_incomplete_contraction: Bool[AnyArray, ""]
    """Whether a flow contracts volumes, but too slowly for an attractor to have been reached."""
    divergence: Float[AnyArray, ""]
    """The divergence of the field if it is constant, and otherwise NaN."""
    time_rounding_error: Float[AnyArray, ""]
    """The relative change in the equations from one representable time or angle to the next."""
    extent: Float[AnyArray, ""]
    """The largest weighted range of a variable."""
    speed: Float[AnyArray, ""]
    """The mean norm of the vector field, or of a map's displacement."""
    is_angle: Bool[AnyArray, " n"]
    """Which variables are unwrapped angles, which `extent` and `speed` exclude."""
    min_frequency: Float[AnyArray, ""]
    """The frequency of the slowest forcing in cycles per unit time, or infinity without one."""
    is_rank_deficient: Bool[AnyArray, ""]
    """Whether a QR factorization has found a tangent reduced to rounding error."""
    late_growth: Float[AnyArray, ""]
    """The largest growth of a tangent in the last quarter of the windows, in e-folds."""
    late_duration: Float[AnyArray, ""]
    """The duration of those windows."""
    subspace: Subspace
    boundedness: Boundedness
    state_range: StateRange


class _FieldProbes(NamedTuple):
    """The field at each group of points that `_probe_field` evaluates."""

    on_orbit: FieldSamples
    off_orbit: FieldSamples
    near_zero: FieldSamples
    """At the last state, with its vanished variables just above and just below 0."""
    at_start: FieldSamples
    time_rounding_error: Float[AnyArray, ""]


class _Geometry(NamedTuple):
    """The sampled states and their sizes in the weighted maximum norm."""

    states: Float[AnyArray, "samples n"]
    weights: Float[AnyArray, " n"]
    """The weights of the norm, which are 0 for angles."""
    norms: Float[AnyArray, " samples"]
    max_norm: Float[AnyArray, ""]
    start_norm: Float[AnyArray, ""]
    scale: Float[AnyArray, ""]
    """The larger of `max_norm` and `start_norm`, to which rounding errors are proportional."""
    ranges: Float[AnyArray, " n"]
    """The unweighted range of each variable."""
    extent: Float[AnyArray, ""]
    """The norm of `ranges`."""


class _VolumeChange(NamedTuple):
    mean_divergence: Float[AnyArray, ""]
    is_constant: Bool[AnyArray, ""]
    """Whether the divergence is the same everywhere."""
    is_preserved: Bool[AnyArray, ""]
    is_contracting: Bool[AnyArray, ""]


class _WindowSummary(NamedTuple):
    growth: Float[AnyArray, " k"]
    """In e-folds, from the end of the first window. It is 0 for a failed orbit."""
    late_growth: Float[AnyArray, ""]
    late_duration: Float[AnyArray, ""]
    is_rank_deficient: Bool[AnyArray, ""]


def diagnose_orbit(
    stepper: AbstractStepper,
    start: Float[AnyArray, " n"],
    orbit: OrbitState,
    windows: WindowResults,
    max_sample_count: int = BLOCK_COUNT,
) -> OrbitDiagnostics:
    """Return the diagnostics of the orbit from `start`, sampled at the ends of `windows`.

    `orbit` is the state at the end of the last window.
    """
    xp = get_namespace(stepper, orbit, windows)
    traits = stepper.traits
    is_flow = not (traits.is_discrete or traits.is_sampled)
    has_failed = orbit.failure != 0
    elapsed = xp.cumsum(windows.elapsed)
    duration = elapsed[-1] * stepper.time_unit

    sample_count = _choose_sample_count(traits, len(elapsed), max_sample_count, xp is not np)
    times, states = _select_samples(xp, stepper, orbit, windows, elapsed, sample_count)
    angles = find_angles(stepper, times, states)
    probes = _probe_field(xp, stepper, start, times, states, angles.is_excluded)
    field = probes.on_orbit
    weights = stepper.weights[: traits.variable_count] * ~angles.is_excluded
    geometry = _measure_geometry(xp, start, states, weights)
    summary = _summarize_windows(xp, windows, stepper.time_unit, has_failed)

    eps = np.finfo(start.dtype).eps
    jacobian_rounding = _ROUNDING_ULPS * eps * xp.max(field.jacobian_norm)
    volume = _assess_volume_change(xp, traits, probes, eps, jacobian_rounding)
    is_resting = _is_resting(xp, traits, field, geometry, eps)
    speed = xp.mean(field.speed)
    rate = xp.ones_like(speed) if traits.is_sampled else speed / geometry.max_norm
    rate = xp.where(angles.cycle_count > rate * duration, angles.cycle_count / duration, rate)
    boundedness = assess_boundedness(
        Magnitudes(geometry.norms, field.speed, field.jacobian_norm),
        Magnitudes(geometry.start_norm, probes.at_start.speed, probes.at_start.jacobian_norm),
        xp.max(summary.growth),
        field.feedback,
    )

    is_slowly_drifting = _is_slowly_drifting(
        xp, field, geometry, rate * duration, orbit.clock, jacobian_rounding
    )
    is_slowly_drifting &= is_flow & ~is_resting & ~boundedness.grows_exponentially
    has_incomplete_contraction = -volume.mean_divergence * orbit.clock < MAX_NEUTRAL_GROWTH
    has_incomplete_contraction &= is_flow & volume.is_contracting & ~is_resting
    is_bounded = ~(has_failed | boundedness.is_escaping)
    peaks = xp.where(is_bounded, xp.max(xp.abs(states), axis=0), 0)
    extent = geometry.extent / xp.maximum(angles.cycle_count, 1)  # One turn of a rotation.
    if traits.is_discrete:  # Equally spaced samples of a map's cycle may all coincide.
        extent = xp.maximum(extent, xp.max(field.speed))

    return OrbitDiagnostics(
        peaks=xp.maximum(peaks, xp.abs(start)),
        characteristic_rate=rate,
        is_resting=is_resting,
        is_slowly_drifting=is_slowly_drifting,
        preserves_volume=volume.is_preserved,
        has_incomplete_contraction=has_incomplete_contraction,
        divergence=xp.where(volume.is_constant, volume.mean_divergence, np.nan),
        time_rounding_error=probes.time_rounding_error,
        extent=extent,
        speed=speed,
        is_angle=angles.is_excluded,
        min_frequency=_estimate_min_frequency(xp, stepper, times, states),
        is_rank_deficient=summary.is_rank_deficient,
        late_growth=summary.late_growth,
        late_duration=summary.late_duration,
        subspace=assess_subspace(stepper, start, states, orbit.point.tangents, summary.growth),
        boundedness=boundedness,
        state_range=assess_state_range(
            stepper,
            start,
            orbit,
            windows,
            is_discontinuous=_has_jacobian_jump_at_zero(xp, probes, eps),
            jacobian_growth=field.jacobian_norm[-1] / probes.at_start.jacobian_norm,
        ),
    )


def _choose_sample_count(
    traits: SystemTraits, window_count: int, max_sample_count: int, is_traced: bool
) -> int:
    if traits.variable_count > _LARGE_VARIABLE_COUNT:
        return min(max_sample_count, _LARGE_SYSTEM_SAMPLE_COUNT)
    # Repeating a sample adds nothing if its Jacobian is exact. An eager call repeats samples
    # anyway, so that `sample_field` is compiled for one shape.
    if is_traced and traits.variable_count <= MAX_DENSE_JACOBIAN_SIZE:
        return min(max_sample_count, max(window_count, 2 * len(_OFF_ORBIT_FACTORS)))
    return max_sample_count


def _select_samples(
    xp: ModuleType,
    stepper: AbstractStepper,
    orbit: OrbitState,
    windows: WindowResults,
    elapsed: Float[AnyArray, " windows"],
    sample_count: int,
) -> tuple[Float[AnyArray, " samples"], Float[AnyArray, "samples n"]]:
    """Return the times and states at the ends of evenly spaced windows.

    `elapsed` is the cumulative sum of `windows.elapsed`. The windows of a failed orbit are invalid,
    so all of its samples are its last state.
    """
    indices = np.linspace(0, len(elapsed) - 1, sample_count).round().astype(int)
    end_time, end_state = (
        orbit.get_time(stepper),
        orbit.point.state[: stepper.traits.variable_count],
    )
    times = end_time - (elapsed[-1] - elapsed[indices]) * stepper.time_unit
    has_failed = orbit.failure != 0
    states = xp.where(has_failed, end_state, windows.states[indices])
    return xp.where(has_failed, end_time, times), states


def _probe_field(
    xp: ModuleType,
    stepper: AbstractStepper,
    start: Float[AnyArray, " n"],
    times: Float[AnyArray, " samples"],
    states: Float[AnyArray, "samples n"],
    is_angle: Bool[AnyArray, " n"],
) -> _FieldProbes:
    """Evaluate the field at all points of `_FieldProbes` in one call."""
    sample_count = len(times)
    off_orbit = states[: len(_OFF_ORBIT_FACTORS)] * _OFF_ORBIT_FACTORS.astype(start.dtype)[:, None]
    near_zero = perturb_vanished_variables(states)
    all_times = xp.concatenate([times, times[: len(off_orbit)], times[np.array([-1, -1, 0])]])
    all_states = xp.concatenate([states, off_orbit, near_zero, start[None]])
    table = xp.asarray(sample_field(stepper, all_times, all_states, is_angle))
    off_orbit_end = sample_count + len(off_orbit)
    return _FieldProbes(
        on_orbit=FieldSamples(*table[:, :sample_count]),
        off_orbit=FieldSamples(*table[:, sample_count:off_orbit_end]),
        near_zero=FieldSamples(*table[:, off_orbit_end:-1]),
        at_start=FieldSamples(*table[:, -1]),
        time_rounding_error=measure_time_rounding_error(
            stepper, all_times, all_states, is_angle, table, sample_count
        ),
    )


def _measure_geometry(
    xp: ModuleType,
    start: Float[AnyArray, " n"],
    states: Float[AnyArray, "samples n"],
    weights: Float[AnyArray, " n"],
) -> _Geometry:
    norms = xp.max(xp.abs(states) * weights, axis=1)
    max_norm, start_norm = xp.max(norms), xp.max(xp.abs(start) * weights)
    ranges = xp.ptp(states, axis=0)
    return _Geometry(
        states=states,
        weights=weights,
        norms=norms,
        max_norm=max_norm,
        start_norm=start_norm,
        scale=xp.maximum(max_norm, start_norm),
        ranges=ranges,
        extent=xp.max(ranges * weights),
    )


def _summarize_windows(
    xp: ModuleType, windows: WindowResults, time_unit: FloatScalar, has_failed: Bool[AnyArray, ""]
) -> _WindowSummary:
    window_count = len(windows.elapsed)
    stride = max(window_count // _MAX_SUMMED_WINDOWS, 1) | 1  # Odd, to avoid aliasing period 2.
    last_quarter = slice(-max(window_count // 4, 1), None, stride)
    return _WindowSummary(
        growth=xp.where(has_failed, 0, stride * xp.sum(windows.growth[1::stride], axis=0)),
        late_growth=xp.max(xp.sum(windows.growth[last_quarter], axis=0)) * stride,
        late_duration=xp.sum(windows.elapsed[last_quarter]) * stride * time_unit,
        is_rank_deficient=xp.any(windows.rank_deficient_count[::stride] > 0),
    )


def _assess_volume_change(
    xp: ModuleType,
    traits: SystemTraits,
    probes: _FieldProbes,
    eps: np.floating,
    rounding_error: Float[AnyArray, ""],
) -> _VolumeChange:
    """Compare the mean divergence with its standard deviation and its `rounding_error`."""
    mean, std = xp.mean(probes.on_orbit.divergence), xp.std(probes.on_orbit.divergence)
    # Every sample of a periodic orbit may lie in one piece of a piecewise linear field, so the
    # divergence counts as constant only if it is the same off the orbit too.
    tolerance = rounding_error + _ROUNDING_ULPS * eps * probes.off_orbit.jacobian_norm
    may_vary = xp.any(xp.abs(probes.off_orbit.divergence - mean) > tolerance)
    may_vary |= traits.has_layers or not traits.follows_divergence
    zero_tolerance = _MAX_DIVERGENCE_MEAN_TO_STD * std + rounding_error
    return _VolumeChange(
        mean_divergence=mean,
        is_constant=(std <= rounding_error) & ~may_vary,
        is_preserved=(xp.abs(mean) <= zero_tolerance) & traits.follows_divergence,
        is_contracting=(mean < -zero_tolerance) & traits.follows_divergence,
    )


def _is_resting(
    xp: ModuleType, traits: SystemTraits, field: FieldSamples, geometry: _Geometry, eps: np.floating
) -> Bool[AnyArray, ""]:
    """Return whether the motion in the last quarter of the samples is rounding, or has decayed.

    Both the speed and the range must be small, because a stiff orbit is slow most of the time.
    """
    quarter = len(geometry.states) // 4
    late_speed = xp.max(field.speed[-quarter:])
    late_extent = xp.max(xp.ptp(geometry.states[-quarter:], axis=0) * geometry.weights)
    # Only rounding counts as no motion, since a stiff orbit drifts and an angle may be large.
    rounding = _ROUNDING_ULPS * eps * geometry.scale
    if traits.is_discrete:
        is_stationary = (late_speed <= rounding) & (late_extent <= rounding * quarter)
    else:  # The speed over the Jacobian's norm estimates the distance from the fixed point.
        max_speed = rounding * xp.max(field.jacobian_norm)
        is_stationary = (late_speed <= max_speed) & (late_extent <= rounding)
    has_decayed = late_speed < _MAX_RESTING_SPEED_RATIO * xp.min(field.speed[:2])
    has_decayed &= late_extent < geometry.extent / _MIN_RESTING_RANGE_REDUCTION
    return is_stationary | has_decayed


def _is_slowly_drifting(
    xp: ModuleType,
    field: FieldSamples,
    geometry: _Geometry,
    path_length: Float[AnyArray, ""],
    total_time: FloatScalar,
    jacobian_rounding: Float[AnyArray, ""],
) -> Bool[AnyArray, ""]:
    """Return whether a stiff orbit's speed or Jacobian changes while no variable oscillates.

    `path_length` is in multiples of the state's norm.
    """
    is_slow = path_length < _MAX_DRIFT_PATH_LENGTH
    is_stiff = xp.mean(field.jacobian_norm) * total_time > _MIN_DRIFT_STIFFNESS
    min_range = _MIN_DRIFT_TO_ROUNDING_RATIO * jacobian_rounding
    has_trend = _has_trend(xp, field.jacobian_projection, min_range)
    has_trend |= _has_trend(xp, field.speed, min_range * geometry.scale)
    # One sample within a fast jump resembles a trend of the speed, even after many oscillations.
    # Each variable is compared with its own range, or a growing angle would hide the others.
    variation = xp.sum(xp.abs(xp.diff(geometry.states, axis=0)), axis=0)
    is_oscillating = variation > _MAX_DRIFT_VARIATION * geometry.ranges
    is_oscillating &= geometry.ranges * geometry.weights > _MAX_STEP_NOISE * geometry.max_norm
    return is_slow & is_stiff & has_trend & ~xp.any(is_oscillating)


def _has_trend(
    xp: ModuleType, values: Float[AnyArray, " samples"], min_range: Float[AnyArray, ""]
) -> Bool[AnyArray, ""]:
    """Return whether `values` span more than `min_range`, and reverse only a few times."""
    value_range = xp.ptp(values)
    variation = xp.sum(xp.abs(xp.diff(values)))
    return (value_range > min_range) & (variation < _MAX_DRIFT_VARIATION * value_range)


def _has_jacobian_jump_at_zero(
    xp: ModuleType, probes: _FieldProbes, eps: np.floating
) -> Bool[AnyArray, ""]:
    """Return whether perturbing the vanished variables changes the Jacobian by more than √ε."""
    near_zero = probes.near_zero
    jump = xp.max(xp.abs(near_zero.jacobian_projection - probes.on_orbit.jacobian_projection[-1]))
    return jump > eps**0.5 * xp.max(near_zero.jacobian_norm)


def _estimate_min_frequency(
    xp: ModuleType,
    stepper: AbstractStepper,
    times: Float[AnyArray, " samples"],
    states: Float[AnyArray, "samples n"],
) -> Float[AnyArray, ""]:
    traits, equations = stepper.traits, stepper.equations
    # A sampled flow's clock counts periods, and an input's phase is the index of its samples.
    if traits.is_sampled or stepper.forcing.samples or not equations.properties.has_phases:
        return xp.asarray(np.inf, states.dtype)
    indices = (_PHASE_SAMPLE_POSITIONS * (len(times) - 1)).astype(int)
    frequency = compute_min_frequency(
        equations, times[indices], states[indices], is_discrete=traits.is_discrete
    )
    return xp.asarray(frequency)
