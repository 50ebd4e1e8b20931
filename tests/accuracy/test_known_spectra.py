"""Spectra compared with published, exact and independently computed exponents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import (
    LORENZ,
    LORENZ_EXPONENTS,
    LORENZ_UNCERTAINTY,
    make_flow,
    make_henon_heiles,
)

systems = lj.systems


# The classic Rössler and Hénon values are from Sprott's page "Common Chaotic Systems"; the other
# inexact ones are from independent runs of heyoka, SciPy and TSDynamics.
@pytest.mark.parametrize(
    ("system", "expected", "uncertainty", "verdict"),
    [
        (LORENZ, LORENZ_EXPONENTS, LORENZ_UNCERTAINTY, "chaotic"),
        (systems.rossler(), [0.0714, 0, -5.394], [1e-4, 0, 1e-3], "chaotic"),
        (systems.rossler(a=0.37), [0.1957, 0, -4.305], [3e-4, 0, 4e-3], "chaotic"),
        (systems.henon(), [0.41922, -1.62319], 1e-5, "chaotic"),
        (systems.logistic(), [np.log(2)], 0, "chaotic"),
        (systems.duffing(), [0.1577, -0.3577], 4e-4, "chaotic"),
        (systems.van_der_pol(), [0, -1.05938], [0, 1e-5], "periodic"),
        (systems.van_der_pol(mu=100), [0, -178.08], [0, 0.01], "periodic"),
    ],
    ids=["lorenz", "rossler", "funnel", "henon", "logistic", "duffing", "van der pol", "stiff"],
)
def test_default_spectrum_matches_reference(system, expected, uncertainty, verdict):
    result = lj.spectrum(system)
    magnitudes = np.abs(expected)
    assert_exponents_agree(
        result,
        expected,
        uncertainty,
        max_error=2e-3 * np.maximum(magnitudes, magnitudes[magnitudes > 0][0]),
    )
    assert (result.verdict, result.status, result.ok) == (verdict, "ok", True)


def test_lorenz_dimension_entropy_and_lyapunov_time_match_reference():
    result = lj.spectrum(LORENZ)
    assert result.exponents.sum() == pytest.approx(-41 / 3, abs=1e-3)
    assert result.kaplan_yorke == pytest.approx(2.062, abs=1e-3)
    assert result.entropy == pytest.approx(0.9057, abs=5e-3)
    assert result.lyapunov_time == pytest.approx(1 / result.exponents[0])


def test_duffing_stroboscopic_map_scales_exponents_by_period():
    duffing = systems.duffing()

    def advance_one_period(t, x, p):
        h = 2 * jnp.pi / 64

        def step(i, x):
            k1 = duffing.function(i * h, x, p)
            k2 = duffing.function((i + 0.5) * h, x + h / 2 * k1, p)
            k3 = duffing.function((i + 0.5) * h, x + h / 2 * k2, p)
            return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + duffing.function((i + 1) * h, x + h * k3, p))

        return jax.lax.fori_loop(0, 64, step, x)

    result = lj.spectrum(lj.Map(advance_one_period, duffing.params, duffing.x0), duration=20_000)
    assert_exponents_agree(result, 2 * np.pi * np.array([0.1577, -0.3577]), 2.5e-3, max_error=0.01)


def test_lorenz96_matches_reference():
    result = lj.spectrum(systems.lorenz96(), duration=5000)
    assert_exponents_agree(result, [1.69], 0.005, max_error=0.02)
    assert np.all(result.exponents[:13] > 0)
    assert abs(result.exponents[13]) < 0.01
    assert result.exponents.sum() == pytest.approx(-40, abs=0.01)
    assert result.kaplan_yorke == pytest.approx(27.1, abs=0.15)
    assert result.verdict == "hyperchaotic"


@pytest.mark.slow
def test_kuramoto_sivashinsky_matches_reference():
    result = lj.spectrum(systems.kuramoto_sivashinsky(), duration=5000, k=6)
    assert_exponents_agree(result, [0.049, 0, 0, -0.003, -0.189, -0.256], 2e-3, max_error=0.01)


def test_kuramoto_sivashinsky_fft_matches_matrix_transform():
    small_system, large_system = (systems.kuramoto_sivashinsky(modes=modes) for modes in (20, 60))
    padded = np.pad(small_system.x0, [(0, 0), (0, 40)])
    with jax.enable_x64(True):
        fft_rate = np.asarray(large_system.function(0, jnp.asarray(padded), large_system.params))
        matrix_rate = small_system.function(0, jnp.asarray(small_system.x0), small_system.params)
    np.testing.assert_allclose(fft_rate[:, :20], matrix_rate, atol=1e-13)


def test_standard_map_approaches_chirikovs_estimate():
    result = lj.spectrum(systems.standard_map(kick=100), duration=1e5)
    assert_exponents_agree(result, np.log(50) * np.array([1, -1]), 0.005, max_error=0.01)
    assert result.exponents.sum() == pytest.approx(0, abs=1e-8)


def test_tanh_network_matches_numpy():
    network = systems.tanh_network(size=50, seed=0)
    weights, bias = network.params["weights"], network.params["bias"]
    x, v, growth = network.x0, np.ones(50), []
    for _ in range(41_000):
        x = np.tanh(weights @ x + bias)
        v = (1 - x**2) * (weights @ v)
        growth.append(np.log(np.linalg.norm(v)))
        v /= np.linalg.norm(v)
    result = lj.spectrum(network, k=1, duration=200_000)
    assert_exponents_agree(result, [np.mean(growth[1000:])], 3e-3, max_error=3e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:not settled")
@pytest.mark.parametrize("seed", range(3))
def test_sticky_orbit_near_torus_is_not_classified_as_converged(seed):
    nose_hoover = make_flow(
        lambda s: jnp.array([s[1], s[1] * s[2] - s[0], 1 - s[1] ** 2]), [0, 5, 0]
    )
    assert 0.008 < lj.spectrum(nose_hoover, seed=seed).exponents[0] < 0.02


def test_hamiltonian_chaos_stays_on_energy_shell():
    # At the default tolerance for dissipative flows this orbit would gain energy and escape.
    result = lj.spectrum(make_henon_heiles([0, -0.25, 0.42, 0]))
    assert result.verdict == "chaotic"
    assert 0.03 < result.exponents[0] < 0.06
    np.testing.assert_allclose(result.exponents, -result.exponents[::-1], atol=1e-4)
