"""Rewriting of operations on small arrays as operations on their scalar elements.

A small system that is written with `jnp.roll` or `@` creates many tiny arrays, which XLA can
neither keep in registers nor vectorize across an ensemble. It can do both for scalar arithmetic.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.jaxprs import JaxprEqn, get_array_type, get_array_types
from lyapjax.compiler.numpy_primitives import SHAPE_PRIMITIVES, has_dot_algorithm

ELEMENTWISE_PRIMITIVES = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow real rem round rsqrt select_n
    sign sin sinh sqrt square stop_gradient sub tan tanh xor
    """.split()
)
SCATTER_PRIMITIVES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "scatter": lambda element, update: update,
    "scatter-add": jnp.add,
}
"""The primitives of `.at[i].set` and `.at[i].add`, with their effect on one element."""
_MAX_ELEMENT_COUNT = 36
"""The largest array that is scalarized: a 6 × 6 matrix."""
_HALF_PRECISION_DTYPES = np.dtype(jnp.bfloat16), np.dtype(np.float16)


class ScalarizedArray(NamedTuple):
    """An array, as a list of its elements in row-major order."""

    scalars: list[jax.Array]
    shape: tuple[int, ...]


def to_scalars(value: jax.Array | ScalarizedArray) -> ScalarizedArray:
    if isinstance(value, ScalarizedArray):
        return value
    shape = np.shape(value)
    return ScalarizedArray(list(jnp.ravel(value)) if shape else [value], shape)


def to_array(value: jax.Array | ScalarizedArray) -> jax.Array:
    if not isinstance(value, ScalarizedArray):
        return value
    return jnp.stack(value.scalars).reshape(value.shape) if value.shape else value.scalars[0]


def can_scalarize(eqn: JaxprEqn) -> bool:
    """Return whether `apply_scalarized` supports `eqn`, and its arrays are small and non-empty."""
    return _has_scalar_rule(eqn) and all(
        0 < math.prod(aval.shape) <= _MAX_ELEMENT_COUNT for aval in get_array_types(eqn)
    )


def _has_scalar_rule(eqn: JaxprEqn) -> bool:
    name, avals = eqn.primitive.name, get_array_types(eqn)
    if name in ("dot_general", "reduce_sum") and avals[0].dtype in _HALF_PRECISION_DTYPES:
        return False  # XLA accumulates these in float32.
    if name == "dot_general":
        _, (batch_axes, _) = eqn.params["dimension_numbers"]
        has_one_dtype = len({aval.dtype for aval in avals}) == 1
        return not batch_axes and has_one_dtype and not has_dot_algorithm(eqn)
    if name in SCATTER_PRIMITIVES:
        operand, indices, *_ = avals
        is_one_window = operand.ndim == 1 and indices.shape == (1,)
        has_default_mode = eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        # `.at[i].apply(f)` is also a `scatter`, which holds `f` in `update_jaxpr`.
        has_function = name == "scatter" and eqn.params["update_jaxpr"] is not None
        return is_one_window and has_default_mode and not has_function
    return name in ELEMENTWISE_PRIMITIVES or name in SHAPE_PRIMITIVES or name == "reduce_sum"


def apply_scalarized(
    eqn: JaxprEqn, scalar_function: Callable[..., jax.Array], inputs: Sequence[ScalarizedArray]
) -> list[ScalarizedArray]:
    """Return the outputs of `eqn`. An elementwise one applies `scalar_function`."""
    name = eqn.primitive.name
    # NumPy broadcasts and rearranges arrays of indices into `scalars`, which traces nothing.
    scalars = [scalar for operand in inputs for scalar in operand.scalars]
    indices = _enumerate_elements(inputs)
    if name in SHAPE_PRIMITIVES:
        rearranged = SHAPE_PRIMITIVES[name](*indices, **eqn.params)
        outputs = rearranged if eqn.primitive.multiple_results else [rearranged]
        return [
            ScalarizedArray([scalars[i] for i in np.ravel(output)], np.shape(output))
            for output in outputs
        ]

    shape = get_array_type(eqn.outvars[0]).shape
    if name == "reduce_sum":
        rows = _flatten_reduced_axes(indices[0], eqn.params["axes"])
        results = [_sum_in_order(scalars[i] for i in row) for row in rows]
    elif name == "dot_general":
        contracted_axes, _ = eqn.params["dimension_numbers"]
        rows, columns = map(_flatten_reduced_axes, indices, contracted_axes)
        pairs = (zip(row, column, strict=True) for row in rows for column in columns)
        results = [
            _sum_in_order(jnp.multiply(scalars[i], scalars[j]) for i, j in terms) for terms in pairs
        ]
    elif name in SCATTER_PRIMITIVES:
        operand, start, updates = inputs
        results = _scatter_window(name, operand.scalars, start.scalars[0], updates.scalars)
    else:
        elements = zip(*(np.broadcast_to(index, shape).ravel() for index in indices), strict=True)
        results = [scalar_function(*(scalars[i] for i in element)) for element in elements]
    return [ScalarizedArray(results, shape)]


def _enumerate_elements(arrays: Sequence[ScalarizedArray]) -> list[np.ndarray]:
    """Return, in the shape of each array, the indices of its elements in their concatenation."""
    indices, start = [], 0
    for array in arrays:
        end = start + len(array.scalars)
        indices.append(np.arange(start, end).reshape(array.shape))
        start = end
    return indices


def _flatten_reduced_axes(indices: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Return a matrix with a row of terms for each element of a reduction over `axes`."""
    term_count = math.prod(indices.shape[axis] for axis in axes)
    return np.moveaxis(indices, axes, range(-len(axes), 0)).reshape(-1, term_count)


def _sum_in_order(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)


def _scatter_window(
    primitive_name: str, elements: list[jax.Array], start: jax.Array, updates: list[jax.Array]
) -> list[jax.Array]:
    """Return `elements` with `updates` applied from index `start` on.

    A window that is partly out of range is dropped entirely. If `start` is a constant, XLA folds
    the selections.
    """
    combine = SCATTER_PRIMITIVES[primitive_name]
    valid_starts = range(len(elements) - len(updates) + 1)
    for offset, update in enumerate(updates):
        elements = [
            jnp.where(start == i - offset, combine(element, update), element)
            if i - offset in valid_starts
            else element
            for i, element in enumerate(elements)
        ]
    return elements
