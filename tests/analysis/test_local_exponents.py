"""Windows and column order of local exponents."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import lyapjax as lj
from tests.support.systems import make_linear_system

SEEDS = st.integers(0, 2**32 - 1)


@given(interval=st.integers(1, 40), transient=st.integers(100, 200), seed=SEEDS)
def test_window_means_match_longer_windows_and_spectrum(interval, transient, seed):
    henon, options = (
        lj.systems.henon(),
        {"duration": 20 * interval, "transient": transient, "seed": seed},
    )
    fine = lj.local_exponents(henon, **options)
    coarse = lj.local_exponents(henon, interval=interval, **options)
    np.testing.assert_array_equal(coarse.states, fine.states[interval - 1 :: interval])
    np.testing.assert_allclose(
        coarse.exponents, fine.exponents.reshape(20, interval, 2).mean(1), atol=1e-6
    )
    np.testing.assert_allclose(
        lj.spectrum(henon, **options).exponents, fine.exponents.mean(0), atol=1e-8
    )
    np.testing.assert_allclose(fine.exponents.sum(axis=1), np.log(0.3), atol=1e-10)


def test_columns_are_sorted_by_mean():
    # The run is too short to align the tangents, so for some seeds the QR order is not descending.
    for seed in range(12):
        local_result = lj.local_exponents(
            make_linear_system(np.diag([-1, 1])), duration=0.2, interval=0.1, transient=0, seed=seed
        )
        assert local_result.exponents[:, 0].mean() >= local_result.exponents[:, 1].mean()


def test_windows_are_contiguous_across_chunks():
    local_result = lj.local_exponents(lj.systems.logistic(), duration=100_000, transient=0)
    x = np.r_[0.3, local_result.states[:, 0]]
    np.testing.assert_array_equal(x[1:], 4 * x[:-1] * (1 - x[:-1]))
    np.testing.assert_allclose(
        local_result.exponents[:, 0], np.log(np.abs(4 - 8 * x[:-1])), atol=1e-8
    )
