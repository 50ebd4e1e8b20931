"""The default hyperparameter search space of each model. The bounds are those of Ayers et al."""

from __future__ import annotations

from collections.abc import Mapping

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from lyapjax.surrogates.networks import ACTIVATIONS, CNN, LSTM, MLP
from lyapjax.surrogates.regressors import is_sklearn_tree
from lyapjax.surrogates.streaming.model import Streaming
from lyapjax.surrogates.trees import BoostedTrees, RegressionTree

type SearchSpace = Mapping[str, BaseDistribution]

_TRAINING_SPACE: SearchSpace = {
    "learning_rate": FloatDistribution(3e-4, 5e-2, log=True),
    "batch_size": CategoricalDistribution([64, 128, 256, 512]),
    "activity": FloatDistribution(1e-9, 1e-3, log=True),
}
_DENSE_SPACE: SearchSpace = {
    "layers": IntDistribution(1, 10),
    "units": IntDistribution(8, 200, log=True),
    "activation": CategoricalDistribution(list(ACTIVATIONS)),
    **_TRAINING_SPACE,
}
# `CNN` precedes its base class `MLP`, because the first matching class is used.
_SEARCH_SPACES: dict[type, SearchSpace] = {
    CNN: {"filters": IntDistribution(4, 100, log=True), **_DENSE_SPACE},
    MLP: _DENSE_SPACE,
    LSTM: {
        "layers": IntDistribution(1, 3),
        "units": IntDistribution(8, 100, log=True),
        **_TRAINING_SPACE,
    },
    RegressionTree: {
        "max_leaf_nodes": IntDistribution(10, 100, step=5),
        "max_depth": IntDistribution(3, 30),
        "min_samples_leaf": IntDistribution(1, 100, log=True),
    },
    BoostedTrees: {
        "max_iter": IntDistribution(50, 500, step=50),
        "max_depth": IntDistribution(3, 9),
        "learning_rate": FloatDistribution(0.02, 0.5, log=True),
        "min_samples_leaf": IntDistribution(1, 100, log=True),
    },
    Streaming: {
        "units": IntDistribution(64, 512, step=64),
        "learning_rate": FloatDistribution(3e-4, 3e-2, log=True),
    },
}


def get_search_space(model: object) -> SearchSpace:
    if is_sklearn_tree(model):
        return _SEARCH_SPACES[RegressionTree]
    for model_class, search_space in _SEARCH_SPACES.items():
        if isinstance(model, model_class):
            return search_space
    raise ValueError(
        f"There is no built-in domain for {type(model).__name__}. Pass `domain`, for example "
        'domain={"alpha": optuna.distributions.FloatDistribution(1e-3, 10, log=True)}.'
    )


def suggest_value(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> object:
    """Sample the hyperparameter `name` of `trial` from `distribution`."""
    match distribution:
        case CategoricalDistribution(choices=choices):
            return trial.suggest_categorical(name, choices)
        case IntDistribution(low=low, high=high, step=step, log=log):
            return trial.suggest_int(name, low, high, step=step, log=log)
        case FloatDistribution():
            return trial.suggest_float(
                name,
                distribution.low,
                distribution.high,
                step=distribution.step,
                log=distribution.log,
            )
    raise TypeError(
        f"`domain[{name!r}]` must be a categorical, integer or float distribution, "
        f"not {type(distribution).__name__}."
    )


def is_in_support(distribution: BaseDistribution, value: object) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    low, high, step = (getattr(distribution, name) for name in ("low", "high", "step"))
    return (
        isinstance(value, type(low))
        and low <= value <= high
        and not (step and (value - low) % step)
    )
