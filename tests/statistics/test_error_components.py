"""The components of an exponent's error, compared with their formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lyapjax.statistics.error_components import (
    add_divergence_bias,
    add_shear_error,
    estimate_alignment_error,
    estimate_cancellation_error,
    estimate_rounding_error,
)
from lyapjax.statistics.growth_series import GrowthSeries

EPS = np.finfo(float).eps
EXPONENTS = np.array([1.0, -4.0])
TIMES = np.array([0.0, 50.0, 100.0])
SERIES = GrowthSeries(TIMES, np.outer(TIMES, EXPONENTS), np.zeros(2), np.float64(3200))


@pytest.mark.parametrize(("divergence", "increase"), [(-3.5, 0.2), (-3.1, 0), (np.nan, 0)])
def test_bias_covers_deviation_from_liouville_theorem(divergence, increase):
    bias = np.array([0.1, 0.2])
    assert_allclose(add_divergence_bias(np, EXPONENTS, bias, divergence), bias + increase)


@pytest.mark.parametrize(("is_compensated", "ulps"), [(True, 8), (False, 108)])
def test_rounding_error_grows_with_steps_unless_compensated(is_compensated, ulps):
    error = estimate_rounding_error(
        np, EXPONENTS, SERIES, member_count=1, is_compensated=is_compensated
    )
    assert_allclose(error, ulps * 4 * EPS)


def test_each_rank_deficient_factorization_adds_log_eps_of_growth():
    series = SERIES._replace(rank_deficient_count=np.array([0.0, 3.0]))
    error = estimate_rounding_error(np, EXPONENTS, series, member_count=2, is_compensated=True)
    assert_allclose(error, [0, -3 * np.log(EPS) / 200], atol=1e-13)


@pytest.mark.parametrize(("qr_interval", "amplification"), [(32, np.exp(5)), (3200, EPS**-0.6)])
def test_cancellation_error_grows_with_exponent_gap_up_to_limit(qr_interval, amplification):
    error = estimate_cancellation_error(
        np, EXPONENTS, SERIES, member_count=1, qr_interval=qr_interval
    )
    assert_allclose(error, EPS * np.array([1, amplification]) / (qr_interval / 32))


@pytest.mark.parametrize(("total_time", "expected"), [(100.0, [0.01, 0, 0.01]), (1e3, [0, 0, 0])])
def test_alignment_error_is_half_of_unresolved_gap(total_time, expected):
    assert_allclose(estimate_alignment_error(np.array([0.5, -1, 0.52]), total_time), expected)


def test_shear_error_is_half_of_exponent_within_limits():
    error = add_shear_error(np, np.array([0.001, -0.01, 1.0]), np.full(3, 0.001))
    assert_allclose(error, [0.001, 0.005, 0.02])
