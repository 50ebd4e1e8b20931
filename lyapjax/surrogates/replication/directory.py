"""The output directory of a study, which stores each finished step so that a run can resume."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from lyapjax.storage.files import is_occupied, write_atomically
from lyapjax.surrogates.replication.protocol import StudyProtocol

_FORMAT_VERSION = 1


class StudyDirectory:
    def __init__(self, path: Path, protocol: StudyProtocol) -> None:
        """Create the directory, or open it if it holds a study with the same `protocol`."""
        self.path = path
        if is_occupied(path) and not (path / "protocol.json").exists():
            raise ValueError(f"{path} contains other files. Pass a new or empty directory.")
        path.mkdir(parents=True, exist_ok=True)
        requested = json.loads(json.dumps(dataclasses.asdict(protocol)))  # Tuples become lists.
        stored = _load_or_compute(path / "protocol.json", lambda: requested)
        if mismatches := [name for name in requested if stored.get(name) != requested[name]]:
            values = ", ".join(f"{name} = {stored.get(name)}" for name in mismatches)
            raise ValueError(
                f"{path} contains a study with {values}. "
                "Resume it with those settings, or pass a new directory."
            )
        for subdirectory in ("steps", "trials", "models"):
            (path / subdirectory).mkdir(exist_ok=True)

    def run_step[Record: Mapping[str, object]](
        self, name: str, compute: Callable[[], Record]
    ) -> Record:
        """Return the stored record of the step `name`, after computing it if there is none."""
        return _load_or_compute(self.path / "steps" / f"{name}.json", compute)

    def get_journal_path(self, name: str) -> Path:
        return self.path / "trials" / f"{name}.jsonl"

    def get_model_path(self, name: str) -> Path:
        return self.path / "models" / f"{name}.npz"


def write_json(path: Path, content: Mapping[str, object]) -> None:
    """Write `content` atomically, with the format version."""
    text = json.dumps({"format": _FORMAT_VERSION, **content}, indent=1, allow_nan=False)
    with write_atomically(path) as file:
        file.write(text.encode())


def _load_or_compute[Record: Mapping[str, object]](
    path: Path, compute: Callable[[], Record]
) -> Record:
    if not path.exists():
        content = compute()
        write_json(path, {**content, "checksum": _compute_checksum(content)})
    try:
        stored = json.loads(path.read_bytes())
        version, checksum = stored.pop("format"), stored.pop("checksum", None)
        if version == _FORMAT_VERSION and checksum not in (None, _compute_checksum(stored)):
            raise ValueError("The checksum does not match.")
    except (ValueError, KeyError, AttributeError, TypeError):
        raise ValueError(f"{path} is damaged. Delete it, so that it is recomputed.") from None
    if version != _FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version!r}. Upgrade lyapjax.")
    return stored


def _compute_checksum(content: Mapping[str, object]) -> int:
    return zlib.crc32(json.dumps(content).encode())
