"""The gaps between the growths of neighboring tangents."""

import numpy as np
import pytest

from lyapjax.engine.qr.alignment import compute_min_gap, estimate_misalignment


@pytest.mark.parametrize(
    ("growth", "include_leading_growth", "expected"),
    [
        ([1.0, -4.0, -7.0], False, 3.0),
        ([1.0, -4.0, -7.0], True, 1.0),
        ([-9.0, -13.0], True, 4.0),
        ([1.0, 3.0], False, -2.0),
        ([-5.0], False, 5.0),
    ],
)
def test_min_gap_is_smallest_difference_of_neighbors(growth, include_leading_growth, expected):
    gap = compute_min_gap(np.array(growth), include_leading_growth=include_leading_growth)
    assert gap == expected


def test_min_gap_is_computed_for_each_row():
    growth = np.array([[3.0, 1.0, 0.0], [9.0, 5.0, -1.0]])
    np.testing.assert_array_equal(compute_min_gap(growth), [1.0, 4.0])


def test_misalignment_depends_on_nearer_neighbor_and_is_at_most_one():
    misalignment = estimate_misalignment(np.array([10.0, 5.0, 3.0, 4.0]))
    np.testing.assert_allclose(misalignment, np.exp([-5.0, -2.0, 0.0, 0.0]))
