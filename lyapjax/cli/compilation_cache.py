"""JAX's persistent compilation cache, which lets a command reuse earlier executables."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import platformdirs

_MAX_CACHE_BYTES = 2**28


def enable_cache() -> None:
    """Use the user's cache directory, unless JAX's cache is already configured or disabled."""
    import jax

    config: Any = jax.config
    if config.jax_compilation_cache_dir or not config.jax_enable_compilation_cache:
        return
    directory = _get_cache_directory()
    with contextlib.suppress(OSError):  # With a read-only home directory, run without a cache.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(directory):
            config.update("jax_compilation_cache_dir", str(directory))
            config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
            config.update("jax_persistent_cache_min_compile_time_secs", 0)


def is_corruption_warning(message: str) -> bool:
    """Return whether `message` is JAX's warning about a corrupt entry in lyapjax's cache.

    A full disk or SIGKILL can leave such an entry. JAX then recompiles, but never replaces it.
    """
    if "persistent compilation cache entry" not in message:
        return False
    import jax

    config: Any = jax.config
    return config.jax_compilation_cache_dir == str(_get_cache_directory())


def clear_cache() -> None:
    directory = _get_cache_directory()
    for entry in [*directory.glob("*-cache"), *directory.glob("*-atime")]:
        with contextlib.suppress(OSError):
            entry.unlink()


def _get_cache_directory() -> Path:
    return platformdirs.user_cache_path("lyapjax", appauthor=False)


def _is_private(directory: Path) -> bool:
    """Return whether only this user can write to `directory`, whose entries are machine code."""
    status = directory.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
