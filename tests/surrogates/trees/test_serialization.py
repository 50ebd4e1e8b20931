"""Conversion of forests to and from arrays."""

import pickle

import numpy as np
import pytest

from lyapjax.surrogates.trees import restore_forest
from tests.surrogates.trees.problems import X_TEST, X, Y, for_each_estimator


@for_each_estimator
def test_array_and_pickle_round_trips_preserve_predictions(estimator_class):
    model = estimator_class().fit(X, Y)
    forest = restore_forest(model.forest_.to_arrays(), 3, 2)
    np.testing.assert_array_equal(forest.predict(X_TEST), model.predict(X_TEST))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    assert (forest.node_count, forest.max_comparison_count) == (
        model.forest_.node_count,
        model.forest_.max_comparison_count,
    )


@for_each_estimator
def test_corrupt_arrays_are_rejected(estimator_class):
    valid = estimator_class().fit(X, Y).forest_.to_arrays()
    corrupted = [valid | {"feature": valid["feature"] + shift} for shift in (-1, 1)]
    for name, array in valid.items():
        corrupted.append({other: valid[other] for other in valid if other != name})
        variants = [array[:-1], array[None], array.flat[0], array.astype(np.float16)]
        variants += [array * np.nan] if array.dtype.kind == "f" else []
        corrupted += [valid | {name: variant} for variant in variants]
    for stored in corrupted:
        with pytest.raises(ValueError, match="not valid trees"):
            restore_forest(stored, 3, 2)
    with pytest.raises(ValueError, match="2 outputs, not 1"):
        restore_forest(valid, 3, 1)


@pytest.mark.parametrize(
    ("left", "message"),
    [([1, 0, 2], "before its parent"), ([2, 1, 2], "beyond"), ([1, 2, 2, 3], "two parents")],
)
def test_invalid_child_indices_are_rejected(left, message):
    zeros = np.zeros(len(left), np.int32)
    stored = {"left": np.int32(left), "feature": zeros, "threshold": np.float32(zeros)}
    with pytest.raises(ValueError, match=message):
        restore_forest(stored | {"value": np.zeros((len(left), 1))}, 1, 1)
