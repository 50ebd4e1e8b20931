"""Resets and switches, compared with exact solutions and SciPy's event location."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import lyapjax as lj
from tests.support.assertions import assert_derivatives_agree, assert_exponents_agree

NEURON = lj.ResetFlow(
    lambda t, v, p: p["current"] - v,
    {"current": 2.0},
    0.0,
    guard=lambda t, v, p: v - 1,
    reset=lambda t, v, fired, p: jnp.where(fired, 0.0, v),
)
BOUNCING_BALL = lj.ResetFlow(
    lambda t, x, p: jnp.array([x[1], -1.0]),
    {"restitution": 1.0},
    [1.0, 0.0],
    guard=lambda t, x, p: -x[0],
    reset=lambda t, x, fired, p: jnp.array([x[0], -p["restitution"] * x[1]]),
)
IMPACT_OSCILLATOR = BOUNCING_BALL.replace(
    function=lambda t, x, p: jnp.array([x[1], -x[0] - 0.1 * x[1] + jnp.cos(2.8 * t)]),
    restitution=0.8,
)
RELAY = lj.SwitchedFlow(
    lambda t, x, above, p: jnp.array([x[1], jnp.where(above, -p, 1.0) - 0.1 * x[1] * x[0] ** 2]),
    2.0,
    [1.0, 0.0],
    guard=lambda t, x, p: x[0] + 0.2 * jnp.sin(t * p),
)
PULSE_COUPLED_NEURONS = NEURON.replace(
    x0=[0.9, 0.85, 0.2], reset=lambda t, v, fired, p: jnp.where(fired, 0, v + 0.1 * fired.sum())
)


@pytest.mark.parametrize("dt", [None, pytest.param(0.01, marks=pytest.mark.slow)])
def test_firing_neuron_has_zero_exponent(dt):
    result = lj.spectrum(NEURON.replace(dt=dt))
    assert_exponents_agree(result, [0.0], max_error=1e-3)
    assert result.verdict == "periodic"


@given(st.floats(1.01, 50), st.floats(-3, 0.99), st.floats(0.1, 20))
def test_neuron_fundamental_matrix_is_exact(current, x0, duration):
    time_since_spike = duration - np.log((current - x0) / (current - 1))
    period = np.log(current / (current - 1))
    distance_to_current = (
        current * np.exp(-(time_since_spike % period))
        if time_since_spike > 0
        else (current - x0) / np.exp(duration)
    )
    neuron = NEURON.replace(current=current, x0=x0)
    matrix = lj.fundamental_matrix(neuron, duration=duration)
    assert matrix[0, 0] == pytest.approx(distance_to_current / (current - x0), rel=1e-6)


@pytest.mark.slow
def test_simultaneous_resets_each_apply_saltation_matrix():
    matrix = lj.fundamental_matrix(NEURON, np.zeros(4), duration=5 * np.log(2) + 0.1)
    np.testing.assert_allclose(matrix, np.exp(-0.1) * np.eye(4), atol=1e-7)


@pytest.mark.slow
def test_reset_that_crosses_another_guard_triggers_it_immediately():
    spike_time = np.log(1.1)
    third_voltage = 2 - 1.8 / 1.1 + 0.2
    expected = 2 - (2 - np.array([0.1, 0, third_voltage])) * np.exp(spike_time - 0.2)
    states = lj.trajectory(PULSE_COUPLED_NEURONS, duration=0.2, interval=0.2).states
    np.testing.assert_allclose(states[-1], expected, atol=1e-8)


@pytest.mark.slow
def test_impact_trajectory_matches_scipy():
    def evaluate_guard(t, x):
        return x[0]

    def vector_field(t, x):
        return [x[1], -x[0] - 0.1 * x[1] + np.cos(2.8 * t)]

    evaluate_guard.terminal, evaluate_guard.direction, t, x = True, -1, 0.0, [1.0, 0.0]
    while t < 15:
        solution = solve_ivp(
            vector_field, (t, 15), x, events=evaluate_guard, rtol=1e-12, atol=1e-13, max_step=0.02
        )
        t, x = solution.t[-1], solution.y[:, -1] * ([1, -0.8] if solution.status else 1)
    states = lj.trajectory(IMPACT_OSCILLATOR, duration=15, interval=15).states
    np.testing.assert_allclose(states[-1], x, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "system", [IMPACT_OSCILLATOR, RELAY, PULSE_COUPLED_NEURONS, RELAY.replace(dt=0.002)]
)
def test_fundamental_matrix_matches_finite_differences(system):
    def compute_final_state(x0):
        return lj.trajectory(system.replace(rtol=1e-12), x0, duration=6, interval=6).states[-1]

    perturbations = 1e-5 * np.eye(len(system.x0))
    expected = np.transpose(
        [
            (compute_final_state(system.x0 + d) - compute_final_state(system.x0 - d)) / 2e-5
            for d in perturbations
        ]
    )
    np.testing.assert_allclose(lj.fundamental_matrix(system, duration=6), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_system",
    [
        lambda p: IMPACT_OSCILLATOR.replace(restitution=0.8 + p),
        lambda p: RELAY.replace(params=2 + p),
        lambda p: PULSE_COUPLED_NEURONS.replace(current=2 + p),
    ],
)
def test_derivatives_through_events_match_finite_differences(x64, make_system):
    def compute_matrix(p):
        return lj.fundamental_matrix(make_system(p).replace(rtol=1e-11), duration=4)

    assert_derivatives_agree(jax.jit(compute_matrix), 0.0, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("guard", [lambda t: jnp.sin(2 * np.pi * t), lambda t: 0.5 - t % 1])
def test_event_at_window_boundary_triggers_exactly_once(guard):
    counter = lj.ResetFlow(
        lambda t, x, p: 0.0,
        x0=0.0,
        guard=lambda t, x, p: guard(t),
        reset=lambda t, x, fired, p: x + 1,
        t0=0.25,
    )
    for interval in (0.25, 100):
        assert lj.trajectory(counter, duration=300, interval=interval).states[-1] == 300


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1e-2, 1e-6, -1e-6])
def test_grazing_event_within_one_step_is_detected(depth):
    system = lj.ResetFlow(
        lambda t, x, p: jnp.array([x[1], -x[0], 0]),
        depth,
        [0.0, 1.0, 0.0],
        guard=lambda t, x, p: x[0] - (1 - p),
        reset=lambda t, x, fired, p: x.at[2].add(1),
    )
    event_count = lj.trajectory(system, duration=20 * np.pi, interval=20 * np.pi).states[-1, 2]
    assert event_count == (10 if depth > 0 else 0)


@pytest.mark.slow
def test_narrow_guard_before_another_event_is_detected():
    system = lj.ResetFlow(
        lambda t, x, p: jnp.array([1.0, 0]),
        x0=[0.0, 0.0],
        guard=lambda t, x, p: jnp.array([x[0] - 1, 1e-4 - (x[0] - 0.9) ** 2]),
        reset=lambda t, x, fired, p: x + jnp.where(fired, jnp.array([-1, 1]), 0),
    )
    assert lj.trajectory(system, duration=20.5, interval=20.5).states[-1, 1] == 20


@pytest.mark.slow
def test_spike_shorter_than_time_resolution_keeps_zero_exponent():
    def compute_exponential_rate(t, v, p):
        return jnp.exp(v) - v

    spiking = NEURON.replace(function=compute_exponential_rate, guard=lambda t, v, p: v - 35)
    assert abs(lj.spectrum(spiking, duration=2000).exponents[0]) < 0.02


@pytest.mark.slow
def test_sweep_and_vmap_match_separate_runs(x64):
    def compute_exponents(restitution):
        return lj.spectrum(system.replace(restitution=restitution), **lengths).exponents

    system = IMPACT_OSCILLATOR.replace(rtol=1e-8)
    lengths, values = {"duration": 30.0, "transient": 0}, np.linspace(0.7, 0.9, 70)
    expected = [compute_exponents(value) for value in values[::23]]
    sweep_result = lj.sweep(system, {"restitution": values}, **lengths)
    np.testing.assert_allclose(sweep_result.exponents[::23], expected, atol=1e-3)
    np.testing.assert_allclose(jax.vmap(compute_exponents)(values[::23]), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "time"),
    [
        (BOUNCING_BALL.replace(restitution=0.8), 9 * np.sqrt(2)),
        (BOUNCING_BALL.replace(restitution=0.0), np.sqrt(2)),
        (lj.SwitchedFlow(lambda t, x, up, p: 1.0 - 2 * up, x0=1.0, guard=lambda t, x, p: x), 1),
    ],
)
def test_chattering_raises_with_its_time(system, time):
    with pytest.raises(lj.ComputationError, match="sticks to a guard") as exc_info:
        lj.spectrum(system)
    assert exc_info.value.time == pytest.approx(time, abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"guard": lambda t, v, p: v > 1}, "return x - 1"),
        ({"guard": 1.0}, "must be a function"),
        ({"reset": lambda t, v, p: 0.0}, r"reset\(t, x, fired, params\)"),
        ({"reset": lambda t, v, fired, p: jnp.zeros(2)}, "structure of `x0`"),
    ],
)
def test_invalid_guard_or_reset_is_rejected(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lj.spectrum(NEURON.replace(**changes))
