"""Plots of a `Spectrum`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lyapjax.core.status import Status
from lyapjax.core.typing import FloatScalar
from lyapjax.core.validation import check_indices
from lyapjax.plot.validation import check_single_result, get_or_create_axes
from lyapjax.results.display import format_with_error
from lyapjax.results.spectrum import Spectrum

_MAX_CURVE_COUNT = 6
_MIN_VISIBLE_BAND = 0.03
"""Error bands narrower than this fraction of the plot's height are magnified in an inset."""
_MIN_INSET_GAP = 0.4
"""The fraction of the plot's height between two curves that the inset needs."""


def convergence(
    result: Spectrum, ax: Axes | None = None, *, exponents: int | Sequence[int] | None = None
) -> Axes:
    """Plot the running estimates against time, each with a band of two standard errors.

    The band is the final error, scaled by 1 / √time. `exponents` selects the curves by index, by
    default the first six. If the bands are too narrow to be visible, an inset shows the deviation
    of each curve from its final value.
    """
    check_single_result(result, Spectrum, "spectrum")
    if result.running is None:
        raise ValueError(
            "`result` is a cell of a sweep, which stores no running estimates. Compute it with "
            "lj.spectrum."
        )
    exponent_count = len(result.exponents)
    requested = range(min(exponent_count, _MAX_CURVE_COUNT)) if exponents is None else exponents
    indices = check_indices("exponents", requested, exponent_count)
    ax = get_or_create_axes(ax)
    max_band_width = max(_draw_running_estimate(ax, result, i, offset=0) for i in indices)
    ax.set(xlabel="averaging time", ylabel="running estimate")

    legend_style: dict[str, Any] = {"ncols": 1 + (len(indices) > 3)}
    finite_indices = [i for i in indices if np.isfinite(float(result.exponents[i]))]
    low, high = ax.get_ylim()
    heights = np.sort((np.asarray(result.exponents)[finite_indices] - low) / (high - low))
    gaps = np.diff(heights)
    if max_band_width < _MIN_VISIBLE_BAND * (high - low) and np.any(gaps > _MIN_INSET_GAP):
        bottom, gap = heights[np.argmax(gaps)], np.max(gaps)
        inset = ax.inset_axes((0.18, bottom + 0.12 * gap, 0.78, 0.5 * gap))
        for i in finite_indices:
            _draw_running_estimate(inset, result, i, offset=result.exponents[i])
        inset.set_ylabel("minus final value", fontsize="small")
        inset.tick_params(labelsize="x-small")
        legend_style |= {"loc": "upper right", "bbox_to_anchor": (0.98, bottom + gap - 0.01)}
    ax.legend(fontsize="small", **legend_style)
    return ax


def _draw_running_estimate(ax: Axes, result: Spectrum, index: int, offset: FloatScalar) -> float:
    """Draw one exponent minus `offset`, and return the maximum width of its error band."""
    times = np.asarray(result.running_times)
    estimates = np.asarray(result.running)[:, index] - offset
    value, error, color = float(result.exponents[index]), float(result.error[index]), f"C{index}"
    label = rf"$\lambda_{{{index + 1}}}$ = {format_with_error(value, error)}"
    ax.plot(times, estimates, color=color, label=label)
    ax.set_xscale("log")
    ax.margins(x=0)
    if not np.isfinite([value, error]).all():
        return 0
    # The error of an unsettled run does not decrease with time.
    band = 2 * error * (np.sqrt(times[-1] / times) if result.status != Status.UNSETTLED else 1)
    ax.fill_between(times, estimates - band, estimates + band, color=color, alpha=0.25, lw=0)
    return float(2 * np.max(band))


def spectrum(result: Spectrum, ax: Axes | None = None) -> Axes:
    """Plot the exponents by rank, with bars of two standard errors.

    A dotted line marks the Kaplan-Yorke dimension.
    """
    check_single_result(result, Spectrum, "spectrum")
    ax = get_or_create_axes(ax)
    exponents, error = np.asarray(result.exponents), np.asarray(result.error)
    ranks, is_finite = np.arange(1, len(exponents) + 1), np.isfinite(exponents)
    error_bars = np.where(np.isfinite(error), 2 * error, 0)[is_finite]
    marker_size = 5 if len(ranks) <= 50 else 2
    ax.errorbar(ranks[is_finite], exponents[is_finite], error_bars, fmt="o", ms=marker_size)
    for rank in ranks[~is_finite][:1]:
        ax.text(rank, 0.02, r"$-\infty$", transform=ax.get_xaxis_transform(), ha="center")
    ax.axhline(0, color="0.6", lw=0.8, zorder=0)
    title = str(result.verdict)
    if result.kaplan_yorke > 0:
        ax.axvline(float(result.kaplan_yorke), color="0.4", ls=":")
        title += f", Kaplan-Yorke dimension {result.kaplan_yorke:.4g}"
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="$i$", ylabel=r"$\lambda_i$", title=title, xlim=(0.5, ranks[-1] + 0.5))
    return ax
