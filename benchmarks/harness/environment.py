"""Descriptions of the machine, the libraries and the source tree that a run measures."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import io
import os
import platform
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.benchmark import UsageError

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
_LIBRARIES = (
    "jax jaxlib diffrax equinox flax optax numpy scipy clvlib heyoka jitcdde jitcode lyapax numba "
    "numbacs pynamicalsys scikit-learn torch tsdynamics"
).split()


class SourceTree(NamedTuple):
    """A directory that contains the `lyapjax` package."""

    directory: Path
    commit: str | None


def count_cores() -> int:
    """Return the number of cores in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe_machine() -> dict[str, str | int]:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = fields.get("flags", "").split()
    return {
        "processor": fields.get("model name") or platform.processor(),
        "simd": "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "",
        "core_count": count_cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def get_commit(directory: Path) -> str | None:
    """Return the commit of a clone, with "-dirty" if `lyapjax/` differs from it, or else None."""
    if not (directory / ".git").exists():
        return None
    try:
        commit = _run_git(directory, "rev-parse", "HEAD").decode().strip()
        changes = _run_git(directory, "--no-optional-locks", "status", "--porcelain", "lyapjax")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit}-dirty" if changes else commit


def hash_sources(directory: Path) -> str:
    """Return a digest of the package's modules, which also identifies uncommitted code."""
    digest = hashlib.sha256()
    for path in sorted((directory / "lyapjax").rglob("*.py")):
        digest.update(path.relative_to(directory).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:16]


@contextlib.contextmanager
def checkout_tree(location: str, repository: Path = REPOSITORY_ROOT) -> Iterator[SourceTree]:
    """Yield the directory `location`, or a temporary export of the Git revision `location`."""
    if (Path(location) / "lyapjax" / "__init__.py").exists():
        directory = Path(location).resolve()
        yield SourceTree(directory, get_commit(directory))
        return
    try:
        revision = f"{location}^{{commit}}"
        output = _run_git(repository, "rev-parse", "--verify", "--end-of-options", revision)
        commit = output.decode().strip()
        archive = _run_git(repository, "archive", commit, "lyapjax")
    except (OSError, subprocess.CalledProcessError) as error:
        raise UsageError(
            f"{location!r} is neither a commit nor a directory that contains `lyapjax/`."
        ) from error
    with tempfile.TemporaryDirectory() as name:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            members.extractall(name, filter="data")
        yield SourceTree(Path(name).resolve(), commit)


def _run_git(directory: Path, *arguments: str) -> bytes:
    command = ["git", "-C", str(directory), *arguments]
    return subprocess.run(command, capture_output=True, check=True).stdout
