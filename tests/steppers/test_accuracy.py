"""The rules for changing the solver settings of a stepper."""

import numpy as np
import pytest

from lyapjax.steppers.accuracy import DitherControl, FixedSettings, ToleranceControl
from lyapjax.steppers.controller import get_min_tolerance

TOLERANCES = np.array([1e-7, 1e-4])


@pytest.mark.parametrize(
    "control", [FixedSettings(np.float64(0)), ToleranceControl(TOLERANCES, is_automatic=np.False_)]
)
def test_settings_chosen_by_user_are_never_changed(control):
    corrected = control.correct_settings(has_spurious_cycle=True, can_drift=True)
    np.testing.assert_array_equal(corrected, control.settings)
    np.testing.assert_array_equal(control.scale_tolerance(0.01), control.settings)
    assert control.get_tolerance(1e12) == control.get_tolerance(0)
    assert control.known_bias == 0


@pytest.mark.parametrize(
    ("factor", "expected"), [(10, [1e-7, 1e-4]), (0.1, [1e-7, 1e-5]), (1e-4, [1e-8, 1e-8])]
)
def test_automatic_tolerances_are_only_tightened(factor, expected):
    control = ToleranceControl(TOLERANCES, is_automatic=np.True_)
    np.testing.assert_allclose(control.scale_tolerance(factor), expected)


def test_corrected_tolerance_stays_above_rounding_error():
    control = ToleranceControl(np.float32([1e-4, 1e-4]), is_automatic=np.True_)
    settings = control.correct_settings(has_spurious_cycle=False, can_drift=True)
    assert settings.dtype == np.float32
    np.testing.assert_array_equal(settings, get_min_tolerance(np.float32))


@pytest.mark.parametrize("has_spurious_cycle", [False, True])
def test_dither_starts_only_after_spurious_cycle(has_spurious_cycle):
    control = DitherControl(np.float64(0))
    amplitude = control.correct_settings(has_spurious_cycle=has_spurious_cycle, can_drift=True)
    assert (amplitude > 0) == has_spurious_cycle
    assert (DitherControl(amplitude).known_bias > 0) == has_spurious_cycle
