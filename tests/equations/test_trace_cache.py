"""Cached traces and programs are reused for equal functions, and never for changed ones."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import trace_equations
from tests.support.problems import prepare_test_problem
from tests.support.system_types import FLOW
from tests.support.systems import FIXED_STEP_LORENZ, LORENZ, make_flow, make_map

GAIN = 1.0

RATE = -1.0


def trace_map(function, params=None, dtype="float64"):
    with jax.enable_x64(dtype == "float64"):
        return trace_equations(
            function, params, StateStructure.from_state(np.ones(2)), np.dtype(dtype), int
        )


def evaluate_map(function, params=None, dtype="float64"):
    equations = trace_map(function, params, dtype)
    with jax.enable_x64(dtype == "float64"):
        return np.asarray(equations(0, np.ones(2, dtype)))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_closure_uses_current_values_after_float32_jit(is_jitted, dtype):
    gains, offset = np.array([1 / 3, 0.1]), np.array(0.0)

    def advance_state(t, x, params):
        return jnp.asarray(gains) * x + offset

    compiled = jax.jit(advance_state)
    compiled(0, jnp.ones(2), None)
    for gains[0], offset[...] in [(1 / 3, 0), (0.9, 1), (1 / 7, 2)]:
        actual = evaluate_map(compiled if is_jitted else advance_state, dtype=dtype)
        np.testing.assert_allclose(actual, gains + offset, rtol=2 * np.finfo(dtype).eps)


def test_parameters_keep_their_precision_after_a_float32_jit():
    system = lj.Map(lambda t, x, p: p * x, np.array([1 / 3, 0.1]))
    compiled = jax.jit(lambda x: x * system.params)
    compiled(jnp.ones(2))
    np.testing.assert_array_equal(evaluate_map(system.function, system.params), [1 / 3, 0.1])


@pytest.mark.parametrize("container", [dict, np.array])
def test_program_key_covers_a_custom_rule(container):
    slopes = {0: 0.5} if container is dict else np.array([0.5, 0.5])
    halve = jax.custom_jvp(lambda x: x / 2)
    halve.defjvp(lambda x, v: (halve(*x), (slopes[0] if container is dict else slopes) * v[0]))

    def advance_state(t, x, params):
        return halve(x)

    first = trace_map(advance_state).program
    assert trace_map(advance_state).program == first
    slopes[0] = 0.25
    assert trace_map(advance_state).program != first


def test_program_key_covers_values_that_a_callback_captures():
    settings = {"gain": 0.5}

    def advance_state(t, x, params):
        gain = settings["gain"]
        return jax.pure_callback(lambda x: gain * x, x, x)

    first = trace_map(advance_state).program
    assert trace_map(advance_state).program == first
    settings["gain"] = 0.25
    assert trace_map(advance_state).program != first


def test_trace_cache_covers_code_in_params(monkeypatch):
    params = jax.tree_util.Partial(lambda x: GAIN * x)

    def advance_state(t, x, function):
        return function(x)

    np.testing.assert_array_equal(evaluate_map(advance_state, params), 1)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    np.testing.assert_array_equal(evaluate_map(advance_state, params), 2)


def test_trace_cache_covers_thread_local_settings():
    def advance_state(t, x, params):
        return x + jax.random.uniform(jax.random.key(0), (2,))

    first = trace_map(advance_state).program
    assert trace_map(advance_state).program is first
    with jax.threefry_partitionable(False):
        assert trace_map(advance_state).program != first


def test_setting_keeps_the_arguments_of_a_partial():
    period = jax.tree_util.Partial(lambda params, factor=1.0: factor * params, factor=2.0)
    system = lj.stroboscopic_map(FLOW, period)
    with prepare_test_problem(system) as problem:
        assert problem.stepper.equations.parts["period"].evaluate_constant() == 2 * FLOW.params


def test_program_cache_distinguishes_custom_jvp_rules():
    def compute_exponent(slope):
        halve = jax.custom_jvp(lambda x: x / 2)
        halve.defjvp(lambda x, v: (x[0] / 2, slope * v[0]))
        return lj.spectrum(make_map(halve, 1.0), duration=5, transient=0).exponents[0]

    assert np.exp(compute_exponent(0.5)) == pytest.approx(0.5)
    with pytest.raises(ValueError, match="custom_jvp"):
        compute_exponent(0.25)


@pytest.mark.slow
@pytest.mark.parametrize("system", [LORENZ, FIXED_STEP_LORENZ], ids=["adaptive", "fixed"])
@pytest.mark.parametrize(
    "analysis",
    [
        lj.spectrum,
        lj.fundamental_matrix,
        functools.partial(lj.local_exponents, interval=0.1),
        functools.partial(lj.trajectory, interval=0.1),
    ],
    ids=["spectrum", "fundamental", "local", "trajectory"],
)
def test_new_values_do_not_recompile(system, analysis, compilations):
    analysis(system.replace(function=lambda t, x, p: LORENZ.function(t, x, p) * 1.001), duration=5)
    compilations.clear()
    equivalent = system.replace(
        function=lambda t, x, p: LORENZ.function(t, x, p) * 1.001, rho=30, t0=1
    )
    analysis(equivalent, [2, 1, 20], duration=77, transient=3)
    assert not compilations
    analysis(
        equivalent.replace(function=lambda t, x, p: LORENZ.function(t, x, p) * 1.002), duration=5
    )
    assert compilations


def test_closed_over_arrays_are_reread_and_keep_their_dtype():
    rates, offsets = np.full(5, 0.5), np.zeros(5)
    system = lj.Map(lambda t, x, p: x * rates + offsets, x0=np.ones(5))
    for dtype, rate in [("float32", 0.5), ("float32", 0.3), ("float64", 0.1)]:
        rates[:] = rate
        next_state = lj.trajectory(system, duration=1, dtype=dtype).states[1]
        assert np.all(next_state == np.dtype(dtype).type(rate))
    assert jax.jit(system.function)(0, jnp.ones(5), None).dtype == np.float32


def get_global_rate():
    return RATE


@pytest.mark.parametrize("source", ["closure", "global", "helper", "array", "attribute", "import"])
def test_changed_value_invalidates_trace_cache(source, monkeypatch):
    rate, array, holder = -1.0, np.array([-1.0]), types.SimpleNamespace(rate=-1.0)

    def read_imported_rate(x):
        from tests.equations.test_trace_cache import RATE

        return RATE * x

    fields = {
        "closure": lambda x: rate * x,
        "global": lambda x: RATE * x,
        "helper": lambda x: get_global_rate() * x,
        "array": lambda x: array * x,
        "attribute": lambda x: holder.rate * x,
        "import": read_imported_rate,
    }
    system = make_flow(fields[source], [1.0])
    assert lj.spectrum(system, duration=5).exponents[0] == pytest.approx(-1, rel=1e-5)
    rate = array[0] = holder.rate = -2.0
    monkeypatch.setitem(globals(), "RATE", -2.0)
    assert lj.spectrum(system, duration=5).exponents[0] == pytest.approx(-2, rel=1e-5)
