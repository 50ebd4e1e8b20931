"""Cache keys that prove that a function would trace to the same jaxpr as before.

The identity of a function is not a valid key, because a global or a closure variable that it reads
may have changed. The key therefore includes those values, and the names of the globals come from
the function's bytecode. A function that can reach a mutable object has no key, and is traced on
every call.

The bytecode inspection is justified by short runs: without the keys, a warm `spectrum` of the
Lorenz system over 100 time units takes 11% more CPU time.
"""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Hashable, Iterator

import jax
import numpy as np

from lyapjax.compiler.adapted_function import AdaptedFunction

_TRUSTED_PACKAGES = frozenset({"cmath", "jax", "jaxlib", "math", "numpy"})
_TRUSTED_BUILTINS = frozenset(
    """
    abs complex dict enumerate float int isinstance len list max min range reversed sum tuple zip
    """.split()
)
_IMPURE_NUMPY_NAMES = frozenset("fromfile genfromtxt load loadtxt memmap random".split())
"""Attributes of NumPy that read a file or the global random state."""
_MAX_DEPTH = 16
"""The nesting limit of tuples and functions in a key, which stops at a recursive function."""
_CACHE_SIZE = 1024


class UncacheableError(Exception):
    """The value depends on mutable state, so no cache key can represent it."""


def make_cache_key(value: object, depth: int = 0) -> Hashable:
    """Return a key that is equal only for values with the same behavior.

    Raises:
        UncacheableError: If `value` is mutable, or is a function that can read a mutable object.
    """
    if value is None or type(value) in (bool, int, float, complex, str):
        return repr(value)  # Unlike `==`, this distinguishes 1 from 1.0, and 0.0 from -0.0.
    if isinstance(value, types.ModuleType) and value.__name__.split(".")[0] in _TRUSTED_PACKAGES:
        return value
    if isinstance(value, AdaptedFunction):
        return value.adapter, make_cache_key(value.function, depth)
    if depth < _MAX_DEPTH and type(value) is tuple:
        return tuple(make_cache_key(item, depth + 1) for item in value)
    if depth < _MAX_DEPTH and isinstance(value, types.FunctionType) and not vars(value):
        return value.__code__, make_cache_key(_get_captured_values(value), depth + 1)
    raise UncacheableError


@functools.lru_cache(_CACHE_SIZE)
def has_only_plain_containers(tree: jax.tree_util.PyTreeDef) -> bool:
    """Return whether no node of `tree` has code of its own, which could read mutable state.

    A Flax module or a `jax.tree_util.Partial` in `params` has such code.
    """
    if (node_data := tree.node_data()) is not None:
        node_type, _ = node_data
        is_builtin = node_type in (dict, list, tuple, type(None))
        if not (is_builtin or _is_plain_named_tuple(node_type)):
            return False
    return all(map(has_only_plain_containers, tree.children()))


def _is_plain_named_tuple(node_type: type) -> bool:
    """Return whether `node_type` is a named tuple without public methods or a `__call__`."""
    if node_type.__bases__ != (tuple,) or callable(tuple.__new__(node_type)):
        return False
    public_names = {name for name in vars(node_type) if not name.startswith("_")}
    return public_names == set(getattr(node_type, "_fields", ()))


def _get_captured_values(function: types.FunctionType) -> tuple[object, ...]:
    """Return the closure variables, the globals and the defaults that `function` can read."""
    code, namespace = function.__code__, function.__globals__
    global_names = _find_global_names(code)
    if any(name not in namespace and name not in _TRUSTED_BUILTINS for name in global_names):
        raise UncacheableError
    global_values = tuple(namespace.get(name) for name in global_names)
    try:
        closure_values = tuple(cell.cell_contents for cell in function.__closure__ or ())
    except ValueError:  # The variable of a cell has not been assigned yet.
        raise UncacheableError from None
    if _has_impure_numpy_name(code) and any(x is np for x in (*closure_values, *global_values)):
        raise UncacheableError
    defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    return closure_values, global_values, defaults


@functools.lru_cache(_CACHE_SIZE)
def _has_impure_numpy_name(code: types.CodeType) -> bool:
    return any(_IMPURE_NUMPY_NAMES.intersection(each.co_names) for each in _iterate_code(code))


@functools.lru_cache(_CACHE_SIZE)
def _find_global_names(code: types.CodeType) -> tuple[str, ...]:
    """Return the globals that `code` reads. An import counts as a read of `__import__`."""
    return tuple(
        "__import__" if instruction.opname == "IMPORT_NAME" else instruction.argval
        for each in _iterate_code(code)
        for instruction in dis.get_instructions(each)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
    )


def _iterate_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and the code of every function that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_code(constant)
