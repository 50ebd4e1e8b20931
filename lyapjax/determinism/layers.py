"""Extraction of the weights from any `Map` that computes a tanh network."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.interpreter import get_primitive_function
from lyapjax.compiler.jaxprs import JaxprEqn, get_array_type
from lyapjax.compiler.numpy_primitives import SHAPE_PRIMITIVES
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.determinism.numpy_evaluator import NumpyEvaluator
from lyapjax.determinism.operations import STATE, Operand, Operation, Variable, list_operations
from lyapjax.dynamics.map import Map
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.traced import TracedEquations
from lyapjax.equations.tracing import trace_equations

_RESHAPE_PRIMITIVES = frozenset(
    "broadcast_in_dim concatenate convert_element_type copy reshape slice squeeze transpose".split()
)
_REPRODUCIBLE_PRIMITIVES = frozenset(
    {*SHAPE_PRIMITIVES, *_RESHAPE_PRIMITIVES, "mul", "div", "neg", "sqrt"}
)
"""IEEE 754 specifies every bit of their results, so they give equal weights on every platform."""


class Layer[ArrayT: AnyArray](NamedTuple):
    """The map x ← tanh(weights @ x + bias)."""

    weights: ArrayT
    bias: ArrayT


def extract_tanh_layers(network: Map, size: int) -> list[Layer]:
    """Return the layers in float64, by matching the function's trace on a vector of `size`."""
    with jax.enable_x64(True):
        structure = StateStructure.from_state(np.zeros(size))
        equations = trace_equations(
            network.function, network.params, structure, np.dtype(float), time_type=int
        )

    if any(type(x) is np.ndarray and x.dtype == np.float32 for x in equations.constants):
        raise ValueError(
            "The function closes over a NumPy array of float32, so the result would depend on how "
            "that array was rounded. Pass the array in `params`."
        )

    operations, result = list_operations(equations, functools.partial(_fold_weights, equations))
    layers, activation, weights, bias = [], STATE, None, None
    for op in operations:
        constant, name = _get_constant_operand(op, activation), op.name
        keeps_size = get_array_type(op.eqn.invars[0]).size == get_array_type(op.eqn.outvars[0]).size
        activation = op.outputs[0]
        if (
            name == "dot_general"
            and weights is None
            and constant is not None
            and constant.ndim == 2
        ):
            constant_index = isinstance(op.inputs[0], Variable)
            contracted_axes = op.eqn.params["dimension_numbers"][0][constant_index]
            weights = constant if contracted_axes == (1,) else constant.T
        elif name == "mul" and weights is not None and bias is None and constant is not None:
            weights = weights * constant.reshape(-1, 1)
        elif name == "add" and weights is not None and bias is None and constant is not None:
            bias = get_namespace(constant).broadcast_to(constant.reshape(-1), len(weights))
        elif name == "tanh" and weights is not None:
            layers.append(Layer(weights, np.zeros(len(weights)) if bias is None else bias))
            weights = bias = None
        elif name not in _RESHAPE_PRIMITIVES or constant is not None or not keeps_size:
            raise _make_structure_error(f"the function has an unexpected `{name}`")
    if weights is not None or not layers or result is not activation:
        raise _make_structure_error("the function's last operation is not tanh")
    return layers


def _fold_weights(
    equations: TracedEquations, eqn: JaxprEqn, inputs: Sequence[Operand]
) -> list[AnyArray]:
    """Evaluate an operation on constants, provided that its result is platform-independent."""
    if eqn.primitive.name not in _REPRODUCIBLE_PRIMITIVES:
        raise ValueError(
            f"The function computes its weights with `{eqn.primitive.name}`, whose rounding may "
            "vary between platforms. Compute the weights once, and pass them in `params`."
        )
    if is_traced(inputs):
        return jax.tree.leaves(get_primitive_function(eqn)(*inputs))
    return NumpyEvaluator(equations, promote_to_float64=True).fold_constants(eqn, inputs)


def _get_constant_operand(op: Operation, activation: Variable) -> AnyArray | None:
    """Return the other input, if any, of an operation that maps `activation` to a real vector."""
    aval = get_array_type(op.eqn.outvars[0])
    is_vector = aval.size == max(aval.shape, default=1) and jnp.issubdtype(aval.dtype, jnp.floating)
    if [x for x in op.inputs if isinstance(x, Variable)] != [activation] or not is_vector:
        raise _make_structure_error(
            f"`{op.name}` does not map only the previous vector to a vector"
        )
    constants = [get_namespace(x).asarray(x, float) for x in op.inputs if x is not activation]
    return constants[0] if constants else None


def _make_structure_error(reason: str) -> ValueError:
    return ValueError(
        f"This needs a tanh network, x ← tanh(Wx + b) in one or more layers, but {reason}."
    )
