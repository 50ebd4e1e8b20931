"""Spurious cycles, dither, and increments below the rounding error of the state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lyapjax as lj
from lyapjax.core.hash_random import add_stochastically
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import LORENZ, make_flow, make_map


def test_float32_flow_avoids_spurious_cycle():
    # At an offset of 2000 the float32 state has so few significant bits that an orbit with plain
    # rounding soon becomes periodic.
    system = make_flow(
        lambda x: LORENZ.function(0, x - 2000, LORENZ.params), [2001, 2001, 2020], dt=0.02
    )
    states = lj.trajectory(system, duration=4000, transient=30_000, dtype="float32").states
    assert len(np.unique(states, axis=0)) > 0.99 * len(states)


def test_slow_variable_accumulates_increments_below_rounding_error():
    def compute_rate(t, x, params):
        return jnp.array([1e-6 * (2 - x[0]), -x[0] * x[1]])

    system = lj.Flow(compute_rate, x0=[1.0, 1.0], dt=0.02)
    result = lj.spectrum(system, transient=1e5, duration=100, dtype="float32")
    np.testing.assert_allclose(result.exponents[1], np.exp(-0.1) - 2, atol=1e-3)
    # The slow exponent is not the zero exponent of a cycle.
    assert result.verdict == "undecided"


@given(st.floats(1.001, 1.999), st.integers(-40, 40), st.floats(-5, 5))
def test_stochastic_rounding_is_unbiased_and_odd(mantissa, exponent, ulps):
    x, ulp = np.float32(mantissa * 2.0**exponent), 2.0 ** (exponent - 23)
    fractions = (np.arange(1000, dtype=np.float32) + 0.5) / 1000
    add = jax.jit(add_stochastically)
    sums = np.asarray(add(x, np.float32(ulps * ulp), fractions))
    np.testing.assert_allclose((np.mean(sums, dtype=float) - float(x)) / ulp, ulps, atol=2e-3)
    np.testing.assert_array_equal(add(-x, np.float32(-ulps * ulp), fractions), -sums)


@pytest.mark.slow
def test_error_covers_the_rounding_of_a_map_with_a_large_offset():
    def iterate_henon(t, state, offset):
        x, y = state - offset
        return offset + jnp.array([1 - 1.4 * x**2 + y, 0.3 * x])

    for offset in (1e3, 1e4, 1e5):
        result = lj.spectrum(lj.Map(iterate_henon, offset, x0=[offset] * 2), dtype="float32")
        assert abs(result.exponents[0] - 0.41922) < 3 * result.error[0] < 0.3


@pytest.mark.slow
def test_slow_variable_accumulates_increments_in_delay_and_stochastic_flows():
    def compute_rate(t, x, *_):
        return jnp.array([1e-6 * (2 - x[0]), -x[0] * x[1]])

    settings = {"x0": [1.0, 1.0], "dt": 0.05}
    noise = {"diffusion": lambda t, x, p: jnp.array([0.0, 0.1]), "calculus": "ito"}
    for system in (
        lj.DelayFlow(compute_rate, delay=1.0, **settings),
        lj.StochasticFlow(compute_rate, **noise, **settings),
    ):
        result = lj.spectrum(system, k=2, transient=5e4, duration=100, dtype="float32")
        np.testing.assert_allclose(result.exponents[1], np.exp(-0.05) - 2, atol=2e-3)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_logistic_exponent_is_ln2_from_100_initial_states(dtype):
    for x0 in np.linspace(0.005, 0.995, 100):
        result = lj.spectrum(lj.systems.logistic(), [x0], duration=20_000, dtype=dtype)
        assert result.exponents[0] == pytest.approx(np.log(2), abs=3e-3), x0


@pytest.mark.slow
def test_logistic_exponent_is_ln2_from_100_initial_states_under_vmap_in_float32():
    initial_states = jnp.linspace(0.005, 0.995, 100)
    result = jax.vmap(lambda x0: lj.spectrum(lj.systems.logistic(), x0, duration=20_000))(
        initial_states
    )
    np.testing.assert_allclose(result.exponents, np.log(2), atol=3e-3)


@pytest.mark.parametrize(
    "update",
    [lambda x: 2 * jnp.minimum(x, 1 - x), lambda x: 1 - 2 * jnp.abs(x - 0.5), lambda x: 2 * x % 1],
    ids=["minimum", "abs", "doubling"],
)
def test_bit_shift_maps_do_not_collapse_to_fixed_point(update):
    result = lj.spectrum(make_map(update, 0.3))
    assert result.exponents[0] == pytest.approx(np.log(2), rel=1e-9)
    assert result.verdict == "chaotic"


def test_dither_preserves_invariant_measure():
    # The slopes are 2, 4 and 4, and Lebesgue measure is invariant. Without dither, the orbit ends
    # at x = 0, where the exponent is ln 2.
    system = make_map(lambda x: jnp.where(x < 0.5, 2 * x, 4 * x % 1), 0.3)
    assert_exponents_agree(lj.spectrum(system), [1.5 * np.log(2)], max_error=2e-3)


@pytest.mark.parametrize("x0", [0.1, 0.2, 0.3])
def test_long_spurious_cycle_does_not_bias_float32_exponent(x0):
    # In float32 this orbit becomes periodic after a few thousand steps, and the cycle has a
    # different exponent.
    system = lj.systems.logistic(r=3.875)
    exact = lj.spectrum(system, duration=1e7)
    rounded = lj.spectrum(system, [x0], duration=1e7, dtype="float32")
    assert_exponents_agree(rounded, exact.exponents, exact.error, max_error=1e-3)


def test_dither_removes_spurious_cycle_of_large_state():
    tents = lj.Map(lambda t, x, p: 1 - jnp.abs(2 * x - 1), x0=np.full(2000, 0.3))
    states = lj.local_exponents(tents, duration=400, transient=0, k=1).states
    assert np.std(states[-100:, 0]) > 0.2
