"""Poincaré and stroboscopic sections."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import lyapjax as lj
from tests.support.systems import LORENZ, make_map


def get_first_variable(t, x, p):
    return x[0]


@pytest.mark.slow
def test_crossings_of_grid_match_scipy():
    def vector_field(t, s):
        return [s[2], s[3], -s[0] - 2 * s[0] * s[1], -s[1] - s[0] ** 2 + s[1] ** 2]

    def evaluate_surface(t, s):
        return s[0]

    evaluate_surface.direction = -1
    initial_states = [[0.01, y, 0.3, 0] for y in np.linspace(-0.2, 0.2, 5)]
    settings = {"surface": get_first_variable, "direction": -1, "duration": 8, "transient": 2}
    result = lj.section(lj.systems.henon_heiles(), grid={"x0": initial_states}, **settings)
    for start, crossings in zip(initial_states, result.states, strict=True):
        solution = solve_ivp(
            vector_field, (0, 80), start, "DOP853", rtol=1e-12, atol=1e-13, events=evaluate_surface
        )
        np.testing.assert_allclose(crossings, solution.y_events[0][2:10], atol=1e-7)


@pytest.mark.slow
def test_period_samples_forced_flow_and_keeps_state_structure():
    forced = lj.Flow(lambda t, x, p: {"u": jnp.cos(t)}, x0={"u": 0.0}, t0=1.0)
    states = lj.section(forced, period=0.7, duration=5).states
    np.testing.assert_allclose(
        states["u"], np.sin(1 + 0.7 * np.arange(1, 6)) - np.sin(1), atol=1e-7
    )


@pytest.mark.slow
def test_map_iterates_start_at_t0_and_overflow_fails_only_its_cell():
    system = lj.Map(lambda t, x, p: p * x + t, 1.0, 0.0, t0=2)
    result = lj.section(system, grid={"params": [1.0, 1e3]}, duration=250, transient=3)
    np.testing.assert_array_equal(result.states[0], np.cumsum(np.arange(2, 255))[3:])
    assert result.status.tolist() == ["ok", "diverged"]
    assert np.isnan(result.states[1]).all()


@pytest.mark.parametrize(
    ("system", "settings", "message"),
    [
        (LORENZ, {}, "either a `surface`"),
        (LORENZ, {"surface": get_first_variable, "period": 1}, "either a `surface`"),
        (LORENZ, {"period": 1, "direction": -1}, "Pass `surface` too"),
        (LORENZ, {"period": 1, "duration": 2.5}, "whole iterations"),
        (make_map(jnp.sin, 0.5), {"period": 1}, "its iterates"),
        (make_map(jnp.sin, 0.5), {"duration": 1e10}, "GiB"),
    ],
)
def test_section_rejects_invalid_arguments_before_compiling(
    system, settings, message, compilations
):
    with pytest.raises((TypeError, ValueError), match=message):
        lj.section(system, **settings)
    assert not compilations
