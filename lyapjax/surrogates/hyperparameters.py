"""Uniform access to the hyperparameters of networks, dataclasses and scikit-learn estimators."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np

from lyapjax.surrogates.datasets import Dataset
from lyapjax.surrogates.fitting import Model
from lyapjax.surrogates.networks import LSTM, Network
from lyapjax.surrogates.training import count_activations_and_weights

# The overheads of training in equivalent multiply-adds, measured on a CPU.
_COST_PER_ACTIVATION = 16
_COST_PER_WEIGHT_UPDATE = 16
_COST_PER_LAYER_CALL = 40_000
_ACTIVATIONS_PER_LSTM_UNIT = 5
"""Four gates, and the tanh of the cell state."""


def get_hyperparameters(model: Model) -> dict[str, Any]:
    if isinstance(model, Network):
        return model.settings
    return model.get_params() if hasattr(model, "get_params") else dict(vars(model))


def replace_hyperparameters(model: Any, **changes: object) -> Model:
    """Return a copy of `model`, which must have `set_params` or be a dataclass, with `changes`."""
    if hasattr(model, "set_params"):
        return copy.deepcopy(model).set_params(**changes)
    return dataclasses.replace(model, **changes)


def limit_epochs(model: Model, train: Dataset, budget: float | None) -> Model:
    """Reduce a network's `epochs` until its forward passes cost at most `budget` multiply-adds.

    At least one epoch remains. Other models are returned unchanged.
    """
    if budget is None or not isinstance(model, Network):
        return model
    affordable_epochs = int(budget / _estimate_cost_per_example(model, train) / len(train))
    return replace_hyperparameters(model, epochs=min(model.epochs, max(affordable_epochs, 1)))


def _estimate_cost_per_example(network: Network, train: Dataset) -> float:
    history, n = np.atleast_2d(train.inputs[0]).shape
    activation_count, weight_count = count_activations_and_weights(
        network, (history, n), train.targets.shape[1]
    )
    layer_count, pass_count = network.settings.get("layers", 1), 1
    if isinstance(network, LSTM):
        activation_count = _ACTIVATIONS_PER_LSTM_UNIT * layer_count * network.units * history
        pass_count = history
    call_count = layer_count * pass_count + 1
    cost_per_batch = _COST_PER_WEIGHT_UPDATE * weight_count + _COST_PER_LAYER_CALL * call_count
    return (
        pass_count * weight_count
        + _COST_PER_ACTIVATION * activation_count
        + cost_per_batch / network.batch_size
    )
