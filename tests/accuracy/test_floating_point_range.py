"""Exponents are independent of the magnitudes of the state, the tangents and the time."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import LORENZ, make_flow, make_linear_system, make_map

RICKER = lj.Map(lambda t, x, r: x * jnp.exp(r * (1 - x)), params=5.0, x0=0.5)
RELU_NETWORK = lj.Map(lambda t, x, w: jax.nn.relu(w @ x), np.eye(3), [1.0, 0.5, 0.2])
POSITIVE_WEIGHTS = np.array([[0.5, 0.2, 0.1], [0.1, 0.3, 0.1], [0.05, 0.1, 0.1]])


def compute_ricker_exponent(r, step_count=400_000):
    """Iterate u = ln x, which cannot underflow."""
    u, growth = math.log(0.5), np.empty(step_count)
    for index in range(step_count):
        x = math.exp(u)
        growth[index] = math.log(abs(1 - r * x)) + r * (1 - x)
        u += r * (1 - x)
    return growth.mean()


def compute_log_moduli(matrix):
    return np.sort(np.log(np.abs(np.linalg.eigvals(matrix))))[::-1]


def compute_may_leonard_rate(x):
    return x * (1 - x - 0.8 * jnp.roll(x, -1) - 1.5 * jnp.roll(x, 1))


@pytest.mark.parametrize(
    ("r", "options"),
    [
        (7.0, {}),
        pytest.param(5.0, {"tolerance": 1e-4}, marks=pytest.mark.slow),
        pytest.param(4.0, {"dtype": "float32"}, marks=pytest.mark.slow),
        pytest.param(5.0, {"dtype": "float32"}, marks=pytest.mark.slow),
    ],
)
def test_ricker_exponent_is_accurate_for_tiny_states(r, options):
    result = lj.spectrum(RICKER.replace(params=r), **options)
    assert result.exponents[0] == pytest.approx(compute_ricker_exponent(r), abs=0.005)
    assert result.verdict == "chaotic"


@pytest.mark.parametrize("r", [9.0, 12.0])
def test_underflow_before_convergence_raises(r):
    with pytest.raises(lj.ComputationError, match="logarithm") as exc_info:
        lj.spectrum(RICKER.replace(params=r))
    assert exc_info.value.status == "underflowed"


def test_local_exponents_raise_on_underflow():
    with pytest.raises(lj.ComputationError, match="underflowed"):
        lj.local_exponents(RICKER.replace(params=12.0), duration=1000)


@pytest.mark.slow
def test_heteroclinic_cycle_is_not_a_fixed_point():
    may_leonard = make_flow(compute_may_leonard_rate, [0.5, 0.3, 0.1])
    with pytest.raises(lj.ComputationError, match="underflowed"):
        lj.spectrum(may_leonard)
    for duration in (300, 500, 1000):
        assert lj.spectrum(may_leonard, duration=duration, transient=0).verdict == "undecided"


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", [{}, {"duration": 100_000}], ids=str)
@pytest.mark.parametrize(("gain", "verdict"), [(1.3, "fixed point"), (2.0, "unstable")])
def test_homogeneous_network_has_exact_exponents_despite_underflow_or_overflow(
    gain, verdict, options, dtype
):
    weights = gain * POSITIVE_WEIGHTS
    result = lj.spectrum(RELU_NETWORK.replace(params=weights), dtype=dtype, **options)
    np.testing.assert_allclose(result.exponents, compute_log_moduli(weights), atol=1e-4)
    assert (result.status, result.verdict) == ("ok", verdict)


def test_network_clipped_to_zero_has_exponents_of_minus_infinity():
    result = lj.spectrum(RELU_NETWORK.replace(params=-POSITIVE_WEIGHTS))
    assert np.all(result.exponents == -np.inf)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"duration": 20_000}], ids=str)
def test_sweep_shortens_only_cells_that_underflow_or_overflow(options):
    system = lj.Map(
        lambda t, x, p: p["gain"] * jax.nn.relu(x) + p["bias"], {"gain": 1, "bias": 0}, 1.0
    )
    gains = np.array([0.1, 0.9, 0.999, 1.5])
    result = lj.sweep(system, {"gain": gains, "bias": [0, 1]}, **options)
    np.testing.assert_allclose(result.exponents[..., 0], np.log([gains, gains]).T, rtol=1e-9)
    if options:
        assert (result.duration == 20_000).tolist() == [[False, True]] * 2 + [
            [True] * 2,
            [False] * 2,
        ]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("matrix", [[[0.1, 0], [0, -0.4]], [[0.1, 1], [-1, 0.1]]])
def test_overflowing_linear_flow_has_exact_exponents(matrix, dtype):
    result = lj.spectrum(make_linear_system(matrix, [1.0, 1.0]), dtype=dtype)
    expected = np.sort(np.linalg.eigvals(matrix).real)[::-1]
    np.testing.assert_allclose(result.exponents, expected, atol=1e-4)
    assert (result.verdict, result.reason) == ("unstable", "unbounded orbit")


def test_escape_after_transient_chaos_raises_diverged():
    with pytest.raises(lj.ComputationError, match="diverged"):
        lj.spectrum(lj.systems.henon(a=1.427))


@pytest.mark.parametrize(
    "size", [1, pytest.param(5, marks=pytest.mark.slow), pytest.param(40, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("factor", [1e-250, 1e250])
def test_one_step_may_scale_the_tangents_by_any_factor(size, factor):
    system = make_linear_system(factor * np.eye(size), system_class=lj.Map)
    result = lj.spectrum(system, duration=20, transient=0)
    np.testing.assert_allclose(result.exponents, np.log(factor), rtol=1e-12)


@pytest.mark.slow
def test_dither_is_relative_to_each_variable():
    def advance_state(x):
        return jnp.array([2 * jnp.minimum(x[0], 1 - x[0]), x[1] * jnp.exp(5 * (1 - x[1]))])

    expected = [np.log(2), compute_ricker_exponent(5.0)]
    assert_exponents_agree(
        lj.spectrum(make_map(advance_state, [0.3, 0.5])), expected, 1e-3, max_error=3e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "max_log10_scale"), [("float64", 120), ("float32", 15)])
@pytest.mark.parametrize("system", [lj.systems.henon(), LORENZ], ids=["map", "flow"])
def test_spectrum_is_invariant_under_rescaling(system, dtype, max_log10_scale):
    def evaluate_rescaled(t, x, scales):
        return scales * system.function(t, x / scales, system.params)

    rng, size = np.random.default_rng(0), len(system.x0)
    options = {"duration": 2000 if system is LORENZ else 100_000, "dtype": dtype}
    expected = lj.spectrum(system, **options)
    for _ in range(6):
        scales = 10 ** (max_log10_scale * (rng.uniform(-1, 1, size) + rng.uniform(-1, 1)))
        result = lj.spectrum(type(system)(evaluate_rescaled, scales, system.x0 * scales), **options)
        assert_exponents_agree(
            result, expected.exponents, expected.error, max_error=3 * expected.error
        )
        assert result.verdict == "chaotic"


@pytest.mark.slow
def test_badly_scaled_jacobian_at_origin_gives_exact_exponents():
    result = lj.spectrum(make_linear_system([[-1, 2e30], [0.5e-30, -3]]))
    assert_exponents_agree(result, -2 + 2**0.5 * np.array([1, -1]), max_error=5e-3)


@pytest.mark.slow
def test_delayed_laser_in_si_units_agrees_with_scaled_units():
    def compute_rate(t, state, past, units):
        (amplitude, phase, density), past = state * units, past * units
        gain = 8.4e-13 * (density - 1.4e24)
        net_gain = (gain - 1 / 1.927e-12) / 2
        rates = [
            net_gain * amplitude + 6e9 * past[0] * jnp.cos(phase - past[1]),
            3 * net_gain - 6e9 * past[0] / amplitude * jnp.sin(phase - past[1]),
            1.098e33 - density / 2.04e-9 - gain * amplitude**2,
        ]
        return jnp.array(rates) / units

    def compute_spectrum(units):
        start = np.array([1.3e10, 0.0, 1.9e24]) / units
        laser = lj.DelayFlow(compute_rate, units, start, delay=1.5e-9)
        return lj.spectrum(laser, duration=2e-7, transient=1.5e-8)

    expected = compute_spectrum(np.array([1e10, 1, 1e22]))
    assert_exponents_agree(
        compute_spectrum(np.ones(3)), expected.exponents, expected.error, max_error=3e8
    )


def test_float32_sums_and_time_stay_accurate_over_millions_of_steps():
    result = lj.spectrum(
        make_linear_system([[-0.3]], rtol=1e-6), duration=3e6, transient=0, dtype="float32"
    )
    assert result.exponents[0] == pytest.approx(-0.3, rel=3e-6)
    assert result.duration == pytest.approx(3e6, rel=3e-7)


def test_float32_map_counts_iterations_beyond_the_mantissa():
    system = lj.Map(lambda t, x, p: jnp.where(t % 2, 0.5, 0.25) * x, x0=0.0)
    result = lj.spectrum(system, duration=4e7, transient=0, dtype="float32")
    assert result.exponents[0] == pytest.approx(np.log(0.125) / 2, rel=1e-6)


def test_forcing_unresolved_by_float32_time_raises():
    system = lj.systems.duffing().replace(dt=0.05, t0=1e7)
    with pytest.raises(lj.ComputationError, match="Use float64") as exc_info:
        lj.spectrum(system, duration=500, dtype="float32")
    assert exc_info.value.status == "clock too coarse"
    assert lj.spectrum(system.replace(t0=1e4), duration=500, dtype="float32").ok
