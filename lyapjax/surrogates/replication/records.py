"""The schema of `results.json` and of the step files. All keys are part of format 1.

A step that fails has the key `error` in place of its results, so most keys are optional.
"""

from __future__ import annotations

from typing import Any, TypedDict


class StepRecord(TypedDict, total=False):
    error: str
    seconds: float


class TuningRecord(StepRecord, total=False):
    settings: dict[str, Any]
    """The best hyperparameters."""
    trials: dict[str, int]
    """The number of trials with each outcome."""


class FitRecord(StepRecord, total=False):
    """One fit of a tuned model, to a shuffled split or to a data set of another size."""

    shuffle: int
    examples: int
    r2: list[float]
    size: int | None
    """The number of weights of a network, or the maximum number of comparisons of the trees."""


class PredictionCost(TypedDict, total=False):
    microseconds: float
    """The time of a prediction, per window."""


class ConfigurationRecord(TuningRecord, PredictionCost, total=False):
    name: str
    system: str
    algorithm: str
    history: int
    r2_mean: list[float] | None
    r2_deviation: list[float] | None
    shuffles: list[FitRecord]
    sizes: list[FitRecord]


class ExtensionRecord(StepRecord, PredictionCost, total=False):
    name: str
    system: str
    title: str
    lags: list[int]
    r2: list[float]
    coverage: list[float]
    """For each exponent, the fraction of the windows whose 90% interval contains it."""
    unfamiliar: float
    """The fraction of the inputs that are flagged as out of distribution."""
    spin_up: int | None


class EngineCost(TypedDict):
    """Microseconds per window."""

    exponents: float
    """With tangent vectors."""
    states: float
    """Without tangent vectors."""


class MachineRecord(TypedDict):
    lyapjax: str
    jax: str
    device: str
    processor: str
    cores: int


class StudyResults(TypedDict):
    protocol: dict[str, Any]
    machine: MachineRecord
    configurations: list[ConfigurationRecord]
    beyond: list[ExtensionRecord]
    engine: dict[str, EngineCost]
