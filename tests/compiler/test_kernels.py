"""Polynomial elementary functions and register-level kernels."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lyapjax.compiler.polynomials import compute_log, compute_sin_cos
from lyapjax.compiler.register_kernel import evaluate_in_registers


def test_polynomial_logarithm_matches_numpy(x64):
    x = np.append(10 ** np.random.default_rng(0).uniform(-300, 300, 999), 1 + np.arange(-9, 9) / 30)
    np.testing.assert_allclose(compute_log(x), np.log(x), rtol=5e-16)
    special_values = compute_log(np.array([0, np.inf, -1, np.nan]))
    np.testing.assert_array_equal(special_values, [-np.inf, np.inf, np.nan, np.nan])


def test_deep_arithmetic_in_registers_compiles_and_preserves_values(x64):
    def iterate_quadratic(x, unused):
        for _ in range(40):  # The expression graph has 2 ** 40 paths.
            x = x - 0.01 * x * x
        return x, x > 0.5, unused

    x = np.linspace(0, 1, 64)
    actual = jax.jit(
        jax.vmap(lambda x: evaluate_in_registers(lambda: iterate_quadratic(x, 2 * x))[:2])
    )(x)
    np.testing.assert_allclose(actual[0], iterate_quadratic(x, x)[0], rtol=1e-14)
    np.testing.assert_array_equal(actual[1], iterate_quadratic(x, x)[1])


@given(x=st.floats(-1e6, 1e6))
def test_polynomial_sine_and_cosine_match_numpy(x):
    points = x + np.linspace(0, 7, 1000)
    with jax.enable_x64(True):
        actual = np.array(jax.jit(compute_sin_cos)(jnp.asarray(points)))
    np.testing.assert_allclose(actual, [np.sin(points), np.cos(points)], rtol=0, atol=1e-15)
