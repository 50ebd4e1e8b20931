"""`tune`: hyperparameter search with Optuna."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from lyapjax.core.formatting import format_value
from lyapjax.core.progress import Progress
from lyapjax.core.status import ComputationError
from lyapjax.core.validation import check_choice, check_integer, check_positive, check_seed
from lyapjax.storage.files import as_path
from lyapjax.surrogates.datasets import Dataset
from lyapjax.surrogates.fitting import Model, check_fit_arguments, fit_uncalibrated
from lyapjax.surrogates.hyperparameters import (
    get_hyperparameters,
    limit_epochs,
    replace_hyperparameters,
)
from lyapjax.surrogates.journal import compute_study_name, open_journal
from lyapjax.surrogates.search_spaces import (
    SearchSpace,
    get_search_space,
    is_in_support,
    suggest_value,
)
from lyapjax.surrogates.training import ProgressCallback

_OUTCOMES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}
_FINISHED_STATES = tuple(_OUTCOMES.values())
_PRUNING_STAGE_COUNT = 10
"""Trials are compared at equal fractions of training, since the schedule scales with `epochs`."""
_STARTUP_TRIAL_COUNT = 5
"""The number of trials that must complete before any is pruned."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The result of `tune`."""

    model: Model
    """An unfitted model with the best hyperparameters."""
    score: float
    """The validation R² of that model, averaged over the exponents."""
    study: optuna.Study
    """All trials, for use with Optuna's tables and plots."""

    @property
    def outcomes(self) -> dict[str, int]:
        """The number of complete, pruned and failed trials."""
        states = [trial.state for trial in self.study.trials]
        return {name: states.count(state) for name, state in _OUTCOMES.items()}

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.outcomes.items())
        return f"Tuning: {counts}\n  model  {self.model!r}\n  score  {self.score:.4f}"


def tune(
    model: Model | type[Model],
    train: Dataset,
    valid: Dataset,
    *,
    trials: int = 50,
    storage: str | os.PathLike[str] | None = None,
    domain: SearchSpace | None = None,
    budget: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Tuning:
    """Search for the hyperparameters that maximize the validation R².

    A trial that raises an exception is recorded as failed, and the search continues.

    Args:
        model: A class such as `MLP`, or an instance. An instance is the first trial, and supplies
            the hyperparameters that are not searched.
        trials: The total number of trials, including those already in `storage`.
        storage: A journal file that records every trial. The same call resumes from it after an
            interruption, and several processes may make that call concurrently. Another model or
            data set gets a separate search in the same file.
        domain: An Optuna distribution for each hyperparameter to search. It replaces the built-in
            search space.
        budget: The maximum number of multiply-adds in the forward passes of one network. Large
            networks get fewer epochs, so that all trials take a similar time. A budget of 6e10
            takes about 5 s on one core.
    """
    base_model = model() if isinstance(model, type) else model
    check_fit_arguments(base_model, train, valid)
    trials, seed = check_integer("trials", trials, minimum=1), check_seed(seed)
    budget = check_positive("budget", budget)
    search_space = get_search_space(base_model) if domain is None else domain
    base_values = get_hyperparameters(base_model)
    _check_search_space(search_space, base_values)
    baseline = {
        name: base_values[name]
        for name, distribution in search_space.items()
        if is_in_support(distribution, base_values[name])
    }

    def build_model(values: Mapping[str, object]) -> Model:
        return limit_epochs(replace_hyperparameters(base_model, **values), train, budget)

    def run_trial(study: optuna.Study, *, can_prune: bool) -> None:
        trial = study.ask()
        # Each trial has its own seed, so that a resumed or concurrent search repeats no trial.
        (trial_seed,) = np.random.SeedSequence([seed, trial.number]).generate_state(1)
        study.sampler = optuna.samplers.TPESampler(seed=int(trial_seed))
        values = {name: suggest_value(trial, name, search_space[name]) for name in search_space}
        callback = _make_pruning_callback(trial, can_prune=can_prune)
        try:
            surrogate = fit_uncalibrated(build_model(values), train, valid, callback)
            study.tell(trial, float(surrogate.score(valid).mean()))
        except optuna.TrialPruned:
            study.tell(trial, state=TrialState.PRUNED)
        except Exception as error:
            trial.set_user_attr("error", f"{type(error).__name__}: {error}")
            study.tell(trial, state=TrialState.FAIL)

    with suppress_optuna_logging(), contextlib.closing(Progress(progress)) as progress_bar:
        study = optuna.create_study(
            storage=None if storage is None else open_journal(as_path("storage", storage)),
            study_name=compute_study_name(base_model, (train, valid), search_space, budget, seed),
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(
                n_startup_trials=_STARTUP_TRIAL_COUNT, n_warmup_steps=_PRUNING_STAGE_COUNT // 2
            ),
            load_if_exists=True,
        )
        is_baseline_pending = _enqueue_baseline(study, baseline)
        while (count := len(_get_trials(study, *_FINISHED_STATES))) < trials or is_baseline_pending:
            progress_bar.report(f"tuning {type(base_model).__name__}", count / trials)
            run_trial(study, can_prune=not is_baseline_pending)
            is_baseline_pending = False
    if not _get_trials(study, TrialState.COMPLETE):
        last_error = _get_trials(study, *_FINISHED_STATES)[-1].user_attrs.get("error")
        raise ComputationError(f"Every trial failed. The last error was: {last_error}")
    return Tuning(build_model(study.best_params), study.best_value, study)


@contextlib.contextmanager
def suppress_optuna_logging() -> Iterator[None]:
    """Hide Optuna's messages below the level of warnings."""
    previous_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(previous_verbosity, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(previous_verbosity)


def _check_search_space(search_space: object, hyperparameter_names: Collection[str]) -> None:
    if not isinstance(search_space, Mapping):
        raise TypeError(
            f"`domain` must be a dict of Optuna distributions, not {format_value(search_space)}."
        )
    for name, distribution in search_space.items():
        check_choice("setting", name, hyperparameter_names)
        if not isinstance(distribution, optuna.distributions.BaseDistribution):
            raise TypeError(
                f"`domain[{name!r}]` must be a distribution from optuna.distributions, "
                f"not {format_value(distribution)}."
            )


def _get_trials(study: optuna.Study, *states: TrialState) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=states)


def _enqueue_baseline(study: optuna.Study, baseline: dict[str, object]) -> bool:
    """Enqueue a trial of `baseline` unless one has finished, and return whether it is pending."""
    # An interrupted trial stays in the state RUNNING permanently, so only finished trials count.
    finished_trials = _get_trials(study, *_FINISHED_STATES)
    if any(baseline.items() <= trial.params.items() for trial in finished_trials):
        return False
    if not _get_trials(study, TrialState.WAITING):
        study.enqueue_trial(baseline)
    return True


def _make_pruning_callback(trial: optuna.Trial, *, can_prune: bool) -> ProgressCallback:
    stage = 0

    def report_progress(fraction: float, loss: float) -> None:
        nonlocal stage
        while stage < min(int(fraction * _PRUNING_STAGE_COUNT), _PRUNING_STAGE_COUNT - 1):
            stage += 1
            trial.report(1 - loss, stage)  # On standardized targets, this approximates R².
            if can_prune and trial.should_prune():
                raise optuna.TrialPruned

    return report_progress
