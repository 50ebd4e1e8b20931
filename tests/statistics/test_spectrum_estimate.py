"""Spectrum estimates from synthetic growth series, whose exponents and errors are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lyapjax.statistics.growth_series import BLOCK_COUNT, GrowthSeries
from lyapjax.statistics.neutral_exponent import NeutralDirection
from lyapjax.statistics.spectrum_estimate import (
    MotionSummary,
    RunSummary,
    compute_spectrum_estimate,
)

DURATION = 1e4
MOTION = MotionSummary(
    characteristic_rate=np.float64(1),
    is_resting=np.False_,
    is_slowly_drifting=np.False_,
    preserves_volume=np.False_,
    has_incomplete_contraction=np.False_,
)
AUTONOMOUS_MOTION = MOTION._replace(
    has_neutral_direction=True,
    neutral_direction=NeutralDirection(speed=1.0, max_norm=1.0, is_recurrent=np.True_),
)


def estimate_from_rates(rates, motion=MOTION, **run_fields):
    """Return the estimate for growth `rates`, which are constant or have one row per block."""
    k = np.shape(rates)[-1]
    increments = np.broadcast_to(rates, (BLOCK_COUNT, k)) * (DURATION / BLOCK_COUNT)
    series = GrowthSeries(
        times=np.linspace(0, DURATION, BLOCK_COUNT + 1),
        growth=np.concatenate([np.zeros((1, k)), np.cumsum(increments, axis=0)]),
        rank_deficient_count=np.zeros(k),
        step_count=np.float64(1e5),
    )
    run = RunSummary(
        step_bias=np.zeros(k),
        is_singular=np.zeros(k, bool),
        qr_interval=1,
        total_time=DURATION,
        is_flow=True,
        is_full_spectrum=True,
    )
    return compute_spectrum_estimate(np, series, run._replace(**run_fields), motion)


def test_exponents_are_sorted_with_their_signs_and_errors():
    estimate = estimate_from_rates([-2, 0.5, 0], step_bias=np.array([0.03, 0.01, 0.02]))
    assert_allclose(estimate.exponents, [0.5, 0, -2])
    assert_allclose(estimate.series.mean, estimate.exponents)
    assert_allclose(estimate.error, [0.01, 0.02, 0.03])
    signs = [estimate.is_positive, estimate.is_zero, estimate.is_negative]
    assert_array_equal(signs, np.eye(3))
    assert_allclose(estimate.scales, [0.5, 0.5, 2])
    assert estimate.is_long
    assert not estimate.is_unsettled


def test_singular_direction_is_minus_infinity_without_error():
    estimate = estimate_from_rates([-1, -2], is_singular=np.array([True, False]))
    assert_allclose(estimate.exponents, [-2, -np.inf])
    assert estimate.error[1] == 0
    assert estimate.is_negative.all()


@pytest.mark.parametrize(("is_full_spectrum", "expected"), [(True, 0.25), (False, 0)])
def test_only_full_spectrum_is_compared_with_divergence(is_full_spectrum, expected):
    motion = MOTION._replace(divergence=np.float64(-1.25))
    estimate = estimate_from_rates([1, -2], motion, is_full_spectrum=is_full_spectrum)
    assert_allclose(estimate.bias, expected)


@pytest.mark.parametrize(("rates", "expected"), [([1, -1], True), ([1, -1.1], False)])
def test_spectrum_with_zero_sum_is_conservative(rates, expected):
    assert estimate_from_rates(rates).is_conservative == expected


def test_partial_sum_error_weights_exponents_up_to_dimension():
    estimate = estimate_from_rates([1, -2, -5], step_bias=np.array([0.03, 0.08, 0.5]))
    assert estimate.partial_sum_error == pytest.approx(np.hypot(0.03, 0.08 / 2))


def test_ensemble_error_is_standard_error_of_members():
    member_exponents = np.array([[0.9], [1.1], [0.8], [1.2]])
    estimate = estimate_from_rates([1], member_count=4, member_exponents=member_exponents)
    assert_allclose(estimate.sampling_error, np.std(member_exponents, ddof=1) / 2)
    assert estimate.members == 4


def test_change_of_regime_enters_error_and_is_unsettled():
    estimate = estimate_from_rates(np.repeat([[5.0], [1.0]], [32, 96], axis=0))
    assert estimate.is_unsettled
    assert estimate.is_drifting
    assert estimate.error >= estimate.exponents - 1


@pytest.mark.parametrize(
    ("displacement", "expected_bias"), [(-0.01, [0.01, 0.0077, 0]), (0.01, [0, 0.0077, 0.01])]
)
def test_displaced_neutral_exponent_measures_bias_of_neighbor(displacement, expected_bias):
    estimate = estimate_from_rates([1, displacement, -3], AUTONOMOUS_MOTION)
    assert_array_equal(estimate.is_zero, [False, True, False])
    assert estimate.neutral_residual == pytest.approx(0.01)
    assert_allclose(estimate.bias, expected_bias)


def test_orbit_slower_than_its_contraction_has_no_neutral_exponent():
    direction = AUTONOMOUS_MOTION.neutral_direction._replace(speed=1e-3)
    motion = AUTONOMOUS_MOTION._replace(neutral_direction=direction)
    estimate = estimate_from_rates([-0.01, -3], motion)
    assert estimate.is_negative.all()
    assert estimate.neutral_residual == 0


def test_stiff_oscillation_adds_nearest_exponent_to_every_error():
    estimate = estimate_from_rates([-0.01, -3], AUTONOMOUS_MOTION, is_stiff=True)
    assert_array_equal(estimate.is_zero, [True, False])
    assert_allclose(estimate.error, 0.01)


def test_drift_is_compared_with_bias_of_same_exponent_in_unsorted_series():
    rates = np.repeat([[5.0, 10.0], [1.0, 10.0]], [32, 96], axis=0)  # The drifts are 1 and 0.
    assert not estimate_from_rates(rates, step_bias=np.array([2.0, 0.1])).is_drifting
    assert estimate_from_rates(rates, step_bias=np.array([0.1, 2.0])).is_drifting
