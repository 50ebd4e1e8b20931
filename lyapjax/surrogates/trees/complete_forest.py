"""Sums of complete binary trees of equal depth."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Float32, Float64, Int32, Integer, Shaped

from lyapjax.core.pytree import pytree, static
from lyapjax.core.typing import AnyArray
from lyapjax.surrogates.trees.arrays import (
    gather,
    pad_to_length,
    round_up_to_power_of_two,
    to_sort_keys,
)
from lyapjax.surrogates.trees.forest import Forest

MAX_DEPTH = 12
_MAX_SELECT_DEPTH = 6
"""Up to this depth, vectorized comparisons at all nodes are faster than a gather at each level."""
_MIN_TREE_CAPACITY = 128


@pytree
class CompleteForest(Forest):
    """A forest whose every output is `offset + scale * (the sum of its trees)`.

    Node i has the children 2i + 1 and 2i + 2. A node that does not split has an infinite threshold.
    """

    feature: Int32[np.ndarray, "k trees leaves-1"]
    threshold: Float32[np.ndarray, "k trees leaves-1"]
    value: Float32[np.ndarray, "k trees leaves"]
    offset: Float64[np.ndarray, " k"]
    scale: Float64[np.ndarray, " k"]
    tree_count: Int32[np.ndarray, ""]
    """The number of trees for each output. The rest of the `trees` axis is padding."""
    feature_count: int = static()

    @classmethod
    def from_arrays(
        cls,
        feature_count: int,
        *,
        feature: np.ndarray,
        threshold: np.ndarray,
        value: np.ndarray,
        offset: np.ndarray,
        scale: np.ndarray,
    ) -> Self:
        """Build a forest from unpadded arrays, such as those of `to_arrays`."""
        tree_count = value.shape[1]
        capacity = round_up_to_power_of_two(tree_count, minimum=_MIN_TREE_CAPACITY)
        return cls(
            feature=pad_to_length(feature, capacity, axis=1),
            # Adding zero replaces -0.0, whose sort key is below that of 0.0.
            threshold=pad_to_length(threshold + 0, capacity, np.inf, axis=1),
            value=pad_to_length(value, capacity, axis=1),
            offset=offset,
            scale=scale,
            tree_count=np.array(tree_count, np.int32),
            feature_count=feature_count,
        )

    @property
    def output_count(self) -> int:
        return len(self.offset)

    @property
    def node_count(self) -> int:
        split_count = int(np.isfinite(self.threshold).sum())
        return self.output_count * int(self.tree_count) + 2 * split_count

    @property
    def max_comparison_count(self) -> int:
        # Node i makes comparison number floor(log2(i + 1)) + 1 on a path from the root.
        _, levels = np.frexp(np.arange(1, self.value.shape[-1]))
        return int((np.isfinite(self.threshold) * levels).max(axis=-1).sum())

    def to_arrays(self) -> dict[str, np.ndarray]:
        padded = {"feature": self.feature, "threshold": self.threshold, "value": self.value}
        arrays = {
            name: np.array(array[:, : int(self.tree_count)]) for name, array in padded.items()
        }
        return arrays | {"offset": np.array(self.offset), "scale": np.array(self.scale)}

    def _traverse(self, keys: Int32[Array, "m features"]) -> Float32[Array, "m k"]:
        """Return the sum of the leaf values of each output's trees."""
        columns = keys.T

        def sum_trees(trees: tuple[Array, ...]) -> Float32[Array, " m"]:
            def add_tree(index: Array, total: Array) -> Array:
                return total + evaluate_tree(columns, *(gather(array, index) for array in trees))

            zeros = jnp.zeros(len(keys), jnp.float32)
            return jax.lax.fori_loop(0, self.tree_count, add_tree, zeros)

        trees = jnp.uint32(self.feature), to_sort_keys(self.threshold), self.value
        return jax.lax.map(sum_trees, trees).T

    def _to_predictions(self, traversal: AnyArray, xp: ModuleType) -> Float[AnyArray, "m k"]:
        return self.offset + self.scale * traversal


def evaluate_tree(
    columns: Integer[Array, "features m"],
    feature: Integer[Array, " leaves-1"],
    threshold: Integer[Array, " leaves-1"],
    value: Shaped[Array, " leaves"],
) -> Shaped[Array, " m"]:
    """Return the leaf value of one complete tree for each column of `columns`."""
    split_count = len(feature)

    def select(node: int, level_count: int, get_result: Callable[[int], ArrayLike]) -> Array:
        """Descend `level_count` levels, at least 1, by evaluating every comparison."""
        column = jax.lax.dynamic_index_in_dim(columns, feature[node], keepdims=False)
        left, right = (
            select(child, level_count - 1, get_result) if level_count > 1 else get_result(child)
            for child in (2 * node + 1, 2 * node + 2)
        )
        return jnp.where(column > threshold[node], right, left)

    depth = split_count.bit_length()
    if depth <= _MAX_SELECT_DEPTH:
        return select(0, depth, lambda node: value[node - split_count])
    example_count = columns.shape[1]

    def descend(_: Array, node: Array) -> Array:
        indices = gather(feature, node) * example_count + jnp.arange(
            example_count, dtype=jnp.uint32
        )
        return 2 * node + 1 + (gather(columns.ravel(), indices) > gather(threshold, node))

    # The loop has at least two iterations. XLA would inline a single one, and would then fail to
    # vectorize the selections.
    select_depth = min(_MAX_SELECT_DEPTH, depth - 2)
    leaf = jax.lax.fori_loop(select_depth, depth, descend, select(0, select_depth, np.uint32))
    return gather(value, leaf - split_count)
