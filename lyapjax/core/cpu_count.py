"""The number of CPUs that the process may use."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")


def count_usable_cpus() -> int:
    """Return Python's override, or else the size of the affinity mask within the cgroup quota."""
    # `os.process_cpu_count` needs Python 3.13, and does not say whether it was overridden.
    override = str(sys._xoptions.get("cpu_count") or os.environ.get("PYTHON_CPU_COUNT", ""))
    if override.isdecimal() and int(override) > 0:
        return int(override)
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(count or 1, read_cpu_quota(_PROCESS_DIRECTORY)))


@functools.cache
def read_cpu_quota(process_directory: Path) -> float:
    """Return the smallest quota of the process's cgroups and their ancestors, in CPUs, or `inf`."""
    try:
        return min(map(_read_quota, _find_cgroups(process_directory)), default=math.inf)
    except (OSError, ValueError):  # Not Linux, or an unknown format.
        return math.inf


def _find_cgroups(process_directory: Path) -> Iterator[Path]:
    """Yield the directories of the process's CPU cgroups and of their visible ancestors."""
    group_paths = {}
    for line in (process_directory / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process_directory / "mountinfo").read_text(errors="replace").splitlines():
        mount_fields, _, file_system_fields = line.partition(" - ")
        root, mount_point = mount_fields.split()[3:5]
        if group := group_paths.get(file_system_fields.partition(" ")[0]):
            # A container mounts only its own subtree, which is `root`.
            relative = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, path) for path in (relative, *relative.parents))


def _read_quota(directory: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Versions 2 and 1.
        with contextlib.suppress(OSError):
            quota, period = " ".join((directory / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf
