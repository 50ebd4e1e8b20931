"""`lyapjax study`: compare surrogates for local exponents."""

from __future__ import annotations

import argparse
from pathlib import Path

import lyapjax as lj
from lyapjax.cli.options import add_progress_option
from lyapjax.cli.output import print_table

# The type and the help text of each option that overrides a setting of the preset.
_LIST_OPTIONS = {
    "systems": (str, "default: lorenz63 rossler"),
    "algorithms": (str, "default: tree MLP CNN LSTM"),
    "histories": (int, "the numbers of states in an input (default: 1 6)"),
    "sizes": (int, "the numbers of examples for the learning curves"),
    "beyond": (str, "the systems for far lags and streaming (the full preset adds lorenz96)"),
}
_SCALAR_OPTIONS = {
    "examples": (int, "the number of examples of each system"),
    "trials": (int, "the number of tuning trials for each configuration"),
    "shuffles": (int, "the number of random splits on which each configuration is scored"),
    "budget": (float, "the maximum multiply-adds of one fit, which limits a network's epochs"),
    "tree": (str, "the implementation of the regression tree: lyapjax or sklearn"),
    "seed": (int, "the seed of the trajectories and of the tuning trials"),
}


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "study",
        help="tune and compare surrogates for local exponents",
        description="Run the study of Ayers et al. (2023) and its extension, and write "
        "results.json and report.html. The same command resumes an interrupted run.",
        epilog="example: lyapjax study my-study --preset quick",
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "output_directory",
        nargs="?",
        type=Path,
        metavar="DIRECTORY",
        help="the output directory (default: study-PRESET)",
    )
    parser.add_argument(
        "--preset",
        choices=["full", "quick"],
        default="full",
        help="full takes about 80 minutes on two cores, and quick about two",
    )
    for name, (value_type, help_text) in _LIST_OPTIONS.items():
        metavar = "NAME" if value_type is str else "N"
        parser.add_argument(
            f"--{name}", type=value_type, nargs="*", metavar=metavar, help=help_text
        )
    for name, (value_type, help_text) in _SCALAR_OPTIONS.items():
        parser.add_argument(f"--{name}", type=value_type, help=help_text)
    add_progress_option(parser)


def run(arguments: argparse.Namespace) -> None:
    # Imported here so that the other commands do not import Flax and Optuna.
    from lyapjax.surrogates.replication import tables

    options = {name: getattr(arguments, name) for name in _LIST_OPTIONS | _SCALAR_OPTIONS}
    overrides = {name: value for name, value in options.items() if value is not None}
    directory = arguments.output_directory or Path(f"study-{arguments.preset}")
    results = lj.surrogates.study(
        directory, arguments.preset, progress=arguments.progress, **overrides
    )
    for table in (tables.tabulate_scores(results), tables.tabulate_extensions(results)):
        if len(table) > 1:
            print_table(table)
    print(f"Wrote {directory / 'results.json'} and {directory / 'report.html'}")
