"""Predictors that wrap regressors with scikit-learn's interface."""

from __future__ import annotations

import copy
import sys
from typing import Protocol

import jax
import numpy as np
from jaxtyping import Array, Float

from lyapjax.core.pytree import pytree, static
from lyapjax.core.typing import AnyArray
from lyapjax.surrogates.trees import Forest, RegressionTree
from lyapjax.surrogates.trees.estimator import TreeEstimator


class Regressor(Protocol):
    """The part of scikit-learn's estimator interface that `fit` requires."""

    def fit(self, X: np.ndarray, y: np.ndarray, /) -> object: ...

    def predict(self, X: np.ndarray, /) -> AnyArray: ...


@pytree
class ForestPredictor:
    forest: Forest

    def __call__(self, states: Float[Array, "m history n"]) -> Float[Array, "m k"]:
        return self.forest(states.reshape(len(states), -1))

    @property
    def size(self) -> int:
        return self.forest.node_count


@pytree
class HostPredictor:
    """Regressors of another library, one for each target. Under `jit` they run in a callback."""

    regressors: tuple[Regressor, ...] = static()

    def __call__(self, states: Float[Array, "m history n"]) -> Float[Array, "m k"]:
        output = jax.ShapeDtypeStruct((len(states), len(self.regressors)), np.float32)
        return jax.pure_callback(self.predict_on_host, output, states, vmap_method="expand_dims")

    def predict_on_host(
        self, states: Float[AnyArray, "*batch history n"]
    ) -> Float[np.ndarray, "*batch k"]:
        *batch_shape, history, n = states.shape
        rows = np.nan_to_num(np.asarray(states, float).reshape(-1, history * n), posinf=0, neginf=0)
        # scikit-learn rejects an empty array.
        columns = [
            regressor.predict(rows) if len(rows) else np.empty(0) for regressor in self.regressors
        ]
        return np.stack(columns, axis=-1).reshape(*batch_shape, len(columns)).astype(np.float32)

    @property
    def size(self) -> None:
        return None


def fit_regressor(
    model: Regressor, states: Float[np.ndarray, "m history n"], targets: Float[np.ndarray, "m k"]
) -> ForestPredictor | HostPredictor:
    """Fit copies of `model`, and leave `model` unchanged."""
    rows = states.reshape(len(states), -1)
    if isinstance(model, TreeEstimator):
        return ForestPredictor(copy.copy(model).fit(rows, targets).forest_)
    regressors = tuple(copy.deepcopy(model) for _ in targets.T)
    for regressor, column in zip(regressors, targets.T, strict=True):
        regressor.fit(rows.astype(float), column.astype(float))
    if is_sklearn_tree(model):
        return ForestPredictor(RegressionTree.from_sklearn(regressors).forest_)
    return HostPredictor(regressors)


def is_sklearn_tree(model: object) -> bool:
    # If `model` is such a tree then scikit-learn is already imported, so no import is needed.
    return isinstance(model, getattr(sys.modules.get("sklearn.tree"), "DecisionTreeRegressor", ()))
