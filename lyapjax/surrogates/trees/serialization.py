"""Reconstruction of a forest from untrusted arrays, such as those of a damaged file."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lyapjax.surrogates.trees.complete_forest import MAX_DEPTH, CompleteForest
from lyapjax.surrogates.trees.forest import Forest
from lyapjax.surrogates.trees.linked_forest import LinkedForest, NodeArrays

_LINKED_DTYPES = {"left": "int32", "feature": "int32", "threshold": "float32", "value": "float64"}
_COMPLETE_DTYPES = {
    "feature": "int32",
    "threshold": "float32",
    "value": "float32",
    "offset": "float64",
    "scale": "float64",
}


def restore_forest(
    arrays: Mapping[str, np.ndarray], feature_count: int, output_count: int
) -> Forest:
    """Invert `Forest.to_arrays`, or raise `ValueError`. The keys determine the type of forest."""
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    is_linked = "left" in arrays
    dtypes = _LINKED_DTYPES if is_linked else _COMPLETE_DTYPES
    _require(arrays.keys() == dtypes.keys(), f"the keys must be {list(dtypes)}, not {list(arrays)}")
    for name, dtype in dtypes.items():
        _require(arrays[name].dtype == dtype, f"`{name}` must be {dtype}, not {arrays[name].dtype}")
    is_in_range = (arrays["feature"] >= 0) & (arrays["feature"] < feature_count)
    _require(np.all(is_in_range), f"`feature` must be from 0 to {feature_count - 1}")
    _require(not np.isnan(arrays["threshold"]).any(), "`threshold` contains NaN")
    _require(np.isfinite(arrays["value"]).all(), "`value` is not finite")
    forest = (_restore_linked if is_linked else _restore_complete)(arrays, feature_count)
    _require(
        forest.output_count == output_count,
        f"they have {forest.output_count} outputs, not {output_count}",
    )
    return forest


def _restore_linked(arrays: Mapping[str, np.ndarray], feature_count: int) -> Forest:
    nodes = NodeArrays(**arrays)
    _require(nodes.value.ndim == 2 and nodes.value.size, "`value` must have a row for each node")
    node_count = len(nodes.value)
    for name in "left", "feature", "threshold":
        _require_shape(arrays, name, (node_count,))
    indices = np.arange(node_count)
    left_children = nodes.left[nodes.left != indices]
    _require(np.all(nodes.left >= indices), "a child comes before its parent")
    _require(np.all(left_children < node_count - 1), "a child is beyond the last node")
    _require(np.all(np.diff(np.sort(left_children)) >= 2), "a node has two parents")
    return LinkedForest.from_trees([nodes], feature_count)


def _restore_complete(arrays: Mapping[str, np.ndarray], feature_count: int) -> Forest:
    _require(arrays["value"].ndim == 3 and arrays["value"].size, "`value` must have three axes")
    output_count, tree_count, leaf_count = arrays["value"].shape
    valid_leaf_counts = 2 ** np.arange(1, MAX_DEPTH + 1)
    _require(leaf_count in valid_leaf_counts, f"a tree cannot have {leaf_count} leaves")
    for name in "feature", "threshold":
        _require_shape(arrays, name, (output_count, tree_count, leaf_count - 1))
    for name in "offset", "scale":
        _require_shape(arrays, name, (output_count,))
        _require(np.isfinite(arrays[name]).all(), f"`{name}` is not finite")
    return CompleteForest.from_arrays(feature_count, **arrays)


def _require_shape(arrays: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...]) -> None:
    actual_shape = arrays[name].shape
    _require(actual_shape == shape, f"`{name}` must have shape {shape}, not {actual_shape}")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(f"These arrays are not valid trees: {problem}.")
