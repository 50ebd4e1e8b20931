"""Estimates of wall-clock time, for scheduling.

They size chunks and batches, and decide when to regroup orbits. No run length depends on them:
those come from `drivers.stopping`. So they can be tuned for a device without changing how long
any orbit is followed.
"""

from __future__ import annotations

from lyapjax.compiler.backend import get_backend

CHUNK_SECONDS = 0.1
"""The target duration of one compiled call, which bounds the latency of progress and Ctrl-C."""
BATCH_SECONDS = 0.2
"""The work of a batch, were its orbits run singly, at which its Python overhead is negligible."""
COMPILATION_SECONDS = 0.1
"""The smallest saving that justifies compiling the loop once more."""
SORTING_SECONDS = 1e-5
"""The work of one orbit above which sorting a batch by remaining work is worth its cost."""
WINDOW_OVERHEAD_SECONDS = 2e-6
"""The work of a window above which the QR loop's bookkeeping for it is negligible."""

_SECONDS_PER_COST = 1e-9
_CPU_LANE_SPEEDUP = 5
_ACCELERATOR_LANE_SPEEDUP = 500
_KERNEL_LAUNCH_SECONDS = 1.5e-5


def estimate_cpu_seconds(cost: float) -> float:
    """Return the time of work `cost`, in the units of `CompilationHints.cost`, on one CPU core."""
    return cost * _SECONDS_PER_COST


def estimate_step_seconds(cost: float, lane_count: int) -> float:
    """Return the time of one step of `lane_count` orbits in lockstep on the current device."""
    seconds = estimate_cpu_seconds(cost)
    if get_backend().is_host:
        return seconds * max(lane_count / _CPU_LANE_SPEEDUP, 1)
    return max(seconds * lane_count / _ACCELERATOR_LANE_SPEEDUP, _KERNEL_LAUNCH_SECONDS)


def compute_step_budget(cost: float, lane_count: int, group_count: int = 1) -> float:
    """Return the number of steps that each group of lanes can take within one chunk."""
    return CHUNK_SECONDS / (group_count * estimate_step_seconds(cost, lane_count))
