"""NumPy archives of named arrays, with a JSON header that holds a format version."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lyapjax.core.formatting import format_value
from lyapjax.core.memory import require_memory
from lyapjax.core.typing import Json
from lyapjax.storage.files import as_path, check_writable, resolve_path, write_atomically


class UnreadableError(ValueError):
    """The file is damaged, or has another format than the requested one."""


class ArchiveFormat(NamedTuple):
    kind: str
    version: int
    remedy: str
    """The last sentence of the message for a file that cannot be read."""

    def write(
        self,
        path: str | os.PathLike[str],
        header: Mapping[str, Json],
        arrays: Mapping[str, np.ndarray],
    ) -> None:
        """Write the archive atomically."""
        identity = {"format": f"lyapjax {self.kind}", "version": self.version}
        text = json.dumps({**identity, **header, "members": _describe_arrays(arrays)})
        check_archive_path(output_path := as_path("path", path))
        with write_atomically(output_path) as file:
            encoded_header = np.frombuffer(text.encode(), np.uint8)
            np.savez(file, header=encoded_header, **arrays)  # type: ignore[arg-type]

    def read(
        self, path: str | os.PathLike[str], only: str | None = None
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the header and all the arrays, or just the one named `only`. No code is run."""
        with as_path("path", path).open("rb") as file:
            with self.translate_errors(path, "it is truncated, or has another format"):
                archive = zipfile.ZipFile(file)
            byte_count = sum(entry.file_size for entry in archive.infolist())
            remedy = f"Check that it is a {self.kind}"
            require_memory(byte_count, np.dtype(np.uint8), f"Loading {path}", remedy)
            with self.translate_errors(path, f"it has no {self.kind} header"):
                header = json.loads(_read_array(archive, "header").tobytes())
                if header["format"] != f"lyapjax {self.kind}":
                    raise ValueError(f"The format is {header['format']!r}.")
                version = header["version"]
            if version != self.version:
                raise ValueError(
                    f"{path} has format version {format_value(version)}, and this lyapjax reads "
                    f"{self.version}. Upgrade lyapjax."
                )
            with self.translate_errors(path):
                # The oldest files of format 1 have no list of members.
                entry_names = (name.removesuffix(".npy") for name in archive.namelist())
                names = [only] if only else header.get("members", entry_names)
                arrays = {name: _read_array(archive, name) for name in names if name != "header"}
                for name, description in _describe_arrays(arrays).items():
                    if header.get("members", {}).get(name, description) != description:
                        raise ValueError(f"The dtype or shape of {name} differs from the header's.")
        return header, arrays

    @contextlib.contextmanager
    def translate_errors(
        self, path: str | os.PathLike[str], cause: str = "its contents are damaged"
    ) -> Iterator[None]:
        """Raise `UnreadableError` for any exception, since damage can cause almost any type."""
        try:
            yield
        except Exception as error:
            raise UnreadableError(f"Cannot load {path}: {cause}. {self.remedy}.") from error


def check_archive_path(path: Path) -> None:
    """Raise `ValueError` unless `path` is writable and holds no file of another format."""
    check_writable(path)
    if any(name.suffix.lower() == ".npz" for name in (path, resolve_path(path))):
        return
    if path.is_file() and path.stat().st_size and not zipfile.is_zipfile(path):
        raise ValueError(
            f"Cannot write {path}: the existing file is not a NumPy archive, and would be lost. "
            "Pass a path that ends in .npz."
        )


def _describe_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, list[str | int]]:
    """Return the dtype, without its byte order, and the shape of each array."""
    return {name: [array.dtype.str[1:], *array.shape] for name, array in arrays.items()}


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # `zipfile` verifies the checksum only at the end of the member.
            raise ValueError(f"{name} is longer than its header says.")
    return array
