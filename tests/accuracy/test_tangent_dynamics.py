"""Tangent dynamics that are stiff, singular, non-normal or strongly contracting."""

import numpy as np
import pytest

import lyapjax as lj
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import (
    FIXED_STEP_LORENZ,
    LORENZ,
    LORENZ_EXPONENTS,
    make_flow,
    make_linear_system,
    make_map,
)


def test_step_control_includes_tangents_at_equilibrium():
    assert_exponents_agree(lj.spectrum(make_flow(lambda x: -5 * x, 0.0)), [-5], max_error=1e-3)


def test_tangent_may_shrink_by_any_factor_within_window():
    local_result = lj.local_exponents(make_flow(lambda x: -50 * x, 1.0), duration=10, interval=1)
    np.testing.assert_allclose(local_result.exponents, -50, rtol=1e-6)


def test_step_size_stays_bounded_as_state_decays():
    result = lj.spectrum(make_flow(lambda x: -x, [0.5, 0.5]), duration=50)
    np.testing.assert_allclose(result.exponents, [-1, -1], rtol=1e-5)


def test_fast_direction_of_nonnormal_system_is_resolved():
    rotation = np.array([[0.6, -0.8], [0.8, 0.6]])
    result = lj.spectrum(
        make_linear_system(rotation @ [[1, 30], [0, -500]] @ rotation.T), duration=100
    )
    assert_exponents_agree(result, [1, -500], max_error=0.1)


@pytest.mark.parametrize("system", [LORENZ, FIXED_STEP_LORENZ], ids=["adaptive", "fixed"])
@pytest.mark.parametrize(("interval", "dtype"), [(5, "float64"), (2, "float32")])
def test_long_windows_preserve_smallest_exponent(system, interval, dtype):
    local_result = lj.local_exponents(system, duration=1000, interval=interval, dtype=dtype)
    assert local_result.exponents.dtype == dtype
    np.testing.assert_allclose(local_result.exponents.mean(axis=0), LORENZ_EXPONENTS, atol=0.03)


@pytest.mark.parametrize("x0", [[0, 0], [1, 1], [1, 0]])
def test_leading_exponent_is_found_off_first_axis(x0):
    result = lj.spectrum(make_linear_system(np.diag([-2, 1]), x0), k=1, duration=50)
    assert result.exponents[0] == pytest.approx(1, rel=1e-6)
    assert result.verdict != "chaotic"


@pytest.mark.parametrize("a", [1.4, 1.6])
def test_singular_jacobian_gives_minus_infinity(a):
    result = lj.spectrum(lj.systems.henon(a=a, b=0))
    reduced = lj.spectrum(lj.Map(lambda t, x, a: 1 - a * x**2, a, 0.1))
    assert_exponents_agree(result, reduced.exponents, reduced.error, max_error=1e-3)
    assert result.exponents[1] == -np.inf
    assert result.ok
    local_result = lj.local_exponents(lj.systems.henon(a=a, b=0), duration=100)
    assert np.all(np.isfinite(local_result.exponents[:, 0]))
    assert np.all(local_result.exponents[:, 1] == -np.inf)


@pytest.mark.parametrize("size", [6, 40])
def test_singular_jacobian_preserves_finite_exponents_of_large_map(size):
    rates = np.r_[np.linspace(0.9, 0.5, size - 2), 0, 0]
    basis = np.eye(size) + np.random.default_rng(0).normal(0, 0.3 / size**0.5, (size, size))
    system = make_linear_system(basis * rates @ np.linalg.inv(basis), system_class=lj.Map)
    result = lj.spectrum(system, duration=500, transient=2000)
    np.testing.assert_allclose(result.exponents[:-2], np.log(rates[:-2]), atol=1e-6)
    assert np.all(result.exponents[-2:] < -30)


def test_superstable_fixed_point_has_exponent_of_minus_infinity():
    result = lj.spectrum(make_map(lambda x: x**2, 0.5))
    assert (result.exponents[0], result.verdict) == (-np.inf, "fixed point")


@pytest.mark.parametrize("duration", [None, 100])
def test_jordan_block_has_equal_exponents(duration):
    result = lj.spectrum(make_linear_system([[-1, 100], [0, -1]], [1, 1]), duration=duration)
    assert_exponents_agree(result, [-1, -1], max_error=1e-3)
