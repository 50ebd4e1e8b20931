"""`lyapjax study` and `study`, end to end."""

import json
import re

import numpy as np
import pytest

import lyapjax as lj
from lyapjax.cli import main
from lyapjax.surrogates.replication import experiments

SMALL_PROTOCOL = {
    "systems": ["lorenz63"],
    "algorithms": ["tree"],
    "histories": [1],
    "examples": 3000,
    "trials": 2,
    "shuffles": 2,
    "sizes": [1000],
    "beyond": [],
}


def run_command(directory, **changes):
    options = [
        [f"--{name}", *np.ravel(value)] for name, value in (SMALL_PROTOCOL | changes).items()
    ]
    return main(["study", str(directory), *(str(token) for option in options for token in option)])


@pytest.mark.slow
def test_command_writes_results_and_report_and_resumes(tmp_path, capsys, monkeypatch):
    model = lj.surrogates.Streaming(epochs=1, units=16)
    extensions = {"streaming": experiments.Extension("Streaming", model, uses_long_lags=False)}
    monkeypatch.setattr(experiments, "EXTENSIONS", extensions)
    monkeypatch.setattr("lyapjax.surrogates.replication.runner.EXTENSIONS", extensions)
    changes = {"algorithms": ["tree", "MLP"], "budget": 2e8, "beyond": ["lorenz63"]}
    assert run_command(tmp_path, **changes) == 0
    assert "R² of λ₁" in capsys.readouterr().out
    results = json.loads((tmp_path / "results.json").read_text())
    tree, network = results["configurations"]
    scores = [fit["r2"] for fit in tree["shuffles"]]
    np.testing.assert_allclose(tree["r2_mean"], np.mean(scores, axis=0))
    np.testing.assert_allclose(tree["r2_deviation"], np.std(scores, axis=0, ddof=1))
    assert scores[0] != scores[1]
    assert min(tree["r2_mean"][0], network["r2_mean"][0], results["beyond"][0]["r2"][0]) > 0.5

    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert set(re.findall(r'(?:src|href)="(\w+)', report)) == {"data"}
    assert report.count("<img") == 5
    assert f"{tree['r2_mean'][0]:.3f} ± " in report

    # Only the deleted step is recomputed, so the other records retain even their timings.
    (tmp_path / "steps" / "lorenz63-tree-1-shuffle2.json").unlink()
    resumed = lj.surrogates.study(tmp_path, **SMALL_PROTOCOL | changes)
    assert resumed["configurations"][0]["r2_mean"] == tree["r2_mean"]
    assert (resumed["configurations"][1], resumed["beyond"]) == (network, results["beyond"])

    assert run_command(tmp_path, **changes, trials=3) == 2
    assert "contains a study with trials = 2" in capsys.readouterr().err


def test_study_with_sklearn_tree_continues_after_a_failed_fit(tmp_path, monkeypatch):
    def raise_divergence(*_, **__):
        raise lj.ComputationError("Training diverged.")

    monkeypatch.setattr(experiments, "fit", raise_divergence)
    (record,) = lj.surrogates.study(tmp_path, **SMALL_PROTOCOL, tree="sklearn")["configurations"]
    assert record["shuffles"][0]["error"] == "Training diverged."
    assert record["r2_mean"] == record["shuffles"][1]["r2"]
    assert record["settings"]["criterion"] == "squared_error"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"systems": ["lorenz"]}, "Did you mean lorenz"),
        ({"trials": 0}, "at least 1"),
        ({"algorithms": []}, "nothing to study"),
        ({"sizes": [10**10]}, "GiB"),
    ],
)
def test_invalid_options_create_no_files(changes, message, tmp_path, capsys):
    assert run_command(tmp_path / "study", **changes) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_directory_with_unrelated_files_is_not_modified(tmp_path, capsys):
    (tmp_path / "results.json").write_text("unrelated")
    assert run_command(tmp_path) == 2
    assert "new or empty directory" in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == "unrelated"
