"""The study's report, a self-contained HTML page."""

from __future__ import annotations

import base64
import html
import io
import itertools
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from lyapjax.surrogates.datasets import Dataset
from lyapjax.surrogates.loading import load
from lyapjax.surrogates.replication import figures, tables
from lyapjax.surrogates.replication.directory import StudyDirectory
from lyapjax.surrogates.replication.experiments import (
    SAVED_SHUFFLE,
    generate_dataset,
    generate_shuffled_split,
)
from lyapjax.surrogates.replication.protocol import DT, INTERVAL, STUDY_SYSTEMS, StudyProtocol
from lyapjax.surrogates.replication.records import StudyResults
from lyapjax.surrogates.replication.timing import TIMED_CALL_COUNT, TIMED_WINDOW_COUNT

_STYLESHEET = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66em; margin: 2em auto; padding: 0 1em;
       color: #222; background: white }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .25em .7em; border-bottom: 1px solid #ddd; text-align: left }
div { overflow-x: auto } img { max-width: 100% } summary { cursor: pointer; margin: .5em 0 }
"""


def render_report(results: StudyResults, protocol: StudyProtocol, directory: StudyDirectory) -> str:
    machine = results["machine"]
    body = [
        _render_text("h1", "Surrogates for local Lyapunov exponents"),
        _render_text(
            "p",
            f"After Ayers et al., QJRMS 149 (2023). RK4 with step {DT}, windows of {INTERVAL}, "
            f"{protocol.examples:,} examples. lyapjax {machine['lyapjax']} and JAX "
            f"{machine['jax']} on {machine['device']}, {machine['cores']} cores.",
        ),
    ]
    if results["configurations"]:
        body += _render_scores(results, protocol)
        body += _render_predictions(results, protocol, directory)
    if results["beyond"]:
        body += _render_extensions(results, protocol, directory)
    body += [
        _render_text("h2", "The cost of computing the exponents directly"),
        _render_text(
            "p",
            f"Every time is the minimum of {TIMED_CALL_COUNT} calls on "
            f"{TIMED_WINDOW_COUNT:,} windows.",
        ),
        _render_table(tables.tabulate_engine_costs(results)),
    ]
    head = f'<meta charset="utf-8"><title>lyapjax study</title><style>{_STYLESHEET}</style>'
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(body)}</body></html>'


def _render_scores(results: StudyResults, protocol: StudyProtocol) -> Iterator[str]:
    records = results["configurations"]
    yield _render_text("h2", "Accuracy")
    yield _render_text(
        "p",
        f"The mean and standard deviation of test R² over {protocol.shuffles} shuffled 60/20/20 "
        "splits. Size is the number of weights of a network, or the maximum number of comparisons "
        "of the trees.",
    )
    yield _render_table(tables.tabulate_scores(results))
    yield _render_figure(figures.plot_scores(records), "R² on each shuffle")
    yield _render_text("h2", "Hyperparameters")
    yield _render_text(
        "p",
        f"The best of {protocol.trials} trials on a separate shuffled split. The epochs of each "
        f"network were limited by a budget of {protocol.budget:.2g} multiply-adds.",
    )
    yield _render_table(tables.tabulate_hyperparameters(results))
    if protocol.sizes:
        yield _render_text("h2", "Data size")
        yield _render_text("p", "One fit at each size, with the same hyperparameters and epochs.")
        figure = figures.plot_learning_curves(records)
        yield _render_figure(figure, "R² against the number of examples")


def _render_predictions(
    results: StudyResults, protocol: StudyProtocol, directory: StudyDirectory
) -> Iterator[str]:
    yield _render_text("h2", "Predictions")
    yield _render_text(
        "p",
        "Predicted against true exponents, Q-Q plots, and the best model's error on the attractor. "
        "Roughness is the exponent's standard deviation over the "
        f"{figures.ROUGHNESS_NEIGHBOR_COUNT} nearest test states.",
    )
    saved_records = [
        record
        for record in results["configurations"]
        if directory.get_model_path(record["name"]).exists()
    ]
    groups = itertools.groupby(saved_records, lambda record: (record["system"], record["history"]))
    for (system_name, history), records in groups:
        title = f"{STUDY_SYSTEMS[system_name].title}, {figures.format_history(history)}"
        *_, test = generate_shuffled_split(protocol, system_name, history, SAVED_SHUFFLE)
        predictions, scores = {}, {}
        for record in records:
            predictions[record["algorithm"]] = _predict_saved(directory, record["name"], test)
            scores[record["algorithm"]] = sum(record["r2_mean"] or ())
        best = max(scores, key=scores.__getitem__)
        agreement = figures.plot_agreement(predictions, test.targets, title)
        errors = figures.plot_errors(predictions[best], test, system_name, f"{title}, {best}")
        yield f"<details open>{_render_text('summary', title)}"
        yield _render_figure(agreement, f"Predictions: {title}")
        yield _render_figure(errors, f"Errors: {title}")
        yield "</details>"


def _render_extensions(
    results: StudyResults, protocol: StudyProtocol, directory: StudyDirectory
) -> Iterator[str]:
    systems = {name: STUDY_SYSTEMS[name] for name in protocol.beyond}
    lags = "; ".join(f"{system.title} {list(system.long_lags)}" for system in systems.values())
    yield _render_text("h2", "Beyond the paper's inputs")
    yield _render_text(
        "p",
        "Untuned models, fitted to contiguous blocks and evaluated on an independent trajectory of "
        "the same length. Flagged is the fraction of its inputs that are out of distribution. "
        f"Far lags, in steps: {lags}.",
    )
    yield _render_table(tables.tabulate_extensions(results))
    for system_name, system in systems.items():
        if directory.get_model_path(name := f"{system_name}-streaming").exists():
            test = generate_dataset(system_name, protocol.examples, protocol.seed + 1)
            predictions = {"Streaming": _predict_saved(directory, name, test)}
            figure = figures.plot_agreement(predictions, test.targets, system.title)
            yield _render_figure(figure, f"Streaming predictions: {system.title}")


def _predict_saved(directory: StudyDirectory, name: str, data: Dataset) -> np.ndarray:
    return np.asarray(load(directory.get_model_path(name)).predict(data))


def _render_text(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _render_table(table: tables.Table) -> str:
    def render_row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(_render_text(tag, cell) for cell in cells)}</tr>"

    header, *rows = table
    content = render_row("th", header) + "".join(render_row("td", row) for row in rows)
    return f"<div><table>{content}</table></div>"


def _render_figure(figure: Figure, alt_text: str) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{html.escape(alt_text)}" src="data:image/png;base64,{data}">'
