"""Derived quantities and formatting of `Spectrum`."""

import dataclasses

import numpy as np
import pytest

import lyapjax as lj
from lyapjax.results.display import format_with_error
from tests.support.systems import FIXED_STEP_LORENZ, LORENZ

systems = lj.systems


@pytest.mark.parametrize(
    ("exponents", "variable_count", "dimension", "entropy"),
    [
        ([1, 0, -4], 3, 2.25, 1),
        ([1, 0.5, -1, -2], 10, 3.25, 1.5),
        ([1, 0, -0.5], 10, np.nan, 1),
        ([1, 0.5], 10, np.nan, np.nan),
        ([1, -np.inf], 2, 1, 1),
        ([1, 0.5], 2, 2, 1.5),
    ],
)
def test_dimension_and_entropy_follow_from_exponents(exponents, variable_count, dimension, entropy):
    fields = {"exponents": np.array(exponents), "error": np.full(len(exponents), 1e-3)}
    result = dataclasses.replace(lj.spectrum(systems.henon()), variables=variable_count, **fields)
    np.testing.assert_equal([result.kaplan_yorke, result.entropy], [dimension, entropy])


def test_running_estimate_is_cumulative_mean():
    result = lj.spectrum(FIXED_STEP_LORENZ, duration=12.8, transient=5)
    local_result = lj.local_exponents(FIXED_STEP_LORENZ, duration=12.8, interval=0.1, transient=5)
    np.testing.assert_allclose(result.running_times, local_result.times - 5, atol=1e-12)
    averages = np.cumsum(local_result.exponents, axis=0) / np.arange(1, 129)[:, None]
    np.testing.assert_allclose(result.running, averages, atol=1e-7)
    np.testing.assert_allclose(result.running[-1], result.exponents, rtol=1e-14)
    assert (result.duration, result.transient) == pytest.approx((12.8, 5))


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (0.905712, 0.00021, "0.90571 ± 0.00021"),
        (-178.083, 2.64, "-178.1 ± 2.6"),
        (-1e-9, 0.0012, "0.0000 ± 0.0012"),
        (1e-6, 3.6e-6, "0.0000010 ± 0.0000036"),
        (9.0551e8, 8.8e5, "(9.0551 ± 0.0088)e8"),
        (np.log(2), 1.7e-15, "0.6931471806 ± 2e-15"),
        (-np.inf, 0, "-inf"),
        (0.5, np.inf, "0.5 ± inf"),
    ],
)
def test_value_is_formatted_to_precision_of_error(value, error, text):
    assert format_with_error(value, error) == text


def test_text_and_html_summarize_result():
    result = lj.spectrum(LORENZ, k=1, duration=500)
    for text in (str(result), result._repr_html_()):
        assert "chaotic" in text
        assert format_with_error(result.exponents[0], result.error[0]) in text
        assert "needs a larger k" in text
    assert len(str(lj.spectrum(systems.lorenz96(), duration=20)).splitlines()) < 20
    assert "100 windows" in str(lj.local_exponents(FIXED_STEP_LORENZ, duration=1))
    assert "t = 0 to 1" in str(lj.trajectory(FIXED_STEP_LORENZ, duration=1))
