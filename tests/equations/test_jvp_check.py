"""Detection of JVP rules that are not the derivative of the function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lyapjax as lj
from tests.support.problems import prepare_test_problem
from tests.support.systems import make_flow, make_map

SHIFTED_INDICES = np.array([1, 2, 3])


def validate_system(system, dtype=None):
    with prepare_test_problem(system, dtype=dtype):
        pass


def square_with_half_slope(x):
    return x * lax.stop_gradient(x)


def override_derivative(function, slope):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), slope(*primals) * tangents[0]))
    return wrapped


def make_henon(square, scale=1.0, system_class=lj.Map):
    def advance_state(t, state, params):
        x, y = state / scale
        return scale * jnp.array([1 - 1.4 * square(x) + y, 0.3 * x])

    return system_class(advance_state, x0=0.1 * scale * np.ones(2))


def compute_logsumexp(x):
    shift = lax.stop_gradient(jnp.max(x))
    return shift + jnp.log(jnp.sum(jnp.exp(x - shift)))


def compute_decay_rate(t, x, *others):
    return 1 - x


def call_numpy_sine(x):
    return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")


SETTINGS = {"x0": 0.0, "dt": 0.01}
INCORRECT_JVPS = {
    "x0 at zero": (make_henon(square_with_half_slope).replace(x0=[0, 0]), "stop_gradient"),
    "scaled": (make_henon(square_with_half_slope, np.array([1e-20, 1e24])), "stop_gradient"),
    "beside softmax": (
        make_henon(
            lambda x: (
                override_derivative(jnp.square, jnp.abs)(x)
                + compute_logsumexp(x * SHIFTED_INDICES) / 99
            )
        ),
        "`custom_jvp` rule of `square`",
    ),
    "surrogate relu": (make_map(override_derivative(jax.nn.relu, jnp.sin), 0.3), "rule of `relu`"),
    "callback": (make_map(override_derivative(call_numpy_sine, jnp.sin), 0.3), "custom_jvp"),
    "straight-through": (make_map(lambda x: x + lax.stop_gradient(jnp.sign(x) - x), 0.3), "stop_"),
    "integer cast": (make_henon(lambda x: (x * x * 2**24).astype(int) / 2**24), "integer cast"),
    "far from x0": (
        make_flow(lambda x: jnp.where(x > 5, 10 - lax.stop_gradient(x), 10 - x), 0.1),
        "stop_gradient",
    ),
    "inside a loop": (
        make_map(lambda x: lax.fori_loop(0, 2, lambda _, y: 1 - square_with_half_slope(y), x), 0.3),
        "stop_gradient",
    ),
    "diffusion": (
        lj.StochasticFlow(
            compute_decay_rate,
            diffusion=lambda t, x, p: square_with_half_slope(x),
            calculus="ito",
            **SETTINGS,
        ),
        "`diffusion`.*stop_gradient",
    ),
    "past": (
        lj.DelayFlow(lambda t, x, past, p: -lax.stop_gradient(past), delay=1.0, **SETTINGS),
        "stop_gradient",
    ),
    "reset": (
        lj.ResetFlow(
            compute_decay_rate,
            guard=lambda t, x, p: x - 0.5,
            reset=lambda t, x, fired, p: jnp.where(fired, lax.stop_gradient(x) / 2, x),
            **SETTINGS,
        ),
        "`reset`.*stop_gradient",
    ),
    "input": (
        lj.DrivenMap(
            lambda t, x, u, p: u - square_with_half_slope(x), x0=0.0, inputs=np.ones(9) / 2
        ),
        "stop_gradient",
    ),
    "gradient of H": (
        lj.HamiltonianFlow(
            lambda t, q, p, _: jnp.sum(
                p**2 + override_derivative(jnp.square, lambda q: 1.9 * q)(q)
            ),
            x0=[1, 0],
        ),
        "`H`.*custom_jvp",
    ),
    "Hamiltonian": (
        lj.HamiltonianFlow(lambda t, q, p, _: jnp.sum(p**2 + square_with_half_slope(q)), x0=[1, 0]),
        "stop_gradient",
    ),
}
EXACT_SQUARE = override_derivative(jnp.square, lambda x: 2 * x)
CORRECT_JVPS = {
    "saturated softmax": make_map(
        lambda x: (40 * x - compute_logsumexp(40 * x)) / 30, [0.1, 2.0, -1.0]
    ),
    "own logsumexp": make_flow(lambda x: jnp.sin(x) - compute_logsumexp(x), [0.0, 0.0]),
    "scaled": make_henon(EXACT_SQUARE, np.array([1e-20, 1e24])),
    "kinks and jumps": make_henon(lambda x: EXACT_SQUARE(jnp.abs(x) % 0.7) + jnp.sign(x) / 9),
    "fixed point on a kink": make_map(
        lambda x: EXACT_SQUARE(x) + jax.nn.relu(x) - jax.nn.relu(-x), 0.0
    ),
    "absorbed step": make_map(lambda x: jnp.exp(x + EXACT_SQUARE(x)) - 1, 1e-20),
    "fast oscillation": make_map(override_derivative(call_numpy_sine, jnp.cos), 1e6),
    "sawtooth": make_map(lambda x: 1e7 * x - jnp.floor(1e7 * x), 0.123456789),
    "unbounded lift": make_map(lambda x: x + 1e4 + (x - jnp.floor(x)) / 2, 0.1),
    "clip off the orbit": make_henon(
        lambda x: override_derivative(lambda x: jnp.clip(x, -1.3, 1.3), jnp.ones_like)(x) ** 2
    ),
    "noise": lj.RandomMap(
        lambda t, x, key, p: EXACT_SQUARE(x) / 9 + jax.random.normal(key), x0=0.0
    ),
}


def mark_slow_after_first(names):
    first, *others = names
    return [first, *(pytest.param(name, marks=pytest.mark.slow) for name in others)]


@pytest.mark.parametrize("name", mark_slow_after_first(INCORRECT_JVPS))
def test_incorrect_jvp_is_rejected(name):
    system, cause = INCORRECT_JVPS[name]
    with pytest.raises(ValueError, match=f"JVP.*{cause}"):
        validate_system(system)


@pytest.mark.parametrize("name", mark_slow_after_first(CORRECT_JVPS))
def test_correct_jvp_is_accepted(name):
    validate_system(CORRECT_JVPS[name])


@pytest.mark.slow
def test_jvp_check_detects_incorrect_rule_in_float32():
    validate_system(CORRECT_JVPS["saturated softmax"], "float32")
    validate_system(CORRECT_JVPS["kinks and jumps"], "float32")
    with pytest.raises(ValueError, match="stop_gradient"):
        validate_system(make_henon(square_with_half_slope), "float32")


@pytest.mark.slow
def test_jvp_check_under_jit_raises_or_returns_nan():
    def compute_exponents(weight):
        system = lj.Map(lambda t, x, p: 0.5 - x * x - p * square_with_half_slope(x), weight, 0.1)
        return lj.local_exponents(system, duration=2, transient=0).exponents

    with pytest.raises(ValueError, match="stop_gradient"):
        jax.jit(lambda: compute_exponents(0.5))()
    compiled = jax.jit(compute_exponents)
    assert np.isfinite(compiled(0.0)).all()
    assert np.isnan(compiled(0.5)).all()


@pytest.mark.slow
@pytest.mark.parametrize("system_class", [lj.Map, lj.Flow])
def test_approximate_rule_is_replaced_by_the_exact_derivative(system_class):
    activate = override_derivative(jnp.tanh, lambda x: 0.9)
    system = system_class(lambda t, x, p: activate(x) / 2 - x, x0=0.0)
    expected = np.log(0.5) if system_class is lj.Map else -0.5
    assert lj.spectrum(system, duration=20).exponents[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_trajectory_needs_no_correct_jvp():
    states = lj.trajectory(make_henon(square_with_half_slope), duration=1).states
    np.testing.assert_allclose(states[1], [1.086, 0.03])


def test_jvp_check_compiles_nothing_without_an_override_on_the_state(compilations):
    def advance_state(t, x, gain):
        y = jax.nn.relu(jax.nn.softmax(x)) + jax.nn.log_softmax(x) + jax.nn.logsumexp(x)
        return lax.stop_gradient(gain) * (y - 3 * jnp.round(y / 3)) + jnp.floor(t / 2)

    system = lj.Map(advance_state, 0.5, [0.1, 0.2])
    validate_system(make_map(jnp.sin, 0.1))
    compilations.clear()
    validate_system(system)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("grid", [{"a": [0.0, 1.0]}, {"x0": [0.0, 0.1]}])
def test_jvp_check_covers_later_cells_of_a_sweep(grid):
    def advance_state(t, x, params):
        return x / 2 + params["a"] * jnp.where(x > 0.05, square_with_half_slope(x), 0)

    with pytest.raises(ValueError, match="stop_gradient"):
        lj.sweep(lj.Map(advance_state, {"a": 1.0}, 0.4), grid, duration=10)
