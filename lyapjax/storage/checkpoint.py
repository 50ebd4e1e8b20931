"""The directory in which a long call stores its work.

It holds a manifest that identifies the problem, and one file for each finished *part*: a single
run, or one batch of a grid. A part holds its results, and the state from which a longer run can
continue. Every file is written atomically.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lyapjax.core.run_length import RunLength
from lyapjax.core.typing import Json
from lyapjax.core.validation import check_integer, check_positive
from lyapjax.storage.archive import ArchiveFormat, UnreadableError
from lyapjax.storage.digest import compute_digest
from lyapjax.storage.files import as_path, is_occupied, write_atomically
from lyapjax.storage.fingerprint import Fingerprint, describe_differences, format_exact_fields
from lyapjax.storage.partial_checkpoint import PartialCheckpoints

_FORMAT = ArchiveFormat("checkpoint", 1, "Delete it, and it is computed again")
_MANIFEST_NAME = "checkpoint.json"
_RESULTS_KEY, _RESUME_STATES_KEY = "results", "endings"
_MAX_PART_SIZE = 2**22


class Part(NamedTuple):
    """Record arrays with one entry for each orbit."""

    length: RunLength
    results: np.ndarray
    resume_states: np.ndarray | None = None


class Checkpoint:
    """Opens or creates the directory `path`. An existing one keeps its own `part_size`.

    Raises:
        ValueError: If `path` holds anything but a checkpoint with this `fingerprint`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        fingerprint: Fingerprint,
        length: RunLength,
        part_size: int,
    ) -> None:
        self.path = as_path("checkpoint", path).absolute()
        self.length = length
        manifest_path = self.path / _MANIFEST_NAME
        if not manifest_path.exists():
            self._create(fingerprint, part_size)

        try:
            manifest = json.loads(manifest_path.read_bytes())
            is_supported = manifest["format"] == _FORMAT.version
            if is_supported:
                self.part_size = check_integer(
                    "part_size", manifest["part_size"], minimum=1, maximum=_MAX_PART_SIZE
                )
                differences = describe_differences(manifest["problem"], fingerprint)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(
                f"{manifest_path} is damaged. Restore it, or pass a new `checkpoint`."
            ) from None
        if not is_supported:
            raise ValueError(f"{path} has format {manifest['format']!r}. Upgrade lyapjax.")
        if differences:
            raise ValueError(
                f"The checkpoint {path} belongs to a different problem: {'; '.join(differences)}. "
                "Repeat the call that made it, or pass a new `checkpoint`."
            )
        # Two different calls may race to create the directory, so each part names its problem.
        self._owner = compute_digest(format_exact_fields(manifest["problem"]), self.part_size)

    @property
    def has_parts(self) -> bool:
        return any(self.path.glob("part-*"))

    def get_partial_checkpoints(self, index: int, interval_seconds: float) -> PartialCheckpoints:
        return PartialCheckpoints(self.path / f"notes-{index:06}", interval_seconds)

    def load_or_compute(self, index: int, compute: Callable[[Part | None], Part]) -> np.ndarray:
        """Return the results of part `index`.

        If they are not stored, `compute` is called with the shorter part to extend, or None.
        """
        part = self.load_part(index)
        if part is None or part.length != self.length:
            part = compute(part)
            self.save_part(index, part)
        return part.results

    def load_part(self, index: int) -> Part | None:
        """Return a finished part, or None if it is missing, damaged or of another problem."""
        path = self._get_part_path(index)
        try:
            header, arrays = _FORMAT.read(path, only=_RESULTS_KEY)
            if header.get("owner") != self._owner:
                return None
            with _FORMAT.translate_errors(path):
                lengths = {name: check_positive(name, x) for name, x in header["length"].items()}
                length = RunLength(**lengths)
            if length == self.length:
                return Part(length, arrays[_RESULTS_KEY])
            if not self.length.extends(length):
                raise ValueError(
                    f"The checkpoint {self.path} holds a run with {length}, and {self.length} "
                    "does not extend that. Pass a longer `duration`, a smaller `tolerance` or a "
                    "new `checkpoint`."
                )
            _, arrays = _FORMAT.read(path)
            return Part(length, arrays[_RESULTS_KEY], arrays.get(_RESUME_STATES_KEY))
        except (FileNotFoundError, UnreadableError):
            return None

    def save_part(self, index: int, part: Part) -> None:
        arrays = {_RESULTS_KEY: part.results}
        if part.resume_states is not None:
            arrays[_RESUME_STATES_KEY] = part.resume_states
        header: dict[str, Json] = {"owner": self._owner, "length": part.length._asdict()}
        _FORMAT.write(self._get_part_path(index), header, arrays)
        self.get_partial_checkpoints(index, 0).clear()

    @contextlib.contextmanager
    def explain_write_errors(self) -> Iterator[None]:
        """Add the checkpoint's path and a remedy to an `OSError`."""
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write to the checkpoint {self.path}: {error.strerror or error}. What it "
                "holds is safe. Free disk space or correct the path, then repeat the call.",
            ) from error

    def _create(self, fingerprint: Fingerprint, part_size: int) -> None:
        manifest_path = self.path / _MANIFEST_NAME
        # Another process may have written the manifest in the meantime.
        if is_occupied(self.path) and not manifest_path.exists():
            raise _make_occupied_error(self.path)
        if not manifest_path.exists():
            manifest = {"format": _FORMAT.version, "part_size": part_size, "problem": fingerprint}
            with self.explain_write_errors():
                self.path.mkdir(parents=True, exist_ok=True)
                with write_atomically(manifest_path) as file:
                    file.write(json.dumps(manifest, indent=1).encode())

    def _get_part_path(self, index: int) -> Path:
        return self.path / f"part-{index:06}.npz"


def split_checkpoint(path: str | os.PathLike[str], names: Sequence[str]) -> list[Path]:
    """Return a subdirectory of `path` for each of `names`, for a call that has several stages."""
    directory = as_path("checkpoint", path)
    if directory.is_file() or any(entry.name not in names for entry in directory.glob("[!.]*")):
        raise _make_occupied_error(directory)
    return [directory / name for name in names]


def _make_occupied_error(path: Path) -> ValueError:
    return ValueError(
        f"`checkpoint` is {path}, which is not a checkpoint of this analysis. Pass a new path, or "
        "an empty directory."
    )
