"""The calls and loops of a jaxpr, and the collection of intermediate values from inside loops."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from lyapjax.compiler.jaxprs import (
    Atom,
    ClosedJaxpr,
    JaxprEqn,
    Var,
    get_array_type,
    get_nested_jaxprs,
    get_open_jaxpr,
)

LOOP_PRIMITIVES = frozenset({"scan", "while"})
_CALL_PRIMITIVES = frozenset(
    "checkpoint closed_call custom_jvp_call custom_vjp_call eval_jaxpr jit remat2".split()
)
_WHILE_ROW_COUNT = 16
"""The number of rows in which the values of a `while` loop are collected."""

type BodyFunction = Callable[[list[jax.Array]], tuple[list[jax.Array], list[jax.Array]]]
"""Maps the arguments of a loop's body to its results, and to floating-point values to collect."""


class LoopInputs[T](NamedTuple):
    """The arguments of a loop's body, in their order."""

    constants: list[T]
    carry: list[T]
    stacked: list[T]
    """Each iteration of a `scan` gets one row of these."""


class _WhileState(NamedTuple):
    row: jax.Array | int
    """The row of each table that the next iteration writes."""
    carry: list[jax.Array]
    tables: list[jax.Array]


def get_called_jaxpr(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Return the jaxpr to which `eqn` passes its operands, or None if `eqn` is not a call."""
    if eqn.primitive.name not in _CALL_PRIMITIVES:
        return None
    jaxpr = get_nested_jaxprs(eqn)[0]
    return jaxpr if len(get_open_jaxpr(jaxpr).invars) == len(eqn.invars) else None


def get_loop_body(eqn: JaxprEqn) -> ClosedJaxpr:
    return eqn.params["body_jaxpr" if eqn.primitive.name == "while" else "jaxpr"]


def split_loop_inputs[T](eqn: JaxprEqn, inputs: Sequence[T]) -> LoopInputs[T]:
    """Return those of the `inputs` of a `scan` or a `while` that its body takes."""
    if eqn.primitive.name == "while":
        start = eqn.params["cond_nconsts"]
        carry_start = start + eqn.params["body_nconsts"]
        return LoopInputs(list(inputs[start:carry_start]), list(inputs[carry_start:]), [])

    # The parameters that give these counts differ between versions of JAX.
    def count_unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(get_array_type(a).ndim == get_array_type(b).ndim for a, b in pairs)

    body = get_open_jaxpr(get_loop_body(eqn))
    carry_end = count_unstacked(eqn.invars, body.invars)
    carry_start = carry_end - count_unstacked(eqn.outvars, body.outvars)
    parts = inputs[:carry_start], inputs[carry_start:carry_end], inputs[carry_end:]
    return LoopInputs(*map(list, parts))


def propagate_flags(eqn: JaxprEqn, flags: Sequence[bool]) -> list[bool]:
    """Return which arguments of a loop's body depend on a flagged input in some iteration."""
    body = get_open_jaxpr(get_loop_body(eqn))
    constants, carry, stacked = split_loop_inputs(eqn, flags)
    flagged: set[Var] = set()

    def is_flagged(atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in flagged

    while True:
        arguments = [*constants, *carry, *stacked]
        flagged.update(itertools.compress(body.invars, arguments))
        for inner in body.eqns:
            flagged.update(inner.outvars if any(map(is_flagged, inner.invars)) else ())
        updated = list(map(operator.or_, carry, map(is_flagged, body.outvars)))
        if updated == carry:
            return arguments
        carry = updated


def collect_from_loop(
    eqn: JaxprEqn, inputs: Sequence[jax.Array], run_body: BodyFunction
) -> list[jax.Array]:
    """Run a loop with `run_body`, and return the collected values with a row for each iteration.

    A `while` has no static length. Its iterations share `_WHILE_ROW_COUNT` rows in rotation, each
    of which keeps the elements nearest to zero. Unused rows are NaN.
    """
    constants, initial_carry, stacked = split_loop_inputs(eqn, inputs)

    def run_iteration(
        carry: list[jax.Array], rows: list[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        results, collected = run_body([*constants, *carry, *rows])
        return results[: len(carry)], collected

    if eqn.primitive.name == "scan":
        length, reverse = eqn.params["length"], eqn.params["reverse"]
        return jax.lax.scan(run_iteration, initial_carry, stacked, length, reverse)[1]

    def has_next_iteration(state: _WhileState) -> jax.Array:
        condition = jaxpr_as_fun(eqn.params["cond_jaxpr"])
        return jnp.any(condition(*inputs[: eqn.params["cond_nconsts"]], *state.carry)[0])

    def advance(state: _WhileState) -> _WhileState:
        row = state.row
        carry, collected = run_iteration(state.carry, [])
        tables = [
            table.at[row].set(jnp.where(jnp.abs(table[row]) < jnp.abs(new), table[row], new))
            for table, new in zip(state.tables, collected, strict=True)
        ]
        return _WhileState((row + 1) % _WHILE_ROW_COUNT, carry, tables)

    _, types = jax.eval_shape(run_iteration, initial_carry, [])
    tables = [jnp.full((_WHILE_ROW_COUNT, *each.shape), np.nan, each.dtype) for each in types]
    return jax.lax.while_loop(
        has_next_iteration, advance, _WhileState(0, initial_carry, tables)
    ).tables
