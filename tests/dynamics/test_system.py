"""State structure, parameters, time, precision and immutability of systems."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.system_types import SYSTEMS
from tests.support.systems import FIXED_STEP_LORENZ, make_flow


class Pair(NamedTuple):
    slow: float
    fast: float


@pytest.mark.parametrize(
    ("x0", "vector_field", "expected"),
    [
        (1, lambda x: -x, [-1]),
        ((1, 2), lambda x: (-x[0], -2 * x[1]), [-1, -2]),
        ([1, 2], lambda x: [-x[0], 0], [0, -1]),
        (np.ones((2, 2), int), lambda x: -x * np.array([[1, 2], [3, 4]]), [-1, -2, -3, -4]),
        (Pair(1, 2), lambda x: Pair(-x.slow, -2 * x.fast), [-1, -2]),
        ({"a": [1, 2], "b": 3}, lambda x: {"a": -x["a"], "b": -3 * x["b"]}, [-1, -1, -3]),
        (1j, lambda z: (-1 + 2j) * z, [-1, -1]),
        ((np.ones(1), 1j), lambda x: (-x[0], -2 * x[1]), [-1, -2, -2]),
    ],
    ids=["scalar", "tuple", "list", "matrix", "named tuple", "dict", "complex", "mixed"],
)
def test_state_may_be_any_pytree(x0, vector_field, expected):
    system = make_flow(vector_field, x0, dt=0.01)
    local_result = lj.local_exponents(system, duration=2, interval=1, transient=20)
    np.testing.assert_allclose(local_result.exponents[-1], expected, atol=1e-6)
    assert jax.tree.structure(local_result.states) == jax.tree.structure(system.x0)
    for states, initial_leaf in zip(
        jax.tree.leaves(local_result.states), jax.tree.leaves(system.x0), strict=True
    ):
        assert (states.shape, states.dtype) == ((2, *initial_leaf.shape), initial_leaf.dtype)


def test_complex_trajectory_matches_exact_solution():
    orbit = lj.trajectory(make_flow(lambda z: 1j * z, 1 + 0j), duration=3, interval=1)
    np.testing.assert_allclose(orbit.states, np.exp(1j * orbit.times), atol=1e-8)


def test_params_may_hold_sizes_names_and_functions():
    def vector_field(t, x, p):
        assert p["name"] == "decay"
        return p["shape"](x) * jnp.arange(1, p["size"] + 1)

    system = lj.Flow(vector_field, {"name": "decay", "size": 2, "shape": jnp.negative}, [1, 1])
    np.testing.assert_allclose(lj.spectrum(system, duration=5).exponents, [-1, -2], rtol=1e-4)


def test_function_may_be_a_module_or_jitted():
    class Decay(eqx.Module):
        rate: jax.Array

        def __call__(self, t, x, p):
            return -self.rate * x

    assert lj.spectrum(lj.Flow(Decay(jnp.array(2.0)), x0=1.0), duration=5).exponents[
        0
    ] == pytest.approx(-2, rel=1e-4)
    cycle = lj.systems.van_der_pol()
    assert lj.spectrum(cycle.replace(function=jax.jit(cycle.function))).verdict == "periodic"


def test_systems_are_immutable():
    params, x0 = {"rate": -1.0}, np.ones(2)
    system = lj.Flow(lambda t, x, p: p["rate"] * x, params, x0)
    params["rate"], x0[0] = 5.0, 5.0
    changed = system.replace(rate=-2, dt=0.1)
    assert (system.params, system.dt, list(system.x0)) == ({"rate": -1}, None, [1, 1])
    assert (changed.params, changed.dt) == ({"rate": -2}, 0.1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        system.dt = 0.1


def test_eager_call_uses_float64_without_enabling_x64():
    assert jnp.zeros(1).dtype == np.float32
    system = lj.Map(lambda t, x, p: p * x, jnp.float32(0.5), jnp.ones(1))
    result = lj.spectrum(system, duration=10)
    assert isinstance(result.exponents, np.ndarray)
    assert result.exponents[0] == pytest.approx(np.log(0.5), abs=1e-15)
    assert jnp.zeros(1).dtype == np.float32


def test_dtype_float32_overrides_x64(x64):
    result = lj.spectrum(FIXED_STEP_LORENZ, duration=1000, dtype="float32")
    assert result.exponents.dtype == result.error.dtype == np.float32
    np.testing.assert_allclose(result.exponents, [0.9057, 0, -14.5724], atol=0.03)


@pytest.mark.parametrize("system_name", SYSTEMS)
def test_system_copies_its_parameters_once(system_name):
    values = np.ones((2, 3), order="F")
    read_only_view = values.view()
    read_only_view.flags.writeable = False
    system = SYSTEMS[system_name].replace(params={"array": values, "view": read_only_view})
    values[:] = 2
    for name, array in system.params.items():
        np.testing.assert_array_equal(array, 1)
        assert array.flags.f_contiguous
        assert not array.flags.writeable
        assert system.replace(t0=1).params[name] is array


def test_system_copies_inputs_that_are_a_read_only_view():
    values = np.ones(1)
    system = SYSTEMS["driven map"].replace(inputs=np.broadcast_to(values, (5,)))
    values[:] = 2
    np.testing.assert_array_equal(system.inputs, 1)


@pytest.mark.parametrize("dt", [None, 0.01])
@pytest.mark.parametrize(("t0", "transient"), [(0, 0), (2, 0), (0, 3), (-1, 2.505)])
def test_flow_time_includes_t0_and_transient(t0, transient, dt):
    system = lj.Flow(lambda t, x, p: jnp.cos(t) * x, x0=1.0, t0=t0, dt=dt)
    start = t0 + transient
    result = lj.spectrum(system, duration=7, transient=transient)
    assert result.exponents[0] == pytest.approx((np.sin(start + 7) - np.sin(start)) / 7, abs=1e-8)
    local_result = lj.local_exponents(system, duration=7, interval=0.5, transient=transient)
    edges = start + 0.5 * np.arange(15)
    np.testing.assert_allclose(local_result.times, edges[1:], atol=1e-12)
    np.testing.assert_allclose(
        local_result.exponents[:, 0], np.diff(np.sin(edges)) / 0.5, atol=1e-8
    )


def test_map_time_counts_iterations_from_t0():
    gains = jnp.array([2.0, 3.0, 0.5])
    system = lj.Map(lambda t, x, p: gains[t % 3] * x, x0=0.0, t0=1)
    local_result = lj.local_exponents(system, duration=4, transient=1)
    np.testing.assert_allclose(np.exp(local_result.exponents[:, 0]), [0.5, 2, 3, 0.5])
