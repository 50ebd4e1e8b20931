"""Slope fits to synthetic data."""

import numpy as np
import pytest

from lyapjax.statistics.slope_fit import SlopeFit

OFFSETS = (2 * np.arange(128) + 1) / 128 - 1


@pytest.mark.parametrize("cubic", [0, 3e-4, 6e-4, 1.2e-3, 2e-3, 3e-3, 5e-3, 1e-2])
def test_two_standard_errors_cover_slope_of_smooth_curve(cubic):
    # One standard error of the cubic coefficient is 6e-4, so these span its detection threshold.
    rng, z_scores = np.random.default_rng(0), []
    for _ in range(600):
        slope, quadratic = rng.choice([-1, 1], 2) * rng.uniform(0.25, 3, 2)
        curve = np.polyval([cubic, quadratic, slope, 0], OFFSETS) + rng.normal(0, 1e-3, 128)
        fit = SlopeFit.fit(OFFSETS, 0.5, curve[:, None], np.full((128, 1), 1e-3))
        assert not fit.is_rough
        assert fit.error < 0.005
        z_scores.append((fit.slope - 2 * slope) / fit.error)
    assert 0.92 <= np.mean(np.abs(z_scores) <= 2) <= 0.98


def fit_exact_curve(curve, width=1.0):
    return SlopeFit.fit(OFFSETS, width, curve[:, None], np.full((len(curve), 1), 1e-4))


def test_fit_recovers_intercept_and_slope_of_parabola():
    fit = fit_exact_curve(np.polyval([0.7, -2, 3], OFFSETS), width=0.5)
    np.testing.assert_allclose([fit.intercept, fit.slope], [[3], [-4]])
    assert fit.residual_rms < 1e-12
    assert not fit.is_rough
    assert not fit.has_discontinuity


def test_fit_detects_jump():
    assert fit_exact_curve(OFFSETS + np.sign(OFFSETS - 0.3)).has_discontinuity
