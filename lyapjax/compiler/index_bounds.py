"""Detection of constant out-of-range indices, which JAX clamps or drops without an error."""

import dis
import math
import os
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

import jax
import numpy as np

from lyapjax.compiler.control_flow import (
    LOOP_PRIMITIVES,
    get_called_jaxpr,
    get_loop_body,
    split_loop_inputs,
)
from lyapjax.compiler.interpreter import interpret_jaxpr
from lyapjax.compiler.jaxprs import (
    JAX_DIRECTORY,
    Atom,
    ClosedJaxpr,
    JaxprEqn,
    get_array_type,
    get_array_types,
    get_constants,
    get_nested_jaxprs,
    get_open_jaxpr,
)
from lyapjax.compiler.numpy_primitives import (
    ARITHMETIC,
    SHAPE_PRIMITIVES,
    Implementation,
    has_numpy_semantics,
)

_READ_PRIMITIVES = frozenset({"dynamic_slice", "gather"})
INDEXING_PRIMITIVES = _READ_PRIMITIVES.union(
    "dynamic_update_slice scatter scatter-add scatter-sub scatter-mul".split(),
    ["scatter-min", "scatter-max"],
)
_INDEXING_MODULES = frozenset({"array_methods.py", "core.py", "indexing.py", "slicing.py"})
"""The modules of JAX that define `x[i]`, `x.at[i]`, `take` and the slicing functions of `lax`."""
_MODE_KEYWORDS = frozenset({"mode", "fill_value"})
_MAX_INTEGER_ELEMENTS = 2**20
_MAX_FLOAT_ELEMENTS = 2**12
"""Larger constants are not folded. An index is rarely computed from floats."""


def _compute_iota(shape: tuple[int, ...], dimension: int, **_: object) -> np.ndarray:
    return np.broadcast_to(np.indices(shape, sparse=True)[dimension], shape)


_FOLDABLE: dict[str, Implementation] = ARITHMETIC | SHAPE_PRIMITIVES | {"iota": _compute_iota}

type _Value = jax.typing.ArrayLike | None
"""None if the value is unknown before the run."""


class _Access(NamedTuple):
    """Windows of `window_size` elements that begin at `starts`, along one axis of an operand."""

    starts: _Value
    window_size: int
    axis_size: int


def check_constant_indices(jaxpr: ClosedJaxpr, arguments: Sequence[_Value]) -> None:
    """Raise `ValueError` if an index that follows from constants and `arguments` is out of range.

    An access is exempt if its call passes `mode`, or if a function of JAX such as `bincount`
    makes it.
    """
    with np.errstate(all="ignore"):
        _fold_constants(jaxpr, arguments, callers=())


def _fold_constants(
    jaxpr: ClosedJaxpr, arguments: Sequence[_Value], callers: tuple[JaxprEqn, ...]
) -> list[_Value]:
    """Return the results of `jaxpr`, which is nested in `callers`, and check each access."""

    def fold_operation(eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        name, nested, stack = eqn.primitive.name, get_nested_jaxprs(eqn), (eqn, *callers)
        if called := get_called_jaxpr(eqn):
            return _fold_constants(called, inputs, stack)
        if name in INDEXING_PRIMITIVES:
            for access in _list_accesses(eqn, inputs):
                _check_access(access, stack)
        elif name == "cond":
            for index, branch in enumerate(nested):
                if inputs[0] is None or inputs[0] == index:
                    _fold_constants(branch, inputs[1:], stack)
        elif nested:
            for body in nested:
                _fold_constants(body, _get_loop_constants(eqn, body, inputs), stack)
        elif name in _FOLDABLE and all(x is not None for x in inputs) and _is_foldable(eqn):
            return _evaluate_in_numpy(eqn, inputs)
        return [None] * len(eqn.outvars)

    constants = [None if isinstance(x, jax.core.Tracer) else x for x in get_constants(jaxpr)]
    return interpret_jaxpr(jaxpr, constants, arguments, fold_operation, inlined_calls={})


def _is_foldable(eqn: JaxprEqn) -> bool:
    def is_small(aval: jax.core.ShapedArray) -> bool:
        limit = _MAX_INTEGER_ELEMENTS if aval.dtype.kind in "biu" else _MAX_FLOAT_ELEMENTS
        return math.prod(aval.shape) <= limit

    return has_numpy_semantics(eqn) and all(map(is_small, get_array_types(eqn)))


def _evaluate_in_numpy(eqn: JaxprEqn, inputs: Sequence[_Value]) -> list[_Value]:
    def cast_values(values: Sequence[_Value], atoms: Sequence[Atom]) -> list[_Value]:
        pairs = zip(values, atoms, strict=True)
        return [np.asarray(value, get_array_type(atom).dtype) for value, atom in pairs]

    result = _FOLDABLE[eqn.primitive.name](*cast_values(inputs, eqn.invars), **eqn.params)
    return cast_values(list(result) if eqn.primitive.multiple_results else [result], eqn.outvars)


def _get_loop_constants(eqn: JaxprEqn, body: ClosedJaxpr, inputs: list[_Value]) -> list[_Value]:
    """Return the arguments of `body` that are equal in every iteration, and None for the rest."""
    is_loop_body = eqn.primitive.name in LOOP_PRIMITIVES and body is get_loop_body(eqn)
    constants = split_loop_inputs(eqn, inputs).constants if is_loop_body else []
    return constants + [None] * (len(get_open_jaxpr(body).invars) - len(constants))


def _list_accesses(eqn: JaxprEqn, inputs: list[_Value]) -> list[_Access]:
    name, shape = eqn.primitive.name, get_array_type(eqn.invars[0]).shape
    if name == "dynamic_slice":
        return list(map(_Access, inputs[1:], eqn.params["slice_sizes"], shape))
    if name == "dynamic_update_slice":
        return list(map(_Access, inputs[2:], get_array_type(eqn.invars[1]).shape, shape))
    if inputs[1] is None:
        return []
    dimension_numbers = eqn.params["dimension_numbers"]
    if name == "gather":
        axes, window = dimension_numbers.start_index_map, eqn.params["slice_sizes"]
    else:
        axes = dimension_numbers.scatter_dims_to_operand_dims
        sizes = (
            get_array_type(eqn.invars[2]).shape[axis]
            for axis in dimension_numbers.update_window_dims
        )
        unit_axes = {
            *dimension_numbers.inserted_window_dims,
            *dimension_numbers.operand_batching_dims,
        }
        window = [1 if axis in unit_axes else next(sizes) for axis in range(len(shape))]
    starts = np.asarray(inputs[1])
    return [_Access(starts[..., i], window[axis], shape[axis]) for i, axis in enumerate(axes)]


def _check_access(access: _Access, stack: tuple[JaxprEqn, ...]) -> None:
    if access.starts is None:
        return
    starts = np.asarray(access.starts, np.int64)
    invalid = starts[(starts < 0) | (starts > access.axis_size - access.window_size)]
    if not invalid.size or _is_intentional(stack):
        return
    # JAX has already added `axis_size` to a negative index.
    start = int(invalid[0])
    index = start - access.axis_size if start < 0 else start + access.window_size - 1
    verb = "reads" if stack[0].primitive.name in _READ_PRIMITIVES else "writes"
    raise ValueError(
        f"The function {verb} index {index} of an axis of size {access.axis_size}. Indices start "
        "at 0; check them and the length of `x0`. If this is intended, pass `mode` explicitly, as "
        'in `x.at[i].get(mode="clip")` or `x.at[i].set(y, mode="drop")`.'
    )


def _is_intentional(stack: tuple[JaxprEqn, ...]) -> bool:
    """Return whether the call that created `stack[0]` selected its out-of-range behavior.

    The primitive is the same for `mode="drop"` and for the default, so this reads the traceback.
    """
    jax_frames: list[CodeType] = []
    for code, offset in _iterate_frames(stack):
        if code.co_filename.startswith(JAX_DIRECTORY):
            jax_frames.append(code)
            continue
        if jax_frames and os.path.basename(jax_frames[-1].co_filename) not in _INDEXING_MODULES:
            return True
        if _MODE_KEYWORDS.intersection(_get_call_keywords(code, offset)):
            return True
        break
    # CLIP is not a default, but `vmap` uses it to batch a dynamic slice.
    is_clipped = stack[0].params.get("mode") == jax.lax.GatherScatterMode.CLIP
    return is_clipped and not any(code.co_name.startswith("dynamic_") for code in jax_frames)


def _iterate_frames(stack: tuple[JaxprEqn, ...]) -> Iterator[tuple[CodeType, int]]:
    """Yield the code and the bytecode offset of each frame, from the innermost outwards."""
    for eqn in stack:
        if eqn.source_info.traceback is not None:
            yield from zip(*eqn.source_info.traceback.raw_frames(), strict=True)


def _get_call_keywords(code: CodeType, offset: int) -> tuple[str, ...]:
    """Return the names of the keyword arguments of the call at the bytecode `offset`."""
    *_, previous, call = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if call.opname == "CALL_FUNCTION_EX":  # The names in `**options` are unknown.
        return tuple(_MODE_KEYWORDS) if previous.opname == "DICT_MERGE" else ()
    has_keywords = call.opname == "CALL_KW" or previous.opname == "KW_NAMES"  # Python 3.12
    return tuple(previous.argval) if has_keywords else ()
