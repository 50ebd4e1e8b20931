"""The tables of the study's report."""

from __future__ import annotations

from lyapjax.surrogates.replication.protocol import ALGORITHMS, EXPONENT_COUNT, STUDY_SYSTEMS
from lyapjax.surrogates.replication.records import ConfigurationRecord, PredictionCost, StudyResults
from lyapjax.surrogates.search_spaces import get_search_space

type Table = list[list[str]]
"""Rows of cells. The first row is the header."""

_CONFIGURATION_HEADERS = ["System", "States", "Algorithm"]
_SCORE_HEADERS = ["R² of λ₁", "R² of λ₂", "R² of λ₃"]
_COST_HEADER = "µs per window"


def tabulate_scores(results: StudyResults) -> Table:
    table = [[*_CONFIGURATION_HEADERS, *_SCORE_HEADERS, "Size", _COST_HEADER]]
    for record in results["configurations"]:
        labels, means = _format_configuration(record), record["r2_mean"]
        if means is None:
            table.append([*labels, "failed", "", "", "", ""])
            continue
        suffixes = [f" ± {std:.3f}" for std in record["r2_deviation"] or ()] or [
            ""
        ] * EXPONENT_COUNT
        scores = [f"{mean:.3f}{suffix}" for mean, suffix in zip(means, suffixes, strict=True)]
        size = max(fit.get("size") or 0 for fit in record["shuffles"])
        table.append([*labels, *scores, f"{size:,}", _format_prediction_cost(record)])
    return table


def tabulate_hyperparameters(results: StudyResults) -> Table:
    table = [[*_CONFIGURATION_HEADERS, "Hyperparameters", "Trials"]]
    for record in results["configurations"]:
        labels = _format_configuration(record)
        if "error" in record:
            table.append([*labels, record["error"], ""])
            continue
        tuned_names = [*get_search_space(ALGORITHMS[record["algorithm"]]()), "epochs"]
        hyperparameters = ", ".join(
            f"{name}={format(value, '.2g' if isinstance(value, float) else '')}"
            for name, value in record["settings"].items()
            if name in tuned_names
        )
        trials = ", ".join(f"{count} {name}" for name, count in record["trials"].items() if count)
        table.append([*labels, hyperparameters, trials])
    return table


def tabulate_extensions(results: StudyResults) -> Table:
    table = [["System", "Model", *_SCORE_HEADERS, "Coverage at 90%", "Flagged", _COST_HEADER]]
    for record in results["beyond"]:
        labels = [STUDY_SYSTEMS[record["system"]].title, record["title"]]
        if "error" in record:
            table.append([*labels, record["error"], "", "", "", "", ""])
            continue
        scores = [f"{score:.4f}" for score in record["r2"]]
        coverage = ", ".join(f"{100 * fraction:.1f}" for fraction in record["coverage"]) + "%"
        flagged = f"{record['unfamiliar']:.2%}"
        table.append([*labels, *scores, coverage, flagged, _format_prediction_cost(record)])
    return table


def tabulate_engine_costs(results: StudyResults) -> Table:
    rows = [
        [STUDY_SYSTEMS[name].title, _format_time(cost["exponents"]), _format_time(cost["states"])]
        for name, cost in results["engine"].items()
    ]
    return [["System", f"States and exponents, {_COST_HEADER}", "States only"], *rows]


def _format_configuration(record: ConfigurationRecord) -> list[str]:
    return [STUDY_SYSTEMS[record["system"]].title, str(record["history"]), record["algorithm"]]


def _format_prediction_cost(record: PredictionCost) -> str:
    return _format_time(record["microseconds"]) if "microseconds" in record else ""


def _format_time(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 10 else 1}f}"
