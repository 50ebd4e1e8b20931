"""Spectra are invariant under changes of units and coordinates."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lyapjax as lj
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import LORENZ, LORENZ_EXPONENTS, LORENZ_UNCERTAINTY

SEEDS = st.integers(0, 2**31)
LOG10_SCALES = st.floats(-12, 12)


def compute_rate(t, y, params):
    """Return the rate of x' = A x + tanh(x) in the coordinates y = scales * (x + shear(x))."""

    def compute_shear(x):
        return params["shear"] * jnp.sin(x[1]) * jnp.array([1, 0, 0])

    x = y / params["scales"]
    x = x - compute_shear(x)
    rate = params["matrix"] @ x + jnp.tanh(x)
    rate = rate.at[0].add(params["shear"] * jnp.cos(x[1]) * rate[1])
    return params["scales"] * rate / params["time_unit"]


def make_transformed_flow(matrix, scales=(1.0, 1.0, 1.0), time_unit=1.0, shear=0.0):
    params = {"matrix": matrix, "scales": np.array(scales), "time_unit": time_unit, "shear": shear}
    return lj.Flow(compute_rate, params, np.array(scales) * [0.3, 0.0, -0.2])


def generate_matrix(seed):
    """Return a matrix with which the flow contracts onto 0, where its Jacobian is matrix + I."""
    matrix = np.random.default_rng(seed).normal(size=(3, 3))
    return matrix - (np.linalg.eigvalsh(matrix + matrix.T).max() / 2 + 1.5) * np.eye(3)


def compute_exact_exponents(matrix):
    return np.sort(np.linalg.eigvals(matrix).real)[::-1] + 1


@pytest.mark.slow
@settings(max_examples=10)
@given(SEEDS, st.tuples(*[LOG10_SCALES] * 3), LOG10_SCALES, st.floats(-1, 1))
def test_units_and_coordinates_do_not_change_the_spectrum(seed, log10_scales, log10_time, shear):
    matrix, time_unit = generate_matrix(seed), 10**log10_time
    system = make_transformed_flow(matrix, 10 ** np.array(log10_scales), time_unit, shear)
    result = lj.spectrum(system, duration=1000 * time_unit)
    np.testing.assert_allclose(
        result.exponents * time_unit, compute_exact_exponents(matrix), atol=0.01
    )
    assert result.verdict == "fixed point"


@pytest.mark.slow
def test_float32_and_sweeps_agree_with_exact_exponents():
    matrices = np.stack([generate_matrix(seed) for seed in range(8)])
    expected = list(map(compute_exact_exponents, matrices))
    system = make_transformed_flow(matrices[0], scales=(1e-6, 1.0, 1e6), shear=0.5)
    for dtype in ("float32", "float64"):
        result = lj.sweep(system, {"matrix": matrices}, duration=1000, dtype=dtype)
        np.testing.assert_allclose(result.exponents, expected, atol=0.01)


def make_rescaled_flow(system, state_scale, time_scale):
    def vector_field(t, x, p):
        params, state_scale, time_scale = p
        return state_scale * system.function(t / time_scale, x / state_scale, params) / time_scale

    return lj.Flow(
        vector_field,
        (system.params, np.ones(len(system.x0)) * state_scale, time_scale),
        system.x0 * state_scale,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state_scale", "time_scale"),
    [(1e9, 1e-9), (1e-12, 1e12), (1e100, 1e-30), ([1e6, 1, 1e-6], 1.0), ([1e-12, 1e9, 1], 1e5)],
)
def test_lorenz_spectrum_is_invariant_under_change_of_units(state_scale, time_scale):
    result = lj.spectrum(make_rescaled_flow(LORENZ, np.array(state_scale), time_scale))
    max_error = 2e-3 * np.array([1, 1, 15]) / time_scale
    assert_exponents_agree(
        result, LORENZ_EXPONENTS / time_scale, LORENZ_UNCERTAINTY / time_scale, max_error=max_error
    )
    assert result.verdict == "chaotic"
