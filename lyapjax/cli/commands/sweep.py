"""`lyapjax sweep`: spectra over a grid of parameters."""

from __future__ import annotations

import argparse
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from lyapjax.cli import options
from lyapjax.cli.streams import print_to_stderr, redirect_stdout_to_stderr

if TYPE_CHECKING:
    import numpy as np


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "sweep",
        help="compute spectra over a grid of parameters",
        description="Compute spectra over a grid. Without --json, --save or --plot, the result "
        "and its plot are written to sweep.npz and sweep.png, or to the next unused names.",
        epilog="example: lyapjax sweep henon a=0:1.5:300 b=-0.4:0.4:200 --duration 5000",
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    options.add_run_options(
        parser,
        "FIRST:LAST:COUNT, FIRST:LAST:COUNT:log or a list such as 1,2,3 to vary a parameter; "
        "a number or an array in brackets to fix it",
    )
    add = parser.add_argument
    add("--max-steps", type=float, help="mark a cell as failed if it needs more steps than this")
    add("--distributed", action="store_true", help="distribute cells over Slurm tasks or TPU hosts")


def run(arguments: argparse.Namespace) -> None:
    import jax

    if arguments.distributed:
        # The service replaces the SIGTERM handler with one that only sets a flag. A checkpoint is
        # valid at every moment, so the default action, termination, loses nothing.
        jax.config.update("jax_enable_preemption_service", False)
        with redirect_stdout_to_stderr():
            jax.distributed.initialize()
    from lyapjax.cli.factory_sweep import run_factory_sweep

    axes, fixed_overrides = _split_overrides(arguments.overrides)
    uses_default_paths = not (arguments.json or arguments.save or arguments.plot)
    if uses_default_paths:
        arguments.save = _find_unused_path()
        arguments.plot = arguments.save.with_suffix(".png") if len(axes) <= 2 else None
    options.check_output_options(arguments)
    if arguments.plot:
        from lyapjax.cli.figures import draw_sweep_figure
        from lyapjax.plot.grids import check_grid_shape

        check_grid_shape(tuple(map(len, axes.values())))
    with redirect_stdout_to_stderr():
        builder = options.load_system_builder(arguments, fixed_overrides, axes)
        settings = options.get_run_settings(arguments) | {"max_steps": arguments.max_steps}
        is_primary_process = jax.process_index() == 0
        settings |= {} if is_primary_process else {"progress": False}
        result = run_factory_sweep(builder, axes, settings)
    if not is_primary_process:
        return
    options.write_result(result, arguments)
    if arguments.plot:
        title = " ".join([arguments.system, *fixed_overrides])
        options.save_plot(draw_sweep_figure(result, title), arguments)
    if uses_default_paths:
        paths = " and ".join(map(str, filter(None, [arguments.save, arguments.plot])))
        print_to_stderr(f"Wrote {paths}.")


def _split_overrides(overrides: list[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the axes of the grid, and the NAME=VALUE arguments that set a single value."""
    from lyapjax.cli.parsing import parse_axis

    axes, fixed_overrides = {}, []
    for override in overrides:
        if (axis := parse_axis(override)) is None:
            fixed_overrides.append(override)
            continue
        name, values = axis
        if name in axes:
            raise ValueError(f"`{name}` has two ranges. Pass only one.")
        axes[name] = values
    if not axes:
        raise ValueError("No parameter has a range. Pass one, such as rho=20:200:500.")
    return axes, fixed_overrides


def _find_unused_path() -> Path:
    """Return the first of sweep.npz, sweep-2.npz, ... for which no archive or plot exists."""
    paths = (Path("sweep.npz" if i == 1 else f"sweep-{i}.npz") for i in itertools.count(1))
    return next(
        path for path in paths if not any(map(os.path.lexists, [path, path.with_suffix(".png")]))
    )
