"""The types with which a suite declares what to time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

DEFAULTS = "lyapjax, defaults"
"""The tool name of lyapjax with no solver, step or tolerance set."""
TUNED = "lyapjax, tuned"
"""The tool name of lyapjax at its fastest sufficiently accurate settings."""
BASELINE = "Numba baseline"
"""The tool name of the hand-written kernel without checks, which does not count as a peer."""


class UsageError(Exception):
    """An invalid argument or input file, which is reported without a traceback."""


@dataclasses.dataclass(frozen=True)
class Options:
    is_quick: bool = False
    """Whether to shrink every workload and skip the accuracy criteria, as a smoke test."""
    is_exhaustive: bool = False
    """Whether to try every peer and setting instead of the suite's shortlist."""

    def select_size[T](self, full: T, quick: T) -> T:
        return quick if self.is_quick else full


@dataclasses.dataclass(frozen=True)
class Variant:
    """One implementation of a benchmark's workload: a tool at particular settings."""

    tool: str
    call: Callable[[], object]
    settings: str = ""
    error: float | None = None
    """The error against the problem's reference solution."""
    workload_fraction: float = 1.0
    """The fraction of the workload that `call` runs. Its time is divided by this."""
    is_credited_with_all_cores: bool = False
    """Whether the CPU time of `call` counts as if it were divided evenly among all cores."""
    is_warm: bool = False
    """Whether `call` has already run, so that the harness cannot time its first call."""
    first_call_seconds: float | None = None
    """The time of that earlier call, if the suite measured it."""
    is_repeated: bool = True
    """Whether to take warm samples after the first call."""
    extract_metrics: Callable[[Any], Mapping[str, float]] | None = None
    """Maps the result of the first call to further figures, such as peak memory."""


@dataclasses.dataclass(frozen=True)
class Benchmark:
    name: str
    title: str
    build_variants: Callable[[Options], Iterable[Variant]]
    """A comparison of two source trees times only the first variant, which must be lyapjax."""
    is_isolated: bool = False
    """Whether `run` times only the first variant, in a fresh process, for a true cold time."""
