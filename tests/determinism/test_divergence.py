"""Measures of the difference between two rollouts."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lyapjax.determinism import divergence
from lyapjax.determinism.model import PRECISIONS


@given(st.sampled_from(PRECISIONS), st.sampled_from([-1.5, 0.0, 0.999]), st.integers(1, 40))
def test_first_difference_counts_ulps(dtype, value, count):
    first = np.full((3, 2), value, dtype)
    second = first.copy()
    for _ in range(count):
        second[2, 1] = np.nextafter(second[2, 1], dtype.type(-9))
    difference = divergence.find_first_difference(first.astype(float), second.astype(float), dtype)
    assert difference == (2, count, 1)
