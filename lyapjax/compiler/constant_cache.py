"""Tracing with the current values of the NumPy arrays that a function closes over.

JAX caches its conversion of a NumPy array by the array's identity, for as long as any jaxpr holds
that conversion. After a float32 `jax.jit` has used an array, every trace therefore gets a float32
copy of the values that the array had then. JAX has no function that clears this cache, but it
removes an entry in the callback of a weak reference to the conversion, and that can be called.
"""

import functools
import weakref
from collections.abc import Callable, Iterator

import jax
import numpy as np

from lyapjax.compiler.jaxprs import (
    ClosedJaxpr,
    Jaxpr,
    Literal,
    get_constants,
    get_nested_jaxprs,
    get_open_jaxpr,
)

_JIT_CACHE_KEY = jax.make_user_context(default_value=0)
_jit_cache_generation = 0
"""Incremented when the cached trace of a nested `jax.jit` may hold an outdated conversion."""


def trace_with_current_arrays(
    function: Callable[..., jax.Array], *arguments: object
) -> ClosedJaxpr:
    """Return `jax.make_jaxpr(function)(*arguments)`, without outdated constants."""
    global _jit_cache_generation

    def trace_function() -> ClosedJaxpr:
        with _JIT_CACHE_KEY(_jit_cache_generation):
            # The lambda is a new object, so `make_jaxpr` cannot return a cached trace.
            return jax.make_jaxpr(lambda *values: function(*values))(*arguments)

    jaxpr = trace_function()
    evicted = [constant for constant in iterate_constants(jaxpr) if _evict_if_outdated(constant)]
    if not evicted:
        return jaxpr
    if not set(map(id, evicted)) <= set(map(id, jaxpr.consts)):
        _jit_cache_generation += 1
    return trace_function()


def iterate_constants(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[object]:
    """Yield the constants and the literals of `jaxpr` and of every jaxpr nested in it."""
    yield from get_constants(jaxpr)
    jaxpr = get_open_jaxpr(jaxpr)
    atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
    yield from (atom.val for atom in atoms if isinstance(atom, Literal))
    for eqn in jaxpr.eqns:
        for nested in get_nested_jaxprs(eqn):
            yield from iterate_constants(nested)


def _evict_if_outdated(constant: object) -> bool:
    """Remove `constant` from JAX's cache if it may be outdated, and return whether it was."""
    if not isinstance(constant, np.ndarray) or not weakref.getweakrefcount(constant):
        return False
    # An array that needs no cast is converted to a view, which always has the current values.
    is_view = bool(_get_cache_references(constant.base))
    if is_view and constant.dtype == jax.dtypes.canonicalize_dtype(constant.dtype):
        return False
    references = _get_cache_references(constant)
    for reference in references:
        reference.__callback__(reference)
    return bool(references)


def _get_cache_references(array: object) -> list[weakref.ref[object]]:
    callbacks = _find_eviction_callbacks()
    return [
        reference
        for reference in weakref.getweakrefs(array)
        if any(getattr(reference, "__callback__", None) is callback for callback in callbacks)
    ]


@functools.cache
def _find_eviction_callbacks() -> list[object]:
    """Return the callbacks that JAX attaches to both an array and its conversion."""
    array = np.zeros(2)
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.select(x, array, array))(np.zeros(2, bool))
    array_callbacks, conversion_callbacks = (
        [reference.__callback__ for x in owners for reference in weakref.getweakrefs(x)]
        for owners in ([array], jaxpr.consts)
    )
    return [
        callback for callback in array_callbacks if callback and callback in conversion_callbacks
    ]
