"""The figures of the study's report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from scipy.spatial import KDTree

from lyapjax.surrogates.datasets import Dataset
from lyapjax.surrogates.diagnostic_plots import MAX_SCATTER_POINTS, draw_predictions, draw_quantiles
from lyapjax.surrogates.replication.protocol import ALGORITHMS, EXPONENT_COUNT, STUDY_SYSTEMS
from lyapjax.surrogates.replication.records import ConfigurationRecord
from lyapjax.surrogates.scaling import Scaler

ROUGHNESS_NEIGHBOR_COUNT = 16

_COLORS = dict(zip(ALGORITHMS, ["#009e73", "#0072b2", "#e69f00", "#cc79a7"], strict=True))
_OTHER_MODEL_COLOR = "#d55e00"
_PROJECTIONS = {"lorenz63": (0, 2)}
"""The two variables on which an attractor is projected, if they are not the first two."""
_COLOR_SCALE_QUANTILE, _COLOR_SCALE_RATIO = 0.995, 300
"""The quantile at the top of the logarithmic color scale, and the ratio of top to bottom."""


class _SystemRow(NamedTuple):
    records: list[ConfigurationRecord]
    axes: Sequence[Axes]
    """One for each exponent."""


def format_history(history: int) -> str:
    return f"{history} state{'s' * (history > 1)}"


def plot_scores(records: Sequence[ConfigurationRecord]) -> Figure:
    """Plot the test R² of each shuffle."""
    figure, rows = _create_system_rows(records, "test $R^2$")
    for row in rows:
        for exponent, ax in enumerate(row.axes):
            for position, record in enumerate(row.records):
                scores = [fit["r2"][exponent] for fit in record["shuffles"] if "r2" in fit]
                x = position + np.linspace(-0.25, 0.25, len(scores))
                ax.scatter(x, scores, s=7, color=_COLORS[record["algorithm"]], linewidths=0)
            labels = [f"{record['algorithm']}\n{record['history']}" for record in row.records]
            ax.set_xticks(range(len(labels)), labels, fontsize=8)
            ax.set(xlabel="algorithm and states in an input")
    return figure


def plot_learning_curves(records: Sequence[ConfigurationRecord]) -> Figure:
    """Plot R² on an independent trajectory against the number of examples."""
    figure, rows = _create_system_rows(records, "$R^2$, separate trajectory")
    for row in rows:
        for exponent, ax in enumerate(row.axes):
            for record in row.records:
                fits = [fit for fit in record["sizes"] if "r2" in fit]
                ax.semilogx(
                    [fit["examples"] for fit in fits],
                    [fit["r2"][exponent] for fit in fits],
                    "o--" if record["history"] == 1 else "s-",
                    color=_COLORS[record["algorithm"]],
                    label=f"{record['algorithm']}, {format_history(record['history'])}",
                    markersize=3,
                    linewidth=1,
                )
            sizes = sorted({fit["examples"] for record in row.records for fit in record["sizes"]})
            ax.set_xticks(sizes, [f"{size / 1000:,g}" for size in sizes])
            ax.set(xlabel="examples (thousands)")
            ax.xaxis.set_minor_locator(NullLocator())
    handles, labels = rows[0].axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4)
    return figure


def plot_agreement(
    predictions: Mapping[str, Float[np.ndarray, "m k"]], true: Float[np.ndarray, "m k"], title: str
) -> Figure:
    """Plot predicted against true exponents in one row per model, above a row of Q-Q plots."""
    figure = Figure(figsize=(9.6, 2.5 * (len(predictions) + 1)), layout="constrained")
    *rows, quantile_axes = figure.subplots(len(predictions) + 1, EXPONENT_COUNT, squeeze=False)
    for (name, predicted), axes in zip(predictions.items(), rows, strict=True):
        color = _COLORS.get(name, _OTHER_MODEL_COLOR)
        for exponent, ax in enumerate(axes):
            columns = true[:, exponent], predicted[:, exponent]
            draw_predictions(ax, *columns, exponent, color=color)
            ax.set_title(f"{name}, {ax.get_title()}", fontsize=10)
            draw_quantiles(quantile_axes[exponent], *columns, exponent, color=color, label=name)
    quantile_axes[0].legend(fontsize=8)
    figure.suptitle(title)
    return figure


def compute_roughness(
    states: Float[np.ndarray, "m n"], exponents: Float[np.ndarray, "m k"]
) -> Float[np.ndarray, "m k"]:
    """Return the standard deviation of each exponent over each state and its nearest neighbors."""
    points = Scaler.fit(states).standardize(states)
    _, neighbors = KDTree(points).query(points, min(ROUGHNESS_NEIGHBOR_COUNT, len(points)))
    return exponents[neighbors].std(axis=1)


def plot_errors(
    predicted: Float[np.ndarray, "m k"], test: Dataset, system_name: str, title: str
) -> Figure:
    """Plot the absolute error on the attractor, above the roughness of the true exponents."""
    states, true = test.inputs[:MAX_SCATTER_POINTS, -1], test.targets[:MAX_SCATTER_POINTS]
    quantities = {
        "error": np.abs(predicted[:MAX_SCATTER_POINTS] - true),
        "roughness": compute_roughness(states, true),
    }
    i, j = _PROJECTIONS.get(system_name, (0, 1))
    figure = Figure(figsize=(10.5, 5.8), layout="constrained")
    for exponent, axes in enumerate(figure.subplots(2, EXPONENT_COUNT, sharex=True, sharey=True).T):
        columns = [values[:, exponent] for values in quantities.values()]
        maximum = np.quantile(columns, _COLOR_SCALE_QUANTILE)
        norm = LogNorm(maximum / _COLOR_SCALE_RATIO, maximum, clip=True)
        for ax, name, column in zip(axes, quantities, columns, strict=True):
            points = ax.scatter(
                states[:, i], states[:, j], c=column, s=2, norm=norm, cmap="magma_r", linewidths=0
            )
            ax.set(
                title=rf"{name} of $\lambda_{exponent + 1}$", xlabel=f"$x_{i}$", ylabel=f"$x_{j}$"
            )
            ax.label_outer()
        figure.colorbar(points, ax=axes, shrink=0.6, pad=0.01)
    figure.suptitle(title)
    return figure


def _create_system_rows(
    records: Sequence[ConfigurationRecord], y_label: str
) -> tuple[Figure, list[_SystemRow]]:
    system_names = list(dict.fromkeys(record["system"] for record in records))
    figure = Figure(figsize=(10.5, 2.9 * len(system_names) + 0.4), layout="constrained")
    grid = figure.subplots(len(system_names), EXPONENT_COUNT, squeeze=False)
    rows = []
    for name, axes in zip(system_names, grid, strict=True):
        for exponent, ax in enumerate(axes):
            ax.set_title(rf"{STUDY_SYSTEMS[name].title}, $\lambda_{exponent + 1}$", fontsize=10)
            ax.grid(axis="y", alpha=0.3)
        axes[0].set(ylabel=y_label)
        rows.append(_SystemRow([record for record in records if record["system"] == name], axes))
    return figure, rows
