"""Standardization and model handling in `fit`."""

import subprocess
import sys

import numpy as np
import pytest

from lyapjax.surrogates import (
    Dataset,
    fit,
)
from tests.surrogates.fitted_models import MODELS, get_henon_dataset, get_surrogate


def test_native_and_sklearn_trees_score_equally_and_are_not_mutated():
    native, converted = get_surrogate("tree"), get_surrogate("sklearn tree")
    np.testing.assert_allclose(
        native.score(get_henon_dataset(1)), converted.score(get_henon_dataset(1)), atol=0.01
    )
    assert not hasattr(MODELS["tree"], "forest_")
    assert not hasattr(MODELS["sklearn tree"], "tree_")


def test_scalers_use_only_the_training_set():
    train = get_henon_dataset().split()[0]
    np.testing.assert_allclose(get_surrogate("MLP").input_scaler.mean, train.inputs.mean(axis=0))
    np.testing.assert_allclose(get_surrogate("MLP").target_scaler.std, train.targets.std(axis=0))


@pytest.mark.parametrize("name", ["MLP", "tree"])
def test_fit_handles_constant_columns_and_extreme_scales(name):
    def distort(data):
        inputs = 1e9 + 1e-2 * data.inputs
        inputs[:, 0, 0] = 7.0
        return Dataset(inputs, np.column_stack([1e-200 * data.targets[:, 0], [0.1] * len(data)]))

    surrogate = fit(MODELS[name], *distort(get_henon_dataset()).split()[:2])
    assert np.all(surrogate.score(distort(get_henon_dataset(1))) > 0.9)
    assert np.all(surrogate.predict(distort(get_henon_dataset(1)))[:, 1] == 0.1)
    lower, upper = np.array(surrogate.predict_interval(distort(get_henon_dataset(1))))[..., 1]
    assert np.all((lower < 0.1) & (upper > 0.1) & (upper - lower < 1e-11))


@pytest.mark.slow
def test_trees_fit_without_sklearn_or_optuna():
    script = (
        "import sys; sys.modules.update(sklearn=None, optuna=None); import numpy as np;"
        "from lyapjax.surrogates import RegressionTree, Dataset, fit;"
        "x = np.arange(100.)[:, None] % 4; print(fit(RegressionTree(), Dataset(x, x)).predict([3]))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert float(output.stdout.strip("[]\n") or 0) == pytest.approx(3), output.stderr
