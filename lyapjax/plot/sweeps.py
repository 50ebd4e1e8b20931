"""Plots of a `Sweep`: curves over one parameter, and heat maps over two."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize, TwoSlopeNorm
from matplotlib.patches import Patch

from lyapjax.core.formatting import format_value
from lyapjax.core.validation import check_choice, check_indices
from lyapjax.core.verdict import Verdict
from lyapjax.plot.grids import (
    CurveLayout,
    HeatMapLayout,
    check_grid_shape,
    choose_colorbar_extension,
    squeeze_grid,
)
from lyapjax.plot.validation import check_result_type, get_or_create_axes
from lyapjax.results.sweep import Sweep

_MAX_CURVE_COUNT = 6
_MAX_COLOR_LIMIT_RATIO = 20
"""It keeps an exponent that is zero within its error from saturating one side of a signed scale."""
_VERDICT_COLORS = "#f2f2f2 #0072b2 #56b4e9 #009e73 #e69f00 #d55e00 #332288 #cc79a7".split()
_QUANTITY_LABELS = {
    "exponents": r"$\lambda_{{{}}}$",
    "error": r"error of $\lambda_{{{}}}$",
    "kaplan_yorke": "Kaplan-Yorke dimension",
    "entropy": "entropy bound",
    "verdict": "",
}


def sweep(
    result: Sweep,
    ax: Axes | None = None,
    *,
    exponents: int | Sequence[int] | None = None,
    show: str = "exponents",
) -> Axes:
    """Plot curves with bands of two standard errors over one parameter, or a heat map over two.

    Failed cells are gray. Grid axes of length 1 are ignored.

    Args:
        exponents: The indices of the exponents to plot. A heat map takes one, by default 0. The
            default curves are those that come near zero.
        show: "exponents", "error", "kaplan_yorke" or "entropy"; for a heat map also "verdict".
    """
    check_result_type(result, Sweep, "sweep")
    check_choice("quantity to show,", show, _QUANTITY_LABELS)
    result = squeeze_grid(result)
    check_grid_shape(result.shape)
    if len(result.shape) == 1 and show == "verdict":
        raise ValueError("`show='verdict'` draws a heat map. Pass a sweep over two parameters.")
    default = _select_near_zero_exponents(result) if len(result.shape) == 1 else 0
    requested = default if exponents is None else exponents
    indices = check_indices("exponents", requested, result.exponents.shape[-1])
    if len(result.shape) == 2 and len(indices) != 1:
        raise ValueError(
            f"`exponents` is {format_value(indices)}, but a heat map shows one exponent. "
            "Pass one index."
        )
    ax = get_or_create_axes(ax)
    if len(result.shape) == 1:
        _draw_curves(ax, result, show, indices)
    else:
        _draw_heat_map(ax, result, show, indices[0])
    return ax


def _select_near_zero_exponents(result: Sweep) -> list[int]:
    """Omit the exponents that stay below −max |λ₁|, which would compress the other curves."""
    values = np.asarray(result.exponents)[:, :_MAX_CURVE_COUNT]
    limit = np.max(np.abs(values[:, 0]), where=np.isfinite(values[:, 0]), initial=0)
    return [i for i, column in enumerate(values.T) if i == 0 or np.any(column > -limit)]


def _draw_curves(ax: Axes, result: Sweep, quantity: str, indices: list[int]) -> None:
    layout, label = CurveLayout(ax, result), _QUANTITY_LABELS[quantity]
    values = np.asarray(getattr(result, quantity))[layout.order]
    error = np.asarray(result.error)[layout.order]
    if values.ndim == 1:
        ax.plot(layout.x, values, **layout.line_style)
    for i in indices if values.ndim > 1 else []:
        y = np.where(np.isfinite(values[:, i]), values[:, i], np.nan)
        ax.plot(layout.x, y, color=f"C{i}", label=label.format(i + 1), **layout.line_style)
        if quantity == "exponents":
            band = 2 * np.where(np.isfinite(error[:, i]), error[:, i], np.nan)
            ax.fill_between(layout.x, y - band, y + band, color=f"C{i}", alpha=0.3, lw=0)
    ax.axhline(0, color="0.6", lw=0.8, zorder=0)
    ax.set_ylabel(
        {"exponents": "Lyapunov exponent", "error": "standard error"}.get(quantity, label)
    )
    layout.mark_failed_cells()


def _draw_heat_map(ax: Axes, result: Sweep, quantity: str, index: int) -> None:
    layout, handles = HeatMapLayout(ax, result), []
    if quantity == "verdict":
        codes, palette = np.asarray(result.verdict_code), ListedColormap(_VERDICT_COLORS)
        layout.draw_values(codes, cmap=palette, vmin=-0.5, vmax=palette.N - 0.5)
        verdicts = [Verdict.decode(code) for code in np.unique(codes[np.asarray(result.ok)])]
        handles = [Patch(fc=_VERDICT_COLORS[v.code], ec="0.7", label=str(v)) for v in verdicts]
    else:
        values, is_signed = np.asarray(getattr(result, quantity)), quantity == "exponents"
        values = values[..., index] if values.ndim > 2 else values
        norm, extend = _choose_color_scale(values, is_signed=is_signed)
        colormap = colormaps["RdBu_r" if is_signed else "viridis"]
        # Clipping gives infinite values the colors at the ends of the scale.
        mesh = layout.draw_values(np.clip(values, norm.vmin, norm.vmax), cmap=colormap, norm=norm)
        label = _QUANTITY_LABELS[quantity].format(index + 1)
        colorbar = ax.figure.colorbar(mesh, ax=ax, label=label, extend=extend)
        if is_signed:
            colorbar.ax.set_yscale("linear")
    layout.mark_failed_cells(*handles)


def _choose_color_scale(
    values: Float[np.ndarray, "columns rows"], *, is_signed: bool
) -> tuple[Normalize, str]:
    """Return the normalization and the colorbar's `extend`. A signed scale is centered on zero.

    The limits exclude the extreme 1% of `values`, such as those of superstable cells.
    """
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [1, 100 if is_signed else 99]) if finite.size else (0, 1)
    if is_signed:
        min_limit = max(abs(low), abs(high), np.finfo(np.float32).tiny) / _MAX_COLOR_LIMIT_RATIO
        low, high = min(low, -min_limit), max(high, min_limit)
    norm = TwoSlopeNorm(0, low, high) if is_signed else Normalize(low, high)
    return norm, choose_colorbar_extension(values, low, high)
