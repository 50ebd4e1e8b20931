"""The systems, algorithms and sizes of the study."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from lyapjax import systems
from lyapjax.core.formatting import format_value
from lyapjax.core.memory import require_memory
from lyapjax.core.optional_dependencies import import_optional
from lyapjax.core.validation import check_choice, check_integer, check_positive
from lyapjax.dynamics.system import System
from lyapjax.surrogates.fitting import Model
from lyapjax.surrogates.networks import CNN, LSTM, MLP
from lyapjax.surrogates.trees import RegressionTree

DT = 0.01
INTERVAL = 0.04
"""The length of a window, in the time units of the system."""
EXPONENT_COUNT = 3
ALGORITHMS = {"tree": RegressionTree, "MLP": MLP, "CNN": CNN, "LSTM": LSTM}

_MAX_EPOCHS = 200
_DATASET_COPY_COUNT = 4
"""A data set is in memory as generated, shuffled, split and standardized."""
_MIN_VALUES = {"examples": 2000, "trials": 1, "shuffles": 1, "seed": 0}
_MIN_DATA_SIZE = 100


class StudySystem(NamedTuple):
    title: str
    system: System
    long_lags: tuple[int, ...]
    """Lags in steps, which double up to a few times the convergence time of the tangent basis."""


def _make_doubling_lags(first: int, count: int) -> tuple[int, ...]:
    return (0, *(first * 2**power for power in range(count)))


STUDY_SYSTEMS = {
    "lorenz63": StudySystem(
        "Lorenz 63", systems.lorenz63().replace(dt=DT), _make_doubling_lags(5, 7)
    ),
    "rossler": StudySystem(
        "Rössler", systems.rossler(a=0.37).replace(dt=DT), _make_doubling_lags(25, 7)
    ),
    "lorenz96": StudySystem(
        "Lorenz 96", systems.lorenz96().replace(dt=DT), _make_doubling_lags(8, 4)
    ),
}


class Configuration(NamedTuple):
    system: str
    algorithm: str
    history: int

    def __str__(self) -> str:
        return f"{self.system}-{self.algorithm}-{self.history}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyProtocol:
    """The settings of a study. The field names are arguments of `study` and keys of its files."""

    systems: tuple[str, ...] = ("lorenz63", "rossler")
    algorithms: tuple[str, ...] = tuple(ALGORITHMS)
    histories: tuple[int, ...] = (1, 6)
    examples: int = 100_000
    trials: int = 50
    shuffles: int = 30
    sizes: tuple[int, ...] = (50_000, 100_000, 1_000_000)
    budget: float = 6e10
    """The multiply-adds of one fit of a network, as in `tune`."""
    tree: str = "lyapjax"
    """The implementation of the regression tree: "lyapjax" or "sklearn"."""
    beyond: tuple[str, ...] = tuple(STUDY_SYSTEMS)
    """The systems for the extension experiments, with long lags and streaming."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("systems", "algorithms", "histories", "sizes", "beyond"):
            values = getattr(self, name)
            if not (isinstance(values, list | tuple) and all(map(np.isscalar, values))):
                raise TypeError(
                    f"`{name}` must be a list of names or numbers, not {format_value(values)}."
                )
            vars(self)[name] = tuple(dict.fromkeys(values))
        for system_name in self.systems + self.beyond:
            check_choice("system", system_name, STUDY_SYSTEMS)
        for algorithm in self.algorithms:
            check_choice("algorithm", algorithm, ALGORITHMS)
        check_choice("tree", self.tree, ["lyapjax", "sklearn"])
        for name, minimum in _MIN_VALUES.items():
            vars(self)[name] = check_integer(name, getattr(self, name), minimum=minimum)
        vars(self).update(
            histories=_check_integers("histories", self.histories, 1),
            sizes=tuple(sorted(_check_integers("sizes", self.sizes, _MIN_DATA_SIZE))),
            budget=check_positive("budget", self.budget, required=True),
        )
        if not (self.configurations or self.beyond):
            raise ValueError(
                "There is nothing to study. Pass nonempty `systems`, `algorithms` and `histories`, "
                "or a nonempty `beyond`."
            )
        max_size, max_history = max([self.examples, *self.sizes]), max(self.histories, default=1)
        require_memory(
            _DATASET_COPY_COUNT * max_size * EXPONENT_COUNT * max_history,
            np.dtype(float),
            f"{max_size:,} examples",
            "Reduce `examples` or `sizes`",
        )

    @property
    def configurations(self) -> list[Configuration]:
        grid = itertools.product(self.systems, self.histories, self.algorithms)
        return [Configuration(system, algorithm, history) for system, history, algorithm in grid]

    def create_model(self, algorithm: str) -> Model:
        """Return the untuned model from which the search for `algorithm` starts."""
        if algorithm != "tree":
            return ALGORITHMS[algorithm](epochs=_MAX_EPOCHS, patience=_MAX_EPOCHS // 2)
        if self.tree == "lyapjax":
            return RegressionTree()
        sklearn_tree = import_optional("sklearn.tree", 'tree="sklearn"')
        return sklearn_tree.DecisionTreeRegressor(max_leaf_nodes=100, random_state=0)


def _check_integers(name: str, values: tuple[object, ...], minimum: int) -> tuple[int, ...]:
    return tuple(
        check_integer(f"{name}[{i}]", value, minimum=minimum) for i, value in enumerate(values)
    )


PRESETS = {
    "full": StudyProtocol(),
    "quick": StudyProtocol(
        examples=20_000,
        trials=3,
        shuffles=2,
        sizes=(10_000, 20_000),
        budget=6e9,
        beyond=("lorenz63", "rossler"),
    ),
}
