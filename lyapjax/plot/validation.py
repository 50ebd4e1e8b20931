"""Validation of the arguments that the plots share."""

from __future__ import annotations

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from lyapjax.core.formatting import format_value
from lyapjax.core.tracers import is_traced
from lyapjax.results.base import Result
from lyapjax.results.grid import GridResult
from lyapjax.results.sweep import Sweep


def check_result_type(result: object, expected_type: type[Result], function_name: str) -> None:
    """Raise `TypeError` unless `result` is a concrete result of `lj.<function_name>`."""
    if not isinstance(result, expected_type):
        raise TypeError(
            f"This plot needs the result of lj.{function_name}, not {type(result).__name__}."
        )
    if is_traced(result):
        raise TypeError(
            "`result` is traced, so it has no values. Plot it outside jit, vmap and grad."
        )


def check_grid_result(result: GridResult, expected_type: type[Result], function_name: str) -> None:
    """Raise an error unless `result` is a grid of cells or a single successful run."""
    check_result_type(result, expected_type, function_name)
    if not (result.axes and result.has_matching_axes):
        check_single_result(result, expected_type, function_name)


def check_single_result(result: Result, expected_type: type[Result], function_name: str) -> None:
    """Raise an error unless `result` is a single successful run."""
    check_result_type(result, expected_type, function_name)
    if isinstance(result, Sweep) and np.ndim(result.ok):
        raise ValueError(
            "`result` is a sweep. Plot it with lj.plot.sweep, or select a cell with result[i]."
        )
    if np.ndim(result.ok):
        raise ValueError(
            f"`result` is a batch of shape {np.shape(result.ok)}. Select one member with "
            "jax.tree.map(lambda x: x[i], result)."
        )
    if not result.ok:
        raise ValueError(f"There is nothing to plot: `result.status` is '{result.status}'.")


def get_or_create_axes(ax: object, projection: str | None = None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is None:
        return plt.figure(layout="constrained").add_subplot(projection=projection)
    if not isinstance(ax, Axes):
        raise TypeError(
            f"`ax` must be Matplotlib axes, as from plt.subplots(), not {format_value(ax)}."
        )
    return ax
