"""Plots of the divergence of two rollouts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from lyapjax.core.formatting import format_value
from lyapjax.core.validation import check_choice
from lyapjax.determinism import BlowUp, Report
from lyapjax.determinism.divergence import DIVERGENCE_THRESHOLD
from lyapjax.equations.state_structure import flatten_series
from lyapjax.plot.validation import get_or_create_axes

_MAX_LINE_COUNT = 3


def rollouts(report: Report, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Plot the reference, JAX's rollout and their difference against the step, in three panels.

    Up to three variables are drawn as lines, and more as an image. A dotted line marks the horizon.
    """
    if not isinstance(report, Report):
        raise TypeError(
            f"This plot needs the result of lj.determinism.compare, not {type(report).__name__}."
        )
    if axes is None:
        axes = plt.figure(figsize=(8, 6), layout="constrained").subplots(3, sharex=True)
    if not (isinstance(axes, list | tuple | np.ndarray) and len(axes) == 3):
        raise ValueError(
            f"`axes` is {format_value(axes)}. Pass three axes, one for each panel, or None."
        )
    axes = [get_or_create_axes(ax) for ax in axes]
    reference = flatten_series(report.reference, np.dtype(float))
    states = flatten_series(report.states, np.dtype(float))
    panels = reference, states, states - reference
    titles = report.reference_name, f"JAX in {report.dtype}", "their difference"
    low, high = float(reference.min()), float(reference.max())
    limits = (low, high), (low, high), (low - high, high - low)
    for ax, values, title, (vmin, vmax) in zip(axes, panels, titles, limits, strict=True):
        if values.shape[1] <= _MAX_LINE_COUNT:
            ax.plot(values, lw=1)
            ax.margins(x=0)
        else:
            image = ax.imshow(values.T, "RdBu_r", vmin=vmin, vmax=vmax, aspect="auto")
            ax.figure.colorbar(image, ax=ax, pad=0.01)
            ax.set(ylabel="variable")
        if report.horizon < math.inf:
            ax.axvline(report.horizon, color="black", ls=":")
        ax.set_title(title[0].upper() + title[1:], loc="left", fontsize="medium")
    axes[-1].set(xlabel="step")
    return axes


def error_growth(
    results: Report | BlowUp | Sequence[Report | BlowUp],
    ax: Axes | None = None,
    *,
    scale: str = "log",
) -> Axes:
    """Plot the relative error against the step, for one result or several.

    On the "log" scale, a `BlowUp` is shown by its median over networks, and a dashed line grows at
    the rate λ₁. On the "linear" scale it is shown by its mean, as in Andrecut's figure.
    """
    result_list: Sequence[Any] = results if isinstance(results, list | tuple) else [results]
    if not result_list or not all(isinstance(result, Report | BlowUp) for result in result_list):
        raise TypeError(
            "This plot needs results of lj.determinism.compare or blow_up, not "
            f"{format_value(results)}."
        )
    check_choice("scale", scale, ["log", "linear"])
    ax = get_or_create_axes(ax)
    for result in result_list:
        _draw_error_curve(ax, result, is_log=scale == "log")
    ax.axhline(DIVERGENCE_THRESHOLD, color="0.6", lw=0.8, zorder=0)
    if scale == "log":
        ax.plot([], ls="--", lw=1, color="0.3", label=r"growth at $\lambda_1$")
    ax.set(xlabel="step", ylabel="relative error", yscale=scale)
    ax.margins(x=0)
    ax.legend(fontsize="small")
    return ax


def _draw_error_curve(ax: Axes, result: Report | BlowUp, *, is_log: bool) -> None:
    if isinstance(result, Report):
        error, label = result.error, f"{result.dtype}: {result.verdict}"
    else:
        error = np.median(result.error, axis=0) if is_log else result.error.mean(axis=0)
        label = f"n = {result.size:,}" + f", {result.layers} layers" * (result.layers > 1)
    steps = np.arange(1, len(error))
    values = np.where(error > 0, error, np.nan) if is_log else error
    (line,) = ax.plot(steps, values[1:], label=label)
    if is_log and result.predicted_horizon < math.inf:
        endpoints = np.array([1, min(result.predicted_horizon, steps[-1])])
        predicted_error = result.step_error * np.exp(result.exponent * (endpoints - 1))
        ax.plot(endpoints, predicted_error, ls="--", lw=1, color=line.get_color())
