"""The experiments of the study."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, cast

import numpy as np

from lyapjax.core.status import ComputationError
from lyapjax.surrogates.datasets import Dataset
from lyapjax.surrogates.fitting import Model, fit, fit_uncalibrated
from lyapjax.surrogates.hyperparameters import get_hyperparameters, replace_hyperparameters
from lyapjax.surrogates.networks import MLP, Network
from lyapjax.surrogates.regressors import ForestPredictor
from lyapjax.surrogates.replication.directory import StudyDirectory
from lyapjax.surrogates.replication.protocol import (
    EXPONENT_COUNT,
    INTERVAL,
    STUDY_SYSTEMS,
    Configuration,
    StudyProtocol,
)
from lyapjax.surrogates.replication.records import (
    ConfigurationRecord,
    ExtensionRecord,
    FitRecord,
    StepRecord,
    TuningRecord,
)
from lyapjax.surrogates.sampling import dataset
from lyapjax.surrogates.streaming.model import Streaming
from lyapjax.surrogates.trees import BoostedTrees
from lyapjax.surrogates.tuning import tune

type Experiment[Record] = Generator[None, None, Record]
"""Yields after each step, so that the caller can report progress or stop, and returns a record."""


class Extension(NamedTuple):
    """An untuned model that the study adds to those of the paper."""

    title: str
    model: Model
    uses_long_lags: bool


EXTENSIONS = {  # The keys are part of file names.
    "one-state": Extension("MLP, 1 state", MLP(), uses_long_lags=False),
    "far-boosting": Extension(
        "Boosting, far lags", BoostedTrees(max_iter=300), uses_long_lags=True
    ),
    "far-network": Extension("MLP, far lags", MLP(), uses_long_lags=True),
    "streaming": Extension("Streaming", Streaming(), uses_long_lags=False),
}

TUNING_SHUFFLE = 0
"""The split for tuning. No reported score uses it, because it selected the hyperparameters."""
SAVED_SHUFFLE = 1
"""The split whose surrogate is calibrated and saved."""

_DATASET_LOCK = threading.Lock()
"""Prevents several threads from compiling the same integrator at once."""


def generate_dataset(
    system_name: str,
    example_count: int,
    seed: int,
    *,
    history: int | None = None,
    lags: Sequence[int] | None = None,
) -> Dataset:
    with _DATASET_LOCK:
        return dataset(
            STUDY_SYSTEMS[system_name].system,
            examples=example_count,
            interval=INTERVAL,
            history=history,
            lags=lags,
            k=EXPONENT_COUNT,
            seed=seed,
            progress=False,
        )


def generate_shuffled_split(
    protocol: StudyProtocol, system_name: str, history: int, shuffle: int
) -> tuple[Dataset, ...]:
    """Return the training, validation and test sets of the random split numbered `shuffle`."""
    data = generate_dataset(system_name, protocol.examples, protocol.seed, history=history)
    return data.split(shuffle=True, seed=shuffle)


def count_steps(protocol: StudyProtocol) -> int:
    steps_per_configuration = protocol.trials + protocol.shuffles + len(protocol.sizes)
    extension_count = len(EXTENSIONS) * len(protocol.beyond)
    return steps_per_configuration * len(protocol.configurations) + extension_count


def run_configuration(
    protocol: StudyProtocol, configuration: Configuration, directory: StudyDirectory
) -> Experiment[ConfigurationRecord]:
    """Tune one algorithm on one type of input, then fit it to each shuffle and each data size."""
    name, system_name, history = str(configuration), configuration.system, configuration.history
    untuned_model = protocol.create_model(configuration.algorithm)

    @functools.cache
    def get_tuning_sets() -> tuple[Dataset, Dataset]:
        train, valid, _ = generate_shuffled_split(protocol, system_name, history, TUNING_SHUFFLE)
        return train, valid

    def run_trials(trial_count: int) -> TuningRecord:
        result = tune(
            untuned_model,
            *get_tuning_sets(),
            trials=trial_count,
            storage=directory.get_journal_path(name),
            budget=protocol.budget,
            seed=protocol.seed,
            progress=False,
        )
        return {"settings": get_hyperparameters(result.model), "trials": result.outcomes}

    for trial_count in range(1, protocol.trials + 1):
        tuning = _run_step(directory, f"{name}-trial{trial_count}", run_trials, trial_count)
        yield
    shuffles, sizes = [], []
    if "error" not in tuning:
        model = replace_hyperparameters(untuned_model, **tuning["settings"])
        fit_shuffle = functools.partial(_fit_shuffle, protocol, configuration, directory, model)
        for shuffle in range(1, protocol.shuffles + 1):
            shuffles.append(_run_step(directory, f"{name}-shuffle{shuffle}", fit_shuffle, shuffle))
            yield
        fit_size = functools.partial(_fit_size, protocol, configuration, model)
        for size in protocol.sizes:
            sizes.append(_run_step(directory, f"{name}-size{size}", fit_size, size))
            yield
    tuning.pop("seconds", None)  # This is the time of the last trial only.
    scores = np.array([record["r2"] for record in shuffles if "r2" in record])
    return {
        "name": name,
        "system": system_name,
        "algorithm": configuration.algorithm,
        "history": history,
        **tuning,
        "r2_mean": scores.mean(axis=0).tolist() if len(scores) else None,
        "r2_deviation": scores.std(axis=0, ddof=1).tolist() if len(scores) > 1 else None,
        "shuffles": shuffles,
        "sizes": sizes,
    }


def run_extension(
    protocol: StudyProtocol, system_name: str, key: str, directory: StudyDirectory
) -> Experiment[ExtensionRecord]:
    """Fit `EXTENSIONS[key]` to contiguous blocks, and evaluate it on an independent trajectory."""
    name, extension = f"{system_name}-{key}", EXTENSIONS[key]
    lags = STUDY_SYSTEMS[system_name].long_lags if extension.uses_long_lags else (0,)

    def fit_and_evaluate(seed: int) -> ExtensionRecord:
        train, valid, _ = generate_dataset(system_name, protocol.examples, seed, lags=lags).split()
        surrogate = fit(extension.model, train, valid, progress=False)
        surrogate.save(directory.get_model_path(name))
        test = generate_dataset(system_name, protocol.examples, seed + 1, lags=lags)
        lower, upper = surrogate.predict_interval(test)
        is_covered = (lower <= test.targets) & (test.targets <= upper)
        return {
            "r2": surrogate.score(test).tolist(),
            "coverage": is_covered.mean(axis=0).tolist(),
            "unfamiliar": float(surrogate.is_unfamiliar(test).mean()),
            "spin_up": getattr(surrogate, "spin_up", None),
        }

    record = _run_step(directory, name, fit_and_evaluate, protocol.seed)
    yield
    return {
        "name": name,
        "system": system_name,
        "title": extension.title,
        "lags": list(lags),
        **record,
    }


def _fit_shuffle(
    protocol: StudyProtocol,
    configuration: Configuration,
    directory: StudyDirectory,
    model: Model,
    shuffle: int,
) -> FitRecord:
    train, valid, test = generate_shuffled_split(
        protocol, configuration.system, configuration.history, shuffle
    )
    if shuffle == SAVED_SHUFFLE:
        surrogate = fit(_replace_seed(model, shuffle), train, valid, progress=False)
        surrogate.save(directory.get_model_path(str(configuration)))
    else:
        surrogate = fit_uncalibrated(_replace_seed(model, shuffle), train, valid)
    predictor = surrogate.predictor
    size = (
        predictor.forest.max_comparison_count
        if isinstance(predictor, ForestPredictor)
        else predictor.size
    )
    return {"shuffle": shuffle, "r2": surrogate.score(test).tolist(), "size": size}


def _fit_size(
    protocol: StudyProtocol, configuration: Configuration, model: Model, example_count: int
) -> FitRecord:
    system_name, history = configuration.system, configuration.history
    data = generate_dataset(system_name, example_count, protocol.seed, history=history)
    train, valid, _ = data.split(shuffle=True)
    surrogate = fit_uncalibrated(_replace_seed(model, 0), train, valid)
    test = generate_dataset(system_name, protocol.examples, protocol.seed + 1, history=history)
    return {"examples": example_count, "r2": surrogate.score(test).tolist()}


def _replace_seed(model: Model, seed: int) -> Model:
    return replace_hyperparameters(model, seed=seed) if isinstance(model, Network) else model


def _run_step[Record: StepRecord](
    directory: StudyDirectory, name: str, function: Callable[[int], Record], argument: int
) -> Record:
    """Return the stored or new record of a timed step. A `ComputationError` is also recorded."""

    def compute_record() -> Record:
        start_time = time.perf_counter()
        try:
            record = function(argument)
        except ComputationError as error:
            record = cast("Record", {"error": str(error)})
        record["seconds"] = round(time.perf_counter() - start_time, 2)
        return record

    return directory.run_step(name, compute_record)
