"""Norm weights that make the QR step and error control independent of the variables' units."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar
from lyapjax.engine.diagnostics.field_samples import MAX_DENSE_JACOBIAN_SIZE
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.engine.qr.state import OrbitState
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

_MIN_LOG2_RATIO = 6
"""Variables whose scales differ by less than this power of two need no weights."""
_MAX_LOG2_IMBALANCE = 12
"""The log2 of the Jacobian's largest entry over the largest that it has in balanced units."""
_MAX_ILL_CONDITIONED_QR_INTERVAL = 2
"""In steps. The QR interval becomes this short if the tangents align within a step."""
_EXTREME_EXPONENT_DIVISOR = 3
"""A scale is extreme if this power of it leaves the floating-point range."""
_EXPONENT_HEADROOM = 4
"""In powers of two: the distance that the weights keep from overflow."""
_BALANCING_STEP_COUNT = 12
"""A common multiple of the lengths of short cycles in the Jacobian's graph."""


def has_unusual_scales(state: Float[AnyArray, "*batch n"]) -> Bool[AnyArray, "*batch"]:
    """Return whether the magnitudes of the variables are very unequal, very small or very large."""
    xp = get_namespace(state)
    log2_scales = _compute_log2_scales(state)
    return _is_extreme(log2_scales) | (xp.ptp(log2_scales, axis=-1) > _MAX_LOG2_IMBALANCE)


def compute_initial_weights(
    stepper: AbstractStepper, t0: FloatScalar, start: Float[AnyArray, " n"]
) -> Float[AnyArray, " state_size"]:
    """Return weights from `start` alone, since an unweighted first run might never finish."""
    magnitudes = get_namespace(start).abs(start)
    return _compute_weights(stepper, t0, start, magnitudes, is_ill_conditioned=np.False_)


def may_need_weights(
    stepper: AbstractStepper, orbit: OrbitState, diagnostics: OrbitDiagnostics
) -> Bool[AnyArray, ""]:
    """Return whether `compute_retry_weights` can differ from the weights of this run."""
    xp = get_namespace(stepper, orbit, diagnostics)
    peaks = diagnostics.peaks
    is_unequal = (xp.ptp(_compute_log2_scales(peaks)) > _MIN_LOG2_RATIO) | xp.any(peaks == 0)
    is_affected = is_unequal & _is_ill_conditioned(orbit, diagnostics)
    return (is_affected | has_unusual_scales(peaks)) & xp.all(stepper.weights == 1)


def compute_retry_weights(
    stepper: AbstractStepper, orbit: OrbitState, diagnostics: OrbitDiagnostics
) -> Float[AnyArray, " state_size"]:
    """Return weights for a repeat of the run, or ones if unequal scales did not affect it."""
    t, state = orbit.get_time(stepper), orbit.point.state[: stepper.traits.variable_count]
    is_ill_conditioned = _is_ill_conditioned(orbit, diagnostics)
    return _compute_weights(stepper, t, state, diagnostics.peaks, is_ill_conditioned)


def _is_ill_conditioned(orbit: OrbitState, diagnostics: OrbitDiagnostics) -> Bool[AnyArray, ""]:
    """Return whether the tangents become parallel within a step, as they do for unequal scales."""
    has_short_interval = orbit.schedule.qr_interval <= _MAX_ILL_CONDITIONED_QR_INTERVAL
    return (has_short_interval | diagnostics.is_rank_deficient) & (orbit.failure == 0)


def _compute_log2_scales(state: Float[AnyArray, "*batch n"]) -> Float[AnyArray, "*batch n"]:
    """Return the binary exponent of each variable. For a zero, use the smallest of the others."""
    xp = get_namespace(state)
    magnitudes = xp.abs(state)
    nonzero = xp.where(magnitudes > 0, magnitudes, xp.max(magnitudes, axis=-1, keepdims=True))
    _, exponents = xp.frexp(xp.maximum(magnitudes, xp.min(nonzero, axis=-1, keepdims=True)))
    return exponents.astype(state.dtype)


def _is_extreme(log2_scales: Float[AnyArray, "*batch n"]) -> Bool[AnyArray, "*batch"]:
    """Return whether the JVP of a tangent of norm 1 may underflow or overflow internally."""
    xp = get_namespace(log2_scales)
    max_log2_scale = np.finfo(log2_scales.dtype).maxexp / _EXTREME_EXPONENT_DIVISOR
    return xp.abs(xp.max(log2_scales, axis=-1)) > max_log2_scale


def _compute_weights(
    stepper: AbstractStepper,
    t: FloatScalar,
    state: Float[AnyArray, " n"],
    peaks: Float[AnyArray, " n"],
    is_ill_conditioned: BoolScalar,
) -> Float[AnyArray, " state_size"]:
    """Return powers of two that are proportional to 1 / scale, or ones if none are needed."""
    xp = get_namespace(stepper, t, state, peaks)
    n = stepper.traits.variable_count
    log2_scales = _compute_log2_scales(jax.lax.stop_gradient(peaks) if is_traced(peaks) else peaks)
    is_extreme = _is_extreme(log2_scales)
    if n <= MAX_DENSE_JACOBIAN_SIZE:
        balanced = _balance_scales(stepper, t, state, peaks, log2_scales)
        log2_scales, log2_imbalance = map(xp.asarray, balanced)
        is_ill_conditioned = is_ill_conditioned | (log2_imbalance > _MAX_LOG2_IMBALANCE)
    # The tangents get the square root of the state's scale, which is midway between it and 1.
    log2_center = (xp.max(log2_scales) + xp.min(log2_scales)) / 2
    max_exponent = np.finfo(stepper.dtype).maxexp - _EXPONENT_HEADROOM
    exponents = xp.clip(xp.round(log2_center / 2 - log2_scales), -max_exponent, max_exponent)
    is_needed = (is_ill_conditioned & (xp.ptp(log2_scales) > _MIN_LOG2_RATIO)) | is_extreme
    weights = xp.ldexp(xp.ones_like(peaks), xp.where(is_needed, exponents, 0).astype(np.int32))
    return xp.tile(weights, stepper.layout.state_size // n)


@jax.jit
def _balance_scales(
    stepper: AbstractStepper,
    t: FloatScalar,
    state: Float[Array, " n"],
    peaks: Float[Array, " n"],
    log2_scales: Float[Array, " n"],
) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    """Increase the scales s until no |J[i, j]| s[j] / s[i] exceeds twice |J|'s largest cycle mean.

    The magnitudes of the state alone mislead where a variable rests at 0 or has a large offset.
    Returns the log2 of the scales, and of the largest |J[i, j]| over that bound.
    """
    stepper, t, state, peaks, log2_scales = jax.lax.stop_gradient(
        (stepper, t, state, peaks, log2_scales)
    )
    compute_jacobian = jax.jacfwd(lambda x: stepper.equations.evaluate(t, x))
    magnitudes = jnp.abs(jax.vmap(compute_jacobian)(jnp.stack([state, peaks])))
    log2_jacobian = jnp.log2(jnp.max(jnp.where(jnp.isfinite(magnitudes), magnitudes, 0), axis=0))

    def multiply_max_plus(log2_vector: Float[Array, " n"]) -> Float[Array, " n"]:
        return jnp.max(log2_jacobian + log2_vector, axis=1)

    # Power iteration in the max-plus algebra grows at the largest cycle mean, whatever the units.
    _, log2_norms = jax.lax.scan(
        lambda vector, _: (multiply_max_plus(vector), jnp.max(vector)),
        log2_scales,
        length=2 * _BALANCING_STEP_COUNT + 1,
    )
    log2_bound = (log2_norms[-1] - log2_norms[_BALANCING_STEP_COUNT]) / _BALANCING_STEP_COUNT + 1
    log2_bound = jnp.where(jnp.isfinite(log2_bound), log2_bound, np.inf)  # J is nilpotent.
    log2_scales = jax.lax.fori_loop(
        0,
        _BALANCING_STEP_COUNT,
        lambda _, vector: jnp.maximum(vector, multiply_max_plus(vector) - log2_bound),
        log2_scales,
    )
    return log2_scales, jnp.max(log2_jacobian) - log2_bound
