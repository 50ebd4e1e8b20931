"""The longest step that does not skip a feature of the vector field.

A feature is the argument u(t, x) of an operation that varies sharply, such as tanh(u) or sign(u).
An error estimate samples the field only at the stages of a step, so it can miss one. The value u
and its rate u' along the flow predict when the feature is reached, whatever its amplitude.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.equations.features.groups import FeatureGroup, FeatureKind

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

type FeatureValues = list[list[jax.Array]]
"""For each group, its features as scalars or as one vector."""
type FeatureFunction = Callable[[jax.Array, jax.Array], FeatureValues]
"""Takes the time and the flattened state."""

_APPROACH_FRACTION = 0.7
"""The fraction of the distance to a smooth feature that one step may cover."""
_SMOOTH_WIDTHS = {FeatureKind.SWITCH: 2.0, FeatureKind.PEAK: 2.0, FeatureKind.POLE: 0.0}
"""The additional change in u that a step may make, while its stages still sample the feature."""
_RECEDING_FACTOR = 4
"""A step away from a smooth feature may be this many times as long as a step toward it."""
_MAX_EXPONENT_INCREASE = 8
"""The largest increase in one step of a positive u in exp(u)."""
_MIN_UNDERSHOOT, _MAX_UNDERSHOOT = 1e-3, 0.5
"""The range of the fraction by which a step stops short of a predicted discontinuity."""
_MIN_CROSSING_ULPS = 4
"""The shortest crossing of a feature, in multiples of its rounding time."""
_LAYER_ULPS = {np.dtype(np.float32): 2**10, np.dtype(np.float64): 2**20}
"""A layer that spans fewer representable states is crossed as a discontinuity."""
_MAX_PHASE_FRACTION = 1e-4
"""The thickest such layer, as a fraction of the time scale of the fastest phase."""
_STALLED_CLOCK_FRACTION = 2e-15
"""The engine reports steps of half this fraction of the elapsed time as a stalled solver."""
_MIN_CLOCK_FRACTION = 1e-13
"""The shortest crossing, as a fraction of the elapsed time. A thinner layer would cause a stall."""
_MAX_CROSSING_FRACTION = 0.1
"""A crossing longer than this fraction of a typical step means that the orbit is at rest."""
_MAX_NOISE = 1e-3
"""The upper bound on `StepLimit.noise`."""
_ROUNDING_ERROR_FACTORS = 1.0, -0.55, 0.3, -0.8, 0.65
"""The assumed rounding errors of the variables in ulps. Equal ones would cancel in x - y."""
LAYER_STEP_FRACTION = 1e-3
"""A step shorter than this fraction of a typical one is inside a layer."""


class FeatureSample(NamedTuple):
    """Features of one group, with their derivatives along the flow."""

    group: FeatureGroup
    value: Float[Array, "*features"]
    rate: Float[Array, "*features"]
    acceleration: Float[Array, "*features"] | None
    rounding_time: Float[Array, "*features"]
    """The time in which each feature changes by its own rounding error."""


class StepLimit(NamedTuple):
    """The limit on a step that starts at `time`."""

    time: Float[Array, ""]
    typical_step: Float[Array, ""]
    size: Float[Array, ""]
    """The longest allowed step."""
    noise: Float[Array, ""]
    """The relative rounding error of the field's variation, below which no tolerance can be met."""
    crosses_time: Bool[Array, ""]
    """Whether a step of `size` crosses an unresolvable feature that depends only on time."""
    crosses_state: Bool[Array, ""]
    """Whether it crosses an unresolvable feature that depends on the state."""
    inverse_rates: list[Float[Array, "*features"]]
    """For each sample, 1 / u' for the crossed features of the state, and 0 for the others."""
    crossing_count: Float[Array, ""]
    """The number of crossed features of the state."""
    phase_resolution: Float[Array, ""]
    """The shortest step that is sure to advance every phase variable in floating point."""


def sample_features(
    compute_features: FeatureFunction,
    groups: list[FeatureGroup],
    t: Float[Array, ""],
    x: Float[Array, " n"],
    slope: Float[Array, " n"],
) -> list[FeatureSample]:
    """Return the features at (`t`, `x`) and their derivatives in the direction (1, `slope`)."""
    eps = jnp.finfo(x.dtype).eps

    def differentiate(t: Array, x: Array) -> tuple[FeatureValues, FeatureValues]:
        return jax.jvp(compute_features, (t, x), (jnp.ones_like(t), slope))

    if any(group.kind is FeatureKind.PHASE for group in groups):
        # At an extremum of a sine the rate is zero, however near the next feature is.
        (values, rates), (_, accelerations) = jax.jvp(
            differentiate, (t, x), (jnp.ones_like(t), slope)
        )
    else:
        values, rates = differentiate(t, x)
        accelerations = [[None] * len(group_values) for group_values in values]
    factors = np.resize(np.array(_ROUNDING_ERROR_FACTORS, x.dtype), len(x))
    _, errors = jax.jvp(compute_features, (t, x), (eps * t, eps * factors * x))

    samples = []
    for group, *columns in zip(groups, values, rates, accelerations, errors, strict=True):
        for value, rate, acceleration, error in zip(*columns, strict=True):
            rounding_time = jnp.abs(error / rate if group.reads_state else eps * t)
            samples.append(FeatureSample(group, value, rate, acceleration, rounding_time))
    return samples


def compute_step_limit(
    samples: list[FeatureSample],
    t: Float[Array, ""],
    elapsed: Float[Array, ""],
    typical_step: Float[Array, ""],
) -> StepLimit:
    """Return the limit on a step from time `t`. A NaN or constant feature imposes none."""
    phases = [
        sample for sample in samples if sample.group.kind in (FeatureKind.PHASE, FeatureKind.WRAP)
    ]
    phase_time = find_minimum((1 / jnp.abs(phase.rate) for phase in phases), t.dtype)
    typical_step = jnp.minimum(typical_step, phase_time)
    scales = _TimeScales(
        phase_time,
        typical_step,
        max_crossing_time=_MAX_CROSSING_FRACTION * typical_step,
        # After a negative `t0`, the engine's elapsed time has a coarser resolution than `t`.
        clock=jnp.maximum(jnp.abs(t), elapsed),
    )
    sizes, negated_noises, inverse_rates = [], [], []
    time_crossing_count = state_crossing_count = jnp.zeros_like(t)
    for sample in samples:
        if sample.group.kind is FeatureKind.PHASE:
            sizes.append(1 / jnp.abs(sample.rate))
            inverse_rates.append(jnp.zeros_like(sample.rate))
            continue
        size, noise, is_crossed = _compute_feature_limit(sample, scales)
        sizes.append(size)
        negated_noises.append(-noise)
        inverse_rates.append(jnp.where(is_crossed & sample.group.reads_state, 1 / sample.rate, 0))
        if sample.group.reads_state:
            state_crossing_count += _count_true(is_crossed, t.dtype)
        else:
            time_crossing_count += _count_true(is_crossed, t.dtype)
    noise = jnp.clip(-find_minimum(negated_noises, t.dtype), 0, _MAX_NOISE)
    return StepLimit(
        time=t,
        typical_step=typical_step,
        noise=jnp.where(state_crossing_count > 0, _MAX_NOISE, noise),
        size=find_minimum(sizes, t.dtype),
        phase_resolution=_compute_phase_resolution(phases, scales.max_crossing_time),
        crosses_time=time_crossing_count > 0,
        crosses_state=state_crossing_count > 0,
        inverse_rates=inverse_rates,
        crossing_count=state_crossing_count,
    )


class _TimeScales(NamedTuple):
    phase_time: Float[Array, ""]
    """The time in which the fastest phase changes by 1, or infinity if there is none."""
    typical_step: Float[Array, ""]
    max_crossing_time: Float[Array, ""]
    clock: Float[Array, ""]
    """The magnitude of the time, which determines its floating-point resolution."""


def _compute_feature_limit(
    sample: FeatureSample, scales: _TimeScales
) -> tuple[Float[Array, "*features"], Float[Array, "*features"], Bool[Array, "*features"]]:
    """Return each feature's longest step, its noise, and whether that step crosses it."""
    reads_state, dtype = sample.group.reads_state, scales.clock.dtype
    eps = jnp.finfo(dtype).eps
    rounding_time = jnp.maximum(sample.rounding_time, eps * scales.typical_step)
    if not reads_state:
        rounding_time = jnp.maximum(rounding_time, eps * scales.clock)
    crossing_time = _MIN_CROSSING_ULPS * rounding_time
    if reads_state:
        layer_time = jnp.minimum(
            _LAYER_ULPS[dtype] * rounding_time, _MAX_PHASE_FRACTION * scales.phase_time
        )
        crossing_time = jnp.maximum(crossing_time, layer_time)
        crossing_time = jnp.maximum(crossing_time, _MIN_CLOCK_FRACTION * scales.clock)

    arrival_time, approach_step = _predict_arrival(sample, crossing_time, scales.typical_step)
    is_moving = crossing_time < scales.max_crossing_time
    is_crossed = is_moving & (arrival_time < crossing_time)
    min_step = jnp.where(is_moving, crossing_time / 2, scales.max_crossing_time)
    crossing_step = 2 * crossing_time if reads_state else arrival_time + crossing_time / 2
    size = jnp.where(is_crossed, crossing_step, jnp.maximum(approach_step, min_step))
    # Inside a layer, the tolerance must not require steps so short that they count as a stall.
    # The error of such a step is at most quadratic in its size.
    stalled_error = (_STALLED_CLOCK_FRACTION * scales.clock / arrival_time) ** 2
    noise = jnp.where(is_moving, rounding_time / arrival_time + stalled_error, 0)
    return size, noise, is_crossed


def _compute_phase_resolution(
    phases: list[FeatureSample], max_time: Float[Array, ""]
) -> Float[Array, ""]:
    """Return the longest rounding time of a phase of the state, or 0 if there is none.

    A phase whose rounding time exceeds `max_time` is locked and need not advance, so it is ignored.
    """
    times = (phase.rounding_time for phase in phases if phase.group.reads_state)
    negated_times = (jnp.where(time < max_time, -time, 0) for time in times)
    return jnp.maximum(-find_minimum(negated_times, max_time.dtype), 0)


def _predict_arrival(
    sample: FeatureSample, crossing_time: Float[Array, "*features"], typical_step: Float[Array, ""]
) -> tuple[Float[Array, "*features"], Float[Array, "*features"]]:
    """Return the time until each feature is reached, and the longest step toward it."""
    group, value, rate = sample.group, sample.value, sample.rate
    if group.kind is FeatureKind.WRAP:  # Measure from the next integer in the direction of motion.
        value = value - jnp.floor(value) - jnp.where(rate > 0, 1, 0).astype(value.dtype)
    is_smooth = group.kind in _SMOOTH_WIDTHS
    distance = jnp.abs(value)
    if is_smooth:
        distance = _APPROACH_FRACTION * distance + _SMOOTH_WIDTHS[group.kind]
    # At u = 0 the side is unknown, so the feature counts as still ahead.
    is_below = (value < 0) | ((value == 0) & (rate > 0))
    approach_rate = jnp.where(is_below, rate, -rate) / distance
    inverse_step = approach_rate
    if sample.acceleration is not None:
        # 1 / h for the root of distance = u' h + u'' h² / 2. A deceleration is ignored.
        acceleration = jnp.where(is_below, sample.acceleration, -sample.acceleration) / distance
        root = (approach_rate + jnp.sqrt(approach_rate**2 + 2 * acceleration)) / 2
        inverse_step = jnp.where(acceleration > 0, root, approach_rate)

    if is_smooth:
        arrival_time = 1 / jnp.maximum(inverse_step, jnp.abs(approach_rate))
        inverse_step = jnp.maximum(inverse_step, jnp.abs(approach_rate) / _RECEDING_FACTOR)
        if group.kind is FeatureKind.PEAK:  # The maximum of exp(κ cos t) is far above u = 0.
            is_finite = (value > 0) & (value < np.log(jnp.finfo(value.dtype).max))
            growth_rate = jnp.where(is_finite, rate, 0)
            inverse_step = jnp.maximum(inverse_step, growth_rate / _MAX_EXPONENT_INCREASE)
        return arrival_time, 1 / inverse_step

    arrival_time = jnp.where(inverse_step > 0, 1 / inverse_step, jnp.inf)
    if group.is_linear and not group.reads_state:
        # The prediction is exact, so the step ends just after a kink, or just before a jump.
        offset = crossing_time / 4 if group.kind is FeatureKind.KINK else -crossing_time / 2
        return arrival_time, arrival_time + offset
    # The prediction's relative error is about this ratio, so the approach converges quadratically.
    undershoot = jnp.clip(arrival_time / typical_step, _MIN_UNDERSHOOT, _MAX_UNDERSHOOT)
    return arrival_time, arrival_time * (1 - undershoot)


def find_minimum(arrays: Iterable[Array], dtype: np.dtype) -> Float[Array, ""]:
    """Return the smallest element that is not NaN, or infinity if there is none."""
    without_nan = (jnp.where(jnp.isnan(array), jnp.inf, array) for array in arrays)
    minima = (jnp.min(array) if array.ndim else array for array in without_nan)
    return functools.reduce(jnp.minimum, minima, jnp.asarray(np.inf, dtype))


def _count_true(flags: Bool[Array, "*features"], dtype: np.dtype) -> Float[Array, ""]:
    return jnp.sum(flags.astype(dtype)) if flags.ndim else flags.astype(dtype)
