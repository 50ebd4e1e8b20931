"""Conditional exponents of systems driven by an input or by noise."""

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lyapjax as lj
from tests.support.assertions import assert_exponents_agree
from tests.support.numpy_reference import compute_benettin_spectrum

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(400, 2))
WEIGHTS = {"w": RNG.normal(size=(5, 5)) / 2, "v": RNG.normal(size=(5, 2))}


def update_reservoir(t, x, u, p):
    return jnp.tanh(p["w"] @ x + p["v"] @ u)


RESERVOIR = lj.DrivenMap(update_reservoir, WEIGHTS, np.zeros(5), inputs=INPUTS)


def make_geometric_brownian_motion(calculus, **settings):
    return lj.StochasticFlow(
        lambda t, x, p: p["drift"] * x,
        {"drift": 0.25, "noise": 1.0},
        1.0,
        diffusion=lambda t, x, p: p["noise"] * x,
        calculus=calculus,
        **settings,
    )


def test_reservoir_matches_numpy():
    x, jacobians = np.zeros(5), []
    for u in INPUTS:
        x = np.tanh(WEIGHTS["w"] @ x + WEIGHTS["v"] @ u)
        jacobians.append((1 - x**2)[:, None] * WEIGHTS["w"])
    result = lj.spectrum(RESERVOIR, transient=200)
    assert (result.duration, result.verdict) == (200, "stable")
    np.testing.assert_allclose(
        result.exponents, compute_benettin_spectrum(jacobians, 200), atol=1e-3
    )
    np.testing.assert_allclose(lj.trajectory(RESERVOIR, duration=400).states[-1], x, atol=1e-12)


def test_duration_beyond_inputs_is_rejected():
    for analysis in (lj.spectrum, lj.trajectory, lj.local_exponents, lj.fundamental_matrix):
        with pytest.raises((ValueError, lj.ComputationError), match="inputs"):
            analysis(RESERVOIR, duration=401)


@pytest.mark.slow
def test_linen_cell_uses_carry_as_state(x64):
    cell = nn.LSTMCell(3, param_dtype=np.float64)
    carry = cell.initialize_carry(jax.random.key(0), (2,))
    variables = cell.init(jax.random.key(0), carry, INPUTS[0])

    def roll_out(flat_carry):
        carry = tuple(jnp.split(flat_carry, 2))
        for u in INPUTS[:5]:
            carry, _ = cell.apply(variables, carry, u)
        return jnp.concatenate(carry)

    system = lj.DrivenMap(cell, variables, inputs=INPUTS)
    expected = jax.jacfwd(roll_out)(jnp.zeros(6))
    np.testing.assert_allclose(lj.fundamental_matrix(system, duration=5), expected, atol=1e-12)
    assert lj.spectrum(system).verdict == "stable"


@pytest.mark.slow
def test_nnx_cell_needs_no_params():
    gru = nnx.GRUCell(2, 3, rngs=nnx.Rngs(0))
    states = lj.trajectory(lj.DrivenMap(gru, x0=np.zeros(3), inputs=INPUTS), duration=1).states
    np.testing.assert_allclose(states[1], gru(jnp.zeros(3), INPUTS[0])[0], atol=1e-6)


@pytest.mark.parametrize("dt", [None, 0.05])
def test_driven_flow_integrates_every_input_sample(dt):
    rates = np.zeros(101)
    rates[[17, 60]] = 3.0, -1.0  # Error control alone would step over such spikes.
    system = lj.DrivenFlow(lambda t, x, u, p: u * x, x0=1.0, inputs=rates, spacing=0.1, dt=dt)
    assert lj.spectrum(system, transient=0).exponents[0] == pytest.approx(0.02, abs=1e-6)


def test_random_matrix_product_has_newman_exponents():
    def apply_random_matrix(t, x, key, p):
        return jax.random.normal(key, (2, 2)) @ x

    system = lj.RandomMap(apply_random_matrix, x0=[1.0, 0.0])
    leading_exponent = (np.log(2) - np.euler_gamma) / 2
    result = lj.spectrum(system, duration=100_000)
    assert_exponents_agree(
        result, [leading_exponent, leading_exponent - np.log(2)], max_error=0.006
    )
    np.testing.assert_array_equal(result.exponents, lj.spectrum(system, duration=100_000).exponents)
    assert lj.spectrum(system, duration=100_000, seed=1).exponents[0] != result.exponents[0]


@pytest.mark.parametrize(("calculus", "exponent"), [("ito", -0.25), ("stratonovich", 0.25)])
def test_geometric_brownian_motion_has_exact_exponent(calculus, exponent):
    assert_exponents_agree(
        lj.spectrum(make_geometric_brownian_motion(calculus), duration=5000),
        [exponent],
        max_error=0.03,
    )


@pytest.mark.slow
def test_noncommutative_noise_gives_baxendale_exponents():
    """An isotropic linear SDE of dimension n has the exponents (n + 1 − 2i) / 2."""
    basis = np.eye(4).reshape(2, 2, 4)
    system = lj.StochasticFlow(
        lambda t, x, p: 0 * x,
        x0=[1.0, 0.0],
        diffusion=lambda t, x, p: jnp.einsum("ijk,j->ik", basis, x),
        calculus="stratonovich",
        dt=0.05,
    )
    assert_exponents_agree(
        lj.spectrum(system, duration=40_000, seed=1), [0.5, -0.5], max_error=0.008
    )


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "rate"), [(None, 12), (None, 1e-3), (diffrax.Heun(), 1)])
def test_noisy_double_well_exponent_matches_stationary_density(solver, rate):
    x = np.linspace(-4, 4, 4001)
    density = np.exp(2 * (x**2 / 2 - x**4 / 4))
    expected = np.sum((1 - 3 * x**2) * density) / np.sum(density)
    system = lj.StochasticFlow(
        lambda t, x, p: p * (x - x**3), rate, 0.0, diffusion=lambda t, x, p: p**0.5, calculus="ito"
    )
    result = lj.spectrum(system.replace(solver=solver), duration=30_000 / rate)
    assert_exponents_agree(result, [rate * expected], max_error=0.025 * rate)


@pytest.mark.slow
def test_seed_fixes_noise_path_across_analyses_and_derivatives(x64):
    system = make_geometric_brownian_motion("ito", seed=3)
    final_state = lj.trajectory(system, duration=2, interval=0.5).states[-1]
    assert lj.fundamental_matrix(system, duration=2)[0, 0] == pytest.approx(final_state, rel=1e-12)
    assert lj.trajectory(
        make_geometric_brownian_motion("ito"), duration=2, interval=2, seed=3
    ).states[-1] == pytest.approx(final_state)

    def compute_log_growth(noise):
        local_result = lj.local_exponents(
            system.replace(noise=noise), duration=2, interval=2, transient=0
        )
        return 2 * local_result.exponents[0, 0]

    brownian_value = np.log(final_state) - 2 * (
        0.25 - 0.5
    )  # W(2), since ln x = (drift − noise² / 2) t + noise W.
    assert jax.grad(compute_log_growth)(1.0) == pytest.approx(brownian_value - 2, abs=3e-3)


@pytest.mark.parametrize(
    ("make_system", "message"),
    [
        (lambda: make_geometric_brownian_motion(None), "ito"),
        (lambda: make_geometric_brownian_motion("itto"), "Did you mean ito"),
        (lambda: make_geometric_brownian_motion("ito", rtol=1e-3), "fixed steps"),
        (lambda: make_geometric_brownian_motion("ito", solver=diffrax.Euler()), "order 2"),
        (
            lambda: make_geometric_brownian_motion("ito").replace(
                diffusion=lambda *_: jnp.ones((2, 2))
            ),
            "last axis",
        ),
        (lambda: RESERVOIR.replace(inputs=[1.0, np.nan]), "NaN"),
        (lambda: RESERVOIR.replace(inputs={"a": [1, 2], "b": [1, 2, 3]}), "one length"),
        (lambda: RESERVOIR.replace(function=lambda t, x, p: x), r"f\(t, x, u, params\)"),
        (
            lambda: lj.DrivenFlow(update_reservoir, x0=0, inputs=[1, 2], spacing=1, dt=2),
            "skip inputs",
        ),
        (lambda: lj.DrivenMap(nn.GRUCell(3), inputs=INPUTS), "init"),
    ],
)
def test_invalid_settings_are_rejected(make_system, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lj.spectrum(make_system())
