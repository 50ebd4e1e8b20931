"""Plots of Lyapunov vectors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lyapjax.core.validation import check_flag, check_index, check_indices
from lyapjax.plot.validation import check_single_result, get_or_create_axes
from lyapjax.results.vectors import Vectors

_MAX_LABELED_VECTORS = 4
_MAX_LINE_COUNT = 4
_MAX_IMAGE_COLUMNS = 4000


def angles(
    result: Vectors,
    ax: Axes | None = None,
    *,
    first: int | Sequence[int] = 0,
    second: int | Sequence[int] = 1,
    over_time: bool = False,
) -> Axes:
    """Plot a histogram of the minimum angle between two vectors, or between two subspaces.

    Angles near zero indicate tangencies. With `over_time`, the angle is plotted against time.
    """
    check_single_result(result, Vectors, "vectors")
    over_time = check_flag("over_time", over_time)
    degrees = np.degrees(result.angles(first, second))
    first_label, second_label = _format_vectors(result, first), _format_vectors(result, second)
    label = f"angle between {first_label} and {second_label}, degrees"
    ax, ticks = get_or_create_axes(ax), np.arange(0, 91, 15)
    if over_time:
        ax.plot(result.times, degrees, linewidth=0.8)
        ax.set(xlabel="time", ylabel=label, ylim=(0, 91), yticks=ticks)
    else:
        # If all angles are small, the full range would put them in a single bin.
        max_angle = 90 if degrees.max() > 30 else degrees.max() or 1
        bins = np.linspace(0, max_angle, 91 if len(degrees) > 5000 else 31)
        ax.hist(np.minimum(degrees, max_angle), bins.tolist(), density=True, alpha=0.75)
        ax.set(xlabel=label, ylabel="density", xlim=(0, max_angle))
        if max_angle == 90:
            ax.set_xticks(ticks)
    return ax


def vectors(result: Vectors, ax: Axes | None = None, *, vector: int = 0) -> Axes:
    """Plot the components of one vector against time: up to four as lines, more as a heat map."""
    check_single_result(result, Vectors, "vectors")
    index = check_index("vector", vector, result.vectors.shape[-1])
    components, times, ax = result.vectors[..., index], result.times, get_or_create_axes(ax)
    label = f"{result.kind} vector {_format_vectors(result, index)}"
    if components.shape[1] <= _MAX_LINE_COUNT:
        for i, component in enumerate(components.T):
            ax.plot(times, component, linewidth=1, label=f"$x_{i}$")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        ax.set(xlabel="time", ylabel=label)
        return ax
    stride = -(-len(times) // _MAX_IMAGE_COLUMNS)
    components, times = components[::stride], times[::stride]
    limit = np.percentile(np.abs(components), 99.5) or np.max(np.abs(components))
    mesh = ax.pcolormesh(
        times,
        np.arange(components.shape[1]),
        components.T,
        shading="nearest",
        cmap="RdBu_r",
        vmin=-limit,
        vmax=limit,
        rasterized=True,
    )
    ax.set(xlabel="time", ylabel="variable")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.figure.colorbar(mesh, ax=ax, label=label, extend="both", pad=0.03)
    return ax


def _format_vectors(result: Vectors, indices: int | Sequence[int]) -> str:
    vector_count = result.vectors.shape[-1]
    labels = [f"$v_{{{i + 1}}}$" for i in check_indices("indices", indices, vector_count)]
    if len(labels) > _MAX_LABELED_VECTORS:
        labels = [labels[0], "…", labels[-1]]
    return labels[0] if len(labels) == 1 else f"({', '.join(labels)})"
