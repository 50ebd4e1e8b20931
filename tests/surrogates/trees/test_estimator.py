"""The estimator interface that both types of tree share."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from lyapjax.surrogates.trees import BoostedTrees, RegressionTree
from tests.surrogates.trees.problems import X_TEST, Y_TEST, X, Y, for_each_estimator, y


@for_each_estimator
@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 2.0**-900), (0, 2.0**1000)])
def test_fit_is_equivariant_to_offset_and_scale_of_targets(estimator_class, offset, scale):
    transformed = estimator_class().fit(X, offset + scale * y).predict(X)
    np.testing.assert_allclose(
        (transformed - offset) / scale, estimator_class().fit(X, y).predict(X), atol=1e-5
    )


@for_each_estimator
def test_outputs_are_fitted_separately(estimator_class):
    separate = np.column_stack([estimator_class().fit(X, column).predict(X_TEST) for column in Y.T])
    model = estimator_class().fit(X, Y)
    np.testing.assert_allclose(model.predict(X_TEST), separate, atol=1e-6)
    assert model.score(X_TEST, Y_TEST) == pytest.approx(r2_score(Y_TEST, separate))


@for_each_estimator
def test_degenerate_data_gives_the_mean(estimator_class):
    for x, targets in [(np.ones_like(X), y), (X, np.full(len(X), 0.1)), (X[:1], y[:1])]:
        model = estimator_class().fit(x, targets)
        np.testing.assert_allclose(model.predict(X_TEST), targets.mean(), atol=1e-6)
        assert model.forest_.max_comparison_count == 0


@pytest.mark.parametrize(
    ("estimator_class", "x64"),
    [(RegressionTree, False), (RegressionTree, True), (BoostedTrees, False)],
)
def test_traced_predictions_match_direct_predictions(estimator_class, x64):
    with jax.enable_x64(x64):
        model = estimator_class().fit(X, Y)
        direct = model.predict(X_TEST)
        with_nan = X_TEST.copy()
        with_nan[0, 1] = np.nan
        as_argument = jax.jit(lambda forest, x: forest(x))(model.forest_, with_nan)
        mapped = jax.vmap(model.predict)(X_TEST.reshape(10, 100, 3))
    assert (type(direct), direct.dtype, as_argument.dtype) == (np.ndarray, np.float64, np.float32)
    assert np.isnan(as_argument[0]).all()
    np.testing.assert_allclose(as_argument[1:], direct[1:], atol=1e-6)
    np.testing.assert_allclose(mapped.reshape(-1, 2), direct, atol=1e-6)


@for_each_estimator
def test_concrete_data_can_be_fitted_inside_jit(estimator_class):
    scaled = jax.jit(lambda factor: factor * estimator_class().fit(X, y).predict(X_TEST))(2.0)
    np.testing.assert_allclose(scaled, 2 * estimator_class().fit(X, y).predict(X_TEST), atol=1e-5)


def test_new_hyperparameters_and_sizes_do_not_recompile(compilations):
    RegressionTree().fit(X, y).predict(X)
    BoostedTrees(max_iter=1).fit(X, y).predict(X)
    compilations.clear()
    for n in range(2, 7):
        rows = slice(150 * n)
        RegressionTree(15 * n, max_depth=2 * n, min_samples_leaf=n).fit(X[rows], y[rows]).predict(X)
        BoostedTrees(max_iter=n, learning_rate=1 / n).fit(X[rows], y[rows]).predict(X[rows])
        BoostedTrees(max_iter=n, max_depth=n, max_bins=n).fit(X, y)
    assert not compilations


@for_each_estimator
def test_concurrent_fits_match_sequential_fits(estimator_class):
    def fit_and_predict(shift):
        return estimator_class().fit(X, Y + shift * X[:, :1]).predict(np.tile(X_TEST, (6, 1)))

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(
            list(pool.map(fit_and_predict, range(3))), list(map(fit_and_predict, range(3)))
        )


@pytest.mark.parametrize(
    ("estimator_class", "name", "value"),
    [
        (RegressionTree, "max_leaf_nodes", 1),
        (RegressionTree, "max_depth", 2.5),
        (RegressionTree, "min_samples_leaf", 0),
        (BoostedTrees, "max_depth", 13),
        (BoostedTrees, "max_depth", None),
        (BoostedTrees, "max_bins", 300),
        (BoostedTrees, "learning_rate", 2),
        (BoostedTrees, "l2_regularization", -1),
        (BoostedTrees, "subsample", 0),
    ],
)
def test_invalid_hyperparameter_is_named_in_the_error(estimator_class, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        estimator_class(**{name: value}).fit(X, y)


@for_each_estimator
def test_invalid_data_is_rejected(estimator_class, monkeypatch):
    with pytest.raises(ValueError, match="too large for float32"):
        estimator_class().fit(X * 1e60, y)
    with pytest.raises(ValueError, match="to match `X`"):
        estimator_class().fit(X, y[1:])
    with pytest.raises(ValueError, match="NaN"):
        estimator_class().fit(X, y).predict(np.vstack([X] * 9 + [[0, np.nan, 0]]))
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(estimator_class().fit)(X, y)
    monkeypatch.setenv("LYAPJAX_MEMORY_GIB", "1e-5")
    with pytest.raises(ValueError, match="fewer examples"):
        estimator_class().fit(X, y)


def test_data_frame_column_order_is_checked():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="has columns"):
        RegressionTree().fit(frame, y).predict(frame[list("cba")])


def test_estimator_works_in_pipeline_and_grid_search():
    pipeline = make_pipeline(StandardScaler(), RegressionTree())
    search = GridSearchCV(pipeline, {"regressiontree__max_leaf_nodes": [2, 40]}, cv=2).fit(X, y)
    assert repr(search.best_estimator_[-1]) == "RegressionTree(max_leaf_nodes=40)"


@pytest.mark.filterwarnings("ignore:.*does not inherit from:UserWarning")
@pytest.mark.parametrize("model", [RegressionTree(), BoostedTrees(max_iter=20, max_depth=2)])
@pytest.mark.slow
def test_estimator_passes_sklearn_checks(model):
    check_estimator(model, on_skip=None)


def test_estimators_work_without_sklearn(monkeypatch):
    for name in list(sys.modules):
        if name.partition(".")[0] == "sklearn":
            monkeypatch.setitem(sys.modules, name, None)
    for estimator_class in RegressionTree, BoostedTrees:
        with pytest.raises(ValueError, match="not fitted"):
            estimator_class().predict(X)
        assert estimator_class().fit(X, y).score(X, y) > 0.8
    monkeypatch.delattr("lyapjax.surrogates.trees")
    for name in list(sys.modules):
        if name.startswith("lyapjax.surrogates.trees"):
            monkeypatch.delitem(sys.modules, name)
    importlib.import_module("lyapjax.surrogates.trees")
