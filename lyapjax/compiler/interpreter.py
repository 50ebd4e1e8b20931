"""Evaluation of a jaxpr with a custom rule for each equation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from lyapjax.compiler.jaxprs import (
    Atom,
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    get_array_type,
    get_array_types,
    get_input_variables,
    get_open_jaxpr,
)
from lyapjax.compiler.scalarizer import (
    ScalarizedArray,
    apply_scalarized,
    can_scalarize,
    to_array,
    to_scalars,
)

type Replacements = Mapping[str, Callable[..., jax.Array]]
"""Functions that replace float64 primitives, by the name of the primitive."""

type _Operand = jax.Array | ScalarizedArray

JIT_CALLS: Mapping[str, str] = {"jit": "jaxpr"}
"""The value of `inlined_calls` that inlines only `jax.jit`, and so keeps custom derivatives."""


class Environment[Value]:
    """The values of the variables of a jaxpr, in the domain of one interpreter."""

    def __init__(self, variables: Iterable[Var], values: Iterable[object]) -> None:
        self._values: dict[Var, Any] = dict(zip(variables, values, strict=True))

    def read(self, atoms: Iterable[Atom]) -> list[Value]:
        """Return the values of `atoms`. A literal is not converted to the domain."""
        return [atom.val if isinstance(atom, Literal) else self._values[atom] for atom in atoms]

    def evaluate(
        self, eqns: Iterable[JaxprEqn], rule: Callable[[JaxprEqn, list[Value]], Iterable[object]]
    ) -> None:
        """Bind the results of each equation in turn to `rule(eqn, inputs)`."""
        for eqn in eqns:
            outputs = rule(eqn, self.read(eqn.invars))
            self._values.update(zip(eqn.outvars, outputs, strict=True))


def interpret_jaxpr[Value](
    jaxpr: Jaxpr | ClosedJaxpr,
    constants: Iterable[object],
    arguments: Iterable[object],
    rule: Callable[[JaxprEqn, list[Value]], Iterable[object]],
    inlined_calls: Mapping[str, str],
) -> list[Value]:
    """Return the results of `jaxpr`, where `rule(eqn, inputs)` gives the outputs of an equation.

    Args:
        inlined_calls: The call primitives that are interpreted recursively instead of being
            passed to `rule`. It maps the name of each to the parameter that holds its jaxpr.
    """

    def apply_or_inline(eqn: JaxprEqn, inputs: list[Value]) -> Iterable[object]:
        if eqn.primitive.name not in inlined_calls:
            return rule(eqn, inputs)
        called = eqn.params[inlined_calls[eqn.primitive.name]]
        return interpret_jaxpr(called, called.consts, inputs, rule, inlined_calls)

    jaxpr = get_open_jaxpr(jaxpr)
    environment: Environment[Value]
    environment = Environment(get_input_variables(jaxpr), [*constants, *arguments])
    environment.evaluate(jaxpr.eqns, apply_or_inline)
    return environment.read(jaxpr.outvars)


def get_primitive_function(eqn: JaxprEqn) -> Callable[..., Any]:
    """Return the function that binds the primitive of `eqn`, with its parameters, to operands."""
    bind = functools.partial(eqn.primitive.bind, **eqn.primitive.get_bind_params(eqn.params))
    setting = get_threefry_setting(eqn)
    return bind if setting is None else jax.threefry_partitionable(setting)(bind)


def apply_primitive(eqn: JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Return the outputs of `eqn` for `inputs`, as a list even if there is only one."""
    outputs = get_primitive_function(eqn)(*inputs)
    return outputs if eqn.primitive.multiple_results else [outputs]


def get_threefry_setting(eqn: JaxprEqn) -> bool | None:
    """Return `jax_threefry_partitionable` as it was when `eqn` was traced, if `eqn` is random.

    The setting changes the random bits, and the function may have set it in a `with` block.
    """
    if not eqn.primitive.name.startswith("random_"):
        return None
    with eqn.ctx.manager:
        return jax.threefry_partitionable.value


def evaluate_jaxpr(
    jaxpr: Jaxpr | ClosedJaxpr,
    constants: Iterable[object],
    arguments: Iterable[object],
    replacements: Replacements,
    *,
    scalarize: bool,
) -> jax.Array:
    """Return the only result of `jaxpr`. With `scalarize`, small arrays are split into scalars."""
    rule = functools.partial(_evaluate_eqn, replacements=replacements, scalarize=scalarize)
    results: list[_Operand] = interpret_jaxpr(jaxpr, constants, arguments, rule, JIT_CALLS)
    return to_array(results[0])


def evaluate_on_scalars(
    jaxpr: ClosedJaxpr, constants: Iterable[list[jax.Array]], replacements: Replacements
) -> list[jax.Array]:
    """Return the results of a `jaxpr` without arguments, given the elements of its `constants`.

    Custom JVP rules and optimization barriers are dropped, so the results must not be
    differentiated.
    """

    def evaluate_eqn(eqn: JaxprEqn, inputs: list[_Operand]) -> Sequence[_Operand]:
        if eqn.primitive.name == "optimization_barrier":
            return inputs
        return _evaluate_eqn(eqn, inputs, replacements=replacements, scalarize=True)

    shapes = [get_array_type(variable).shape for variable in get_open_jaxpr(jaxpr).constvars]
    inputs = map(ScalarizedArray, constants, shapes)
    inlined_calls = {**JIT_CALLS, "custom_jvp_call": "call_jaxpr"}
    return list(map(to_array, interpret_jaxpr(jaxpr, inputs, [], evaluate_eqn, inlined_calls)))


def _evaluate_eqn(
    eqn: JaxprEqn, inputs: list[_Operand], *, replacements: Replacements, scalarize: bool
) -> Sequence[_Operand]:
    name = eqn.primitive.name
    is_replaced = name in replacements and get_array_type(eqn.outvars[0]).dtype == np.float64
    function: Callable[..., Any] = (
        replacements[name] if is_replaced else get_primitive_function(eqn)
    )
    if scalarize and any(aval.shape for aval in get_array_types(eqn)) and can_scalarize(eqn):
        return apply_scalarized(eqn, function, list(map(to_scalars, inputs)))
    outputs = function(*map(to_array, inputs))
    return outputs if eqn.primitive.multiple_results else [outputs]
