"""Plots of predicted against true exponents, shared by `lyapjax.plot` and the study's report."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from lyapjax.surrogates.scaling import compute_r_squared

MAX_SCATTER_POINTS = 20_000


def draw_predictions(
    ax: Axes,
    true: Float[np.ndarray, " m"],
    predicted: Float[np.ndarray, " m"],
    exponent_index: int,
    *,
    color: str | None = None,
) -> None:
    """Draw a scatter plot, with R² as its title."""
    subset = slice(None, None, math.ceil(len(true) / MAX_SCATTER_POINTS))
    area = np.clip(3e4 / len(true), 1.5, 12)  # In square points.
    ax.scatter(true[subset], predicted[subset], area, color=color, alpha=0.4, lw=0, rasterized=True)
    _annotate_axes(ax, true, exponent_index)
    ax.set_title(f"$R^2$ = {compute_r_squared(true[:, None], predicted[:, None])[0]:.4f}")


def draw_quantiles(
    ax: Axes,
    true: Float[np.ndarray, " m"],
    predicted: Float[np.ndarray, " m"],
    exponent_index: int,
    *,
    color: str | None = None,
    label: str | None = None,
) -> None:
    """Draw a Q-Q plot."""
    levels = np.linspace(0.001, 0.999, 300)
    ax.plot(np.quantile(true, levels), np.quantile(predicted, levels), color=color, label=label)
    _annotate_axes(ax, true, exponent_index, label_suffix=" quantile")


def _annotate_axes(
    ax: Axes, true: Float[np.ndarray, " m"], exponent_index: int, label_suffix: str = ""
) -> None:
    """Add the identity line and the axis labels."""
    ax.axline((true.mean(), true.mean()), slope=1, color="0.3", linewidth=0.6)
    quantity = rf"$\lambda_{{{exponent_index + 1}}}${label_suffix}"
    ax.set(xlabel=f"true {quantity}", ylabel=f"predicted {quantity}")
