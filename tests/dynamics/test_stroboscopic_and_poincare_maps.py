"""Stroboscopic maps, Poincaré maps and symplectic integration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import lyapjax as lj
from tests.support.assertions import assert_derivatives_agree, assert_exponents_agree
from tests.support.systems import LORENZ, make_flow, make_linear_system

DUFFING = lj.Flow(
    lambda t, x, p: jnp.array(
        [x[1], x[0] - x[0] ** 3 - 0.2 * x[1] + 0.3 * jnp.cos(p["omega"] * t)]
    ),
    {"omega": 1.0},
    [0.1, 0.25],
)


def compute_cycle_rate(t, x, p):
    """Return a field whose limit cycle is the unit circle: period 2π, Floquet exponent −2p."""
    return p * (1 - x @ x) * x + jnp.array([-x[1], x[0]])


CYCLE_RETURN_MAP = lj.poincare_map(
    lj.Flow(compute_cycle_rate, 0.5, [0.5, 0.1]), lambda t, x, p: x[1]
)


def compute_henon_heiles_energy(t, q, p, params):
    return jnp.sum(p**2 + q**2) / 2 + q[0] ** 2 * q[1] - q[1] ** 3 / 3


def test_stroboscopic_map_scales_exponents_by_period():
    result = lj.spectrum(lj.stroboscopic_map(DUFFING, 2 * np.pi), duration=5000)
    expected = 2 * np.pi * np.array([0.1577, -0.3577])
    assert_exponents_agree(result, expected, 2 * np.pi * 4e-4, max_error=0.03)
    assert (result.verdict, result.duration) == ("chaotic", 5000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "system",
    [
        DUFFING.replace(t0=0.4),
        DUFFING.replace(dt=0.03),
        lj.DelayFlow(lambda t, x, past, p: jnp.sin(t) - past, x0=1.0, delay=1.0, dt=0.05),
        lj.DrivenFlow(lambda t, x, u, p: u - x, x0=0.0, inputs=np.arange(12.0) % 3, spacing=0.5),
        lj.StochasticFlow(lambda t, x, p: -x, x0=1.0, diffusion=lambda *_: 1.0, calculus="ito"),
        lj.SwitchedFlow(lambda t, x, up, p: up - x, x0=0.0, guard=lambda t, x, p: jnp.sin(3 * t)),
    ],
)
def test_stroboscopic_map_samples_every_flow_type(system):
    orbit = lj.trajectory(lj.stroboscopic_map(system, 1.3), duration=4)
    expected = lj.trajectory(system, duration=5.2, interval=1.3).states
    np.testing.assert_array_equal(orbit.times, np.arange(5))
    np.testing.assert_allclose(orbit.states, expected, atol=1e-8)


@pytest.mark.slow
def test_parameter_dependent_period_supports_sweep_and_derivatives(x64):
    system = lj.stroboscopic_map(DUFFING.replace(rtol=1e-11), lambda p: 2 * np.pi / p["omega"])

    def compute_exponents(omega):
        return lj.spectrum(system.replace(omega=omega), duration=3, transient=0).exponents

    omegas = np.array([0.9, 1.0, 1.2])
    sweep_result = lj.sweep(system, {"omega": omegas}, duration=3, transient=0).exponents
    np.testing.assert_allclose(sweep_result.sum(axis=1), -0.2 * 2 * np.pi / omegas, atol=1e-8)
    np.testing.assert_allclose(sweep_result[2], compute_exponents(1.2), atol=1e-7)
    assert_derivatives_agree(jax.jit(lambda omega: compute_exponents(omega).sum()), 1.0)
    assert_derivatives_agree(
        jax.jit(lambda omega: lj.fundamental_matrix(system.replace(omega=omega), duration=2)), 1.2
    )


@pytest.mark.parametrize("rate", [0.5, 20])
def test_return_map_has_floquet_exponent_at_weak_and_strong_contraction(rate):
    result = lj.spectrum(CYCLE_RETURN_MAP.replace(params=rate), duration=20, transient=10)
    np.testing.assert_allclose(result.exponents, [-4 * np.pi * rate], rtol=1e-5)
    assert result.verdict == "periodic"


@pytest.mark.slow
def test_lorenz_return_map_scales_exponents_by_mean_return_time():
    return_map = lj.poincare_map(LORENZ, lambda t, x, p: x[2] - 27)
    result = lj.spectrum(return_map)
    assert result.exponents[0] / result.exponents[1] == pytest.approx(-0.9057 / 14.5724, rel=5e-3)
    assert result.exponents.sum() == pytest.approx(-41 / 3 * 0.7511, rel=2e-3)
    assert result.kaplan_yorke == pytest.approx(1.062, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("direction", [1, -1, 0])
def test_crossings_match_scipy(direction):
    def vector_field(t, s):
        return [10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]]

    def evaluate_surface(t, x, p=None):
        return x[0] * x[1] - 8 / 3 * x[2]

    evaluate_surface.direction = direction
    solution = solve_ivp(
        vector_field, (0, 5), LORENZ.x0, "DOP853", events=evaluate_surface, rtol=1e-13, atol=1e-13
    )
    states = lj.trajectory(lj.poincare_map(LORENZ, evaluate_surface, direction), duration=5).states
    np.testing.assert_allclose(states[1:], solution.y_events[0][:5], atol=1e-6)


@pytest.mark.slow
def test_x0_on_surface_advances_to_next_crossing():
    states = lj.trajectory(CYCLE_RETURN_MAP, [0.5, 0.0], duration=1).states
    assert states[1, 0] == pytest.approx((1 + 3 * np.exp(-2 * np.pi)) ** -0.5)


@pytest.mark.slow
def test_gradient_of_floquet_exponent_is_exact(x64):
    def compute_exponent(rate):
        return lj.spectrum(
            CYCLE_RETURN_MAP.replace(params=rate), duration=4, transient=10
        ).exponents[0]

    assert jax.grad(compute_exponent)(0.5) == pytest.approx(-4 * np.pi, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "system",
    [make_linear_system(-np.eye(2), [1.0, 1.0]), CYCLE_RETURN_MAP.flow.replace(params=1.0)],
)
def test_orbit_without_return_raises(system):
    with pytest.raises(lj.ComputationError, match="no longer returns"):
        lj.spectrum(lj.poincare_map(system, lambda t, x, p: x[0] - 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "energy",
    [compute_henon_heiles_energy, lambda t, q, p, _: (1 + q @ q) * (1 + p @ p) / 2],
    ids=["split", "implicit"],
)
def test_hamiltonian_fixed_steps_are_symplectic_and_fourth_order(energy):
    system = lj.HamiltonianFlow(energy, x0=[0.0, 0.1, 0.3, 0.1], dt=0.4)
    matrix, symplectic_form = (
        lj.fundamental_matrix(system, duration=20),
        np.kron([[0, 1], [-1, 0]], np.eye(2)),
    )
    np.testing.assert_allclose(matrix.T @ symplectic_form @ matrix, symplectic_form, atol=1e-10)

    def compute_final_state(dt):
        return lj.trajectory(system.replace(dt=dt), duration=4, interval=4).states[-1]

    coarse, fine = (
        np.linalg.norm(compute_final_state(dt) - compute_final_state(None)) for dt in (0.4, 0.2)
    )
    assert np.log2(coarse / fine) == pytest.approx(4, abs=0.3)

    states = lj.trajectory(system, duration=40_000, interval=20).states
    energies = np.asarray(jax.vmap(lambda x: energy(0, x[:2], x[2:], None))(states))
    assert np.ptp(energies) < 1.5 * np.ptp(energies[:100])


@pytest.mark.parametrize(
    ("make_system", "message"),
    [
        (lambda: lj.stroboscopic_map(lj.systems.henon(), 1), "Expected a flow"),
        (lambda: lj.stroboscopic_map(DUFFING, 0), "positive"),
        (lambda: lj.stroboscopic_map(DUFFING, lambda p: -p["omega"]), "positive"),
        (lambda: lj.poincare_map(DUFFING, lambda t, x, p: x[0]), "stroboscopic_map"),
        (lambda: lj.poincare_map(LORENZ, lambda t, x, p: x), "one number"),
        (lambda: lj.poincare_map(LORENZ, lambda t, x, p: x[0], "up"), "direction"),
        (lambda: lj.poincare_map(make_flow(jnp.sin, 1.0), lambda t, x, p: x), "0 exponents"),
        (lambda: lj.HamiltonianFlow(compute_henon_heiles_energy, x0=[1, 2, 3]), "as many momenta"),
        (lambda: lj.HamiltonianFlow(lambda t, q, p, _: q * p, x0=np.ones(4)), "one number"),
    ],
)
def test_invalid_settings_are_rejected(make_system, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lj.spectrum(make_system())
