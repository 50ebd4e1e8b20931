"""Plots of an orbit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lyapjax.core.formatting import format_value
from lyapjax.core.validation import check_index, check_indices
from lyapjax.equations.state_structure import flatten_series
from lyapjax.plot.validation import check_single_result, get_or_create_axes
from lyapjax.results.local_exponents import LocalExponents

_COLOR_LIMIT_PERCENTILE = 98
"""Of the magnitudes of the exponents, so that a few outliers do not compress the color scale."""


def attractor(
    result: LocalExponents,
    ax: Axes | None = None,
    *,
    exponent: int = 0,
    variables: Sequence[int] | None = None,
) -> Axes:
    """Plot the states, colored by one local exponent: red for expansion, blue for contraction.

    `variables` are two or three indices into the flattened state. By default they are the first
    three, or the first two on 2-D axes. A scalar state is plotted against its previous value.
    """
    check_single_result(result, LocalExponents, "local_exponents")
    index = check_index("exponent", exponent, result.exponents.shape[1])
    rates = np.asarray(result.exponents)[:, index]
    states = flatten_series(result.states, rates.dtype)
    size = states.shape[1]
    max_dimension = 3 if ax is None or get_or_create_axes(ax).name == "3d" else 2
    if variables is None and size == 1:
        columns, labels, rates = [states[:-1, 0], states[1:, 0]], ["previous $x$", "$x$"], rates[1:]
    else:
        requested = range(min(size, max_dimension)) if variables is None else variables
        indices = check_indices("variables", requested, size)
        if not 2 <= len(indices) <= max_dimension:
            raise ValueError(
                f"`variables` is {format_value(indices)}. Pass two variables, or three with "
                "new or 3-D axes."
            )
        columns, labels = [states[:, i] for i in indices], [f"$x_{{{i}}}$" for i in indices]

    ax = get_or_create_axes(ax, "3d" if len(columns) == 3 else None)
    magnitudes = np.abs(rates[np.isfinite(rates)])
    limit = (np.percentile(magnitudes, _COLOR_LIMIT_PERCENTILE) if len(magnitudes) else 0) or 1
    style: dict[str, Any] = {
        "c": np.clip(rates, -2 * limit, 2 * limit),
        "s": np.clip(3e4 / max(len(rates), 1), 0.5, 12),
        "cmap": "coolwarm",
        "vmin": -limit,
        "vmax": limit,
        "linewidths": 0,
        "rasterized": True,
    }
    style |= {"depthshade": False} if ax.name == "3d" else {}
    points = ax.scatter(*columns, **style)
    ax.set(**{f"{axis}label": label for axis, label in zip("xyz", labels, strict=False)})
    name = rf"local exponent $\lambda_{{{index + 1}}}$"
    pad = 0.15 if ax.name == "3d" else 0.03
    ax.figure.colorbar(points, ax=ax, label=name, extend="both", shrink=0.8, pad=pad)
    return ax
