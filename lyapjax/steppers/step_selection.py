"""Trial runs that estimate the time scales of a delay or stochastic flow, to choose its step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.steppers.base import AbstractStepper, AdvanceRequest, PhasePoint
from lyapjax.steppers.delay import DelayStepper
from lyapjax.steppers.skip_check import SkipCheck
from lyapjax.steppers.stochastic import StochasticStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int, PyTree

type _Scalar = Float[Array, ""]

_TRIAL_DELAY_COUNT = 16
"""The length of the trial run of a delay equation, in multiples of the longest delay."""
_DELAY_SAMPLE_COUNT = 256
_FOURTH_DIFFERENCE_NOISE_ULPS = 64
"""The rounding error of a fourth difference, in ulps of the variable's scale."""

_STOCHASTIC_TRIAL_COUNT = 8
_STOCHASTIC_TRIAL_STEP_COUNT = 256
_MAX_STEP_REDUCTION = 10
"""The largest factor by which one trial may shorten the step."""
_MIN_RATE = 1e-12
"""A smaller spectral radius at the initial state defines no time scale."""
# The step of a stochastic flow is at most these fractions of three time scales: that of the
# Jacobian, that on which noise changes the Jacobian, and their geometric mean. The resulting bias
# of the exponents is about 0.1%.
_JACOBIAN_STEP_FRACTION = 0.25
_NOISE_STEP_FRACTION = 0.2
_MIXED_STEP_FRACTION = 0.15
_ROUNDING_MARGIN = 1.001
"""Keeps a step that is a round number, up to rounding error, from being rounded down."""

_PULSE_SEARCH_STEP_COUNT = 4096
_PULSE_SEARCH_OFFSET = 0.37
"""A fraction of a step, which keeps round steps from all starting in phase with a round period."""
_MAX_PULSE_HALVINGS = 40

_DISCARDED_POWER_ITERATION_COUNT = 2
_POWER_ITERATION_COUNT = 8


@jax.jit
def estimate_fastest_rate(stepper: DelayStepper, start: Float[Array, " n"], t0: _Scalar) -> _Scalar:
    """Return the inverse of the shortest time scale of the Jacobians, the orbit and any pulses."""
    n, dtype, time_unit = stepper.traits.variable_count, start.dtype, stepper.time_unit
    times, states, final_point = _sample_delay_orbit(stepper, start, t0)

    def compute_radius(t: _Scalar, x: Float[Array, "terms n"], signs: Array) -> _Scalar:
        """Return the spectral radius of Σᵢ signs[i] ∂f/∂x[i], over the current and delayed x."""
        _, jvp = jax.linearize(lambda z: stepper.evaluate(t, z, "delayed"), x.ravel())
        return _estimate_spectral_radius(lambda v: jvp((signs[:, None] * v).ravel()), start)

    # A delayed term can have any phase, so terms that cancel with some signs add with others.
    term = np.arange(states.shape[1])
    sign_patterns = np.array([term >= 0, term == 0, term % 2 == 0], dtype) * 2 - 1
    compute_radii = jax.vmap(jax.vmap(compute_radius, (0, 0, None)), (None, None, 0))
    radii = compute_radii(times, states, sign_patterns)

    # For a signal of frequency ω, the relative fourth difference is (ω `time_unit` / 2)⁴.
    history, float_info = final_point.state.reshape(-1, n), jnp.finfo(dtype)
    scales = jnp.max(jnp.abs(history), axis=0) + jnp.ptp(states[:, 0], axis=0) + float_info.tiny
    fourth_difference = jnp.max(jnp.abs(jnp.diff(history, 4, axis=0)) / scales)
    fourth_difference -= _FOURTH_DIFFERENCE_NOISE_ULPS * float_info.eps
    jacobian_rate = jnp.max(radii)
    orbit_rate = jnp.maximum(fourth_difference, 0) ** 0.25 * 2 / time_unit
    rate = jnp.maximum(jacobian_rate, orbit_rate)
    return jnp.maximum(
        rate, 1 / _find_pulse_width(stepper, start, t0, jnp.max(stepper.compute_delays()))
    )


def _sample_delay_orbit(
    stepper: DelayStepper, start: Float[Array, " n"], t0: _Scalar
) -> tuple[Float[Array, " samples"], Float[Array, "samples terms n"], PhasePoint]:
    """Return the sample times, the current and delayed states at each, and the final point."""
    n, dtype, time_unit = stepper.traits.variable_count, start.dtype, stepper.time_unit
    steps_per_sample = (stepper.steps_per_delay or 0) * _TRIAL_DELAY_COUNT // _DELAY_SAMPLE_COUNT
    history_indices = jnp.append(0, jnp.round(2 * stepper.compute_delays() / time_unit)).astype(
        jnp.int32
    )

    def take_sample(point: PhasePoint, t: _Scalar) -> tuple[PhasePoint, Array]:
        def advance(carry: tuple[PhasePoint, _Scalar]) -> tuple[PhasePoint, _Scalar]:
            point, elapsed = carry
            request = AdvanceRequest(
                time=t + elapsed * time_unit,
                max_time=steps_per_sample - elapsed,
                max_steps=jnp.int32(steps_per_sample),
                total_step_count=jnp.int32(0),
                is_half_step=jnp.bool_(False),
            )
            result = stepper.advance(point, request, LoopContext())
            return result.point, elapsed + result.elapsed

        def is_unfinished(carry: tuple[PhasePoint, _Scalar]) -> Bool[Array, ""]:
            _, elapsed = carry
            return elapsed < steps_per_sample

        next_point, _ = jax.lax.while_loop(is_unfinished, advance, (point, dtype.type(0)))
        return next_point, point.state.reshape(-1, n)[history_indices]

    times = t0 + steps_per_sample * time_unit * jnp.arange(_DELAY_SAMPLE_COUNT, dtype=dtype)
    initial_point = stepper.init(start, t0, jnp.zeros((0, stepper.layout.state_size), dtype))
    final_point, states = jax.lax.scan(take_sample, initial_point, times)
    return times, states, final_point


class _StochasticSample(NamedTuple):
    spectral_radius: _Scalar
    """That of the Jacobian, including the noise term."""
    drift: Float[Array, " n"]
    drift_time_derivative: Float[Array, " n"]
    jacobian_probe: Float[Array, " n"]
    """The drift's Jacobian times a constant vector."""


@jax.jit
def choose_stochastic_step(
    stepper: StochasticStepper, start: Float[Array, " n"], t0: _Scalar
) -> _Scalar:
    """Return a step that resolves the Jacobian, its change by the noise, and any pulses in time.

    The step is 1, 2 or 5 times a power of ten.
    """
    stepper, start, t0 = jax.lax.stop_gradient((stepper, start, t0))
    dtype = start.dtype
    no_tangents = jnp.zeros((0, len(start)), dtype)

    def take_sample(dt: _Scalar, x: Array, t: _Scalar) -> tuple[PyTree, _StochasticSample]:
        trial = dataclasses.replace(stepper, time_unit=dt)
        force, _ = trial.sample_forces(t, dt, x)
        _, jvp = jax.linearize(lambda x: trial.evaluate_forced(t, x, force), x)
        radius = _estimate_spectral_radius(jvp, x)
        drift, time_derivative = jax.jvp(lambda t: trial.evaluate(t, x), (t,), (jnp.ones_like(t),))
        _, probe = jax.jvp(lambda x: trial.evaluate(t, x), (x,), (_make_probe_vector(x),))
        next_x, _ = trial.step(t, dt, (x, no_tangents), LoopContext())
        return next_x, _StochasticSample(radius, drift, time_derivative, probe)

    def reduce_step(_: Array, dt: _Scalar) -> _Scalar:
        times = t0 + dt * jnp.arange(_STOCHASTIC_TRIAL_STEP_COUNT, dtype=dtype)
        _, samples = jax.lax.scan(functools.partial(take_sample, dt), start, times)
        rate = jnp.maximum(
            _compute_rms_ratio(samples.spectral_radius, jnp.ones(1, dtype)),
            _compute_rms_ratio(samples.drift_time_derivative, samples.drift),
        )
        probes = samples.jacobian_probe
        noise_rate = _compute_rms_ratio(jnp.diff(probes, axis=0), probes) ** 2 / dt
        inverse_steps = jnp.array(
            [
                rate / _JACOBIAN_STEP_FRACTION,
                noise_rate / _NOISE_STEP_FRACTION,
                (rate * noise_rate) ** 0.5 / _MIXED_STEP_FRACTION,
            ]
        )
        reduction = jnp.nan_to_num(dt * jnp.max(inverse_steps), nan=np.inf)
        return dt / jnp.clip(reduction, 1, _MAX_STEP_REDUCTION)

    _, initial_jvp = jax.linearize(lambda x: stepper.evaluate(t0, x), start)
    rate = _estimate_spectral_radius(initial_jvp, start)
    dt = jnp.where((rate > _MIN_RATE) & (rate < np.inf), _JACOBIAN_STEP_FRACTION / rate, 1)
    dt = jax.lax.fori_loop(0, _STOCHASTIC_TRIAL_COUNT, reduce_step, dt)
    pulse_width = _find_pulse_width(stepper, start, t0, dt / _JACOBIAN_STEP_FRACTION)
    dt = jnp.minimum(dt, _JACOBIAN_STEP_FRACTION * pulse_width) * _ROUNDING_MARGIN
    power = 10 ** jnp.floor(jnp.log10(dt))
    return power * jnp.select([dt >= 5 * power, dt >= 2 * power], [5, 2], 1).astype(dtype)


class _PulseSearch(NamedTuple):
    time: _Scalar
    """The start of the first step that skips a pulse."""
    step: _Scalar
    is_skipped: Bool[Array, ""]
    halving_count: Int[Array, ""]


def _find_pulse_width(
    stepper: AbstractStepper, start: Float[Array, " n"], t0: _Scalar, max_step: _Scalar
) -> _Scalar:
    """Return the longest step that skips no pulse in time, or infinity if `max_step` skips none."""
    check = SkipCheck.create_for_time(stepper.equations, stepper.layout)
    if not check.features:
        return jnp.full_like(max_step, np.inf)

    def halve_step(previous: _PulseSearch) -> _PulseSearch:
        step, halving_count = previous.step / 2, previous.halving_count + 1
        offsets = jnp.arange(_PULSE_SEARCH_STEP_COUNT, dtype=step.dtype) - _PULSE_SEARCH_OFFSET
        times = previous.time + step * offsets
        is_skipped = jax.vmap(lambda t: check.has_skipped(t, step, start, start))(times)
        return _PulseSearch(times[jnp.argmax(is_skipped)], step, jnp.any(is_skipped), halving_count)

    search = jax.lax.while_loop(
        lambda search: search.is_skipped & (search.halving_count < _MAX_PULSE_HALVINGS),
        halve_step,
        _PulseSearch(t0, 2 * max_step, jnp.bool_(True), jnp.int32(-1)),
    )
    return jnp.where(search.halving_count > 0, search.step, np.inf)


def _compute_rms_ratio(numerator: Array, denominator: Array) -> _Scalar:
    """Return RMS(`numerator`) / RMS(`denominator`), scaled so that the squares do not overflow."""
    scale = jnp.max(jnp.abs(denominator)) + jnp.finfo(denominator.dtype).tiny
    numerator_square = jnp.mean((numerator / scale) ** 2)
    denominator_square = jnp.mean((denominator / scale) ** 2)
    return jnp.sqrt(numerator_square / jnp.where(denominator_square == 0, 1, denominator_square))


def _make_probe_vector(template: Float[Array, " n"]) -> Float[Array, " n"]:
    """Return a constant pseudorandom vector with the shape and dtype of `template`."""
    return hash_to_uniform(jnp.arange(1, len(template) + 1, dtype=np.uint32), template.dtype)


def _estimate_spectral_radius(
    linear_map: Callable[[Array], Array], template: Float[Array, " n"]
) -> _Scalar:
    """Return the spectral radius by power iteration. Unlike a norm, it is independent of units."""

    def apply_map(vector: Array, _: None) -> tuple[Array, _Scalar]:
        image = linear_map(vector)
        norm = jnp.max(jnp.abs(image)) + jnp.finfo(template.dtype).tiny
        return image / norm, jnp.log(norm)

    iteration_count = _DISCARDED_POWER_ITERATION_COUNT + _POWER_ITERATION_COUNT
    _, log_norms = jax.lax.scan(apply_map, _make_probe_vector(template), length=iteration_count)
    return jnp.exp(jnp.mean(log_norms[_DISCARDED_POWER_ITERATION_COUNT:]))
