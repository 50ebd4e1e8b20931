"""The standard error of the Kaplan-Yorke dimension."""

import dataclasses

import numpy as np
import pytest

import lyapjax as lj
from lyapjax.statistics.kaplan_yorke import compute_dimension_error, compute_kaplan_yorke_dimension
from tests.support.paths import STORED_DIRECTORY
from tests.support.systems import HENON

HENON_DIMENSION = 1 + 0.41922 / (0.41922 - np.log(0.3))


def test_error_is_exact_for_anticorrelated_exponents():
    result = lj.spectrum(HENON, duration=10_000)
    slope = -np.log(0.3) / result.exponents[1] ** 2  # dD/dλ₁ at constant λ₁ + λ₂.
    assert result.kaplan_yorke_error == pytest.approx(slope * result.error[0], rel=0.02)
    assert result.to_dict()["kaplan_yorke_error"] == result.kaplan_yorke_error
    assert f"{result.kaplan_yorke:.4f} ± {result.kaplan_yorke_error:.4f}" in str(result)


def test_error_is_propagated_for_format_1_result():
    stored = lj.load(STORED_DIRECTORY / "results/spectrum.npz")
    assert 0 < stored.kaplan_yorke_error < 0.1


def test_error_is_zero_for_cycle_and_nan_without_dimension():
    assert lj.spectrum(HENON.replace(a=0.5), duration=1000).kaplan_yorke_error == 0
    result = lj.spectrum(HENON, duration=1000)
    partial = dataclasses.replace(result, exponents=result.exponents[:1], error=result.error[:1])
    assert np.isnan(partial.kaplan_yorke_error)


@pytest.mark.slow
def test_two_standard_errors_cover_dimension_in_sweep():
    initial_states = np.random.default_rng(0).uniform(0, 0.05, (1000, 2))
    result = lj.sweep(HENON, {"x0": initial_states}, duration=10_000)
    is_covered = np.abs(result.kaplan_yorke - HENON_DIMENSION) < 2 * result.kaplan_yorke_error
    assert 0.92 < np.mean(is_covered) < 0.98


@pytest.mark.parametrize("partial_sum", [-0.1, -0.02, -0.005, 0.005, 0.1])
def test_two_standard_errors_cover_dimension_near_integer(partial_sum):
    # The slope of the dimension changes by a factor of 20 where the first two exponents cancel.
    exact = np.array([0.5, partial_sum - 0.5, -10])
    samples = exact + np.random.default_rng(0).normal(0, 0.01, (4000, 1)) * [1, 0, 0]
    errors = compute_dimension_error(samples, np.full(len(samples), 0.01), 3)
    deviations = compute_kaplan_yorke_dimension(samples, 3) - compute_kaplan_yorke_dimension(
        exact, 3
    )
    assert 0.92 < np.mean(np.abs(deviations) <= 2 * errors) < 0.985
