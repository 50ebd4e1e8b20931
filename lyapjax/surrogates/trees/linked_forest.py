"""Trees of any shape, in which each node stores the index of its left child."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Float64, Int, Int32, UInt

from lyapjax.core.pytree import pytree, static
from lyapjax.core.typing import AnyArray
from lyapjax.surrogates.trees.arrays import (
    gather,
    pad_to_length,
    round_up_to_power_of_two,
    to_sort_keys,
)
from lyapjax.surrogates.trees.forest import Forest

_MIN_CAPACITY_PER_TREE = 256
"""In nodes. All trees of up to 128 leaves then share one compiled program."""


class NodeArrays(NamedTuple):
    """The nodes of one or more trees. A child has a higher index than its parent."""

    left: Int[np.ndarray, " nodes"]
    """The index of the left child, which the right child follows. A leaf has its own index."""
    feature: Int[np.ndarray, " nodes"]
    threshold: Float32[np.ndarray, " nodes"]
    value: Float64[np.ndarray, "nodes tree_outputs"]


@pytree
class LinkedForest(Forest):
    """A forest whose prediction is the concatenation of its trees' outputs."""

    left: Int32[np.ndarray, " capacity"]
    feature: Int32[np.ndarray, " capacity"]
    threshold: Float32[np.ndarray, " capacity"]
    """Infinite at a leaf, which is therefore a fixed point of the traversal."""
    value: Float64[np.ndarray, "capacity tree_outputs"]
    roots: Int32[np.ndarray, " trees"]
    depths: Int32[np.ndarray, " trees"]
    feature_count: int = static()

    @classmethod
    def from_trees(cls, trees: Sequence[NodeArrays], feature_count: int) -> Self:
        """Concatenate `trees`, each of which numbers its nodes from zero."""
        offsets = np.cumsum([0, *(len(tree.left) for tree in trees[:-1])])
        renumbered = [
            tree._replace(left=tree.left + offset)
            for tree, offset in zip(trees, offsets, strict=True)
        ]
        nodes = NodeArrays(*map(np.concatenate, zip(*renumbered, strict=True)))
        left, node_count = nodes.left, len(nodes.left)
        is_leaf = left == np.arange(node_count)
        roots = np.setdiff1d(np.arange(node_count), [left[~is_leaf], left[~is_leaf] + 1])
        min_capacity = _MIN_CAPACITY_PER_TREE * round_up_to_power_of_two(len(roots))
        capacity = round_up_to_power_of_two(node_count, minimum=min_capacity)
        # Adding zero replaces -0.0, whose sort key is below that of 0.0.
        threshold = np.where(is_leaf, np.inf, nodes.threshold + 0)
        return cls(
            left=np.append(left, np.arange(node_count, capacity)).astype(np.int32),
            feature=pad_to_length(np.where(is_leaf, 0, nodes.feature).astype(np.int32), capacity),
            threshold=pad_to_length(threshold, capacity, np.inf),
            value=pad_to_length(nodes.value, capacity),
            roots=roots.astype(np.int32),
            depths=np.array([_compute_depth(left, root) for root in roots], np.int32),
            feature_count=feature_count,
        )

    @property
    def output_count(self) -> int:
        return len(self.roots) * self.value.shape[1]

    @property
    def node_count(self) -> int:
        split_count = np.count_nonzero(np.asarray(self.left) != np.arange(len(self.left)))
        return len(self.roots) + 2 * int(split_count)

    @property
    def max_comparison_count(self) -> int:
        return int(np.sum(self.depths))

    def to_arrays(self) -> dict[str, np.ndarray]:
        padded = {
            "left": self.left,
            "feature": self.feature,
            "threshold": self.threshold,
            "value": self.value,
        }
        return {name: np.array(array[: self.node_count]) for name, array in padded.items()}

    def _traverse(self, keys: Int32[Array, "m features"]) -> UInt[Array, "m trees"]:
        """Return the index of the leaf that each row reaches in each tree."""
        # XLA omits the bounds check if the index type is too narrow to exceed the array's length.
        index_dtype = np.min_scalar_type(len(self.left) - 1)
        left, feature = jnp.asarray(self.left, index_dtype), jnp.uint32(self.feature)
        threshold, flat_keys = to_sort_keys(jnp.asarray(self.threshold)), keys.ravel()
        row_starts = jnp.arange(len(keys), dtype=jnp.uint32) * self.feature_count

        def descend(_: Array, node: Array) -> Array:
            key = gather(flat_keys, row_starts + gather(feature, node))
            goes_right = key > gather(threshold, node)
            return gather(left, node) + goes_right.astype(index_dtype)

        def find_leaves(tree: tuple[Array, Array]) -> Array:
            root, depth = tree
            return jax.lax.fori_loop(0, depth, descend, jnp.full(len(keys), root, index_dtype))

        return jax.lax.map(find_leaves, (self.roots, self.depths)).T

    def _to_predictions(self, traversal: AnyArray, xp: ModuleType) -> Float[AnyArray, "m k"]:
        values = xp.take(self.value, traversal, axis=0, mode="clip")
        return values.reshape(len(traversal), self.output_count)


def _compute_depth(left: Int[np.ndarray, " nodes"], root: int) -> int:
    depth, level = 0, np.array([root])
    while len(left_children := left[level][left[level] != level]):
        depth, level = depth + 1, np.concatenate([left_children, left_children + 1])
    return depth
