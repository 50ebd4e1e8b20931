"""Plots of one scalar for each initial state: finite-time exponents, SALI and GALI."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from lyapjax.plot.grids import (
    CurveLayout,
    HeatMapLayout,
    check_grid_shape,
    choose_colorbar_extension,
    squeeze_grid,
)
from lyapjax.plot.projection import select_plot_variables
from lyapjax.plot.validation import check_grid_result, get_or_create_axes
from lyapjax.results.alignment_index import AlignmentIndex
from lyapjax.results.ftle import FTLE
from lyapjax.results.grid import GridResult

_MAX_CURVE_COUNT = 10
_MAX_LOG10_INDEX = math.log10(2) / 2
"""SALI is at most √2, and GALI at most 1."""
_MIN_LOG10_INDEX = -16
"""The lower limit of the plots. A smaller index only confirms that the orbit is chaotic."""
_MAX_EQUAL_ASPECT_RATIO = 5


def ftle(result: FTLE, ax: Axes | None = None) -> Axes:
    """Plot the FTLE as a heat map over two grid axes, or as a curve over one.

    Forward ridges are red, and backward ridges are blue. A list of initial states is drawn as a
    scatter plot. The color scale spans the 1st to the 99th percentile.
    """
    check_grid_result(result, FTLE, "ftle")
    if not result.axes:
        raise ValueError(
            '`result` has one initial state. Pass lj.ftle a grid, such as {"x0[0]": xs}.'
        )
    result = squeeze_grid(result)
    check_grid_shape(result.shape)
    values, is_forward = np.asarray(result.exponents), result.duration > 0
    finite_values = values[np.isfinite(values)]
    low, high = np.percentile(finite_values, [1, 99]) if finite_values.size else (0, 1)
    label = f"{'forward' if is_forward else 'backward'} FTLE over {abs(result.duration):g}"
    colormap = "YlOrRd" if is_forward else "YlGnBu"
    return _draw_field(get_or_create_axes(ax), result, values, label, (low, high), colormap)


def gali(result: AlignmentIndex, ax: Axes | None = None) -> Axes:
    """Plot the generalized alignment index, down to a value of 1e-16.

    One orbit gives a curve against time for each order. Up to ten orbits with an `interval` give
    one curve each, for the highest order. Any other grid gives a heat map or a curve of the final
    values.
    """
    check_grid_result(result, AlignmentIndex, "gali or lj.sali")
    result = squeeze_grid(result)
    check_grid_shape(result.shape)
    if not result.axes or (len(result.times) > 1 and np.size(result.ok) <= _MAX_CURVE_COUNT):
        return _draw_decay(get_or_create_axes(ax), result)
    values = np.asarray(result.log10)[..., -1]
    label = rf"$\log_{{10}}$ {result.names[-1]} after {result.times[-1]:g}"
    low = max(np.min(values, initial=-1, where=~np.isnan(values)), _MIN_LOG10_INDEX)
    values, limits = np.clip(values, _MIN_LOG10_INDEX, None), (low, _MAX_LOG10_INDEX)
    return _draw_field(get_or_create_axes(ax), result, values, label, limits, "viridis")


def sali(result: AlignmentIndex, ax: Axes | None = None) -> Axes:
    """Plot the smaller alignment index, in the same way as `gali`."""
    return gali(result, ax)


def _draw_decay(ax: Axes, result: AlignmentIndex) -> Axes:
    """Draw the index against time on log-log axes, where the power laws of a torus are straight."""
    if result.axes:
        curves = {_format_cell(result, i): result.log10[i] for i in np.ndindex(result.shape)}
    else:
        curves = dict(zip(result.names, np.asarray(result.log10_by_order).T, strict=True))
    marker = "o" if len(result.times) == 1 else None
    for label, logarithms in curves.items():
        values = 10.0 ** np.maximum(np.asarray(logarithms, float), 10 * _MIN_LOG10_INDEX)
        ax.plot(result.times, values, label=label, lw=1, marker=marker)
    all_values = np.concatenate([line.get_ydata() for line in ax.lines])
    low = max(np.nanmin(all_values, initial=0.1) / 3, 10.0**_MIN_LOG10_INDEX)
    name = result.names[-1] if result.axes else result.name
    ax.set(xscale="log", yscale="log", xlabel="time", ylabel=name, ylim=(low, 3))
    ax.margins(x=0)
    if len(ax.lines) > 1:
        ax.legend(fontsize="small")
    return ax


def _format_cell(result: AlignmentIndex, index: tuple[int, ...]) -> str:
    label = ", ".join(
        f"{name} = {values[i].item():g}" if values[i].size == 1 else f"{name} number {i}"
        for (name, values), i in zip(result.axes.items(), index, strict=True)
    )
    return label if result.ok[index] else f"{label}: {result.status[index]}"


def _draw_field(
    ax: Axes,
    result: GridResult,
    values: Float[np.ndarray, " *grid"],
    label: str,
    limits: tuple[float, float],
    colormap: str,
) -> Axes:
    low, high = limits
    style: dict[str, Any] = {"cmap": colormap, "vmin": low, "vmax": high}
    mappable: ScalarMappable
    if len(result.shape) == 2:
        layout = HeatMapLayout(ax, result)
        mappable = layout.draw_values(np.clip(values, low, high), **style)
        layout.mark_failed_cells()
    elif len(variables := _select_x0_variables(result)) == 2:
        x, y = result.axes["x0"].reshape(len(values), -1)[:, variables].T
        style |= {"s": min(6e4 / len(values), 30), "marker": "s", "lw": 0, "rasterized": True}
        mappable = ax.scatter(x, y, c=np.clip(values, low, high), **style)
        ax.set(xlabel=f"x0[{variables[0]}]", ylabel=f"x0[{variables[1]}]")
    else:
        curve_layout = CurveLayout(ax, result)
        ax.plot(curve_layout.x, values[curve_layout.order], **curve_layout.line_style)
        ax.set_ylabel(label)
        curve_layout.mark_failed_cells()
        return ax
    # Two components of `x0` are usually spatial coordinates, which need equal scales.
    extents = np.ptp([ax.get_xlim(), ax.get_ylim()], axis=1)
    is_spatial = all(name.startswith("x0") for name in result.axes)
    if is_spatial and max(extents) < _MAX_EQUAL_ASPECT_RATIO * min(extents):
        ax.set_aspect("equal")
    colorbar_ax = ax.inset_axes((1.02, 0, 0.03, 1))  # An inset follows the height of `ax`.
    extend = choose_colorbar_extension(values, low, high)
    ax.figure.colorbar(mappable, cax=colorbar_ax, label=label, extend=extend)
    return ax


def _select_x0_variables(result: GridResult) -> list[int]:
    """Return the variables for a scatter plot, if the grid is a list of real initial states."""
    states = result.axes.get("x0")
    if states is None or np.iscomplexobj(states):
        return []
    return select_plot_variables(states.reshape(len(states), -1))
