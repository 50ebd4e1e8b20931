"""`tuned`: the best hyperparameters of the full study, which are shipped in tuned.json."""

from __future__ import annotations

import json
from importlib import resources

from lyapjax.core.formatting import format_value
from lyapjax.core.validation import check_choice
from lyapjax.surrogates.replication.protocol import ALGORITHMS


def tuned[Model](model: type[Model], system: str, *, history: int = 1) -> Model:
    """Return an unfitted model with the best hyperparameters that the full study found.

    Args:
        model: `MLP`, `CNN`, `LSTM` or `RegressionTree`.
        system: "lorenz63" or "rossler".
        history: 1 or 6.

    Example:
        >>> import lyapjax as lj
        >>> tuned(lj.surrogates.RegressionTree, "rossler", history=6).max_leaf_nodes <= 100
        True
    """
    if not any(model is model_class for model_class in ALGORITHMS.values()):
        names = ", ".join(model_class.__name__ for model_class in ALGORITHMS.values())
        raise ValueError(f"`model` must be one of the classes {names}, not {format_value(model)}.")
    by_system = json.loads(resources.files(__package__).joinpath("tuned.json").read_bytes())
    by_history = by_system[check_choice("system", system, by_system)]
    by_model = by_history[check_choice("history", str(history), by_history)]
    return model(**by_model[model.__name__])
