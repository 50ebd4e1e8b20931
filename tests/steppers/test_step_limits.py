"""Pulses and thin layers that error control alone would step over."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import erf
from scipy.special import i0e

import lyapjax as lj
from lyapjax.equations.features.search import find_features
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import trace_equations

WIDTH = 0.01
RELAY_EXPONENTS = [0, -0.1]
"""Each half turn is a damped oscillation, so the return map contracts by exp(-0.1 t)."""


def compute_gaussian(offset):
    return jnp.exp(-((offset / WIDTH) ** 2))


def sum_pulses_in_scan(t):
    return jax.lax.fori_loop(0, 200, lambda i, y: y + compute_gaussian(t - 5 - 10 * i), 0 * t)


def sum_pulses_in_while_loop(t):
    def add_pulse(carry):
        center, total = carry
        return center + 10, total + compute_gaussian(t - center)

    return jax.lax.while_loop(lambda carry: carry[0] < t + 10, add_pulse, (5 + 0 * t, 0 * t))[1]


SWITCHES = {
    "tanh": lambda v: jnp.tanh(v / 1e-8),
    "tanh below rounding": lambda v: jnp.tanh(v / 1e-17),
    "small jump": lambda v: 1e-3 * erf(v / 1e-7),
    "logistic": lambda v: 2 / (1 + jnp.exp(-v / 1e-6)) - 1,
    "arctan": lambda v: jnp.arctan(v / 1e-14),
    "clip": lambda v: jnp.clip(v / 1e-8, -1, 1),
    "square root": lambda v: v / jnp.sqrt(v**2 + 1e-16),
    "modulus": lambda v: v / (jnp.abs(v) + 1e-8),
    "inside a loop": lambda v: jax.lax.fori_loop(0, 1, lambda _, u: jnp.tanh(u / 1e-6), v),
    "below rounding inside a loop": lambda v: jax.lax.fori_loop(
        0, 1, lambda _, u: jnp.tanh(u / 1e-20), v
    ),
}
# Each entry is a pulse shape, its area and its period.
PULSES = {
    "gaussian": (lambda t: jnp.exp(-(((t % 10 - 5) / WIDTH) ** 2)), WIDTH * np.pi**0.5, 10),
    "rectangle": (lambda t: t % 10 < WIDTH, WIDTH, 10),
    "triangle": (lambda t: jnp.maximum(0, 1 - jnp.abs(t % 10 - 7) / WIDTH), WIDTH, 10),
    "sech": (lambda t: 1 / jnp.cosh((t % 10 - 5) / 0.02), 0.02 * np.pi, 10),
    "lorentzian": (
        lambda t: 1 / (1 + ((t % 10 - 5) / 1e-4) ** 2),
        2e-4 * np.arctan(5e4),
        10,
    ),
    "von Mises": (lambda t: jnp.exp(1e5 * (jnp.cos(t) - 1)), 2 * np.pi * i0e(1e5), 2 * np.pi),
    "power": (lambda t: jnp.sin(t) ** 1000, np.pi * (math.comb(1000, 500) / 2**1000), np.pi),
    "threshold": (lambda t: jnp.abs(jnp.sin(t)) > 0.9999, 2 * np.arccos(0.9999), np.pi),
    "table": (
        lambda t: jnp.interp(t % 10, 4 + WIDTH * jnp.arange(3), jnp.array([0.0, 1.0, 0.0])),
        WIDTH,
        10,
    ),
    "scan": (sum_pulses_in_scan, WIDTH * np.pi**0.5, 10),
    "while loop": (sum_pulses_in_while_loop, WIDTH * np.pi**0.5, 10),
    "checkpoint": (lambda t: jax.checkpoint(compute_gaussian)(t % 10 - 5), WIDTH * np.pi**0.5, 10),
    "minimum": (
        lambda t: jnp.maximum(0, 1 + jnp.min(jnp.array([1, -1]) * (t % 10 - 5) / WIDTH)),
        WIDTH,
        10,
    ),
    "angle": (
        lambda t: jnp.arctan2(t % 10 - 5, 1e-9) - jnp.arctan2(t % 10 - 5 - WIDTH, 1e-9),
        WIDTH * np.pi,
        10,
    ),
}


def mark_slow_except(names, *fast_names):
    return [
        name if name in fast_names else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]


def make_relay(switch, **settings):
    def compute_rate(t, state, threshold):
        position, velocity = state[0], state[1] - threshold
        return jnp.array([velocity, -position - 0.2 * velocity + switch(velocity)])

    return lj.Flow(compute_rate, 1.0, x0=[1.0, 1.5], **settings)


def compute_gain(name, t):
    """Return a rate whose mean over a period is 0.1."""
    shape, area, period = PULSES[name]
    return -0.1 + 0.2 * period * shape(t) / area


def make_pulsed_flow(name, **settings):
    return lj.Flow(lambda t, x, p: compute_gain(name, t) * x, x0=1.0, **settings)


def assert_fails_with_status(status, system, **options):
    with pytest.raises(lj.ComputationError) as exc_info:
        lj.spectrum(system, **options)
    assert exc_info.value.status == status


@pytest.mark.parametrize("name", mark_slow_except(SWITCHES, "tanh below rounding"))
def test_steep_switch_gives_exact_exponents(name):
    result = lj.spectrum(make_relay(SWITCHES[name]), duration=2000, transient=200)
    np.testing.assert_allclose(result.exponents, RELAY_EXPONENTS, atol=2e-3)


@pytest.mark.slow
def test_steep_switch_gives_exact_exponents_in_float32_sweep():
    def compute_rate(t, state, params):
        switch = jnp.tanh((state[1] - 1) / params["width"])
        return jnp.array([state[1] - 1, -state[0] - 0.2 * (state[1] - 1) + switch])

    system = lj.Flow(compute_rate, {"width": 1.0}, x0=[1.0, 1.5])
    widths = {"width": np.geomspace(1e-12, 1e-2, 64)}
    result = lj.sweep(system, widths, duration=2000, transient=200, dtype="float32")
    np.testing.assert_allclose(result.exponents, np.tile(RELAY_EXPONENTS, (64, 1)), atol=2e-3)


@pytest.mark.slow
def test_jump_that_cannot_be_located_raises_solver_failed():
    def compute_sign(v):
        return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (1, jnp.sign(c[1])), (0, v))[1]

    assert_fails_with_status("solver failed", make_relay(compute_sign), duration=100)


@pytest.mark.slow
def test_sliding_in_layer_below_rounding_error_raises_chattering():
    assert_fails_with_status("chattering", make_relay(lambda v: -jnp.tanh(v / 1e-17)), duration=100)


@pytest.mark.parametrize("name", mark_slow_except(PULSES, "gaussian", "rectangle"))
def test_trajectory_integrates_every_pulse(name):
    period = PULSES[name][2]
    states = lj.trajectory(make_pulsed_flow(name), duration=8 * period, interval=4 * period).states
    np.testing.assert_allclose(np.log(states), [0, 0.4 * period, 0.8 * period], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gaussian", "threshold"])
def test_pulse_in_a_phase_variable_is_resolved(name):
    def compute_rate(t, state, params):
        return jnp.array([compute_gain(name, state[1]) * state[0], 1])

    result = lj.spectrum(lj.Flow(compute_rate, x0=[0.0, 0.0]), duration=3000)
    np.testing.assert_allclose(result.exponents, [0.1, 0], atol=2e-3)


@pytest.mark.parametrize(
    "name", mark_slow_except(["gaussian", "rectangle", "threshold"], "gaussian")
)
def test_fixed_step_that_skips_pulse_raises(name):
    assert_fails_with_status("dt too coarse", make_pulsed_flow(name, dt=0.07), duration=100)


@pytest.mark.slow
def test_fixed_step_that_skips_layer_raises():
    assert_fails_with_status("dt too coarse", make_relay(SWITCHES["tanh"], dt=0.01), duration=100)


@pytest.mark.slow
def test_fixed_step_accepts_isolated_jumps_in_time():
    def compute_rate(t, x, params):
        return -jnp.where((t % 2 >= 0) & (t % 2 < 1), 1.5, 0.5) * x

    result = lj.spectrum(lj.Flow(compute_rate, x0=0.0, dt=0.013), duration=1300, transient=0)
    np.testing.assert_allclose(result.exponents, [-1], atol=2e-3)


@pytest.mark.slow
def test_automatic_dt_of_delay_and_stochastic_flows_resolves_pulse():
    delayed = lj.DelayFlow(lambda t, x, past, p: compute_gain("gaussian", t) * x, x0=1.0, delay=1.0)
    noisy = lj.StochasticFlow(
        lambda t, x, p: compute_gain("gaussian", t) * x,
        x0=1.0,
        diffusion=lambda t, x, p: 1e-6 * x,
        calculus="ito",
    )
    for system in (delayed, noisy):
        states = lj.trajectory(system, duration=20, interval=10).states
        np.testing.assert_allclose(np.log(states), [0, 1, 2], atol=1e-2)


@pytest.mark.slow
def test_jump_at_time_zero_is_crossed_from_negative_t0():
    system = lj.Flow(lambda t, x, p: jnp.heaviside(t, 0.0) * (1 + 0 * x), x0=0.0, t0=-1000.0)
    assert lj.trajectory(system, duration=1003, interval=1003).states[-1] == pytest.approx(3)


def test_polynomial_field_with_sinusoidal_forcing_has_no_features():
    def compute_rate(t, x, params):
        return jnp.array([x[1], jnp.cos(params * t) - x[0] ** 3 - jnp.sin(x[0]) / params])

    equations = trace_equations(
        compute_rate, 2.0, StateStructure.from_state(np.zeros(2)), np.dtype("float32"), float
    )
    assert not find_features(equations.program)


@pytest.mark.slow
def test_steep_switch_keeps_its_accuracy_in_a_long_run():
    result = lj.spectrum(make_relay(SWITCHES["tanh"]), duration=50_000)
    assert result.verdict == "periodic"
    np.testing.assert_allclose(result.exponents, RELAY_EXPONENTS, atol=5e-4)


def make_flow_with_large_matrix(**settings):
    """Return a flow with the exponent 0.1, whose pulses are timed by (matrix @ x)[0]."""

    def compute_rate(t, x, matrix):
        gain = compute_gain("gaussian", (matrix @ x)[0])
        return jnp.concatenate([jnp.ones(1), gain * x[1:2], -x[2:]])

    return lj.Flow(compute_rate, np.eye(40), np.r_[0, np.ones(39)], **settings)


@pytest.mark.slow
def test_pulse_after_a_large_matrix_product_is_resolved():
    states = lj.trajectory(make_flow_with_large_matrix(), duration=100, interval=50).states
    np.testing.assert_allclose(np.log(states[:, 1]), [0, 5, 10], atol=1e-4)
    assert_fails_with_status(
        "dt too coarse", make_flow_with_large_matrix(dt=0.37), duration=100, k=1
    )


@pytest.mark.slow
def test_pulse_from_a_callback_fails_unless_dt_resolves_it():
    def compute_on_host(t):
        return np.asarray(-0.1 + 2 * np.exp(-(((t % 10 - 5) / 0.03) ** 2)) / (0.03 * np.pi**0.5))

    def compute_rate(t, x, params):
        return jax.pure_callback(compute_on_host, t, t, vmap_method="expand_dims") * x

    system = lj.Flow(compute_rate, x0=1.0)
    assert_fails_with_status("dt too coarse", system, duration=100, transient=0, dtype="float32")
    result = lj.spectrum(system.replace(dt=0.005), duration=10, transient=0, dtype="float32")
    np.testing.assert_allclose(result.exponents, [0.1], atol=1e-3)


@pytest.mark.slow
def test_steep_switch_fails_in_delay_and_stochastic_flows():
    def compute_drift(t, x, params):
        return -x - jnp.tanh(x / 1e-7)

    delayed = lj.DelayFlow(
        lambda t, x, past, p: compute_drift(t, past, p) + 0.1 * jnp.sin(t), x0=1.0, delay=1.0
    )
    noisy = lj.StochasticFlow(compute_drift, x0=1.0, diffusion=lambda t, x, p: 1.0, calculus="ito")
    for system in (delayed, noisy):
        assert_fails_with_status("dt too coarse", system, duration=100)


@pytest.mark.slow
def test_slow_forcing_inside_a_loop_is_averaged_over_its_period():
    def compute_rate(t, x, params):
        return (jax.lax.fori_loop(1, 3, lambda i, y: y + jnp.cos(3e-5 * i * t), 0 * t) - 3) * x

    assert lj.spectrum(lj.Flow(compute_rate, x0=1.0), duration=1000).reason == "slow forcing"


def test_forcing_that_starts_at_zero_state_is_integrated():
    system = lj.Flow(lambda t, x, p: jnp.where(t > 1, 1.0, 0.0) - x, x0=0.0)
    final_state = lj.trajectory(system, duration=3, interval=3).states[-1]
    assert final_state == pytest.approx(1 - np.exp(-2), rel=1e-7)
