"""Evaluation of a compiled function on any number of rows, with few compilations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lyapjax.compiler.backend import jit_with_wide_vectors
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.engine.execution.threads import map_parallel

_BATCH_SIZE = 2048
"""The maximum number of rows in one compiled call on concrete arrays."""
_PADDED_SIZES = (1, 16, 256, _BATCH_SIZE)
"""The row counts for which a function is compiled."""
_TRACED_BATCH_SIZE = 16_384
"""The same under a JAX transformation, where it bounds the memory of the hidden layers."""

_get_jitted = functools.cache(jit_with_wide_vectors)


def call_compiled[Output](function: Callable[..., Output], *arguments: object) -> Output:
    """Return `function(*arguments)`, under `jit` unless the arguments are already traced."""
    if is_traced(arguments):
        return function(*arguments)
    with jax.core.eval_context():  # Keeps the result concrete inside a caller's `jit`.
        return _get_jitted(function)(*arguments)


def apply_in_batches[Model, Output](
    function: Callable[[Model, Array], Output], model: Model, rows: AnyArray
) -> Output:
    """Return `function(model, rows)` for a `function` that treats each row independently.

    If no argument is traced, the batches run in parallel threads and the result is in NumPy.
    """
    if is_traced((model, rows)):
        return _apply_traced(functools.partial(function, model), rows)

    def apply_to_batch(start: int) -> Output:
        output = call_compiled(function, model, get_padded_batch(rows, start))
        return remove_padding(output, len(rows) - start)

    return concatenate_batches(map_parallel(apply_to_batch, get_batch_starts(rows)))


def _apply_traced[Output](function: Callable[..., Output], rows: AnyArray) -> Output:
    if len(rows) <= _TRACED_BATCH_SIZE:
        return function(rows)
    padded = jnp.pad(rows, [(0, -len(rows) % _TRACED_BATCH_SIZE)] + [(0, 0)] * (rows.ndim - 1))
    outputs = jax.lax.map(function, padded.reshape(-1, _TRACED_BATCH_SIZE, *rows.shape[1:]))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: len(rows)], outputs)


def get_batch_starts(rows: AnyArray) -> range:
    """Return the first row of each batch. An empty array has one batch, which is all padding."""
    return range(0, max(len(rows), 1), _BATCH_SIZE)


def get_padded_batch(rows: AnyArray, start: int) -> np.ndarray:
    """Return the batch that begins at row `start`, padded with zeros to one of `_PADDED_SIZES`."""
    batch = rows[start : start + _BATCH_SIZE]
    padded_size = next(size for size in _PADDED_SIZES if size >= min(len(rows), _BATCH_SIZE))
    padded = np.zeros((padded_size, *rows.shape[1:]), rows.dtype)
    padded[: len(batch)] = batch
    return padded


def remove_padding[Output](output: Output, row_count: int) -> Output:
    """Return the first `row_count` rows of each leaf of `output`, in NumPy."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:row_count], output)


def concatenate_batches[Output](outputs: Sequence[Output]) -> Output:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *outputs)
