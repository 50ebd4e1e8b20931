"""The fundamental matrix, compared with exact solutions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm

import lyapjax as lj
from tests.support.systems import FIXED_STEP_LORENZ, make_flow, make_linear_system

SEEDS = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize("size", [2, 5, 36])
@given(seed=SEEDS)
def test_fundamental_matrix_of_linear_flow_is_matrix_exponential(size, seed):
    matrix = np.random.default_rng(seed).normal(size=(size, size))
    exact = expm(1.5 * matrix)
    actual = lj.fundamental_matrix(make_linear_system(matrix), duration=1.5)
    np.testing.assert_allclose(actual, exact, atol=1e-7 * np.abs(exact).max())


def test_fundamental_matrices_compose():
    first = lj.fundamental_matrix(FIXED_STEP_LORENZ, duration=1)
    second = lj.fundamental_matrix(FIXED_STEP_LORENZ, duration=0.5, transient=1)
    combined = lj.fundamental_matrix(FIXED_STEP_LORENZ, duration=1.5)
    np.testing.assert_allclose(second @ first, combined, atol=1e-10)
    np.testing.assert_allclose(
        lj.fundamental_matrix(FIXED_STEP_LORENZ, duration=1.5, k=2), combined[:, :2], atol=1e-10
    )
    np.testing.assert_array_equal(lj.fundamental_matrix(FIXED_STEP_LORENZ, duration=0), np.eye(3))


def test_strong_contraction_keeps_relative_accuracy():
    matrix = lj.fundamental_matrix(make_flow(lambda x: -50 * x, 1.0), duration=10)
    assert np.log(matrix[0, 0]) == pytest.approx(-500, abs=1e-5)
