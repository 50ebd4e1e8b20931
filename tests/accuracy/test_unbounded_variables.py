"""Angles and clock variables that grow without bound."""

import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj

TWO_PI = 2 * np.pi


def iterate_circle_map(t, x, strength):
    return x + 0.6066 - strength / TWO_PI * jnp.sin(TWO_PI * x)


def compute_circle_map_exponent(strength, iteration_count=200_000):
    x, total = 0.1, 0.0
    for _ in range(iteration_count):
        total += np.log(abs(1 - strength * np.cos(TWO_PI * x)))
        x = (x + 0.6066 - strength / TWO_PI * np.sin(TWO_PI * x)) % 1
    return total / iteration_count


def test_unwrapped_circle_map_in_float32_matches_a_wrapped_loop():
    system = lj.Map(iterate_circle_map, 1.3, x0=0.1)
    result = lj.spectrum(system, duration=10**7, dtype="float32")
    assert result.verdict == "chaotic"
    np.testing.assert_allclose(result.exponents, compute_circle_map_exponent(1.3), atol=0.01)


@pytest.mark.slow
def test_angle_without_period_raises_clock_too_coarse():
    system = lj.Map(lambda t, x, p: iterate_circle_map(t, x, p) + 0.01 * jnp.sin(x), 1.3, x0=0.1)
    with pytest.raises(lj.ComputationError) as exc_info:
        lj.spectrum(system, duration=10**7, dtype="float32")
    assert exc_info.value.status == "clock too coarse"


@pytest.mark.slow
def test_rotation_is_quasi_periodic_in_a_sweep_of_either_precision():
    system = lj.Map(iterate_circle_map, 0.5, x0=0.1)
    for dtype in ("float32", "float64"):
        result = lj.sweep(system, {"x0": [0.1, 0.2]}, duration=10**6, dtype=dtype)
        assert list(result.verdict) == ["quasi-periodic"] * 2
        np.testing.assert_allclose(result.exponents, 0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_clock_variable_gives_the_exponents_of_explicit_time(dtype):
    def compute_rate(t, x, params):
        return jnp.array([x[1], x[0] - x[0] ** 3 - 0.25 * x[1] + 0.3 * jnp.cos(t)])

    with_clock = lj.Flow(lambda t, x, p: jnp.append(compute_rate(x[2], x, p), 1), x0=[1.0, 0, 0])
    expected = lj.spectrum(lj.Flow(compute_rate, x0=[1.0, 0]), duration=1e6)
    result = lj.spectrum(with_clock, duration=1e6, dtype=dtype)
    assert (result.verdict, result.status) == ("chaotic", "ok")
    np.testing.assert_allclose(result.exponents[::2], expected.exponents, atol=2e-3)


@pytest.mark.slow
def test_parametric_resonance_with_a_clock_variable_is_not_chaos():
    def compute_rate(t, x, params):
        return jnp.array([x[1], -(1 + 0.4 * jnp.cos(x[2])) * x[0], 2])

    result = lj.spectrum(lj.Flow(compute_rate, x0=[1.0, 0.5, 0]), duration=500)
    assert result.reason == "unbounded orbit"
    np.testing.assert_allclose(result.exponents, [0.1, 0, -0.1], atol=5e-3)  # First-order theory.


@pytest.mark.slow
def test_forced_map_raises_if_float32_cannot_resolve_its_phase():
    system = lj.Map(lambda t, x, p: (2 + jnp.cos(3.883 * t)) * x / 4, x0=1.0)
    expected = np.log((2 + 3**0.5) / 8)  # The mean of ln(a + cos) is ln((a + √(a² − 1)) / 2).
    np.testing.assert_allclose(lj.spectrum(system, dtype="float32").exponents, expected, atol=1e-3)
    with pytest.raises(lj.ComputationError) as exc_info:
        lj.spectrum(system.replace(t0=10**8), duration=1000, dtype="float32")
    assert exc_info.value.status == "clock too coarse"


@pytest.mark.slow
def test_recurrence_test_ignores_clock_variable():
    def compute_rate(t, x, params):
        radial_rate = params["attraction"] * (1 - x[0] ** 2 - x[1] ** 2) + 0.1 * jnp.cos(x[2])
        return jnp.append(radial_rate * x[:2] + params["frequency"] * jnp.array([-x[1], x[0]]), 1)

    # The phase rotates freely, so the orbit closes only if the frequency is rational.
    for frequency, verdict in ((0.5, "undecided"), (0.618034, "quasi-periodic")):
        system = lj.Flow(compute_rate, {"attraction": 1.0, "frequency": frequency}, x0=[1.0, 0, 0])
        assert lj.spectrum(system, duration=20_000).verdict == verdict
