"""The coefficient of determination."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from lyapjax.surrogates.scaling import compute_r_squared


@given(st.integers(0, 99), st.floats(-1e6, 1e6), st.floats(1e-3, 1e3))
def test_r_squared_matches_sklearn_under_affine_transformation(seed, shift, scale):
    true, noise = np.random.default_rng(seed).normal(size=(2, 30, 2))
    expected = r2_score(true, true + noise, multioutput="raw_values")
    actual = compute_r_squared(shift + scale * true, shift + scale * (true + noise))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
