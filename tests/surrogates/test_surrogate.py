"""The methods of a fitted surrogate."""

import jax
import numpy as np
import pytest
from sklearn.metrics import r2_score

import lyapjax as lj
from lyapjax.surrogates import (
    MLP,
    Dataset,
    fit,
    load,
)
from tests.surrogates.fitted_models import MODELS, get_henon_dataset, get_surrogate


@pytest.mark.parametrize("name", MODELS)
def test_predictions_agree_directly_under_transformations_and_after_loading(name, tmp_path):
    surrogate, test = get_surrogate(name), get_henon_dataset(1)
    predicted = surrogate.predict(test.inputs)
    np.testing.assert_allclose(
        surrogate.score(test), r2_score(test.targets, predicted, multioutput="raw_values")
    )
    assert np.all(surrogate.score(test) > (0.0 if name == "linear" else 0.9))
    lower, upper = surrogate.predict_interval(test)
    coverage = np.mean((lower <= test.targets) & (test.targets <= upper), axis=0)
    np.testing.assert_allclose(coverage, 0.9, atol=0.03)

    inputs = test.inputs[:20].copy()
    inputs[3, 0, 0] = np.nan
    expected = np.where(np.arange(20)[:, None] == 3, np.nan, predicted[:20])
    np.testing.assert_allclose(jax.jit(jax.vmap(surrogate.predict))(inputs), expected, atol=1e-4)
    with_traced_model = jax.jit(lambda model, x: model.predict(x))(surrogate, inputs)
    np.testing.assert_allclose(with_traced_model, expected, atol=1e-4)

    if name == "linear":
        with pytest.raises(TypeError, match="cannot be saved"):
            surrogate.save(tmp_path / "model")
        assert not list(tmp_path.iterdir())
        return
    surrogate.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert (loaded.lags, repr(loaded)) == ((2, 1, 0), repr(surrogate))
    np.testing.assert_array_equal(loaded.predict_interval(test), (lower, upper))
    np.testing.assert_array_equal(loaded.is_unfamiliar(test), surrogate.is_unfamiliar(test))


def test_intervals_and_flags_agree_under_jit_and_vmap(x64):
    surrogate, inputs = (
        get_surrogate("MLP"),
        get_henon_dataset(1).inputs[:5] * np.array([1, 1, 1, 1, 9])[:, None, None],
    )

    def evaluate(x):
        return *surrogate.predict_interval(x, 0.8), surrogate.is_unfamiliar(x)

    for traced, direct in zip(jax.jit(jax.vmap(evaluate))(inputs), evaluate(inputs), strict=True):
        np.testing.assert_allclose(traced, direct, rtol=1e-4, atol=1e-5)
    with_constant_inputs = jax.jit(lambda shift: surrogate.predict(inputs) + shift)(0.0)
    np.testing.assert_allclose(with_constant_inputs, surrogate.predict(inputs), atol=1e-5)


def test_large_traced_input_matches_direct_prediction():
    surrogate, inputs = get_surrogate("MLP"), np.tile(get_henon_dataset(1).inputs, (4, 1, 1))
    traced = jax.jit(surrogate.predict)(inputs)
    np.testing.assert_allclose(traced, surrogate.predict(inputs), atol=1e-4)


def test_varying_input_count_compiles_at_most_three_shapes(compilations):
    surrogate, inputs = get_surrogate("MLP"), get_henon_dataset(1).inputs
    expected = surrogate.predict(inputs)
    compilations.clear()
    for count in (0, 1, 2, 5, 17, 300, 301, 2049, 5000):
        np.testing.assert_allclose(surrogate.predict(inputs[:count]), expected[:count], atol=1e-5)
    assert len(compilations) <= 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, data: model.predict(data.inputs[:, -1]), r"shape \(\.\.\., 3, 2\)"),
        (lambda model, data: model.predict(data.inputs * np.nan), "NaN"),
        (lambda model, data: model.predict(data.inputs * 1e300), "units"),
        (
            lambda model, data: model.predict(Dataset(data.inputs, data.targets, lags=[0, 2, 4])),
            "lags",
        ),
        (lambda model, data: model.score(Dataset(data.inputs, data.targets[:, 0])), "exponents"),
        (lambda model, data: model.predict_interval(data, level=90), "between 0 and 1"),
        (lambda model, data: model.predict_interval(data, level=0.99999), "at most 0.999"),
        (lambda model, data: fit(MLP, data), r"Pass MLP\(\)"),
        (lambda model, data: fit("MLP", data), "`model` must be a model"),
        (lambda model, data: fit(MLP(), data.inputs, data.targets), "Wrap arrays"),
        (lambda model, data: fit(MLP(), data[:5], data), "at least 10"),
        (lambda model, data: fit(MLP(), data, Dataset(data.inputs[:, 1:], data.targets)), "differ"),
        (lambda model, data: model.save("no/such/directory/model"), "Cannot write"),
        (lambda model, data: lj.plot.predictions(model, data, exponent=2), "one of"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(get_surrogate("tree"), get_henon_dataset(1))


def test_plots_show_true_and_predicted_values():
    surrogate, test = get_surrogate("tree"), get_henon_dataset(1)
    points = lj.plot.predictions(surrogate, test, exponent=1).collections[0].get_offsets()
    np.testing.assert_allclose(points.T, [test.targets[:, 1], surrogate.predict(test)[:, 1]])
    true, predicted = lj.plot.quantiles(surrogate, test).lines[0].get_data()
    np.testing.assert_allclose(true[30:-30], predicted[30:-30], atol=0.1)
