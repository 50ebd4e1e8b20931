"""Tuning the timing model changes how work is scheduled, and never how long an orbit runs."""

import numpy as np
import pytest

import lyapjax as lj
from lyapjax.engine.execution import cost_model

HENON = lj.systems.henon()


@pytest.mark.parametrize(
    "analyze",
    [
        lambda: lj.spectrum(HENON),
        pytest.param(lambda: lj.spectrum(HENON, tolerance=5e-5), marks=pytest.mark.slow),
        pytest.param(
            lambda: lj.sweep(HENON, {"a": np.linspace(1, 1.4, 8)}), marks=pytest.mark.slow
        ),
    ],
    ids=["default", "ensemble", "sweep"],
)
def test_results_do_not_depend_on_timing_model(analyze, monkeypatch):
    expected = analyze()
    monkeypatch.setattr(cost_model, "_SECONDS_PER_COST", 3e-8)
    monkeypatch.setattr(cost_model, "_CPU_LANE_SPEEDUP", 50)
    monkeypatch.setattr(cost_model, "CHUNK_SECONDS", 0.01)
    actual = analyze()
    for name in ("exponents", "error", "duration", "transient", "members"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
