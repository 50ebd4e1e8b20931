"""Splitting scalar arithmetic that is too long for the body of one XLA reduction."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.interpreter import JIT_CALLS, Environment, apply_primitive, interpret_jaxpr
from lyapjax.compiler.jaxprs import (
    Atom,
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Var,
    get_array_type,
    get_array_types,
    get_input_variables,
    get_nested_jaxprs,
    get_open_jaxpr,
    get_variables,
)
from lyapjax.compiler.numpy_primitives import SHAPE_PRIMITIVES

_MAX_BODY_OPERATIONS = 1880
"""XLA splits a body of over 2,000 operations into functions, and calls each again for every use
of its result, at up to 200 times the cost."""
_MAX_SEGMENT_OPERATIONS = 1500
"""Lower than the limit for one body, since each value passed between segments adds operations."""

type ScalarFunction = Callable[[list[jax.Array]], list[jax.Array]]
type BodyEvaluator = Callable[[ScalarFunction, list[jax.Array], list[np.dtype]], list[jax.Array]]
"""Takes a function, its inputs and the types of its results."""


class _Segment(NamedTuple):
    eqns: list[JaxprEqn]
    """In reverse order."""
    live_outputs: list[Atom]
    """The values that are read after this segment, whichever segment defines them."""


def needs_segments(jaxpr: ClosedJaxpr) -> bool:
    return sum(map(_count_operations, jaxpr.eqns)) > _MAX_BODY_OPERATIONS


def _count_operations(eqn: JaxprEqn) -> int:
    """Return roughly how many scalar operations `eqn` becomes."""
    if nested := get_nested_jaxprs(eqn):
        return sum(_count_operations(inner) for jaxpr in nested for inner in jaxpr.eqns)
    if eqn.primitive.name in SHAPE_PRIMITIVES:
        return 0
    return max((aval.size for aval in get_array_types(eqn)), default=0)


def evaluate_in_segments(
    function: ScalarFunction, inputs: list[jax.Array], evaluate_body: BodyEvaluator
) -> list[jax.Array]:
    """Return `function(inputs)` from one call of `evaluate_body` for each run of its operations."""
    closed = _eliminate_common_subexpressions(jax.make_jaxpr(function)(inputs))
    jaxpr = get_open_jaxpr(closed)
    values: dict[Atom, jax.Array] = dict(
        zip(get_input_variables(jaxpr), [*closed.consts, *inputs], strict=True)
    )

    segments = _partition(jaxpr, _MAX_BODY_OPERATIONS)
    if len(segments) > 1:
        segments = _partition(jaxpr, _MAX_SEGMENT_OPERATIONS)
    for segment in reversed(segments):
        defined = {variable for eqn in segment.eqns for variable in eqn.outvars}
        # All final results pass through the last reduction, so that none before it is unused.
        is_last = segment is segments[0]
        outputs = [atom for atom in segment.live_outputs if is_last or atom in defined]
        read = [*(atom for eqn in segment.eqns for atom in eqn.invars), *outputs]
        operands = list(dict.fromkeys(x for x in get_variables(read) if x not in defined))
        results = evaluate_body(
            functools.partial(_evaluate_segment, segment, operands, outputs),
            [jnp.asarray(values[variable]) for variable in operands],
            [get_array_type(atom).dtype for atom in outputs],
        )
        if not is_last:
            values.update(zip(outputs, results, strict=True))
    return results


def _partition(jaxpr: Jaxpr, max_operations: int) -> list[_Segment]:
    """Return the segments of `jaxpr`, the last one first."""
    # Going backwards finds each segment's results, and drops the operations that have none.
    segments, size = [_Segment([], list(jaxpr.outvars))], 0
    live = dict.fromkeys(get_variables(jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if live.keys().isdisjoint(eqn.outvars):
            continue
        if size > max_operations:
            segments.append(_Segment([], list(live)))
            size = 0
        segments[-1].eqns.append(eqn)
        size += _count_operations(eqn)
        for variable in eqn.outvars:
            live.pop(variable, None)
        live |= dict.fromkeys(get_variables(eqn.invars))
    return segments


def _eliminate_common_subexpressions(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Return `closed` without duplicate equations, which XLA cannot merge across segments."""
    cache: dict[Hashable, list[jax.Array]] = {}

    def apply_once(eqn: JaxprEqn, arguments: list[jax.Array]) -> list[jax.Array]:
        # `cache` and the trace keep every tracer alive, so no id is reused.
        operands = tuple(
            id(x)
            if isinstance(x, jax.core.Tracer)
            else (np.asarray(x).tobytes(), get_array_type(atom))
            for x, atom in zip(arguments, eqn.invars, strict=True)
        )
        key = eqn.primitive, operands, repr(eqn.params)
        if key not in cache:
            cache[key] = apply_primitive(eqn, arguments)
        return cache[key]

    return jax.make_jaxpr(
        lambda *inputs: interpret_jaxpr(closed, closed.consts, inputs, apply_once, JIT_CALLS)
    )(*closed.in_avals)


def _evaluate_segment(
    segment: _Segment,
    operands: list[Var],
    outputs: list[Atom],
    scalars: list[jax.Array],
) -> list[jax.Array]:
    environment: Environment[jax.Array] = Environment(operands, scalars)
    environment.evaluate(reversed(segment.eqns), apply_primitive)
    return list(map(jnp.asarray, environment.read(outputs)))
