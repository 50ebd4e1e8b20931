"""`lyapjax spectrum`: the Lyapunov spectrum of one system."""

from __future__ import annotations

import argparse

import lyapjax as lj
from lyapjax.cli import options
from lyapjax.cli.streams import redirect_stdout_to_stderr


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "spectrum",
        help="compute a Lyapunov spectrum",
        description="Compute a Lyapunov spectrum. Omitted settings are selected automatically.",
        epilog="example: lyapjax spectrum lorenz63 rho=40 --tolerance 1e-3 --plot lorenz.png",
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    options.add_run_options(parser, "parameter values that override the defaults")


def run(arguments: argparse.Namespace) -> None:
    options.check_output_options(arguments)
    with redirect_stdout_to_stderr():
        system = options.load_system_builder(arguments, arguments.overrides, {}).build_system({})
        result = lj.spectrum(system, **options.get_run_settings(arguments))
    options.write_result(result, arguments)
    if arguments.plot:
        from lyapjax.cli.figures import draw_spectrum_figure

        title = " ".join([arguments.system, *arguments.overrides])
        options.save_plot(draw_spectrum_figure(result, title), arguments)
