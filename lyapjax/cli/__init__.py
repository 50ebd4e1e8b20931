"""The `lyapjax` command. JAX and Matplotlib are imported only after the arguments are parsed."""

from __future__ import annotations

import argparse
import atexit
import os
import sys
import warnings
from collections.abc import Sequence

import lyapjax as lj
from lyapjax.cli import compilation_cache, streams
from lyapjax.cli.commands import determinism, spectrum, study, sweep, systems

_EXIT_SUCCESS, _EXIT_FAILURE, _EXIT_INVALID_INPUT, _EXIT_INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default that of the process, and return the exit status."""
    arguments = _parse_arguments(argv)
    # Windows encodes redirected output in a code page that has no Greek letters.
    getattr(sys.stdout, "reconfigure", lambda **_: None)(encoding="utf-8")
    try:
        _dispatch_command(arguments, owns_process=argv is None)
    except KeyboardInterrupt:
        _print_message("interrupted")
        return _EXIT_INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_FAILURE
    except Exception as error:
        is_invalid_input = isinstance(error, ValueError | TypeError | OSError | ImportError)
        is_expected = is_invalid_input or isinstance(error, lj.ComputationError)
        prefix = "" if is_expected else f"{type(error).__name__}: "
        _print_message(f"error: {prefix}{error}")
        return _EXIT_INVALID_INPUT if is_invalid_input else _EXIT_FAILURE
    return _EXIT_SUCCESS


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="lyapjax", description=lj.__doc__)
    parser.add_argument("--version", action="version", version=f"lyapjax {lj.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in spectrum, sweep, determinism, study, systems:
        command.register(subparsers)
    # argparse stops collecting NAME=VALUE arguments at the first option, and returns the rest.
    arguments, remainder = parser.parse_known_args(argv)
    has_unknown_option = any(token.startswith("-") for token in remainder)
    if remainder and (has_unknown_option or not hasattr(arguments, "overrides")):
        parser.error(
            f"unrecognized arguments: {' '.join(remainder)}; set a parameter as NAME=VALUE"
        )
    getattr(arguments, "overrides", []).extend(remainder)
    return arguments


def _dispatch_command(arguments: argparse.Namespace, *, owns_process: bool) -> None:
    """Run the command. Process-wide settings are changed only if `owns_process`."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _handle_warning(str(message))
        # The other commands measure compilation, which a cache would hide.
        if owns_process and arguments.run in (spectrum.run, sweep.run):
            compilation_cache.enable_cache()
        arguments.run(arguments)
        sys.stdout.flush()
        if owns_process and getattr(arguments, "json", False):
            # Exit handlers run in reverse order, so this precedes the model's and C's stdio flush.
            atexit.register(streams.redirect_stdout_descriptor)


def _handle_warning(message: str) -> None:
    if compilation_cache.is_corruption_warning(message):
        compilation_cache.clear_cache()
    else:
        _print_message(f"warning: {message}")


def _print_message(message: str) -> None:
    streams.print_to_stderr(f"lyapjax: {message}")
