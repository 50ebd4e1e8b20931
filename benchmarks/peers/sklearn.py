"""scikit-learn's counterparts of `RegressionTree()` and `BoostedTrees()`."""

from __future__ import annotations

from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor


def build_regressor(name: str) -> DecisionTreeRegressor | HistGradientBoostingRegressor:
    if name == "RegressionTree":
        return DecisionTreeRegressor(max_leaf_nodes=100)
    return HistGradientBoostingRegressor(early_stopping=False)
