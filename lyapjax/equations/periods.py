"""The exact periods of the equations in each variable, by which an angle may be wrapped.

A numerical comparison of f(x + P) with f(x) would miss a weak or a late dependence on the angle.
So a variable counters as periodic only if it reaches the result through nothing but periodic
operations on linear functions.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.control_flow import get_called_jaxpr
from lyapjax.compiler.interpreter import apply_primitive, interpret_jaxpr
from lyapjax.compiler.jaxprs import (
    JaxprEqn,
    get_constants,
)
from lyapjax.compiler.numpy_primitives import SHAPE_PRIMITIVES
from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.equations.discontinuities.frozen_field import find_discontinuities
from lyapjax.equations.discontinuities.inlining import get_library_function
from lyapjax.equations.traced import TracedEquations

_SINUSOIDS = frozenset({"sin", "cos", "tan"})
_LINEAR_PRIMITIVES = frozenset(SHAPE_PRIMITIVES).union(
    "add add_any sub neg copy reduce_sum pad cumsum complex".split()
)
_LINEAR_IN_FIRST_OPERAND = frozenset({"div", "gather", "dynamic_slice"})
_PRODUCTS = frozenset({"mul", "dot_general"})
_MAX_SEPARATE_VARIABLES = 64
"""A larger state is tested as a whole, for the period 2π in every variable."""
_DIRECTION_COUNT = 24
"""The number of random integer directions along which such a state is tested."""
_MAX_DIRECTION_COMPONENT = 16
_INTEGER_ULPS = 4
"""The tolerance within which a ratio of two frequencies counters as an integer."""
_MIN_WRAPPED_PERIODS = 8
"""Below this many periods an angle is not wrapped, so that short runs are unaffected."""


class _Varying(NamedTuple):
    """An array that depends on the time or the state."""

    array: jax.Array


@jax.jit(static_argnames="is_discrete")
def find_periods(equations: TracedEquations, x: jax.Array, *, is_discrete: bool) -> jax.Array:
    """Return the period of each variable of the state `x`, or 0 if it has none."""
    equations, x = jax.lax.stop_gradient((equations, x))
    # If a remainder makes a field jump, the stepper stores its quotient, so `x` must not wrap.
    allows_remainder = is_discrete or not find_discontinuities(equations.program)
    evaluate = functools.partial(_collect_operands, equations, allows_remainder)
    tolerance = _INTEGER_ULPS * jnp.finfo(x.dtype).eps

    def find_period(direction: jax.Array, angle_per_unit: float | None = None) -> jax.Array:
        _, (result, rates, other_operands) = jax.jvp(evaluate, (x,), (direction,))
        min_rate = angle_per_unit or jnp.min(jnp.where(rates != 0, jnp.abs(rates), np.inf))
        multiples = rates / min_rate
        is_periodic = jnp.all(
            jnp.abs(multiples - jnp.round(multiples)) <= tolerance * jnp.abs(multiples)
        )
        # The result of a map may also be the angle itself plus a periodic term.
        is_periodic &= jnp.all((result == 0) | ((result == direction) & is_discrete))
        return jnp.where(is_periodic & jnp.all(other_operands == 0), 2 * math.pi / min_rate, 0)

    if len(x) <= _MAX_SEPARATE_VARIABLES:
        return jax.vmap(find_period)(jnp.eye(len(x), dtype=x.dtype)).astype(x.dtype)
    # A fractional coefficient gives an integer rate along at most half of the integer directions.
    counters = jnp.arange(1, _DIRECTION_COUNT * len(x) + 1, dtype=np.uint32).reshape(-1, len(x))
    directions = jnp.ceil(_MAX_DIRECTION_COMPONENT * hash_to_uniform(counters, x.dtype))
    periods = jax.lax.map(lambda direction: find_period(direction, 1.0), directions)
    return jnp.full_like(x, jnp.min(periods))


def wrap_angles(x: jax.Array, period: jax.Array) -> jax.Array:
    """Return `x` minus the nearest multiple of `period`, where `period > 0` and `x` is large."""
    is_large = (period > 0) & (jnp.abs(x) > _MIN_WRAPPED_PERIODS * period)
    period = jnp.where(is_large, period, 1)
    return jnp.where(is_large, x - period * jnp.round(x / period), x)


def _collect_operands(
    equations: TracedEquations, allows_remainder: bool, x: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the result, the operands of periodic operations, and those of other nonlinear ones.

    No derivative passes a nonlinear operation, so that all three have constant derivatives.
    """
    phases, other_operands = [jnp.zeros(1, x.dtype)], [jnp.zeros(1, x.dtype)]

    def apply_and_collect(eqn: JaxprEqn, inputs: list[jax.Array | _Varying]) -> Sequence[object]:
        is_varying = [isinstance(each, _Varying) for each in inputs]
        arrays, name = list(map(_get_array, inputs)), eqn.primitive.name
        if not any(is_varying):
            return apply_primitive(eqn, arrays)
        if _is_linear(eqn, is_varying):
            return list(map(_Varying, apply_primitive(eqn, arrays)))
        if name in _SINUSOIDS and jnp.isrealobj(arrays[0]):
            phases.append(arrays[0])
        elif name == "exp" and jnp.iscomplexobj(arrays[0]):
            phases.append(jnp.imag(arrays[0]))
            other_operands.append(jnp.real(arrays[0]))
        elif allows_remainder and get_library_function(eqn) == "remainder" and not is_varying[1]:
            phases.append(arrays[0] * (2 * math.pi / arrays[1]))
        elif called := get_called_jaxpr(eqn):
            return interpret_jaxpr(called, get_constants(called), inputs, apply_and_collect, {})
        else:
            inexact = [x for x in arrays if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)]
            other_operands.extend(part(x) for x in inexact for part in (jnp.real, jnp.imag))
        return list(map(_Varying, apply_primitive(eqn, jax.lax.stop_gradient(arrays))))

    jaxpr = equations.program.jaxpr
    arguments = _Varying(jnp.zeros((), jaxpr.in_avals[0].dtype)), _Varying(x), *equations.parameters
    (result,) = interpret_jaxpr(jaxpr, equations.constants, arguments, apply_and_collect, {})
    return _get_array(result), _concatenate(phases), _concatenate(other_operands)


def _concatenate(arrays: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(list(map(jnp.ravel, arrays)))


def _get_array(value: jax.Array | _Varying) -> jax.Array:
    return value.array if isinstance(value, _Varying) else value


def _is_linear(eqn: JaxprEqn, is_varying: list[bool]) -> bool:
    name = eqn.primitive.name
    if name == "convert_element_type":
        return bool(jnp.issubdtype(eqn.params["new_dtype"], jnp.inexact))
    if name in _PRODUCTS:
        return sum(is_varying) == 1
    return name in _LINEAR_PRIMITIVES or (
        name in _LINEAR_IN_FIRST_OPERAND and not any(is_varying[1:])
    )
