"""Scatter plots: Poincaré sections and bifurcation diagrams."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from lyapjax.core.formatting import format_value
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import check_indices
from lyapjax.equations.state_structure import flatten_series
from lyapjax.plot.grids import CurveLayout, check_grid_shape, squeeze_grid
from lyapjax.plot.projection import select_plot_variables
from lyapjax.plot.sweeps import sweep
from lyapjax.plot.validation import check_grid_result, get_or_create_axes
from lyapjax.results.bifurcation import Bifurcation
from lyapjax.results.section import Section
from lyapjax.results.sweep import Sweep

_COLOR_CYCLE_LENGTH = 10
_MAX_COLORED_SERIES = 4


def section(
    result: Section, ax: Axes | None = None, *, variables: Sequence[int] | None = None
) -> Axes:
    """Plot the section's points, cycling through ten colors over the orbits.

    `variables` are two indices into the flattened state. The default avoids variables that are
    constant on the surface, and then those with a fixed sign, such as the normal velocity. If only
    one variable varies, it is plotted against its previous value.
    """
    check_grid_result(result, Section, "section")
    orbit_count, leading_ndim = math.prod(result.shape), len(result.shape) + 1
    points = jax.tree.map(lambda x: np.reshape(x, (-1, *x.shape[leading_ndim:])), result.states)
    states = flatten_series(points, np.dtype(float))
    states = states.reshape(orbit_count, -1, states.shape[-1])[np.ravel(result.ok)]
    if not len(states):
        raise ValueError(f"There is nothing to plot: every orbit failed.\n{result}")
    if variables is None:
        indices = select_plot_variables(states.reshape(-1, states.shape[-1]))
    elif len(indices := check_indices("variables", variables, states.shape[-1])) != 2:
        raise ValueError(f"`variables` is {format_value(indices)}. Pass two variables.")
    x, y = states[..., indices[0]], states[..., indices[-1]]
    labels = [f"$x_{{{i}}}$" for i in indices]
    if len(indices) == 1:
        x, y, labels = x[:, :-1], y[:, 1:], [f"previous {labels[0]}", labels[0]]
    ax = get_or_create_axes(ax)
    marker_size = np.clip(200 / math.sqrt(x.size + 1), 0.8, 4)
    for i in range(min(len(x), _COLOR_CYCLE_LENGTH)):
        _draw_points(ax, x[i::_COLOR_CYCLE_LENGTH], y[i::_COLOR_CYCLE_LENGTH], ms=marker_size)
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return ax


def bifurcation(result: Bifurcation, ax: Axes | None = None) -> Axes:
    """Plot the bifurcation diagram above its exponents, and return the diagram's axes.

    The two plots share the area of `ax`. If a second grid axis has up to four values, each gets a
    color. Failed cells are gray.
    """
    check_grid_result(result, Bifurcation, "bifurcation")
    if not result.axes:
        raise ValueError(
            "`result` is one cell. Pass the whole grid, or a slice such as result[:50]."
        )
    result = squeeze_grid(result)
    check_grid_shape(result.shape)
    ax = get_or_create_axes(ax)
    layout = CurveLayout(ax, result)
    points = np.asarray(result.points)[layout.order]
    series = list(points.swapaxes(0, 1)) if points.ndim > 2 else [points]
    is_colored = 1 < len(series) <= _MAX_COLORED_SERIES
    # Small, translucent markers keep the density of many points visible.
    style = {"ms": np.clip(150 / len(points), 0.7, 3), "alpha": np.clip(4e4 / points.size, 0.05, 1)}
    for i, y in enumerate(series):
        x = np.broadcast_to(layout.x[:, None], y.shape)
        _draw_points(ax, x, y, color=f"C{i}" if is_colored else "black", **style)
    ax.set_ylabel(result.name)
    layout.mark_failed_cells()
    if result.sweep is not None:
        _draw_exponents(_add_lower_panel(ax), result.sweep, is_colored=is_colored)
    return ax


def _add_lower_panel(ax: Axes) -> Axes:
    """Shrink `ax` to the upper two thirds of its area, and return new axes below it."""
    subplot_spec = ax.get_subplotspec()
    if subplot_spec is None:
        raise ValueError("`ax` must be a subplot, so that it can be split. Use plt.subplots.")
    rows = subplot_spec.subgridspec(2, 1, height_ratios=(2, 1), hspace=0.04)
    ax.set_subplotspec(rows[0])
    ax.set_xlabel("")
    ax.tick_params(labelbottom=False)
    return ax.figure.add_subplot(rows[1], sharex=ax)


def _draw_exponents(ax: Axes, result: Sweep, *, is_colored: bool) -> None:
    if len(result.shape) == 1:
        sweep(result, ax)
    else:
        layout = CurveLayout(ax, result)
        for i, curve in enumerate(np.asarray(result.exponents)[layout.order, :, 0].T):
            ax.plot(layout.x, curve, color=f"C{i * is_colored}", **layout.line_style)
        ax.axhline(0, color="0.6", lw=0.8, zorder=0)
    if len(result.shape) > 1 or result.exponents.shape[-1] == 1:
        ax.set_ylabel(r"$\lambda_1$")
        ax.legend([]).remove()
    # Clip the large negative exponents of superstable cells, which would compress the curve.
    leading, (low, high) = np.asarray(result.exponents)[..., 0], ax.get_ylim()
    if len(leading := leading[np.isfinite(leading)]):
        clipped_low = 1.5 * min(np.percentile(leading, 3), -np.max(leading))
        if low < clipped_low < 0:
            ax.set_ylim(clipped_low, high - 0.04 * (clipped_low - low))


def _draw_points(
    ax: Axes, x: Float[AnyArray, " *points"], y: Float[AnyArray, " *points"], **style: Any
) -> None:
    ax.plot(x.ravel(), y.ravel(), "o", mew=0, rasterized=True, **style)
