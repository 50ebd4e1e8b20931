"""Redirection of other output, so that the standard output contains only a command's result."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = 1, 2


def print_to_stderr(message: str) -> None:
    if sys.stderr is not None:  # `print` would fall back to the standard output.
        print(message, file=sys.stderr)


@contextlib.contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Send the output of Python, native libraries and child processes to the standard error."""
    import jax

    _flush_stdout()
    saved_descriptor = None if sys.__stdout__ is None else os.dup(_STDOUT_DESCRIPTOR)
    redirect_stdout_descriptor()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
            jax.effects_barrier()  # `jax.debug.print` is asynchronous.
    finally:
        _flush_stdout()
        if saved_descriptor is not None:
            os.dup2(saved_descriptor, _STDOUT_DESCRIPTOR)
            os.close(saved_descriptor)


def redirect_stdout_descriptor() -> None:
    """Point file descriptor 1 at the standard error, or at the null device if there is none."""
    if sys.__stdout__ is None:  # The descriptor may then belong to another file.
        return
    if sys.__stderr__ is not None:
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        return
    with open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), _STDOUT_DESCRIPTOR)


def _flush_stdout() -> None:
    for stream in filter(None, [sys.stdout, sys.__stdout__]):
        stream.flush()
