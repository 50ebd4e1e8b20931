"""Evaluation of scalar arithmetic with many results in a CPU's vector registers.

XLA emits a separate loop over the lanes for each result, and passes shared intermediate values
through memory. Its only operation that fills several arrays in one loop is a variadic reduction.
The arithmetic is therefore made the body of a reduction over two copies of its inputs.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from lyapjax.compiler.interpreter import evaluate_on_scalars
from lyapjax.compiler.jaxprs import find_used_inputs
from lyapjax.compiler.polynomials import LANE_REPLACEMENTS
from lyapjax.compiler.segments import ScalarFunction, evaluate_in_segments, needs_segments


def evaluate_in_registers[Result](compute: Callable[[], Result]) -> Result:
    """Return `compute()`, which must be scalarizable and return a pytree of scalars.

    Its inputs are the arrays that it closes over. The caller must use the first leaf of the
    result, because that keeps every output of the reduction live.
    """
    jaxpr, result_types = jax.make_jaxpr(compute, return_shape=True)()
    leaf_types, result_tree = jax.tree.flatten(result_types)
    if not leaf_types:
        return result_types
    arrays = list(map(jnp.asarray, jaxpr.consts))
    used_flags = find_used_inputs(jaxpr)
    inputs = [
        scalar
        for array, is_used in zip(arrays, used_flags, strict=True)
        if is_used
        for scalar in (jnp.ravel(array) if array.ndim else [array])
    ]

    def evaluate(scalars: list[jax.Array]) -> list[jax.Array]:
        remaining = iter(scalars)
        constants = [
            [next(remaining) if is_used else array.dtype.type(0) for _ in range(array.size)]
            for array, is_used in zip(arrays, used_flags, strict=True)
        ]
        return evaluate_on_scalars(jaxpr, constants, LANE_REPLACEMENTS)

    if needs_segments(jaxpr):
        results = evaluate_in_segments(evaluate, inputs, _evaluate_as_reduction)
    else:
        results = _evaluate_as_reduction(evaluate, inputs, [leaf.dtype for leaf in leaf_types])
    return jax.tree.unflatten(result_tree, results)


def _evaluate_as_reduction(
    function: ScalarFunction, inputs: list[jax.Array], result_dtypes: list[np.dtype]
) -> list[jax.Array]:
    """Return `function(inputs)`, computed in the body of one `jax.lax.reduce`."""
    operands, result_slots = _allocate_slots(inputs, result_dtypes)

    def combine(left: list[jax.Array], right: list[jax.Array]) -> list[jax.typing.ArrayLike]:
        # `is_valid` is false only in the initial value, and `is_input` is false once `function`
        # has been applied. They make the result independent of the order of the reduction, and
        # cost nothing in the usual order.
        is_right_valid = right[0]
        is_valid, is_input, *values = (
            jax.lax.select(is_right_valid, b, a) for a, b in zip(left, right, strict=True)
        )
        for slot, result in zip(result_slots, function(values[: len(inputs)]), strict=True):
            values[slot] = jax.lax.select(is_input, result, values[slot])
        return [is_valid, np.False_, *values]

    flags_and_operands: list[jax.typing.ArrayLike] = [np.True_, np.True_, *operands]
    pairs = [jnp.broadcast_to(value, (2,)) for value in flags_and_operands]
    initial_values = [pair.dtype.type(0) for pair in pairs]
    is_valid, is_input, *outputs = jax.lax.reduce(pairs, initial_values, combine, (0,))
    # If any output is unused, the XLA of JAX 0.12 visits every path through the body, and there
    # are exponentially many. All outputs therefore enter a value that is never selected.
    keep_alive = sum(_get_first_lane(x).astype(np.float32) for x in [is_input, *outputs])
    first, *others = (outputs[slot] for slot in result_slots)
    return [jax.lax.select(is_valid, first, jnp.astype(keep_alive, first.dtype)), *others]


def _allocate_slots(
    inputs: list[jax.Array], result_dtypes: list[np.dtype]
) -> tuple[list[jax.Array], list[int]]:
    """Return the operands of the reduction, and the index of the one that holds each result.

    Every operand is written back to memory, so a result reuses the slot of an input if it can.
    """
    operands = list(inputs)
    free_slots = collections.defaultdict(list)
    for slot, value in enumerate(inputs):
        free_slots[value.dtype].append(slot)
    result_slots = []
    for dtype in result_dtypes:
        if not free_slots[dtype]:
            free_slots[dtype].append(len(operands))
            operands.append(dtype.type(0))
        result_slots.append(free_slots[dtype].pop(0))
    return operands, result_slots


@custom_vmap
def _get_first_lane(value: jax.Array) -> jax.Array:
    """Return `value`, or its first member under `vmap`."""
    return value


@_get_first_lane.def_vmap
def _batch_get_first_lane(
    axis_size: int, in_batched: list[bool], values: jax.Array
) -> tuple[jax.Array, bool]:
    return _get_first_lane(values[0]), False
