"""The jaxpr types, which are an unstable interface of JAX, and structural queries on them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

__all__ = [
    "JAX_DIRECTORY",
    "Atom",
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "Var",
    "find_used_inputs",
    "get_array_type",
    "get_array_types",
    "get_constants",
    "get_input_variables",
    "get_nested_jaxprs",
    "get_open_jaxpr",
    "get_variables",
    "iterate_eqns",
    "select_output",
]

JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
"""The prefix of the file names of JAX's own frames in the source information of a jaxpr."""

type Atom = Var | Literal


def get_open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """Return the `Jaxpr` inside a `ClosedJaxpr`. The two are distinct classes only in JAX 0.11."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def get_constants(jaxpr: Jaxpr | ClosedJaxpr) -> Sequence[jax.Array]:
    """Return the values of the `constvars`. An open jaxpr of JAX 0.11 has none."""
    return getattr(jaxpr, "consts", ())


def get_input_variables(jaxpr: Jaxpr | ClosedJaxpr) -> list[Var]:
    """Return the variables of the constants, followed by those of the arguments."""
    jaxpr = get_open_jaxpr(jaxpr)
    return [*jaxpr.constvars, *jaxpr.invars]


def get_variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def get_array_type(atom: Atom) -> ShapedArray:
    """Return `atom.aval`, whose declared type has neither a shape nor a dtype."""
    return cast(ShapedArray, atom.aval)


def get_array_types(eqn: JaxprEqn) -> list[ShapedArray]:
    """Return the types of the operands of `eqn`, followed by those of its results."""
    return [get_array_type(atom) for atom in [*eqn.invars, *eqn.outvars]]


def get_nested_jaxprs(eqn: JaxprEqn) -> list[Jaxpr | ClosedJaxpr]:
    """Return the jaxprs in the parameters of `eqn`, with their constants also in JAX 0.11."""
    values = (
        value
        for parameter in eqn.params.values()
        for value in (parameter if isinstance(parameter, tuple) else (parameter,))
    )
    return [value for value in values if isinstance(value, Jaxpr | ClosedJaxpr)]


def iterate_eqns(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr` at every depth, each before those nested in it."""
    for eqn in get_open_jaxpr(jaxpr).eqns:
        yield eqn
        for nested in jaxprs_in_params(eqn.params):
            yield from iterate_eqns(nested)


def find_used_inputs(jaxpr: Jaxpr | ClosedJaxpr) -> list[bool]:
    """Return, for each constant and then each argument, whether the results depend on it."""
    jaxpr = get_open_jaxpr(jaxpr)
    live = set(get_variables(jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if live.isdisjoint(eqn.outvars):
            continue
        operands = eqn.invars
        if eqn.primitive.name == "jit":  # A jitted field receives the time even if it ignores it.
            is_used = find_used_inputs(eqn.params["jaxpr"])
            is_operand_used = is_used[len(is_used) - len(operands) :]
            operands = list(itertools.compress(operands, is_operand_used))
        live.update(get_variables(operands))
    return [variable in live for variable in get_input_variables(jaxpr)]


def select_output(jaxpr: ClosedJaxpr, index: int) -> ClosedJaxpr:
    """Return a jaxpr with the same inputs that computes only result number `index`."""
    is_used = [position == index for position in range(len(jaxpr.out_avals))]
    pruned, _ = dce_jaxpr(get_open_jaxpr(jaxpr), is_used, instantiate=True)
    return ClosedJaxpr(pruned, jaxpr.consts)
