"""Reported errors cover the true exponents at the nominal rate."""

import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.engine.drivers import fixed_duration
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import (
    LORENZ,
    LORENZ_EXPONENTS,
    LORENZ_UNCERTAINTY,
    SKEW_TENT,
    SKEW_TENT_EXPONENT,
    make_flow,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "expected", "settings"),
    [
        (SKEW_TENT, SKEW_TENT_EXPONENT, {"duration": 10_000}),
        (SKEW_TENT, SKEW_TENT_EXPONENT, {"tolerance": 1e-3}),
        (lj.systems.henon(), 0.41922, {"duration": 10_000}),
        (LORENZ, 0.9057, {"duration": 2000}),
    ],
    ids=["tent", "tent with tolerance", "henon", "lorenz"],
)
def test_two_standard_errors_cover_reference_value(system, expected, settings):
    shifts = np.random.default_rng(0).uniform(0, 0.01, 200)
    results = [lj.spectrum(system, system.x0 + shift, **settings) for shift in shifts]
    z_scores = np.array([(r.exponents[0] - expected) / r.error[0] for r in results])
    assert np.mean(np.abs(z_scores) < 2) > 0.88
    assert 0.7 < np.std(z_scores) < 1.3
    assert all(result.status == "ok" for result in results)


def test_bounded_fluctuations_do_not_inflate_errors_of_flow():
    shifts = np.random.default_rng(0).uniform(0, 0.01, 100)
    results = [lj.spectrum(LORENZ, LORENZ.x0 + shift, duration=300) for shift in shifts]
    z_scores = np.array([(r.exponents - LORENZ_EXPONENTS) / r.error for r in results])
    np.testing.assert_allclose(np.sqrt(np.mean(z_scores**2, axis=0)), 1, atol=0.3)


def test_single_step_has_infinite_error():
    result = lj.spectrum(lj.systems.henon(), duration=1)
    assert np.all(np.isfinite(result.exponents))
    assert np.all(result.error == np.inf)
    assert result.verdict == "undecided"


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"duration": 6e6}, {"tolerance": 5e-5}], ids=str)
def test_step_bias_on_thomas_attractor_is_within_error(length):
    # At a constant relative tolerance of 3e-4, λ₁ is over 1% too low.
    result = lj.spectrum(lj.systems.thomas(), k=1, **length)
    assert result.error[0] < 1.5e-4
    assert abs(result.exponents[0] - 0.034837) < 3 * np.hypot(result.error[0], 6e-5)


@pytest.mark.slow
def test_step_bias_of_zero_exponent_enters_its_error_and_its_neighbors(monkeypatch):
    # The flow direction comes close to the second unstable one, which amplifies the step error.
    def compute_rate(state):
        x, y, z, w = state
        return jnp.array(
            [
                50 * (y - x) + y * z,
                24 * (x + y) - x * z,
                x * y - 13 * z - 33 * w,
                x * y - 8 * w + 30 * z,
            ]
        )

    estimates, estimate_spectrum = [], fixed_duration.estimate_spectrum

    def record_estimate(*arguments):
        estimates.append(estimate_spectrum(*arguments))
        return estimates[-1]

    monkeypatch.setattr(fixed_duration, "estimate_spectrum", record_estimate)
    system = make_flow(compute_rate, [11.25, -3.65, 50.17, -168.25]).replace(rtol=1e-4)
    result = lj.spectrum(system, duration=5000)
    assert 1 < -result.exponents[2] / result.error[2] < 2
    assert estimates[-1].neutral_residual == -result.exponents[2]
    assert estimates[-1].bias[1] == pytest.approx(-result.exponents[2], rel=0.5)
    lj.spectrum(LORENZ, duration=1000)
    assert estimates[-1].neutral_residual == 0


@pytest.mark.parametrize("settings", [{"dt": 0.03}, {"rtol": 1e-2}])
def test_error_covers_step_size_bias(settings):
    result = lj.spectrum(LORENZ.replace(**settings), duration=1e5)
    assert abs(result.exponents.sum() + 41 / 3) > 5e-3
    assert_exponents_agree(result, LORENZ_EXPONENTS, LORENZ_UNCERTAINTY, max_error=0.2)
    assert abs(result.exponents[2] + 14.5724) < result.error[2]
