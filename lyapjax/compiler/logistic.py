"""Logistic functions that are written with `exp`, as 1 / (1 + exp(u)) or exp(u) / (1 + exp(u)).

Far from a steep switch `exp` overflows, and their derivatives become inf × 0.
"""

import collections
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.interpreter import JIT_CALLS, apply_primitive, interpret_jaxpr
from lyapjax.compiler.jaxprs import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Var,
    get_array_type,
    get_input_variables,
    get_nested_jaxprs,
    get_open_jaxpr,
    get_variables,
)
from lyapjax.compiler.program import Program

_MAX_EXPONENT_FRACTION = 0.45
"""The cap on u, as a fraction of log(largest float). A quotient's JVP squares its denominator."""


def find_logistic_exponentials(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[Var]:
    """Yield the result of each `exp` that is used only in logistic functions."""
    jaxpr = get_open_jaxpr(jaxpr)
    users: dict[Var, list[JaxprEqn]] = collections.defaultdict(list)
    for eqn in jaxpr.eqns:
        for variable in get_variables(eqn.invars):
            users[variable].append(eqn)
    outputs = set(get_variables(jaxpr.outvars))

    def is_denominator(eqn: JaxprEqn) -> bool:
        result = eqn.outvars[0]
        is_sum = eqn.primitive.name == "add" and result not in outputs
        return is_sum and all(_divides_by(user, result) for user in users[result])

    def is_logistic(exponential: Var) -> bool:
        sums = [eqn.outvars[0] for eqn in users[exponential] if is_denominator(eqn)]
        return len(sums) == 1 and all(
            eqn.outvars[0] is sums[0] or _divides_by(eqn, sums[0]) for eqn in users[exponential]
        )

    def has_other_exponential(exponential: Var) -> bool:
        """Detect a quotient such as exp(u) / (exp(u) + exp(v)), which a cap would change."""
        neighbors = [*users[exponential]]
        neighbors += [user for eqn in users[exponential] for user in users[eqn.outvars[0]]]
        operands = {atom for eqn in neighbors for atom in get_variables(eqn.invars)}
        return len(operands & exponentials) > 1

    exponentials = {eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "exp"}
    for result in exponentials - outputs:
        is_real = jnp.issubdtype(get_array_type(result).dtype, jnp.floating)
        if is_real and is_logistic(result) and not has_other_exponential(result):
            yield result
    for eqn in jaxpr.eqns:
        for nested in get_nested_jaxprs(eqn):
            yield from find_logistic_exponentials(nested)


def _divides_by(eqn: JaxprEqn, denominator: Var) -> bool:
    if eqn.primitive.name == "integer_pow":
        return eqn.params["y"] == -1 and eqn.invars[0] is denominator
    return eqn.primitive.name == "div" and eqn.invars[1] is denominator


@functools.lru_cache(maxsize=256)
def cap_logistic_exponents(program: Program) -> ClosedJaxpr | None:
    """Return a jaxpr for `program` in which no logistic function overflows, or None if it has none.

    Its arguments are the constants of `program` and then its arguments.
    """
    capped = set(find_logistic_exponentials(program.jaxpr))
    if not capped:
        return None

    def apply_capped(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        if eqn.outvars and eqn.outvars[0] in capped:
            dtype = get_array_type(eqn.outvars[0]).dtype
            limit = _MAX_EXPONENT_FRACTION * np.log(jnp.finfo(dtype).max)
            inputs = [jnp.minimum(inputs[0], float(limit))]
        return apply_primitive(eqn, inputs)

    constant_count = len(program.jaxpr.consts)

    def evaluate(*inputs: jax.Array) -> list[jax.Array]:
        constants, arguments = inputs[:constant_count], inputs[constant_count:]
        return interpret_jaxpr(program.jaxpr, constants, arguments, apply_capped, JIT_CALLS)

    return jax.make_jaxpr(evaluate)(*map(get_array_type, get_input_variables(program.jaxpr)))
