"""Flows with a discontinuous vector field, compared with exact values and `SwitchedFlow`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.equations.discontinuities.frozen_field import find_discontinuities
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import trace_equations
from tests.support.assertions import assert_derivatives_agree, assert_exponents_agree

slow = pytest.mark.slow

RELAY = lj.Flow(
    lambda t, x, gain: jnp.array([x[1], -x[0] - 0.2 * x[1] + gain * jnp.sign(x[1])]),
    1.0,
    [1.0, 0.5],
)
"""Its limit cycle has the exponents 0 and -0.1."""
SWITCHED_RELAY = lj.SwitchedFlow(
    lambda t, x, above, gain: jnp.array([x[1], -x[0] - 0.2 * x[1] + jnp.where(above, gain, -gain)]),
    1.0,
    [1.0, 0.5],
    guard=lambda t, x, gain: x[1],
)
CONTINUOUS = {
    "elu": lambda x, p: jax.nn.elu(x),
    "hard_tanh": lambda x, p: jax.nn.hard_tanh(x),
    "threshold": lambda x, p: jnp.where(x > p, x - p, 0),
    "saturation": lambda x, p: jnp.where(abs(x) < 1, x, jnp.sign(x)),
    "wrapped_angle": lambda x, p: jnp.sin(x % (2 * np.pi)),
    "signed_root": lambda x, p: jnp.sign(x) * jnp.sqrt(abs(x)),
    "masks": lambda x, p: (x > 0) * x + (x <= 0) * 2 * x,
    "series": lambda x, p: jnp.where(abs(x + 40) < 1e-6, 1, (x + 40) / -jnp.expm1(-x - 40)),
    "safe_division": lambda x, p: jnp.where(x @ x > 0, x / (1 + x @ x), 0),
    "table": lambda x, p: jnp.interp(x, np.arange(3.0), np.array([1.0, 3.0, 2.0])),
    "sign_of_parameter": lambda x, p: x * jnp.sign(p),
}
DISCONTINUOUS = {
    "zero_at_this_parameter": lambda x, p: jnp.where(x > 0, x + p, 0),
    "distant": lambda x, p: jnp.where(x > 1e3, 1, 0) - x,
    "small": lambda x, p: 1e-9 * jnp.sign(x) - x,
    "gated": lambda x, p: jnp.sign(x[0]) * jnp.maximum(x - 1e4, 0),
    "window": lambda x, p: 1.0 * (abs(x - 1) < 1e-3),
    "root_of_square": lambda x, p: x / jnp.sqrt(x**2),
}


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=slow)])
@pytest.mark.parametrize("name", [*CONTINUOUS, *DISCONTINUOUS])
def test_only_discontinuous_fields_get_events(name, dtype):
    function = (CONTINUOUS | DISCONTINUOUS)[name]
    with jax.enable_x64(dtype == "float64"):
        structure = StateStructure.from_state(np.ones(2))
        equations = trace_equations(
            lambda t, x, p: function(x, p), 0.0, structure, np.dtype(dtype), float
        )
        assert (find_discontinuities(equations.program) is None) == (name in CONTINUOUS)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, None),
        pytest.param({}, "float32", marks=slow),
        pytest.param({"dt": 0.02}, None, marks=slow),
    ],
)
def test_relay_has_exact_exponents(settings, dtype):
    result = lj.spectrum(RELAY.replace(**settings), dtype=dtype)
    assert_exponents_agree(result, [0, -0.1], max_error=2e-3)
    assert result.verdict == "periodic"


SIGNS = {
    "heaviside": lambda v: 2 * jnp.heaviside(v, 0.5) - 1,
    "masks": lambda v: 1.0 * (v > 0) - 1.0 * (v <= 0),
    "cond": jax.jit(lambda v: jax.lax.cond(v > 0, lambda: 1.0, lambda: -1.0)),
    "copysign": lambda v: jnp.copysign(1.0, v),
    "quotient": lambda v: 2 * v / (2 * abs(v)),
    "dead_zone": lambda v: jnp.where(abs(v) > 1e-12, v / abs(v), 0),
    "floor": lambda v: 2 * jnp.floor(v / 50) + 1,
    "remainder": lambda v: (v - v % 50) / 25 + 1,
    "cast": lambda v: 2.0 * (v / 50 + 1).astype(int) - 1,
    "argmax": lambda v: 2.0 * jnp.argmax(jnp.array([-v, v])) - 1,
    "digitize": lambda v: 2.0 * jnp.digitize(v, np.array([0.0, 50.0])) - 1,
    "loop": lambda v: jax.lax.fori_loop(0, 2, lambda i, total: total + jnp.sign(v) / 2, 0.0),
    "nested": lambda v: jnp.sign(v + jnp.sign(v)),
    "pole": lambda v: jnp.where(50 / v > 1, 1.0, -1.0),
}


@slow
def test_every_form_of_switch_applies_saltation_matrix():
    # Each variable changes its speed from 1 to 3, in one direction or the other.
    def compute_rate(t, x, direction):
        signs = [sign(entry) for sign, entry in zip(SIGNS.values(), x, strict=True)]
        return 2 * direction + jnp.array(signs)

    for direction in (1.0, -1.0):
        start = -direction * np.linspace(0.1, 0.9, len(SIGNS))
        matrix = lj.fundamental_matrix(lj.Flow(compute_rate, direction, start), duration=2)
        np.testing.assert_allclose(matrix, 3 * np.eye(len(SIGNS)), atol=1e-6)


@slow
def test_simultaneous_switches_on_different_surfaces_each_get_a_saltation_matrix():
    # In one dimension, the tangent is the ratio of the final speed to the initial one.
    staircase = lj.Flow(lambda t, x, p: 1 + jnp.round(x), x0=np.zeros(4))
    matrix = lj.fundamental_matrix(staircase, duration=0.5 + 1 / 2 + 1 / 3 + 0.1)
    np.testing.assert_allclose(matrix, 4 * np.eye(4), atol=1e-6)


@slow
def test_x0_on_surface_gets_no_saltation_and_invariant_surface_keeps_its_value():
    system = lj.Flow(
        lambda t, x, p: jnp.array([2 + jnp.sign(x[0]), -x[1], 1 + jnp.sign(x[1])]), x0=np.zeros(3)
    )
    states = lj.trajectory(system, duration=1, interval=1).states
    np.testing.assert_allclose(states[-1], [3, 0, 1], atol=1e-8)
    matrix = lj.fundamental_matrix(system, duration=1)
    np.testing.assert_allclose(matrix, np.diag([1, np.exp(-1), 1]), atol=1e-7)


@slow
def test_branch_may_be_undefined_beyond_its_surface():
    system = lj.Flow(lambda t, x, p: -jnp.where(x > 0, 1 + x**1.5, 3), x0=1.0)
    np.testing.assert_allclose(lj.fundamental_matrix(system, duration=2), [[1.5]], rtol=1e-5)


@slow
def test_sweep_and_vmap_include_a_cell_without_a_jump(x64):
    def compute_exponents(gain):
        return lj.spectrum(RELAY.replace(params=gain), **lengths).exponents

    gains, lengths = np.linspace(0, 2, 40), {"duration": 500.0, "transient": 200.0}
    expected = np.where(gains[:, None] > 0, [0, -0.1], [-0.1, -0.1])
    sweep_result = lj.sweep(RELAY, {"params": gains}, **lengths)
    np.testing.assert_allclose(sweep_result.exponents, expected, atol=4e-3)
    np.testing.assert_allclose(jax.jit(jax.vmap(compute_exponents))(gains), expected, atol=4e-3)


@slow
def test_derivatives_pass_through_a_moving_switch(x64):
    def compute_rate(t, x, p):
        return jnp.array([x[1], -x[0] - p * jnp.heaviside(x[0] + 0.2 * jnp.sin(p * t), 0)])

    def compute_matrix(p):
        return lj.fundamental_matrix(lj.Flow(compute_rate, p, [1.0, 0.0], rtol=1e-11), duration=6)

    assert_derivatives_agree(jax.jit(compute_matrix), 2.0, rtol=1e-4)


@slow
@pytest.mark.parametrize("index", [0, 1])
def test_poincare_map_has_the_exact_multiplier(index):
    period = 2 * np.pi / np.sqrt(0.99)
    return_map = lj.poincare_map(RELAY, lambda t, x, p: x[index])
    result = lj.spectrum(return_map, duration=200, transient=50)
    np.testing.assert_allclose(result.exponents, [-0.1 * period], atol=1e-4)


@slow
def test_hamiltonian_with_a_kink_has_the_exact_shear():
    # From rest at q, the period is 4 sqrt(2 q), so a neighboring orbit lags by 4 / sqrt(2 q).
    system = lj.HamiltonianFlow(
        lambda t, q, p, _: jnp.sum(p**2 / 2 + abs(q)), x0=[2.0, 0.0], dt=0.05
    )
    matrix = lj.fundamental_matrix(system, duration=8)
    np.testing.assert_allclose(matrix, [[1, 0], [2, 1]], atol=1e-6)


@slow
def test_driven_flow_equals_the_flow_with_the_same_forcing():
    def compute_rate(t, x, u, p):
        return RELAY.function(t, x, 1 + u)

    inputs = np.arange(11) % 2 / 4
    driven = lj.DrivenFlow(compute_rate, x0=RELAY.x0, inputs=inputs, spacing=1.0)
    expected = SWITCHED_RELAY.replace(
        function=lambda t, x, above, p: SWITCHED_RELAY.function(
            t, x, above, 1 + jnp.interp(t, np.arange(11.0), inputs)
        )
    )
    np.testing.assert_allclose(
        *(lj.fundamental_matrix(system, duration=9) for system in (driven, expected)), atol=1e-5
    )


@slow
def test_jumps_inside_a_reset_flow_and_a_switched_flow_are_located():
    # The speed is 1 below 0.5 and 3 above it, and the tangent is proportional to the speed.
    resetting = lj.ResetFlow(
        lambda t, x, p: 2 + jnp.sign(x - 0.5),
        x0=0.25,
        guard=lambda t, x, p: x - 1,
        reset=lambda t, x, fired, p: 0.0,
    )
    for duration, expected in [(10 / 3 + 0.1, 1), (10 / 3 + 0.3, 3)]:
        matrix = lj.fundamental_matrix(resetting, duration=duration)
        np.testing.assert_allclose(matrix, [[expected]], rtol=1e-6)
    switched = lj.SwitchedFlow(
        lambda t, x, above, p: 2.0 + above + jnp.sign(x - 0.5), x0=0.0, guard=lambda t, x, p: x - 1
    )
    np.testing.assert_allclose(lj.fundamental_matrix(switched, duration=2), [[4]], rtol=1e-6)


@slow
def test_sliding_raises_with_its_time():
    with pytest.raises(lj.ComputationError, match="sticks to a guard") as exc_info:
        lj.spectrum(lj.Flow(lambda t, x, p: -jnp.sign(x), x0=1.0))
    assert exc_info.value.time == pytest.approx(1, abs=1e-3)


def make_delay_flow(compute_feedback):
    return lj.DelayFlow(lambda t, x, past, p: compute_feedback(past) - x, x0=0.5, delay=1.0)


def make_stochastic_flow(compute_feedback):
    return lj.StochasticFlow(
        lambda t, x, p: compute_feedback(x) - x,
        x0=0.5,
        diffusion=lambda t, x, p: 1.0,
        calculus="ito",
        dt=0.01,
    )


@slow
@pytest.mark.parametrize("make_system", [make_delay_flow, make_stochastic_flow])
def test_delay_and_noise_fail_only_if_the_orbit_crosses_a_jump(make_system):
    with pytest.raises(lj.ComputationError, match="crosses a jump"):
        lj.spectrum(make_system(lambda x: -jnp.sign(x)), k=1, duration=50)
    # The second switch is crossed, and is continuous only for this value of the constant.
    offset = np.zeros(1)
    continuous_system = make_system(
        lambda x: 1.0 * (x > 100) + jnp.where(x > 0.25, offset[None], 0).sum()
    )
    np.testing.assert_allclose(
        lj.spectrum(continuous_system, k=1, duration=50).exponents, [-1], atol=0.02
    )


@slow
def test_event_steps_resolve_a_narrow_pulse_and_a_thin_layer():
    def compute_rate(t, x, p):
        pulse = 100.0 * (abs(t - 0.7) < 0.005)
        return jnp.array([2 + jnp.sign(x[0]), 2 + jnp.tanh((x[1] - 1) / 1e-14), pulse * x[2]])

    matrix = lj.fundamental_matrix(lj.Flow(compute_rate, x0=[-0.3, 0.5, 0.0]), duration=2)
    np.testing.assert_allclose(matrix, np.diag([3, 3, np.e]), atol=1e-5)


@slow
@pytest.mark.parametrize("start", [500.0, 35_000.0])
def test_switch_is_crossed_where_rounding_puts_the_state_exactly_on_it(start):
    # Each unit of x takes the time ln 3. Near 35,000, float32 resolves x to only 0.004.
    sawtooth = lj.Flow(lambda t, x, p: 1.5 - x % 1, x0=start)
    duration = 400 * np.log(3)
    states = lj.trajectory(sawtooth, duration=duration, interval=duration, dtype="float32").states
    assert states[-1] == pytest.approx(start + 400, abs=2e-4 * start)
