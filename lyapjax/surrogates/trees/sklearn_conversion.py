"""Conversion of scikit-learn's fitted trees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.optional_dependencies import import_optional
from lyapjax.surrogates.trees.arrays import round_down_to_float32
from lyapjax.surrogates.trees.linked_forest import LinkedForest, NodeArrays

if TYPE_CHECKING:
    from sklearn.tree import DecisionTreeRegressor


def convert_sklearn_trees(models: Sequence[DecisionTreeRegressor]) -> LinkedForest:
    """Return a forest whose outputs are the concatenated outputs of `models`."""
    sklearn_tree = import_optional("sklearn.tree", "from_sklearn")
    for model in models:
        if not isinstance(model, sklearn_tree.DecisionTreeRegressor):
            raise TypeError(
                f"`fitted` must be a DecisionTreeRegressor, not {type(model).__name__}."
            )
        if not hasattr(model, "tree_"):
            raise ValueError("This DecisionTreeRegressor is not fitted. Call its `fit` first.")
    output_counts = [model.n_outputs_ for model in models]
    if len(models) != 1 and set(output_counts) != {1}:
        raise ValueError(
            f"The trees in `fitted` have {output_counts} outputs. "
            "Pass one tree, or a list with one single-output tree for each output."
        )
    feature_counts = sorted({model.n_features_in_ for model in models})
    if len(feature_counts) > 1:
        raise ValueError(
            f"The trees in `fitted` must take the same inputs, but have {feature_counts} features."
        )
    return LinkedForest.from_trees([_extract_nodes(model) for model in models], feature_counts[0])


def _extract_nodes(model: DecisionTreeRegressor) -> NodeArrays:
    """Return the nodes of `model`, renumbered so that siblings are adjacent."""
    tree = model.tree_
    parents = np.flatnonzero(tree.children_left >= 0)
    siblings = np.column_stack([tree.children_left[parents], tree.children_right[parents]])
    old_indices = np.append(0, siblings)
    new_indices = np.argsort(old_indices)
    left = np.arange(len(old_indices))
    left[new_indices[parents]] = new_indices[siblings[:, 0]]
    return NodeArrays(
        left=left,
        feature=tree.feature[old_indices],
        threshold=round_down_to_float32(tree.threshold[old_indices]),
        value=tree.value[old_indices, :, 0],
    )
