"""Flattening a jaxpr, so that its piecewise operations are equations of the outermost level."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from lyapjax.compiler.control_flow import get_called_jaxpr, get_loop_body, split_loop_inputs
from lyapjax.compiler.interpreter import apply_primitive, interpret_jaxpr
from lyapjax.compiler.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    get_array_type,
    get_constants,
    get_nested_jaxprs,
    get_open_jaxpr,
)
from lyapjax.equations.discontinuities.branches import FUNCTIONS, PRIMITIVES

PIECEWISE_PRIMITIVES = frozenset(
    [*PRIMITIVES, "argmax", "argmin", "bitcast_convert_type", "eq", "round"]
)
_LIBRARY_FUNCTIONS = {**dict.fromkeys(FUNCTIONS, 2), "signbit": 1, "searchsorted": 2, "_interp": 3}
"""The functions of `jax.numpy` that are not inlined, with their operand counts."""
_MAX_UNROLLED_EQUATIONS = 4096
"""The limit for one `scan`, since the compilation time grows with the number of equations."""


def inline_calls(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Return the flattened `jaxpr`. It takes the original arguments and then the constants."""
    argument_count = len(jaxpr.in_avals)

    def evaluate_inlined(*inputs: jax.Array) -> list[jax.Array]:
        return interpret_jaxpr(
            jaxpr, inputs[argument_count:], inputs[:argument_count], _inline_eqn, {}
        )

    constants = [atom.aval for atom in get_open_jaxpr(jaxpr).constvars]
    return jax.make_jaxpr(evaluate_inlined)(*jaxpr.in_avals, *constants)


def get_library_function(eqn: JaxprEqn) -> str | None:
    """Return the name of the piecewise function of `jax.numpy` that `eqn` calls, if any."""
    if eqn.primitive.name != "jit":
        return None
    name: str = eqn.params["name"]
    if (len(eqn.invars), len(eqn.outvars)) != (_LIBRARY_FUNCTIONS.get(name), 1):
        return None
    # The user's own function may have the same name.
    source = get_open_jaxpr(eqn.params["jaxpr"]).debug_info.func_src_info or ""
    return name if "jax/_src/numpy/" in source.replace("\\", "/") else None


def is_integer_cast(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive.name == "convert_element_type"
        and jnp.issubdtype(get_array_type(eqn.invars[0]).dtype, jnp.floating)
        and jnp.issubdtype(get_array_type(eqn.outvars[0]).dtype, jnp.integer)
    )


def has_piecewise_operation(jaxpr: ClosedJaxpr) -> bool:
    """Return whether `jaxpr` has an operation with several branches, at any depth."""
    return any(map(_is_piecewise, get_open_jaxpr(jaxpr).eqns))


def _is_piecewise(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in PIECEWISE_PRIMITIVES:
        return any(jnp.issubdtype(get_array_type(atom).dtype, jnp.floating) for atom in eqn.invars)
    if is_integer_cast(eqn) or get_library_function(eqn):
        return True
    return any(map(has_piecewise_operation, get_nested_jaxprs(eqn)))


def _inline_eqn(eqn: JaxprEqn, inputs: list[jax.Array]) -> Sequence[jax.Array]:
    name = eqn.primitive.name
    if name == "jit" and not get_library_function(eqn):
        return _inline_jaxpr(eqn.params["jaxpr"], inputs)
    if name != "jit" and _is_piecewise(eqn):
        if called := get_called_jaxpr(eqn):
            return _inline_jaxpr(called, inputs)
        if name == "cond":
            return list(_select_branch(eqn, inputs[0], inputs[1:]))
        if name == "scan" and 0 < _count_equations(eqn) <= _MAX_UNROLLED_EQUATIONS:
            return _unroll_scan(eqn, inputs)
    return apply_primitive(eqn, inputs)


def _count_equations(eqn: JaxprEqn) -> int:
    """Return the number of equations to which `eqn` expands."""
    bodies = [get_open_jaxpr(body).eqns for body in get_nested_jaxprs(eqn)]
    if not bodies:
        return 1
    return int(
        eqn.params.get("length", 1)
        * sum(_count_equations(inner) for body in bodies for inner in body)
    )


def _inline_jaxpr(jaxpr: ClosedJaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    return interpret_jaxpr(jaxpr, get_constants(jaxpr), inputs, _inline_eqn, {})


def _select_branch(
    eqn: JaxprEqn, index: jax.Array, operands: Sequence[jax.Array]
) -> Iterator[jax.Array]:
    """Evaluate every branch of a `cond`. No derivative, NaN included, passes an inactive one."""
    results = [
        _inline_jaxpr(
            branch, [jnp.where(index == i, x, jax.lax.stop_gradient(x)) for x in operands]
        )
        for i, branch in enumerate(eqn.params["branches"])
    ]
    return (jax.lax.select_n(index, *cases) for cases in zip(*results, strict=True))


def _unroll_scan(eqn: JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    constants, carry, stacked = split_loop_inputs(eqn, inputs)
    rows = {}
    for i in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
        outputs = _inline_jaxpr(get_loop_body(eqn), [*constants, *carry, *(x[i] for x in stacked)])
        carry, rows[i] = outputs[: len(carry)], outputs[len(carry) :]
    columns = zip(*(rows[i] for i in sorted(rows)), strict=True)
    return [*carry, *map(jnp.stack, columns)]
