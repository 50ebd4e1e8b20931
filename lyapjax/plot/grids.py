"""The layout of a grid's cells along the axes of a plot, with failed cells in gray."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import QuadMesh
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from lyapjax.core.status import Status
from lyapjax.results.base import Result
from lyapjax.results.grid import GridResult

_MAX_MARKER_COUNT = 40
_FAILED_COLOR = "0.55"
_MIN_LOG_AXIS_RATIO = 20
"""Geometrically spaced values get a logarithmic axis if their endpoints have a larger ratio."""
_MAX_LOG_SPACING_RANGE = 1e-3


class _AxisLayout(NamedTuple):
    positions: Float[np.ndarray, " cells"]
    """In increasing order."""
    order: Int[np.ndarray, " cells"]
    """The index of the cell at each position."""
    edges: Float[np.ndarray, " cells+1"]


class CurveLayout:
    """Arranges the first grid axis of `result` along the horizontal axis."""

    def __init__(self, ax: Axes, result: GridResult) -> None:
        self._ax, self._result = ax, result
        name, values = next(iter(result.axes.items()))
        layout = _configure_axis(ax.xaxis, ax.set_xscale, name, values)
        self.x, self.order, self._edges = layout.positions, layout.order, layout.edges
        marker = "o" if len(self.x) <= _MAX_MARKER_COUNT else None
        self.line_style: dict[str, Any] = {"lw": 1, "marker": marker, "ms": 3}

    def mark_failed_cells(self) -> None:
        """Shade the failed cells, set the x limits, and add a legend if there are labels."""
        ax, edges = self._ax, self._edges
        is_failed = ~np.reshape(self._result.ok, (len(self.x), -1)).all(axis=1)[self.order]
        transitions = np.flatnonzero(np.diff(is_failed, prepend=False, append=False))
        starts, ends = transitions.reshape(-1, 2).T
        if spans := list(zip(edges[starts], edges[ends] - edges[starts], strict=True)):
            ax.broken_barh(
                spans,
                (0, 1),
                color=_FAILED_COLOR,
                alpha=0.4,
                lw=0,
                transform=ax.get_xaxis_transform(),
                label=_format_failures(self._result),
            )
        ax.set_xlim(*edges[[0, -1]])
        _, labels = ax.get_legend_handles_labels()
        if labels:
            ax.legend(fontsize="small")


class HeatMapLayout:
    """Arranges the two grid axes of `result`: the first horizontally, the second vertically."""

    def __init__(self, ax: Axes, result: GridResult) -> None:
        self._ax, self._result = ax, result
        horizontal, vertical = result.axes.items()
        self._x = _configure_axis(ax.xaxis, ax.set_xscale, *horizontal)
        self._y = _configure_axis(ax.yaxis, ax.set_yscale, *vertical)

    def draw_values(self, values: Shaped[np.ndarray, "columns rows"], **style: Any) -> QuadMesh:
        """Color the successful cells. `style` is passed to `pcolormesh`."""
        return self._draw_mesh(values, ~np.asarray(self._result.ok), style)

    def mark_failed_cells(self, *legend_handles: Artist) -> None:
        """Draw the failed cells, and a legend for them and `legend_handles` above the plot."""
        ok = np.asarray(self._result.ok)
        if not ok.all():
            self._draw_mesh(np.zeros(ok.shape), ok, {"cmap": ListedColormap([_FAILED_COLOR])})
            legend_handles += (Patch(color=_FAILED_COLOR, label=_format_failures(self._result)),)
        if legend_handles:
            self._ax.legend(
                handles=legend_handles,
                fontsize="small",
                ncols=3,
                frameon=False,
                loc="lower left",
                bbox_to_anchor=(0, 1),
                borderaxespad=0.2,
            )

    def _draw_mesh(
        self,
        values: Shaped[np.ndarray, "columns rows"],
        mask: Bool[np.ndarray, "columns rows"],
        style: dict[str, Any],
    ) -> QuadMesh:
        image = np.ma.masked_array(values, mask)[self._x.order][:, self._y.order].T
        return self._ax.pcolormesh(self._x.edges, self._y.edges, image, rasterized=True, **style)


def squeeze_grid[ResultT: GridResult](result: ResultT) -> ResultT:
    """Remove the grid axes of length 1. If all have that length, the last one is kept."""
    index: tuple[int | slice, ...]
    if max(result.shape, default=1) > 1:
        index = tuple(slice(None) if length > 1 else 0 for length in result.shape)
    else:
        index = (0,) * (len(result.shape) - 1)
    return cast(ResultT, result[index]) if index else result


def check_grid_shape(shape: tuple[int, ...]) -> None:
    if sum(length > 1 for length in shape) > 2:
        raise ValueError(
            f"A grid of shape {shape} has too many axes to plot. Vary one or two parameters, or "
            "select a slice such as result[:, :, 0]."
        )


def choose_colorbar_extension(values: Float[np.ndarray, " *grid"], low: float, high: float) -> str:
    """Return the `extend` argument of `colorbar`, which marks values outside [low, high]."""
    extensions = [["neither", "max"], ["min", "both"]]
    return extensions[bool(np.any(values < low))][bool(np.any(values > high))]


def _configure_axis(
    axis: Axis, set_scale: Callable[[str], object], name: str, values: np.ndarray
) -> _AxisLayout:
    """Set the label and the scale of `axis`. Non-scalar or complex values are drawn by index."""
    is_scalar = values.size == len(values) and values.dtype.kind != "c"
    positions = values.ravel().astype(float) if is_scalar else np.arange(len(values), dtype=float)
    axis.set_label_text(name if is_scalar else f"index of {name}", parse_math=False)
    order = np.argsort(positions, stable=True)
    x = positions[order]
    is_geometric = (
        len(x) > 2
        and 0 < _MIN_LOG_AXIS_RATIO * x[0] < x[-1]
        and np.ptp(np.diff(np.log(x))) < _MAX_LOG_SPACING_RANGE
    )
    if is_geometric:
        set_scale("log")
    centers = np.log(x) if is_geometric else x
    if len(x) > 1:
        padded = np.pad(centers, 1, "reflect", reflect_type="odd")
    else:
        padded = centers + np.arange(-1, 2)
    edges = (padded[1:] + padded[:-1]) / 2
    return _AxisLayout(x, order, np.exp(edges) if is_geometric else edges)


def _format_failures(result: Result) -> str:
    codes = np.unique(np.asarray(result.status_code)[~np.asarray(result.ok)])
    return "failed: " + ", ".join(Status.decode(code) for code in codes)
