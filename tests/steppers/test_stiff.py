"""Stiff flows with default settings."""

import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.steppers.methods.rosenbrock import take_rosenbrock_step
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import LORENZ_EXPONENTS, make_flow, make_linear_system


def make_van_der_pol(mu):
    return lj.Flow(
        lambda t, x, mu: jnp.array([x[1], mu * (1 - x[0] ** 2) * x[1] - x[0]]), mu, [2.0, 0.0]
    )


def test_stiff_van_der_pol_matches_reference():
    result = lj.spectrum(make_van_der_pol(100))
    assert_exponents_agree(result, [0, -178.08], 0.005, max_error=0.5)
    assert result.verdict == "periodic"


@pytest.mark.slow
@pytest.mark.parametrize(("mu", "k"), [(1e3, 2), (1e4, 2), (1e3, 1)])
def test_van_der_pol_matches_relaxation_limit(mu, k):
    """The limit is the mean of μ(1 − x²) on the slow branch, where dt = μ(1 / x − x) dx."""
    limit = -mu * (0.75 + np.log(2)) / (1.5 - np.log(2))
    result = lj.spectrum(make_van_der_pol(mu), k=k)
    assert_exponents_agree(result, [0, limit][:k], np.array([0, 3e-4 * mu])[:k], max_error=mu / 100)
    assert result.verdict == "periodic"
    assert result.running.shape[1:] == (k,)


@pytest.mark.slow
def test_fast_slaved_variable_preserves_lorenz_exponents():
    def vector_field(s):
        x, y, z, x_slaved = s
        return jnp.array(
            [10 * (y - x), x_slaved * (28 - z) - y, x * y - 8 / 3 * z, 1e7 * (x - x_slaved)]
        )

    result = lj.spectrum(make_flow(vector_field, [1.0, 1.0, 20.0, 1.0]))
    assert_exponents_agree(result, [*LORENZ_EXPONENTS, -1e7], max_error=0.2)
    assert result.verdict == "chaotic"


@pytest.mark.slow
def test_widely_separated_decay_rates_are_accurate():
    result = lj.spectrum(make_linear_system([[-1, 1], [0, -1e7]], [1.0, 1.0]))
    np.testing.assert_allclose(result.exponents, [-1, -1e7], rtol=1e-4)
    assert result.verdict == "fixed point"


def test_run_over_fraction_of_period_is_not_settled():
    result = lj.spectrum(make_van_der_pol(1000), duration=5)
    assert (result.status, result.verdict) == ("not settled", "undecided")


@pytest.mark.slow
def test_rosenbrock_step_is_fourth_order_and_l_stable(x64):
    def compute_errors(h):
        y_next, estimate = take_rosenbrock_step(lambda y: -(y**3), jnp.ones(1), h)
        return np.abs([y_next[0] - (1 + 2 * h) ** -0.5, estimate[0]])

    np.testing.assert_allclose(
        np.log2(compute_errors(0.01) / compute_errors(0.005)), [5, 4], atol=0.3
    )
    assert abs(take_rosenbrock_step(lambda y: -1e9 * y, jnp.ones(1), 1.0)[0][0]) < 1e-7
