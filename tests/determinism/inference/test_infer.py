"""`infer`: its accuracy, standard errors and identifiability warnings."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lyapjax as lj
from lyapjax.determinism import exact_rollout, infer
from tests.support.numpy_reference import compute_numpy_rollout, iterate_map, make_numpy_step

TRUTH = lj.systems.tanh_network(size=50, seed=0)
W, B = TRUTH.params["weights"], TRUTH.params["bias"]
STATES = compute_numpy_rollout(TRUTH, 1000)


def add_noise(states, noise_std):
    return states + noise_std * np.random.default_rng(0).normal(size=states.shape)


def compute_rms_z_score(fitted, truth):
    """Return the root mean square of the weights' errors, in standard errors."""
    errors = fitted.params["weights"] - truth.params["weights"]
    return np.sqrt(np.mean((errors / fitted.error["weights"]) ** 2))


def test_least_squares_recovers_weights_and_outperforms_adam():
    fitted, adam_fit = infer(STATES), infer(STATES, method="adam")
    assert fitted.identified
    assert np.abs(fitted.params["weights"] - W).max() < 1e-14
    assert np.abs(fitted.params["bias"] - B).max() < 1e-14
    score, adam_score = fitted.score(TRUTH), adam_fit.score(TRUTH)
    assert 0.01 < adam_score.weights_percent < 1  # The paper reached 0.072% and about 15 steps.
    assert 8 < adam_score.horizon < 30
    assert score.horizon > 3 * adam_score.horizon
    assert compute_rms_z_score(adam_fit, TRUTH) == pytest.approx(1, abs=0.01)
    expected = 100 * np.linalg.norm(adam_fit.params["bias"] - B) / np.linalg.norm(B)
    assert adam_score.bias_percent == pytest.approx(expected)


def test_result_is_map_starting_at_last_state():
    fitted = infer(lj.trajectory(TRUTH, duration=500))
    expected_states = lj.trajectory(TRUTH, duration=510).states[500:]
    np.testing.assert_allclose(
        lj.trajectory(fitted, duration=10).states, expected_states, atol=1e-11
    )
    np.testing.assert_allclose(exact_rollout(fitted, steps=3), expected_states[:4], atol=1e-6)
    assert jax.jit(lambda network: network.params["bias"].sum())(fitted) == pytest.approx(B.sum())
    assert "identified    yes" in repr(fitted)


@given(st.integers(0, 10**6), st.integers(1, 12), st.floats(0.2, 2))
def test_short_orbits_from_many_initial_states_identify_weights(seed, size, gain):
    truth = lj.systems.tanh_network(size, seed)
    truth = truth.replace(weights=gain * truth.params["weights"])
    initial_states = np.random.default_rng(seed).uniform(-1, 1, (40, size))
    fitted = infer([iterate_map(make_numpy_step(truth), x0, 3) for x0 in initial_states])
    np.testing.assert_allclose(fitted.params["weights"], truth.params["weights"], atol=1e-11)


@pytest.mark.parametrize("size", [1e-6, 0.01, 0.1])
def test_standard_errors_match_observation_noise(size):
    fitted = infer(add_noise(STATES, size))
    assert fitted.identified
    assert fitted.noise == pytest.approx(size, rel=0.1)
    assert fitted.score(TRUTH).weights_percent < 120 * size
    assert 0.8 < compute_rms_z_score(fitted, TRUTH) < 1.4


@pytest.mark.slow
def test_least_squares_corrects_attenuation_bias():
    states = add_noise(compute_numpy_rollout(TRUTH, 6000), 0.1)
    errors = [
        infer(states, **options).score(TRUTH).weights_percent
        for options in ({}, {"method": "adam", "epochs": 200, "batch_size": 128})
    ]
    assert errors[0] < 4.5 < errors[1] / 2


def test_process_noise_does_not_bias_weights():
    generator, step = np.random.default_rng(0), make_numpy_step(TRUTH)
    fitted = infer(iterate_map(lambda x: step(x) + 0.1 * generator.normal(size=50), TRUTH.x0, 2000))
    assert np.sum(fitted.params["weights"] * W) / np.sum(W**2) == pytest.approx(1, abs=0.02)


def test_float32_states_give_accurate_weights():
    assert infer(STATES.astype(np.float32)).score(TRUTH).weights_percent < 1e-5


PERIODIC = lj.systems.tanh_network(size=10, seed=1)
SATURATED = TRUTH.replace(bias=np.r_[50, -50, B[2:]])
UNIDENTIFIED = {
    "too few steps": (TRUTH, STATES[:30], "29 steps cannot"),
    "saturated": (
        SATURATED,
        compute_numpy_rollout(SATURATED, 1000),
        r"units \[0, 1\] are saturated",
    ),
    "saturated, noisy": (
        SATURATED,
        add_noise(compute_numpy_rollout(SATURATED, 1000), 0.01),
        "saturated",
    ),
    "periodic, noisy": (
        PERIODIC,
        add_noise(compute_numpy_rollout(PERIODIC, 3000)[2000:], 0.01),
        "periodic",
    ),
    "fixed point": (
        TRUTH.replace(weights=W / 10),
        compute_numpy_rollout(TRUTH.replace(weights=W / 10), 500),
        "fixed point",
    ),
}


@pytest.mark.parametrize("name", UNIDENTIFIED)
def test_insufficient_data_warns_with_reason(name):
    truth, states, reason = UNIDENTIFIED[name]
    with pytest.warns(UserWarning, match=f"do not identify.*{reason}"):
        fitted = infer(states)
    assert not fitted.identified
    assert compute_rms_z_score(fitted, truth) < 3
    residuals = np.array([*map(make_numpy_step(fitted), states[:-1])]) - states[1:]
    assert residuals.std() < (0.03 if "noisy" in name else 1e-12)


@pytest.mark.parametrize(
    "states",
    [
        np.random.default_rng(0).permutation(STATES),
        compute_numpy_rollout(lj.systems.tanh_network(50, layers=3), 1000),
        np.zeros((100, 3)),
    ],
    ids=["shuffled", "three layers", "zeros"],
)
def test_wrong_model_warns_and_returns_finite_weights(states):
    with pytest.warns(UserWarning, match="do not identify"):
        assert np.isfinite(infer(states).params["weights"]).all()


INVALID_CALLS = {
    r"must have shape": lambda: infer(STATES[0]),
    r"at least one step": lambda: infer(STATES[:1]),
    r"first in row 1001": lambda: infer(np.vstack([STATES, np.nan * B])),
    r"lie within ±1": lambda: infer(20 * STATES),
    r"time runs along the first axis": lambda: infer(np.zeros((3, 5000))),
    r"Did you mean adam": lambda: infer(STATES, method="Adam"),
    r"`learning_rate` must be positive": lambda: infer(STATES, learning_rate=0),
    r"against several": lambda: infer(STATES).score(lj.systems.tanh_network(layers=2)),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_arguments_are_rejected(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()
