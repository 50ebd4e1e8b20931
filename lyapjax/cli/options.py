"""The options that several commands share, and the code that acts on them."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lyapjax.cli.output import format_json

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure

    from lyapjax import Spectrum
    from lyapjax.cli.system_builder import SystemBuilder

JSON_FORMAT = 1


def add_run_options(parser: argparse.ArgumentParser, overrides_help: str) -> None:
    """Add the options of `lyapjax spectrum` and `lyapjax sweep`."""
    add = parser.add_argument
    add("system", metavar="SYSTEM", help="a name from `lyapjax systems`, or FILE.py:NAME")
    add("overrides", nargs="*", metavar="NAME=VALUE", help=overrides_help)
    add("--x0", help="the initial state, such as 1,1,20; for a leading minus, write --x0=-1,1,20")
    add("--duration", type=float, help="the averaging time of one orbit")
    add("--transient", type=float, help="the time to discard before averaging")
    add("--tolerance", type=float, help="run until every standard error is below this value")
    add("-k", "--k", type=int, help="the number of leading exponents to compute")
    add("--seed", type=int, default=0, help="the seed of the initial tangents and of any ensemble")
    add("--dtype", choices=["float32", "float64"], help="the floating-point precision")
    add("--dt", type=float, help="a fixed step size, for classical RK4 unless --solver is given")
    add("--solver", help="a Diffrax solver, such as Dopri8 or Kvaerno5")
    add("--rtol", type=float, help="the relative tolerance of an adaptive step")
    add("--atol", type=float, help="the absolute tolerance of an adaptive step")
    add("--checkpoint", metavar="DIRECTORY", help="a checkpoint, to resume or extend the run")
    add("--json", action="store_true", help="print the result as JSON")
    add("--save", type=Path, metavar="FILE", help="write the result to a .npz file")
    add("--plot", type=Path, metavar="FILE", help="plot the result to a .png, .pdf or .svg file")
    add_progress_option(parser)


def add_progress_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar; by default, only for long runs",
    )


def check_output_options(arguments: argparse.Namespace) -> None:
    """Validate `--save` and `--plot`, so that an invalid path fails before the run."""
    if arguments.save or arguments.plot:
        from lyapjax.cli.output_paths import check_output_paths

        check_output_paths(arguments)


def save_plot(figure: Figure, arguments: argparse.Namespace) -> None:
    """Write `figure` to the path of `--plot`."""
    from lyapjax.cli.figures import save_figure

    # On a case-insensitive file system, a collision is detectable only once the file exists.
    check_output_options(arguments)
    save_figure(figure, arguments.plot.expanduser())


def load_system_builder(
    arguments: argparse.Namespace, overrides: list[str], axes: dict[str, np.ndarray]
) -> SystemBuilder:
    from lyapjax.cli.system_builder import load_builder

    settings = _get_explicit_options(arguments, "dt solver rtol atol".split())
    return load_builder(arguments.system, overrides, axes, settings, arguments.x0)


def get_run_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return keyword arguments of `lj.spectrum` and `lj.sweep`."""
    names = "duration transient tolerance k seed dtype progress checkpoint".split()
    return _get_explicit_options(arguments, names)


def write_result(result: Spectrum, arguments: argparse.Namespace) -> None:
    """Save `result` if `--save` is given, and print it even if saving fails."""
    header = {"format": JSON_FORMAT, "system": arguments.system}
    try:
        if arguments.save:
            result.save(arguments.save)
    finally:
        print(format_json(header | result.to_dict()) if arguments.json else result)


def _get_explicit_options(arguments: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}
