"""`BoostedTrees` against scikit-learn."""

import functools

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from lyapjax.surrogates.trees import BoostedTrees
from tests.surrogates.trees.problems import (
    X_TEST,
    Y_TEST,
    make_problem,
)


@pytest.mark.parametrize(
    ("feature_count", "settings"),
    [
        (3, {"max_depth": 6}),
        (3, {"max_depth": 2, "l2_regularization": 30.0, "learning_rate": 0.7}),
        (27, {"max_depth": 7, "min_samples_leaf": 10}),
    ],
)
def test_boosting_matches_sklearn_when_binning_is_lossless(feature_count, settings):
    x, targets = make_problem(feature_count=feature_count)
    x, targets = x.round(1), targets[:, 0]
    actual = BoostedTrees(max_iter=10, **settings).fit(x, targets)
    expected = HistGradientBoostingRegressor(max_iter=10, max_leaf_nodes=None, **settings)
    np.testing.assert_allclose(actual.predict(x), expected.fit(x, targets).predict(x), atol=1e-5)


def test_subsampling_of_sorted_data_is_as_accurate_as_sklearn():
    x, targets = make_problem(40_000)
    order = np.argsort(x[:, 0])
    seeded_sklearn_class = functools.partial(HistGradientBoostingRegressor, random_state=0)
    actual, expected = (
        estimator_class(max_iter=40, learning_rate=0.2, max_depth=5).fit(
            x[order], targets[order, 0]
        )
        for estimator_class in (BoostedTrees, seeded_sklearn_class)
    )
    assert actual.score(X_TEST, Y_TEST[:, 0]) > expected.score(X_TEST, Y_TEST[:, 0]) - 0.01
