"""The estimator for one regression tree per output, with exact splits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float32, Float64

from lyapjax.core.memory import require_memory
from lyapjax.core.validation import check_integer
from lyapjax.engine.execution.threads import count_workers, map_parallel
from lyapjax.surrogates.trees.best_first import estimate_peak_words, grow_tree
from lyapjax.surrogates.trees.estimator import TreeEstimator
from lyapjax.surrogates.trees.exact_split import TreeLimits
from lyapjax.surrogates.trees.linked_forest import LinkedForest
from lyapjax.surrogates.trees.sklearn_conversion import convert_sklearn_trees
from lyapjax.surrogates.trees.sorted_lists import build_sorted_lists

if TYPE_CHECKING:
    from sklearn.tree import DecisionTreeRegressor


@dataclasses.dataclass(eq=False, repr=False)
class RegressionTree(TreeEstimator[LinkedForest]):
    """A least-squares regression tree for each output, grown best-first with exact splits.

    If no two splits have equal gain, the tree equals that of scikit-learn's
    `DecisionTreeRegressor`. Unlike that estimator, it distinguishes any two inputs that differ in
    float32, and fits each column of `y` separately.

    Args:
        max_leaf_nodes: The maximum number of leaves in a tree, or None for no limit.
        max_depth: The maximum number of comparisons from the root to a leaf, or None for no limit.
        min_samples_leaf: The minimum number of examples in a leaf. A float is a fraction of all
            examples.
        min_samples_split: The minimum number, or fraction, of examples in a node that is split.
        random_state: Accepted for compatibility with scikit-learn. The algorithm is deterministic.

    Example:
        >>> tree = RegressionTree(max_leaf_nodes=2).fit([[0], [1], [2], [3]], [1, 2, 8, 9])
        >>> tree.predict([[1.5], [1.6]])
        array([1.5, 8.5])
    """

    max_leaf_nodes: int | None = 100
    max_depth: int | None = None
    min_samples_leaf: int | float = 1
    min_samples_split: int | float = 2
    random_state: object = None

    @classmethod
    def from_sklearn(cls, fitted: DecisionTreeRegressor | Sequence[DecisionTreeRegressor]) -> Self:
        """Convert a fitted `DecisionTreeRegressor`, or a list of one per output, to run in JAX.

        Outside JAX transformations, the predictions are bit-identical for every finite input.
        """
        models = list(fitted) if isinstance(fitted, list | tuple) else [fitted]
        forest = convert_sklearn_trees(models)
        tree = cls(**{name: getattr(models[0], name) for name in cls().get_params()})
        return tree._set_fitted_attributes(forest, getattr(models[0], "feature_names_in_", None))

    def _fit_forest(
        self, x: Float32[np.ndarray, "m features"], y: Float64[np.ndarray, "m k"]
    ) -> LinkedForest:
        example_count, feature_count = x.shape
        limits = self._resolve_limits(example_count)
        require_memory(
            estimate_peak_words(x.shape, limits, worker_count=count_workers(y.shape[1])),
            np.dtype(np.int64),
            f"A tree on {example_count:,} examples of {feature_count:,} features",
            "Use fewer examples or features",
        )
        lists = build_sorted_lists(x)
        trees = map_parallel(lambda column: grow_tree(lists, column, limits), list(y.T))
        return LinkedForest.from_trees(trees, feature_count)

    def _resolve_limits(self, example_count: int) -> TreeLimits:
        """Return the limits as integers, clipped to the values that can affect the tree."""

        def resolve_maximum(name: str, value: int | None, minimum: int) -> int:
            if value is None:
                return example_count
            return min(check_integer(name, value, minimum=minimum), example_count)

        def resolve_size(name: str, value: float, minimum: int) -> int:
            if isinstance(value, float | np.floating) and 0 < value <= 1:
                return math.ceil(value * example_count)
            return min(check_integer(name, value, minimum=minimum), example_count + 1)

        return TreeLimits(
            max_leaf_count=resolve_maximum("max_leaf_nodes", self.max_leaf_nodes, minimum=2),
            max_depth=resolve_maximum("max_depth", self.max_depth, minimum=1),
            min_leaf_size=resolve_size("min_samples_leaf", self.min_samples_leaf, minimum=1),
            min_split_size=resolve_size("min_samples_split", self.min_samples_split, minimum=2),
        )
