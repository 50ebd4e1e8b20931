"""A small regression problem with two outputs."""

import numpy as np
import pytest

from lyapjax.surrogates.trees import BoostedTrees, RegressionTree

for_each_estimator = pytest.mark.parametrize("estimator_class", [RegressionTree, BoostedTrees])


def make_problem(example_count=1000, feature_count=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(example_count, feature_count))
    y = np.column_stack([np.sin(2 * x[:, 0]) + x[:, 1] * x[:, -1], np.abs(x[:, 1])])
    return x, y + 0.1 * rng.normal(size=y.shape)


X, Y = make_problem()
y = Y[:, 0]
X_TEST, Y_TEST = make_problem(seed=1)
