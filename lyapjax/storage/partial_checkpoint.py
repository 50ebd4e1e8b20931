"""The intermediate states of long runs, from which an interrupted call resumes.

A driver makes the same sequence of runs every time. So a call resumes by starting again, and
finding the state of each run under the digest of its inputs. A missing file only costs time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from lyapjax.storage.archive import ArchiveFormat, UnreadableError
from lyapjax.storage.digest import compute_digest
from lyapjax.version import __version__

_FORMAT = ArchiveFormat("note", 1, "Delete it")
_MIN_WORK_PER_WRITE = 100
"""The minimum ratio of computing time to writing time."""
_FINAL_INTERVAL_FRACTION = 0.25
"""A finished run is stored if it took at least this fraction of the interval."""


@dataclasses.dataclass(frozen=True)
class PartialCheckpoints:
    """A `directory` that is written about every `interval_seconds`. None disables it."""

    directory: Path | None = None
    interval_seconds: float = 1.0

    @property
    def is_enabled(self) -> bool:
        return self.directory is not None

    def open_entry(self, *inputs: PyTree) -> PartialCheckpoint:
        return PartialCheckpoint(self, inputs)

    def clear(self) -> None:
        if self.directory is not None and self.directory.is_dir():
            for path in self.directory.iterdir():
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # Another process may be making the same call.
                self.directory.rmdir()


class PartialCheckpoint:
    """The stored state of the run that `inputs` determine."""

    def __init__(self, checkpoints: PartialCheckpoints, inputs: PyTree) -> None:
        self._directory = checkpoints.directory
        self._interval = checkpoints.interval_seconds
        self._inputs = inputs
        self._start_time = time.monotonic()
        self._due_time = self._start_time + self._interval

    def load[State](self, initial_state: State) -> State:
        """Return the stored state, or else `initial_state`, which has the same structure."""
        if self._directory is not None and self._directory.is_dir():
            with contextlib.suppress(FileNotFoundError, UnreadableError):
                _, arrays = _FORMAT.read(self._directory / self._file_name)
                self._start_time = -math.inf  # The final state must replace this one.
                return jax.tree.unflatten(jax.tree.structure(initial_state), arrays.values())
        return initial_state

    def save_if_due(self, state: PyTree, *, is_final: bool) -> None:
        """Store `state` if an interruption would otherwise lose too much work."""
        now, due_time = time.monotonic(), self._due_time
        if is_final:
            due_time = self._start_time + _FINAL_INTERVAL_FRACTION * self._interval
        if self._directory is None or now < due_time:
            return
        self._directory.mkdir(exist_ok=True)
        arrays = {str(index): np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(state))}
        _FORMAT.write(self._directory / self._file_name, {}, arrays)
        self._due_time = now + max(self._interval, _MIN_WORK_PER_WRITE * (time.monotonic() - now))

    @functools.cached_property
    def _file_name(self) -> str:
        return f"{compute_digest(__version__, self._inputs)}.npz"
