"""The base class of fitted trees, and their batched evaluation."""

from __future__ import annotations

import abc
import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Float32, Float64, Int32, Shaped

from lyapjax.compiler.backend import get_backend, jit_with_wide_vectors
from lyapjax.core.cpu_count import count_usable_cpus
from lyapjax.core.typing import AnyArray, IntScalar
from lyapjax.engine.execution.threads import map_parallel
from lyapjax.surrogates.trees.arrays import to_sort_keys
from lyapjax.surrogates.trees.validation import copy_to_float32

_BLOCK_SIZE = 512
"""The number of rows that a CPU passes through all trees while they are in its cache."""
_MAX_BATCH_ROWS, _MAX_BATCH_ELEMENTS = 2**15, 2**20
"""Limits on the buffer of `predict`, whose one compiled shape serves any number of rows."""
_MIN_ROWS_PER_THREAD = 2048
_ALIGNMENT_BYTES = 64
"""XLA on a CPU reads an array with this alignment without copying it."""


class Forest(abc.ABC):
    """Fitted trees. An input goes to a node's left child if its feature is at most the threshold.

    A forest is a pytree, so it can be an argument of a function under `jit`. Its arrays are padded,
    so that forests of similar size share that function's compiled program.
    """

    feature_count: int

    @property
    @abc.abstractmethod
    def output_count(self) -> int: ...

    @property
    @abc.abstractmethod
    def node_count(self) -> int:
        """The number of nodes, including leaves."""

    @property
    @abc.abstractmethod
    def max_comparison_count(self) -> int:
        """The sum of the trees' depths, which bounds the comparisons of one prediction."""

    @abc.abstractmethod
    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return unpadded arrays for `restore_forest`. Their names are part of the file format."""

    @abc.abstractmethod
    def _traverse(self, keys: Int32[Array, "m features"]) -> Shaped[Array, "m _"]:
        """Pass each row of sort keys through the trees, for `_to_predictions`."""

    @abc.abstractmethod
    def _to_predictions(self, traversal: AnyArray, xp: ModuleType) -> Float[AnyArray, "m k"]:
        """Convert a result of `_traverse`. `xp` is `jax.numpy`, or NumPy to retain float64."""

    def __call__(self, x: Float[ArrayLike, "m features"]) -> Float32[Array, "m k"]:
        """Return float32 predictions, which are NaN for each row of `x` that is not finite."""
        x = jnp.asarray(x, jnp.float32)
        self._check_shape(x)
        return _predict_float32(self, x)

    def predict(self, x: Float[AnyArray, "m features"]) -> Float64[np.ndarray, "m k"]:
        """Return float64 predictions on all cores. `x` must be concrete and finite in float32."""
        self._check_shape(x)
        capacity = max(_BLOCK_SIZE, min(_MAX_BATCH_ELEMENTS // self.feature_count, _MAX_BATCH_ROWS))
        predictions = np.empty((len(x), self.output_count))

        def predict_batch(rows: slice) -> None:
            buffer, row_count = _allocate_aligned(capacity, self.feature_count), len(x[rows])
            copy_to_float32(x[rows], out=buffer[:row_count])
            with jax.core.eval_context():  # Keeps the result concrete inside a caller's `jit`.
                traversal = np.asarray(_traverse_in_blocks_jitted(self, buffer, row_count))
            predictions[rows] = self._to_predictions(traversal[:row_count], np)

        # Each core gets the same number of batches, and the batches have equal sizes.
        batch_count = (
            math.ceil(len(x) / (capacity * count_usable_cpus())) or 1
        ) * count_usable_cpus()
        batch_size = max(math.ceil(len(x) / batch_count), min(_MIN_ROWS_PER_THREAD, capacity))
        map_parallel(
            predict_batch, [slice(i, i + batch_size) for i in range(0, len(x), batch_size)]
        )
        return predictions

    def _check_shape(self, x: AnyArray) -> None:
        if x.ndim != 2 or x.shape[1] != self.feature_count:
            raise ValueError(f"`x` must have shape (m, {self.feature_count}), not {x.shape}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(features={self.feature_count}, outputs={self.output_count})"


def _allocate_aligned(row_count: int, column_count: int) -> Float32[np.ndarray, "rows columns"]:
    size = row_count * column_count
    buffer = np.empty(size + _ALIGNMENT_BYTES // np.dtype(np.float32).itemsize, np.float32)
    start = -buffer.ctypes.data % _ALIGNMENT_BYTES // buffer.itemsize
    return buffer[start : start + size].reshape(row_count, column_count)


def _traverse_in_blocks(
    forest: Forest, x: Float32[Array, "m features"], row_count: IntScalar
) -> Shaped[Array, "m _"]:
    """Return `forest._traverse` of `x`, computed for at least the first `row_count` rows."""
    if len(x) <= _BLOCK_SIZE or not get_backend().prefers_small_blocks:
        return forest._traverse(to_sort_keys(x))

    def traverse_block(index: Array, result: Array) -> Array:
        # If the last block extends beyond `x`, both slicing operations clamp its start equally.
        start = index * _BLOCK_SIZE
        keys = to_sort_keys(jax.lax.dynamic_slice_in_dim(x, start, _BLOCK_SIZE))
        return jax.lax.dynamic_update_slice_in_dim(result, forest._traverse(keys), start, 0)

    zeros = jnp.zeros_like(jax.eval_shape(lambda: forest._traverse(to_sort_keys(x))))
    return jax.lax.fori_loop(0, (row_count + _BLOCK_SIZE - 1) // _BLOCK_SIZE, traverse_block, zeros)


_traverse_in_blocks_jitted = jit_with_wide_vectors(_traverse_in_blocks)


@jax.jit
def _predict_float32(forest: Forest, x: Float32[Array, "m features"]) -> Float32[Array, "m k"]:
    traversal = _traverse_in_blocks(forest, x, len(x))
    predictions = forest._to_predictions(traversal, jnp).astype(jnp.float32)
    return jnp.where(jnp.isfinite(x).all(axis=1, keepdims=True), predictions, jnp.nan)
