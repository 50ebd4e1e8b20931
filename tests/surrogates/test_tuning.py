"""Hyperparameter search."""

import subprocess
import sys
import time

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import lyapjax as lj
from lyapjax.surrogates import CNN, LSTM, MLP, Dataset, RegressionTree, tune, tuned
from lyapjax.surrogates.hyperparameters import get_hyperparameters, limit_epochs
from lyapjax.surrogates.search_spaces import get_search_space, is_in_support

SETUP = """
import numpy as np
from optuna.distributions import FloatDistribution
from sklearn.linear_model import Ridge
from lyapjax.surrogates import Dataset, tune
x = np.random.default_rng(0).normal(size=(600, 2))
train, valid, _ = Dataset(x, x[:, 0] + x[:, 1] ** 2).split()
def run_search(trials, storage):
    domain = {"alpha": FloatDistribution(0.1, 1e4, log=True)}
    return tune(Ridge, train, valid, trials=trials, storage=storage, domain=domain, progress=False)
"""
exec(SETUP, namespace := {})
run_search, TRAIN, VALID = namespace["run_search"], namespace["train"], namespace["valid"]


def get_alphas(tuning):
    return [trial.params["alpha"] for trial in tuning.study.trials if trial.value is not None]


def test_resumed_search_matches_uninterrupted_search(tmp_path):
    run_search(5, tmp_path / "trials")
    resumed, uninterrupted = run_search(14, tmp_path / "trials"), run_search(14, None)
    assert get_alphas(resumed) == get_alphas(uninterrupted)
    assert len(set(get_alphas(uninterrupted))) == 14
    assert get_alphas(uninterrupted)[0] == Ridge().alpha
    assert resumed.model.alpha == resumed.study.best_params["alpha"]


@pytest.mark.parametrize("interruption_count", [1, 2])
def test_baseline_is_scored_after_an_interrupted_first_trial(
    tmp_path, monkeypatch, interruption_count
):
    def interrupt_fit(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("lyapjax.surrogates.tuning.fit_uncalibrated", interrupt_fit)
        for _ in range(interruption_count):
            with pytest.raises(KeyboardInterrupt):
                run_search(3, tmp_path / "trials")
    assert get_alphas(run_search(2, tmp_path / "trials"))[0] == Ridge().alpha
    assert get_alphas(run_search(4, tmp_path / "trials")).count(Ridge().alpha) == 1


@pytest.mark.filterwarnings("ignore:.*lock file")
@pytest.mark.slow
def test_processes_share_a_journal_and_survive_a_kill(tmp_path):
    path = tmp_path / "trials"

    def start_process(trials):
        return subprocess.Popen(
            [sys.executable, "-c", f"{SETUP}run_search({trials}, {str(path)!r})"]
        )

    killed, survivor = start_process(10**6), start_process(40)
    try:
        while survivor.poll() is None and not (path.exists() and path.stat().st_size > 8000):
            time.sleep(0.05)
    finally:
        killed.kill()
    assert (killed.wait() != 0, survivor.wait()) == (True, 0)
    result = run_search(1, path)
    assert result.outcomes["complete"] >= 40
    assert len(set(get_alphas(result))) >= result.outcomes["complete"] - 1


def test_different_model_or_data_gets_a_separate_study(tmp_path):
    first = tune(RegressionTree, TRAIN, VALID, trials=3, storage=tmp_path / "trials")
    other_model = tune(DecisionTreeRegressor, TRAIN, VALID, trials=2, storage=tmp_path / "trials")
    other_data = tune(RegressionTree, TRAIN, VALID[:50], trials=1, storage=tmp_path / "trials")
    assert [len(result.study.trials) for result in (first, other_model, other_data)] == [3, 2, 1]
    assert isinstance(other_model.model, DecisionTreeRegressor)
    assert first.score == lj.surrogates.fit(first.model, TRAIN, VALID).score(VALID).mean()


def test_search_continues_after_pruned_and_failed_trials():
    model = MLP(layers=1, units=16, epochs=10, learning_rate=0.03)
    search_space = {"learning_rate": CategoricalDistribution([1e-6, 0.02, 0.03, 0.04, 1e30])}
    result = tune(model, TRAIN, VALID, trials=20, domain=search_space)
    assert min(result.outcomes.values()) > 0
    assert result.score > 0.9
    assert (result.model.units, result.model.epochs) == (16, 10)
    with pytest.raises(lj.ComputationError, match=r"Every trial failed.*diverged"):
        tune(model, TRAIN, VALID, trials=2, domain={"learning_rate": FloatDistribution(1e29, 1e30)})


def test_budget_gives_larger_networks_fewer_epochs():
    models = [MLP(layers=1, units=8), MLP(), MLP(layers=10, units=200)]
    small, medium, large = (limit_epochs(model, TRAIN, 2e8).epochs for model in models)
    assert 60 == small > medium > large == 1


@pytest.mark.parametrize("model_class", [MLP, CNN, LSTM, RegressionTree])
def test_shipped_hyperparameters_lie_in_the_search_space(model_class):
    for system in ("lorenz63", "rossler"):
        for history in (1, 6):
            model = tuned(model_class, system, history=history)
            domain, settings = get_search_space(model), get_hyperparameters(model)
            assert all(is_in_support(domain[name], settings[name]) for name in domain)


def test_invalid_arguments_are_rejected(tmp_path):
    (unrelated_file := tmp_path / "notes.txt").write_text("keep me")
    for call, message in [
        (lambda: run_search(1, unrelated_file), "not a journal"),
        (lambda: tune(Ridge, TRAIN, VALID), "no built-in domain"),
        (lambda: tune(MLP, TRAIN, VALID, domain={"unit": None}), "Did you mean units"),
        (lambda: tune(MLP, TRAIN, Dataset(np.zeros((20, 3)), np.zeros(20))), "differ"),
        (lambda: tuned(MLP, "henon"), "Choose from: lorenz63, rossler"),
        (lambda: tuned(MLP(), "rossler"), "one of the classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert unrelated_file.read_text() == "keep me"
