"""Prediction intervals and out-of-distribution detection."""

import numpy as np
from sklearn.linear_model import LinearRegression

from lyapjax.surrogates import (
    Dataset,
    fit,
)
from tests.surrogates.fitted_models import get_henon_dataset, get_surrogate


def test_interval_width_follows_heteroscedastic_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (12_000, 1))
    noise = np.where(x > 0.5, 1, 0.05) * rng.normal(size=x.shape)
    surrogate = fit(LinearRegression(), Dataset(x, 3 * x + noise))
    lower, upper = surrogate.predict_interval(np.linspace(0, 1, 100)[:, None], level=0.95)
    half_widths = np.median((upper - lower).reshape(2, 50) / 2, axis=1)
    np.testing.assert_allclose(half_widths, [1.96 * 0.05, 1.96], rtol=0.3)


def test_out_of_distribution_inputs_are_flagged():
    surrogate, inputs = get_surrogate("tree"), get_henon_dataset(1).inputs
    assert surrogate.is_unfamiliar(inputs).mean() < 0.01
    # These inputs are within the range of every variable, but off the attractor.
    assert surrogate.is_unfamiliar(np.roll(inputs, 1, axis=1)).mean() > 0.95
    assert surrogate.is_unfamiliar(get_henon_dataset(a=1.2)).mean() > 0.5
