"""Plots of a surrogate's predictions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes

from lyapjax import surrogates  # Its exports are lazy, so `lyapjax.plot` does not import Flax.
from lyapjax.core.validation import check_integer
from lyapjax.plot.validation import get_or_create_axes
from lyapjax.surrogates.diagnostic_plots import draw_predictions, draw_quantiles


def predictions(
    surrogate: surrogates.Surrogate,
    data: surrogates.Dataset,
    ax: Axes | None = None,
    *,
    exponent: int | None = None,
) -> Axes:
    """Plot predicted against true values of one exponent, with R² as the title.

    `exponent` is a zero-based index, and defaults to the first that `surrogate` predicts.
    """
    return _plot_comparison(draw_predictions, surrogate, data, ax, exponent)


def quantiles(
    surrogate: surrogates.Surrogate,
    data: surrogates.Dataset,
    ax: Axes | None = None,
    *,
    exponent: int | None = None,
) -> Axes:
    """Draw a Q-Q plot of one exponent. Flat ends show that extreme values are underestimated."""
    return _plot_comparison(draw_quantiles, surrogate, data, ax, exponent)


def _plot_comparison(
    draw: Callable[[Axes, np.ndarray, np.ndarray, int], None],
    surrogate: surrogates.Surrogate,
    data: surrogates.Dataset,
    ax: Axes | None,
    exponent: int | None,
) -> Axes:
    if not isinstance(surrogate, surrogates.Surrogate):
        raise TypeError(f"`surrogate` must be a fitted surrogate, not {type(surrogate).__name__}.")
    surrogate.check_targets(data)
    if exponent is None:
        exponent = surrogate.exponents[0]
    exponent = check_integer("exponent", exponent, minimum=0)
    if exponent not in surrogate.exponents:
        raise ValueError(f"`exponent` must be one of {list(surrogate.exponents)}, not {exponent}.")
    column, predicted = surrogate.exponents.index(exponent), np.asarray(surrogate.predict(data))
    axes = get_or_create_axes(ax)
    draw(axes, data.targets[:, column], predicted[:, column], exponent)
    return axes
