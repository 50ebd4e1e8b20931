"""The checkpoint of a single eager run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

from lyapjax.core.run_length import RunLength
from lyapjax.core.typing import Json
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.fingerprint import compute_fingerprint
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.execution.host_loop import HostLoop
from lyapjax.storage.checkpoint import Checkpoint

_INTERVAL_SECONDS = 1.0


def open_run_checkpoint(
    path: str | os.PathLike[str],
    system: System,
    problem: Problem,
    analysis: str,
    settings: Mapping[str, Json],
    length: RunLength,
) -> Checkpoint:
    """Return the checkpoint at `path`, and make the runner store its intermediate states there."""
    runner = problem.require_eager("A checkpoint", "Omit `checkpoint`.")
    fingerprint = compute_fingerprint(system, problem, analysis, settings)
    checkpoint = Checkpoint(path, fingerprint, length, part_size=1)
    runner.host_loop = HostLoop(checkpoint.get_partial_checkpoints(0, _INTERVAL_SECONDS))
    return checkpoint


@contextlib.contextmanager
def checkpoint_windows(
    path: str | os.PathLike[str] | None,
    system: System,
    problem: Problem,
    analysis: str,
    settings: Mapping[str, Json],
) -> Iterator[None]:
    """Store the windows that the block completes at `path`, if any. A longer run reuses them."""
    if path is None:
        yield
        return
    checkpoint = open_run_checkpoint(path, system, problem, analysis, settings, RunLength())
    with checkpoint.explain_write_errors():
        yield
