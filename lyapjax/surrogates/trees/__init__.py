"""Regression trees and gradient-boosted trees in JAX, compatible with scikit-learn's."""

from lyapjax.surrogates.trees.boosted_trees import BoostedTrees
from lyapjax.surrogates.trees.forest import Forest
from lyapjax.surrogates.trees.regression_tree import RegressionTree
from lyapjax.surrogates.trees.serialization import restore_forest

__all__ = ["BoostedTrees", "Forest", "RegressionTree", "restore_forest"]
