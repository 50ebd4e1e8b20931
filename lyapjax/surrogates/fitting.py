"""`fit`: training and calibration of any supported model."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np
from jaxtyping import Float

from lyapjax.core.formatting import format_value
from lyapjax.core.progress import Progress
from lyapjax.surrogates.calibration import Calibration
from lyapjax.surrogates.datasets import Dataset
from lyapjax.surrogates.networks import Network
from lyapjax.surrogates.regressors import Regressor, fit_regressor
from lyapjax.surrogates.scaling import Scaler
from lyapjax.surrogates.streaming.model import (
    Streaming,
    get_converged_windows,
    train_streaming_predictor,
)
from lyapjax.surrogates.streaming_surrogate import (
    StreamingSurrogate,
    check_stream,
    estimate_spin_up_widening,
)
from lyapjax.surrogates.surrogate import Predictor, Surrogate
from lyapjax.surrogates.training import Examples, ProgressCallback, train_network

type Model = Network | Streaming | Regressor
"""An unfitted model, which holds only hyperparameters."""

_MIN_EXAMPLE_COUNT = 10
_DEFAULT_SPLIT = (0.75, 0.25)
_MIN_TRAIN_ERROR_RATIO = 0.9
"""The ratio of median training error to median validation error that rules out overfitting."""


def fit(
    model: Model, train: Dataset, valid: Dataset | None = None, *, progress: bool | None = None
) -> Surrogate:
    """Fit a copy of `model` to standardized inputs and targets, and calibrate its intervals.

    Args:
        model: An `MLP`, `CNN`, `LSTM`, `Streaming`, `RegressionTree` or `BoostedTrees`, or any
            regressor with scikit-learn's `fit` and `predict`.
        valid: The validation set, which selects a network's best epoch and calibrates the
            intervals. Defaults to the last quarter of `train`.

    Example:
        >>> import lyapjax as lj
        >>> train, valid, test = lj.surrogates.dataset(lj.systems.logistic(), examples=2000).split()
        >>> surrogate = fit(lj.surrogates.RegressionTree(), train, valid)
        >>> bool(surrogate.score(test)[0] > 0.95)
        True
    """
    if valid is None and isinstance(train, Dataset):
        train, valid = train.split(_DEFAULT_SPLIT)
    train, valid = check_fit_arguments(model, train, valid)
    with contextlib.closing(Progress(progress)) as progress_bar:
        surrogate = fit_uncalibrated(
            model, train, valid, lambda fraction, _: progress_bar.report("training", fraction)
        )
    if isinstance(surrogate, StreamingSurrogate):
        return _calibrate_streaming(surrogate, train, valid)
    return _calibrate(surrogate, train, valid)


def fit_uncalibrated(
    model: Model, train: Dataset, valid: Dataset, callback: ProgressCallback = lambda *_: None
) -> Surrogate:
    """Return a surrogate that supports only `predict` and `score`, which suffices for tuning."""
    description, exponents = " ".join(repr(model).split()), train.exponents or ()
    scalers = input_scaler, _ = Scaler.fit(train.inputs), Scaler.fit(train.targets)
    train_examples, valid_examples = _standardize(train, *scalers), _standardize(valid, *scalers)
    metadata = description, train.lags, exponents, *scalers
    if isinstance(model, Streaming):
        streaming_predictor = train_streaming_predictor(
            model, max(exponents) + 1, input_scaler, train_examples, valid_examples, callback
        )
        widening = np.ones((1, len(exponents)))
        return StreamingSurrogate(*metadata, streaming_predictor, None, widening)
    predictor: Predictor
    if isinstance(model, Network):
        predictor = train_network(model, train_examples, valid_examples, callback)
    else:
        predictor = fit_regressor(model, train_examples.inputs, train_examples.targets)
    return Surrogate(*metadata, predictor, calibration=None)


def check_fit_arguments(model: object, train: object, valid: object) -> tuple[Dataset, Dataset]:
    """Return `train` and `valid`, after checking that `model` can be fitted to them."""
    if isinstance(model, type):
        raise TypeError(f"`model` must be an instance, not a class. Pass {model.__name__}().")
    is_regressor = hasattr(model, "fit") and hasattr(model, "predict")
    if not (is_regressor or isinstance(model, Network | Streaming)):
        raise TypeError(
            "`model` must be a model such as MLP(), or an object with `fit` and `predict`, "
            f"not {format_value(model)}."
        )
    train, valid = (
        _check_dataset("train", train, model),
        _check_dataset("valid", valid, model),
    )
    train_layout, valid_layout = (
        (data.inputs.shape[1:], data.lags, data.exponents) for data in (train, valid)
    )
    if train_layout != valid_layout:
        raise ValueError(
            f"`train` and `valid` differ in input shape, lags or exponents: {train_layout} and "
            f"{valid_layout}. Split both from one data set."
        )
    return train, valid


def _check_dataset(name: str, data: object, model: object) -> Dataset:
    if not isinstance(data, Dataset):
        raise TypeError(
            f"`{name}` must be a Dataset, not {format_value(data)}. "
            "Wrap arrays as Dataset(inputs, targets)."
        )
    if len(data) < _MIN_EXAMPLE_COUNT:
        raise ValueError(f"`{name}` has {len(data)} examples. Pass at least {_MIN_EXAMPLE_COUNT}.")
    if isinstance(model, Streaming):
        check_stream(data)
    return data


def _calibrate(surrogate: Surrogate, train: Dataset, valid: Dataset) -> Surrogate:
    scalers = surrogate.input_scaler, surrogate.target_scaler
    train_inputs, valid_inputs = (_standardize(data, *scalers).inputs for data in (train, valid))
    errors = _compute_errors(surrogate, valid)
    calibration = Calibration.fit(train_inputs, valid_inputs, valid_inputs, errors)
    return dataclasses.replace(surrogate, calibration=calibration)


def _calibrate_streaming(
    surrogate: StreamingSurrogate, train: Dataset, valid: Dataset
) -> StreamingSurrogate:
    """Calibrate on the windows after the spin-up, then measure the errors during the spin-up."""
    scalers = surrogate.input_scaler, surrogate.target_scaler
    train_inputs, valid_examples = (
        _standardize(train, *scalers).inputs,
        _standardize(valid, *scalers),
    )
    train_windows, valid_windows = map(get_converged_windows, (len(train), len(valid)))
    states = valid_examples.inputs[valid_windows]
    errors = _compute_errors(surrogate, valid)[valid_windows]
    train_errors = _compute_errors(surrogate, train)[train_windows]
    # The errors of a stream have a long autocorrelation time, so the validation set has few
    # independent ones. The training errors are added unless the model is overfitted.
    if np.all(
        np.median(train_errors, axis=0) >= _MIN_TRAIN_ERROR_RATIO * np.median(errors, axis=0)
    ):
        states = np.vstack([train_inputs[train_windows], states])
        errors = np.vstack([train_errors, errors])
    calibration = Calibration.fit(train_inputs, valid_examples.inputs, states, errors)
    error_scales = calibration.get_error_scale(valid_examples.inputs)
    widening = estimate_spin_up_widening(surrogate.predictor, valid_examples, error_scales)
    return dataclasses.replace(surrogate, calibration=calibration, widening=widening)


def _compute_errors(surrogate: Surrogate, data: Dataset) -> Float[np.ndarray, "m k"]:
    """Return the absolute prediction errors in standardized units."""
    return np.abs(surrogate.predict(data) - data.targets) / surrogate.target_scaler.scale


def _standardize(data: Dataset, input_scaler: Scaler, target_scaler: Scaler) -> Examples:
    inputs = input_scaler.standardize(data.inputs)
    return Examples(
        inputs=inputs.reshape(len(data), -1, inputs.shape[-1]),
        targets=target_scaler.standardize(data.targets),
    )
