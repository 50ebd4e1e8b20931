"""Delay equations, compared with characteristic roots and the method of steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import newton
from scipy.special import lambertw

import lyapjax as lj
from tests.support.assertions import assert_derivatives_agree, assert_exponents_agree

DECAY = lj.DelayFlow(lambda t, x, past, p: -past, x0=1.0, delay=1.0)


def compute_lambert_exponents(delay, exponent_count):
    """Return the leading exponents of x' = −x(t − delay), Re W_k(−delay) / delay."""
    return np.sort(
        [lambertw(-delay, k).real / delay for k in range(-exponent_count, exponent_count)]
    )[::-1][:exponent_count]


def test_default_spectrum_matches_lambert_w():
    assert_exponents_agree(
        lj.spectrum(DECAY), [-0.31813, -0.31813, -2.06228, -2.06228], max_error=3e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("delay", "dt", "k"), [(1.0, 0.03, 4), (2.3456, 0.1, 4), (0.2, None, 2), (1.0, None, 12)]
)
def test_delay_need_not_be_multiple_of_dt(delay, dt, k):
    result = lj.spectrum(DECAY.replace(delay=delay, dt=dt), k=k)
    assert_exponents_agree(result, compute_lambert_exponents(delay, k), max_error=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("delays", [[1.0, np.sqrt(2)], [0.003, 1.5], [0.0, 1.5]])
def test_multiple_delays_match_characteristic_root(delays):
    def evaluate_characteristic(s):
        return s + 0.5 * np.exp(-s * delays[0]) + np.exp(-s * delays[1])

    system = lj.DelayFlow(lambda t, x, past, p: -0.5 * past[0] - past[1], x0=1.0, delay=delays)
    root = newton(evaluate_characteristic, 1.2j).real
    assert_exponents_agree(lj.spectrum(system, k=2, duration=3000), [root, root], max_error=2e-3)


@pytest.mark.slow
def test_zero_delayed_gain_gives_minus_infinity_and_large_gain_does_not_overflow():
    system = lj.DelayFlow(lambda t, x, past, gain: gain * past - x, 0.0, 1.0, delay=1.0)
    exponents = lj.spectrum(system, duration=200).exponents
    np.testing.assert_allclose(exponents, [-1, -np.inf, -np.inf, -np.inf], rtol=1e-5)
    leading = lj.spectrum(system.replace(params=2 * np.e), duration=2000).exponents[0]
    assert leading == pytest.approx(1, rel=1e-4)


@pytest.mark.slow
def test_trajectory_matches_method_of_steps():
    states = lj.trajectory(DECAY, duration=3, interval=1).states
    np.testing.assert_allclose(states, [1, 0, -1 / 2, -1 / 6], atol=1e-5)

    wave = lj.DelayFlow(
        lambda t, x, past, p: {"x": -past["x"]},
        delay=lambda p: p["delay"],
        params={"delay": np.pi / 2},
        history=lambda t, p: {"x": jnp.sin(t)},
    )
    orbit = lj.trajectory(wave, duration=20, interval=0.37)
    np.testing.assert_allclose(orbit.states["x"], np.sin(orbit.times), atol=1e-6)


@pytest.mark.slow
def test_derivatives_in_gain_and_delay_match_finite_differences(x64):
    def compute_exponents(offset):
        system = lj.DelayFlow(
            lambda t, x, past, p: -p * jnp.sin(past),
            1 + offset,
            history=lambda t, p: jnp.cos(t),
            delay=1.013 + offset,
            dt=0.05,
            history_steps=24,
        )
        return lj.local_exponents(system, duration=4, interval=2, transient=0, k=2).exponents

    assert_derivatives_agree(jax.jit(compute_exponents), 0.0, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dt", [None, 0.05])
def test_derivative_of_exponent_in_delay_matches_lambert_w(x64, dt):
    def compute_leading_exponent(delay):
        system = DECAY.replace(delay=delay, dt=dt, history_steps=32)
        return jnp.mean(lj.spectrum(system, duration=2000, transient=50, k=2).exponents)

    expected = (
        compute_lambert_exponents(1.01 + 1e-6, 1) - compute_lambert_exponents(1.01 - 1e-6, 1)
    ) / 2e-6
    assert jax.grad(compute_leading_exponent)(1.01) == pytest.approx(expected[0], rel=5e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"delay": -1.0}, "negative"),
        ({"delay": []}, "list of 1 to"),
        ({"delay": "1"}, "real numbers"),
        ({"dt": 1e-9}, "over the limit"),
        ({"dt": 0.1, "history_steps": 4}, "longer than `history_steps`"),
        ({"function": lambda t, x, p: x}, r"f\(t, x, past, params\)"),
        ({"history": 1.0}, "must be a function"),
    ],
)
def test_invalid_settings_are_rejected(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lj.spectrum(DECAY.replace(**changes))
