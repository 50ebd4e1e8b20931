"""Figures that the commands write to files."""

from __future__ import annotations

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from lyapjax import plot
from lyapjax.results.spectrum import Spectrum
from lyapjax.results.sweep import Sweep
from lyapjax.storage.files import check_writable, write_atomically

_MAX_CONVERGENCE_PANELS = 3


def check_figure_path(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"The suffix of {path} is not an image format. Use .png, .pdf or .svg.")
    check_writable(path)


def draw_spectrum_figure(result: Spectrum, title: str) -> Figure:
    """Draw the spectrum, beside one convergence plot for each leading exponent."""
    panel_count = min(len(result.exponents), _MAX_CONVERGENCE_PANELS)
    figure = Figure(figsize=(10, 5), layout="constrained")
    grid = figure.add_gridspec(panel_count, 2)
    plot.spectrum(result, figure.add_subplot(grid[:, 0]))
    for i in range(panel_count):
        ax = plot.convergence(result, figure.add_subplot(grid[i, 1]), exponents=i)
        if i < panel_count - 1:
            ax.set(xlabel="")
    figure.suptitle(title, parse_math=False)
    return figure


def draw_sweep_figure(result: Sweep, title: str) -> Figure:
    """Draw curves over one parameter, or heat maps of λ₁ and the verdict over two."""
    is_heat_map = sum(length > 1 for length in result.shape) > 1
    quantities = ["exponents", "verdict"] if is_heat_map else ["exponents"]
    figure = Figure(figsize=(12 if is_heat_map else 9, 5), layout="constrained")
    (axes,) = figure.subplots(1, len(quantities), squeeze=False)
    for ax, quantity in zip(axes, quantities, strict=True):
        plot.sweep(result, ax, show=quantity)
    figure.suptitle(title, parse_math=False)
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
