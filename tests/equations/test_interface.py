"""`AbstractEquations`, through `TracedEquations` and through an implementation without a jaxpr."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lyapjax.compiler.program import FunctionProperties
from lyapjax.core.pytree import pytree
from lyapjax.equations.base import AbstractEquations, EquationsFingerprint
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import Signature, flatten_real_result, trace_equations

STATE = np.array([1.0, 2.0], np.float32)
STRUCTURE = StateStructure.from_state(STATE)


def trace_function(function, params=None, *, time_type=float):
    signature = Signature(STRUCTURE, STRUCTURE, flatten_real_result)
    return trace_equations(function, params, signature, STATE.dtype, time_type)


def make_custom_identity(slope):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return identity


@pytree
class MatrixEquations(AbstractEquations):
    matrix: np.ndarray
    parts: dict

    def evaluate(self, t, x, *, scalarize=False):
        return jnp.dot(self.matrix, x)

    @property
    def properties(self):
        return FunctionProperties(
            input_size=2,
            output_shape=(2,),
            time_dtype=STATE.dtype,
            float_types=frozenset([STATE.dtype]),
            reads_time=False,
            reads_state=True,
            has_phases=False,
            has_callback=False,
            has_derivative_overrides=False,
        )

    @property
    def cost(self):
        return self.matrix.size

    def fingerprint(self):
        return EquationsFingerprint("matrix", [[]], [[self.matrix]], [], [[]])


def test_subclass_inherits_call_jvp_and_is_autonomous():
    equations = MatrixEquations(np.array([[0, 1], [-1, 0]], np.float32), parts={})
    value, tangent = equations.jvp(0.0, STATE, np.array([1, 0], np.float32))
    np.testing.assert_array_equal(value, [2, -1])
    np.testing.assert_array_equal(tangent, [0, -1])
    np.testing.assert_array_equal(equations(0.0, STATE), value)
    assert equations.is_autonomous
    assert not equations.is_linear


@pytest.mark.parametrize("scalarize", [False, True])
def test_evaluate_binds_parameters(scalarize):
    equations = trace_function(lambda t, x, rate: rate * x**2 + t, 3.0)
    np.testing.assert_array_equal(equations.evaluate(1, STATE, scalarize=scalarize), [4, 13])


def test_jvp_differentiates_with_respect_to_state():
    equations = trace_function(lambda t, x, rate: rate * x**2 + t, 3.0)
    value, tangent = equations.jvp(1, STATE, np.ones(2, np.float32))
    np.testing.assert_array_equal(value, [4, 13])
    np.testing.assert_array_equal(tangent, [6, 12])


def call_host(t, x, params):
    return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def print_state(t, x, params):
    jax.debug.callback(print, x)
    return -x


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda t, x, p: -x, {"reads_state"}),
        (lambda t, x, p: jax.jit(lambda t, x: -x)(t, x), {"reads_state"}),
        (lambda t, x, p: jnp.exp(x), {"reads_state"}),
        (lambda t, x, p: jnp.sin(t), {"reads_time", "has_phases"}),
        (lambda t, x, p: jnp.exp(1j * x).real, {"reads_state", "has_phases"}),
        (lambda t, x, p: jax.lax.stop_gradient(x), {"reads_state", "has_derivative_overrides"}),
        (call_host, {"reads_state", "has_callback"}),
        (print_state, {"reads_state"}),
    ],
)
def test_property_flags_describe_function(function, expected):
    properties = trace_function(function).properties
    assert {name for name, value in vars(properties).items() if value is True} == expected


def test_properties_give_shapes_and_dtypes():
    properties = trace_function(lambda t, x, p: jnp.outer(x, x), time_type=int).properties
    assert (properties.input_size, properties.output_shape) == (2, (2, 2))
    assert properties.time_dtype == np.int32
    assert properties.float_types == {np.dtype(np.float32)}


def test_properties_are_cached_and_do_not_trace_jvp():
    equations = trace_function(lambda t, x, p: 7 * x)
    assert dataclasses.replace(equations).properties is equations.properties
    assert "is_linear" not in vars(equations.program)


def test_is_autonomous_includes_parts():
    equations = trace_function(lambda t, x, p: -x)
    guarded = equations.with_parts(guard=trace_function(lambda t, x, p: t - 1))
    assert equations.is_autonomous
    assert not guarded.is_autonomous
    assert not guarded.properties.reads_time


def test_is_linear_allows_time_dependent_coefficients():
    assert trace_function(lambda t, x, p: jnp.cos(t) * x + 1).is_linear
    assert not trace_function(lambda t, x, p: x * x).is_linear


def test_transcendental_function_costs_more_than_negation():
    negation = trace_function(lambda t, x, p: -x)
    assert 0 < negation.cost < trace_function(lambda t, x, p: jnp.tanh(x)).cost


def test_fingerprint_separates_definition_from_parameters():
    first, second = (trace_function(lambda t, x, p: p * x, rate).fingerprint() for rate in (2, 3))
    assert first.definition == second.definition
    assert (first.parameters, second.parameters) == ([[2]], [[3]])
    assert trace_function(lambda t, x, p: p + x, 2).fingerprint().definition != first.definition


def test_fingerprint_includes_parts():
    equations = trace_function(lambda t, x, p: -x)
    guarded = equations.with_parts(guard=trace_function(lambda t, x, p: t - p, 4.0))
    assert guarded.fingerprint().definition != equations.fingerprint().definition
    assert guarded.fingerprint().parameters == [[], [4]]


def test_fingerprint_includes_custom_derivative_rules():
    def make_fingerprint(slope):
        identity = make_custom_identity(slope)
        return trace_function(lambda t, x, p: identity(x)).fingerprint()

    first, second = make_fingerprint(2.0), make_fingerprint(3.0)
    assert len(first.derivative_rules) == 1
    assert first.derivative_rules != second.derivative_rules
