"""`RegressionTree` against scikit-learn and against exact results."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor

from lyapjax.surrogates.trees import RegressionTree
from tests.surrogates.trees.problems import X_TEST, X, Y, make_problem, y


@pytest.mark.parametrize(
    "settings",
    [
        {"max_leaf_nodes": 2},
        {"max_leaf_nodes": 100},
        {"max_leaf_nodes": None},
        {"max_leaf_nodes": 20, "max_depth": 5},
        {"max_leaf_nodes": None, "min_samples_leaf": 7},
        {"max_leaf_nodes": None, "min_samples_leaf": 0.02, "min_samples_split": 0.1},
    ],
)
def test_tree_matches_sklearn(settings):
    actual = RegressionTree(**settings).fit(X, y)
    expected = DecisionTreeRegressor(**settings).fit(X, y)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=1e-13)
    assert actual.forest_.node_count == expected.tree_.node_count
    assert actual.forest_.max_comparison_count == expected.get_depth()
    if "min_samples_leaf" in settings:  # In tiny nodes, several features make the same split.
        np.testing.assert_allclose(actual.predict(X_TEST), expected.predict(X_TEST), atol=1e-13)


@given(st.integers(1, 1400), st.integers(2, 40), st.integers(1, 9), st.sampled_from([0, 1, 4]))
def test_tree_matches_sklearn_at_any_size_and_with_repeated_inputs(
    example_count, max_leaf_count, min_leaf_size, digits
):
    x, targets = make_problem(example_count, seed=example_count)
    settings = {"max_leaf_nodes": max_leaf_count, "min_samples_leaf": min_leaf_size}
    actual, expected = (
        estimator_class(**settings).fit(x.round(digits), targets[:, 0]).predict(x.round(digits))
        for estimator_class in (RegressionTree, DecisionTreeRegressor)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-13)


@given(arrays(np.float32, 30, elements=st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_distinct_float32_inputs_are_separable(column):
    x, rank = np.tile(column[:, None], 3), np.unique(column, return_inverse=True)[1]
    np.testing.assert_array_equal(RegressionTree().fit(x, rank).predict(x), rank)


def test_split_with_zero_gain_is_made():
    x, parity = [[0, 0, 5], [0, 1, 5], [1, 0, 5], [1, 1, 5]], [0, 1, 1, 0]
    np.testing.assert_array_equal(RegressionTree().fit(x, parity).predict(x), parity)


def test_outlier_does_not_affect_other_splits():
    x, targets = np.vstack([X, [9, 9, 9]]), np.append(y, 1e18)
    with_outlier = RegressionTree(21).fit(x, targets).predict(X)
    np.testing.assert_allclose(with_outlier, RegressionTree(20).fit(X, y).predict(X), atol=1e-13)


def test_sklearn_conversion_is_exact_at_the_thresholds():
    x = np.column_stack([X[:, :2], np.sign(X[:, 2])])  # The last feature is split at zero.
    separate = [DecisionTreeRegressor(max_depth=9).fit(x, column) for column in Y.T]
    joint = DecisionTreeRegressor(max_leaf_nodes=50).fit(x, Y)
    thresholds = np.concatenate([tree.tree_.threshold for tree in [joint, *separate]]).astype(
        np.float32
    )
    near_thresholds = [
        thresholds,
        -thresholds,
        np.nextafter(thresholds, np.float32(9)),
        np.nextafter(thresholds, np.float32(-9)),
    ]
    probe_inputs = np.random.default_rng(0).choice(np.concatenate(near_thresholds), (70_001, 3))
    np.testing.assert_array_equal(
        RegressionTree.from_sklearn(joint).predict(probe_inputs), joint.predict(probe_inputs)
    )
    np.testing.assert_array_equal(
        RegressionTree.from_sklearn(separate).predict(probe_inputs).T,
        [t.predict(probe_inputs) for t in separate],
    )


def test_sklearn_conversion_rejects_unsupported_models():
    tree = DecisionTreeRegressor(max_depth=1)
    with pytest.raises(TypeError, match="DecisionTreeRegressor"):
        RegressionTree.from_sklearn(HistGradientBoostingRegressor())
    with pytest.raises(ValueError, match="not fitted"):
        RegressionTree.from_sklearn(tree)
    with pytest.raises(ValueError, match="single-output"):
        RegressionTree.from_sklearn([tree.fit(X, Y)] * 2)
    with pytest.raises(ValueError, match="same inputs"):
        RegressionTree.from_sklearn([tree.fit(X, y), DecisionTreeRegressor().fit(X[:, :2], y)])
