"""Checks on the user's paths, and atomic writes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from lyapjax.core.formatting import format_value

_SOURCE_SUFFIXES = (".py", ".pyw", ".pyi", ".pyx", ".ipynb")
_DEFAULT_MODE, _PRIVATE_MODE = 0o666, 0o600


def as_path(name: str, path: object) -> Path:
    """Return the argument `name` as a path. `open` would treat an integer as a file descriptor."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise TypeError(f"`{name}` must be a path, not {format_value(path)}.")
    return Path(os.path.expanduser(text))


def resolve_path(path: Path) -> Path:
    """Return the absolute path without symbolic links. The file need not exist."""
    return Path(os.path.realpath(path))  # `Path.resolve` raises for a link cycle on Python 3.12.


def is_same_file(first: Path, second: Path) -> bool:
    """Return whether two paths refer to one file, or will once it is created."""
    try:
        return first.samefile(second)
    except OSError:
        return resolve_path(first) == resolve_path(second)


def check_writable(path: Path) -> None:
    """Raise `ValueError` unless `path` can be written, before a long run starts."""
    target = resolve_path(path)
    is_special = target.is_symlink() or (path.exists() and not path.is_file())
    if is_special or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise ValueError(
            f"Cannot write {path}. Name a regular file in a directory that exists and is writable."
        )
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    has_source_suffix = any(name.suffix.lower() in _SOURCE_SUFFIXES for name in (path, target))
    if has_source_suffix or (script and is_same_file(target, Path(script))):
        raise ValueError(f"Cannot write {path}: {target} is a source file. Pass another path.")


def check_distinct(paths: Mapping[str, Path]) -> None:
    """Raise `ValueError` if two `paths` refer to one file. The keys name them in the message."""
    for (first_name, first), (second_name, second) in itertools.combinations(paths.items(), 2):
        if is_same_file(first, second):
            raise ValueError(
                f"{first_name} ({first}) and {second_name} ({second}) are the same file, so one "
                "would overwrite the other. Pass different paths."
            )


def is_occupied(path: Path) -> bool:
    """Return whether `path` is a file, or a directory with an entry that is not hidden."""
    return path.is_file() or any(path.glob("[!.]*"))


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success, so a failure leaves it intact.

    A symbolic link is followed, and an existing file keeps its permissions.
    """
    check_writable(path)
    target = resolve_path(path)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    is_replacement = target.exists()
    # Other users must not be able to open the replacement of a private file at any time.
    mode = _PRIVATE_MODE if is_replacement else _DEFAULT_MODE
    try:
        with open(temporary_path, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if is_replacement:
            _copy_permissions(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the group, owner, mode and access control list, as far as this process may."""
    # Some file systems have no permissions, and another process may have deleted `source`.
    with contextlib.suppress(OSError):
        if hasattr(os, "chown"):
            status = source.stat()
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)  # Separate, because only root may do this.
    with contextlib.suppress(OSError):
        shutil.copystat(source, destination)
    with contextlib.suppress(OSError):
        os.utime(destination)  # `copystat` also copies the modification time.
