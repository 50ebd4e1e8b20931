"""Utilities for code that runs on both concrete and traced values."""

import functools
from types import ModuleType
from typing import TypeGuard

import jax
import numpy as np


def is_traced(tree: object) -> bool:
    """Return whether any leaf of `tree` is a tracer of an enclosing `jit`, `vmap` or `grad`."""
    return any(map(_is_tracer_type, set(map(type, jax.tree_util.tree_leaves(tree)))))


@functools.cache  # A short analysis makes hundreds of these checks.
def _is_tracer_type(leaf_type: type) -> bool:
    return issubclass(leaf_type, jax.core.Tracer)


def is_inside_jit() -> bool:
    """Return whether operations on constants are traced, as in `jit` but not `vmap` or `grad`."""
    return is_traced(jax.lax.stop_gradient(0.0))


def get_namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` for tracers, else NumPy, which keeps float64 and never compiles."""
    return jax.numpy if is_traced(trees) else np


def attach_derivative[Tree](source: object, value: Tree) -> Tree:
    """Return `value` with the tangent of `source`, from which it must differ only by rounding."""
    return _replace_primal(source, value) if is_traced(source) else value


_replace_primal = jax.custom_jvp(lambda source, value: value)
_replace_primal.defjvp(lambda primals, tangents: (_replace_primal(*primals), tangents[0]))


def is_typed_key(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def to_numpy(value: object) -> np.ndarray:
    """Return `value` as a NumPy array, or its key data if it is a typed PRNG key."""
    return np.asarray(jax.random.key_data(value) if is_typed_key(value) else value)
