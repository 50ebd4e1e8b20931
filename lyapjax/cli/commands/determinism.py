"""`lyapjax determinism`: reproduce, diagnose and remove the divergence of rollouts."""

from __future__ import annotations

import argparse
from pathlib import Path

from lyapjax.cli.options import add_progress_option


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "determinism",
        help="show why rollouts of a tanh network diverge",
        description="Run the experiments of Andrecut's 'TensorFlow Chaotic Prediction and Blow Up' "
        "with Flax, print their tables, and write figures and results.json.",
        epilog="example: lyapjax determinism figures --sizes 50 1000 --networks 20",
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "output_directory",
        nargs="?",
        type=Path,
        default=Path("determinism"),
        metavar="DIRECTORY",
        help="the output directory",
    )
    add(
        "--sizes",
        type=int,
        nargs="+",
        default=[50, 100, 1000, 10_000],
        metavar="N",
        help="the numbers of units",
    )
    add(
        "--layers",
        type=int,
        nargs="*",
        default=[2, 4],
        metavar="N",
        help="additional depths, for the second smallest size",
    )
    add("--networks", type=int, help="networks per size; by default 100, or fewer for large sizes")
    add("--steps", type=int, default=100, help="steps in float32; float64 runs twice as many")
    add("--seed", type=int, default=0, help="the seed of the first network")
    add_progress_option(parser)


def run(arguments: argparse.Namespace) -> None:
    from lyapjax.cli.determinism_experiments import run_experiments

    run_experiments(
        arguments.output_directory,
        sizes=arguments.sizes,
        layer_counts=arguments.layers,
        network_count=arguments.networks,
        steps=arguments.steps,
        seed=arguments.seed,
        progress=arguments.progress,
    )
