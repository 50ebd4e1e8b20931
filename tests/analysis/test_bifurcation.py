"""Bifurcation diagrams of maps and flows."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import lyapjax as lj

LOGISTIC = lj.systems.logistic()


def compute_hopf_rate(t, z, mu):
    return (mu + 1j - (z.real**2 + z.imag**2)) * z


def test_logistic_map_gives_exact_cycles_and_exponents():
    result = lj.bifurcation(LOGISTIC, {"r": [2.5, 3.2, 4.5]}, points=4)
    cycle = (4.2 + np.array([-1, -1, 1, 1]) * np.sqrt(4.2 * 0.2)) / 6.4
    np.testing.assert_allclose(np.sort(result.points), [4 * [0.6], cycle, 4 * [np.nan]])
    exact = np.log([0.5, 0.4, np.nan])
    np.testing.assert_allclose(result.sweep.exponents[:, 0], exact, atol=1e-3)
    assert result.status.tolist() == ["ok", "ok", "diverged"]
    assert result[1].sweep.exponents == result.sweep.exponents[1]


@pytest.mark.slow
def test_hopf_flow_gives_equilibrium_or_cycle_amplitude():
    mu = np.array([-0.5, -0.1, 0.1, 0.5, 2.0])
    result = lj.bifurcation(
        lj.Flow(compute_hopf_rate, 0.0, 0.5 + 0j), {"params": mu}, points=3, k=0
    )
    exact = np.sqrt(np.maximum(mu, 0))
    np.testing.assert_allclose(result.points.T, 3 * [exact], atol=1e-5)


@pytest.mark.slow
def test_rossler_maxima_match_scipy_and_return_map_shows_period_doubling():
    def vector_field(t, state):
        return [-state[1] - state[2], state[0] + 0.2 * state[1], 0.2 + state[2] * (state[0] - 4)]

    def compute_y_rate(t, state):
        return vector_field(t, state)[1]

    compute_y_rate.direction, rossler = -1, lj.systems.rossler()
    solution = solve_ivp(
        vector_field, (0, 200), rossler.x0, "DOP853", rtol=1e-11, atol=1e-12, events=compute_y_rate
    )
    exact = solution.y_events[0][solution.t_events[0] > 50][:20]
    maxima = lj.bifurcation(rossler, {"c": [4.0]}, variable=1, transient=50, points=20, k=0)
    np.testing.assert_allclose(maxima.points[0], exact[:, 1], atol=1e-4)

    return_map = lj.poincare_map(rossler, lambda t, x, p: x[0], -1)
    crossings = lj.bifurcation(return_map, {"c": [2.0, 4.0]}, points=8, k=0)
    assert crossings.name == "x[1]"  # The surface holds x[0] at 0.
    assert [len(np.unique(row.round(3))) for row in crossings.points] == [1, 4]


@pytest.mark.slow
def test_relay_with_parabolic_arcs_gives_exact_maxima():
    def compute_relay_rate(t, x, above, force):
        return jnp.array([x[1], jnp.where(above, -force, force)])

    system = lj.SwitchedFlow(compute_relay_rate, 1.0, [0.0, 1.0], guard=lambda t, x, p: x[0])
    result = lj.bifurcation(system, {"params": [0.5, 2.0]}, transient=10, points=5, k=0)
    np.testing.assert_allclose(result.points.T, 5 * [[1, 0.25]], rtol=1e-4)


@pytest.mark.slow
def test_driven_flow_pads_missing_maxima_with_nan():
    inputs = np.cos(0.05 * np.arange(1000))
    system = lj.DrivenFlow(lambda t, x, u, p: p * u, 1.0, 0.0, inputs=inputs, spacing=0.05)
    result = lj.bifurcation(system, {"params": [2.0]}, points=10, k=0)
    np.testing.assert_allclose(result.points[0], 7 * [2] + 3 * [np.nan], rtol=2e-3)
    assert "too few maxima" in repr(result)


STOCHASTIC_HOPF = lj.StochasticFlow(
    compute_hopf_rate, 0.0, 1j, diffusion=lambda t, x, p: 1.0, calculus="ito", dt=0.01
)


@pytest.mark.parametrize(
    ("system", "settings", "message"),
    [
        (LOGISTIC, {"grid": None}, "must name what varies"),
        (LOGISTIC, {"variable": 1}, "variable"),
        (LOGISTIC, {"points": 0}, "at least 1"),
        (LOGISTIC, {"points": 10**10}, "GiB"),
        (LOGISTIC, {"k": 2}, "more than the 1 variables"),
        (LOGISTIC, {"duration": 2.5}, "whole iterations"),
        (STOCHASTIC_HOPF, {"grid": {"params": [1.0]}}, "stroboscopic_map"),
    ],
)
def test_bifurcation_rejects_invalid_arguments_before_compiling(
    system, settings, message, compilations
):
    with pytest.raises((TypeError, ValueError), match=message):
        lj.bifurcation(system, **{"grid": {"r": [3.0, 3.5]}} | settings)
    assert not compilations
