"""The benchmarks of other suites that docs/speed.md tabulates."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness.benchmark import Benchmark
from benchmarks.suites import load_suite

_SELECTION = {
    "gradients": {"gradient/lorenz", "gradient/lorenz96-40", "gradient/large-network-8"},
    "resources": {
        "command/spectrum",
        "command/sweep",
        "memory/defaults",
        "memory/large-system",
        "memory/grid-250",
    },
    "determinism": {"exact/100x1", "exact/300x1", "exact/100x3"},
}


def list_benchmarks() -> Iterator[Benchmark]:
    for suite, names in _SELECTION.items():
        yield from (benchmark for benchmark in load_suite(suite) if benchmark.name in names)
