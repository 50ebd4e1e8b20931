"""Comparison of two result files, or of two source trees that are timed in alternation."""

from __future__ import annotations

import dataclasses
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.harness import environment, ratios
from benchmarks.harness.benchmark import Options, UsageError
from benchmarks.harness.environment import SourceTree
from benchmarks.harness.formatting import format_seconds, format_table
from benchmarks.harness.results import FORMAT_VERSION, Measurement, Results
from benchmarks.harness.timing import SINGLE_SAMPLE, Sample, SamplingPolicy
from benchmarks.harness.worker import WorkerError, start_worker

_PAIRED_SAMPLING = SamplingPolicy(min_count=3, max_count=200, target_seconds=1.0)
"""Applies to each of the two trees."""
_CONFIRMATION_ROUND_COUNT = 3
"""The number of rounds after which a significant slowdown is accepted without further rounds."""


class Round(NamedTuple):
    """The (old, new) times in seconds from one pair of fresh processes."""

    cold: tuple[float, float]
    warm: list[tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class Change:
    name: str
    phase: str
    """Either "cold", for the first call, or "warm"."""
    old_seconds: list[float]
    new_seconds: list[float]
    ratio: ratios.Ratio


@dataclasses.dataclass(frozen=True)
class Comparison:
    old_commit: str | None
    new_commit: str | None
    changes: list[Change]
    failed_names: list[str] = dataclasses.field(default_factory=list)

    @property
    def has_regression(self) -> bool:
        return any(change.ratio.lower > ratios.MAX_RATIO for change in self.changes)


def compare_results(old: Results, new: Results, pattern: re.Pattern[str]) -> Comparison:
    """Compare lyapjax's measurements in the rows whose names match `pattern`."""
    if old.options["is_quick"] != new.options["is_quick"]:
        raise UsageError("Only one file was written with `--quick`, so the workloads differ.")
    for field in {"machine", "versions"}.intersection(old.list_differences(new)):
        print(f"warning: the files differ in `{field}`.", file=sys.stderr)
    for name in filter(pattern.search, sorted(old.rows.keys() ^ new.rows.keys())):
        print(f"warning: `{name}` is in only one of the files.", file=sys.stderr)
    changes = []
    for name in (name for name in old.rows if name in new.rows and pattern.search(name)):
        counterparts = {item.tool: item for item in new.rows[name].measurements}
        for item in old.rows[name].measurements:
            if item.tool.startswith("lyapjax") and item.tool in counterparts:
                label = name + item.tool.removeprefix("lyapjax")
                changes += _compare_measurements(label, item, counterparts[item.tool])
    if not changes:
        raise UsageError("The files have no selected benchmark in common.")
    return Comparison(old.commit, new.commit, changes)


def _compare_measurements(name: str, old: Measurement, new: Measurement) -> list[Change]:
    series = {}
    if old.first_call_seconds and new.first_call_seconds:
        series["cold"] = [old.first_call_seconds], [new.first_call_seconds]
    if old.samples and new.samples:
        series["warm"] = old.warm_seconds, new.warm_seconds
    return [
        Change(name, phase, *times, ratios.estimate_unpaired_ratio(*times))
        for phase, times in series.items()
    ]


def compare_trees(
    old: SourceTree,
    new: SourceTree,
    suite: str,
    names: Sequence[str],
    options: Options,
    *,
    min_rounds: int,
    max_rounds: int,
) -> Comparison:
    policy = SINGLE_SAMPLE if options.is_quick else _PAIRED_SAMPLING
    comparison = Comparison(old.commit, new.commit, [])
    for offset, name in enumerate(names):

        def run_round(index: int, name: str = name, offset: int = offset) -> Round:
            with (
                start_worker(old.directory, suite, name, options) as old_worker,
                start_worker(new.directory, suite, name, options) as new_worker,
            ):
                old_worker.wait_until_ready()
                new_worker.wait_until_ready()
                samplers = old_worker.take_sample, new_worker.take_sample
                return sample_pairs(*samplers, policy, is_old_first=(offset + index) % 2 == 0)

        try:
            changes = repeat_rounds(name, run_round, min_rounds, max_rounds)
        except WorkerError as error:
            print(f"{name}: {error}", file=sys.stderr)
            comparison.failed_names.append(name)
            continue
        comparison.changes.extend(changes)
        summary = ", ".join(f"{change.phase} {change.ratio.value:.3f}" for change in changes)
        print(f"{name}: {summary}", file=sys.stderr, flush=True)
    return comparison


def sample_pairs(
    sample_old: Callable[[], Sample],
    sample_new: Callable[[], Sample],
    policy: SamplingPolicy,
    *,
    is_old_first: bool,
) -> Round:
    """Time the first calls and then warm pairs, reversing the order after each pair."""
    old_samples, new_samples = [], []
    order = [(sample_old, old_samples), (sample_new, new_samples)]
    if not is_old_first:
        order.reverse()
    while not policy.is_complete(old_samples[1:]):
        for take_sample, samples in order:
            samples.append(take_sample())
        order.reverse()
    cold, *warm = (
        (old.wall_seconds, new.wall_seconds)
        for old, new in zip(old_samples, new_samples, strict=True)
    )
    return Round(cold, warm)


def repeat_rounds(
    name: str, run_round: Callable[[int], Round], min_rounds: int, max_rounds: int
) -> list[Change]:
    """Run `min_rounds` rounds, and up to `max_rounds` while a slowdown is unconfirmed."""
    rounds: list[Round] = []
    while True:
        rounds.append(run_round(len(rounds)))
        changes = [
            _summarize_rounds(name, "cold", [[item.cold] for item in rounds]),
            _summarize_rounds(name, "warm", [item.warm for item in rounds]),
        ]
        suspects = [x.ratio for x in changes if x.ratio.value > ratios.MAX_RATIO]
        is_confirmed = len(rounds) >= _CONFIRMATION_ROUND_COUNT and all(
            ratio.lower > ratios.MAX_RATIO for ratio in suspects
        )
        is_decided = not suspects or is_confirmed
        if len(rounds) >= max_rounds or (len(rounds) >= min_rounds and is_decided):
            return changes


def _summarize_rounds(name: str, phase: str, rounds: list[list[tuple[float, float]]]) -> Change:
    old, new = zip(*(pair for pairs in rounds for pair in pairs), strict=True)
    return Change(name, phase, list(old), list(new), ratios.estimate_paired_ratio(rounds))


def encode_comparison(comparison: Comparison) -> dict[str, object]:
    """Return the JSON content, in which each ratio is [value, lower bound, upper bound]."""
    return {
        "format": FORMAT_VERSION,
        "machine": environment.describe_machine(),
        "versions": environment.get_versions(),
        **dataclasses.asdict(comparison),
    }


def format_comparison(comparison: Comparison) -> str:
    rows = []
    for phase in ("warm", "cold"):
        changes = [change for change in comparison.changes if change.phase == phase]
        for change in changes:
            series = change.old_seconds, change.new_seconds
            medians = [format_seconds(statistics.median(times)) for times in series]
            sample_count = min(map(len, series))
            rows.append([change.name, phase, *medians, sample_count, *_format_ratio(change.ratio)])
        if len(changes) > 1:
            mean = ratios.average_ratios([change.ratio.value for change in changes])
            rows.append(["geometric mean", phase, "", "", "", *_format_ratio(mean)])
    interval = f"{ratios.CONFIDENCE:.0%} interval"
    header = "Benchmark", "Phase", "Old", "New", "Samples", "New / old", interval, "Verdict"
    return format_table(header, rows)


def _format_ratio(ratio: ratios.Ratio) -> tuple[str, str, str]:
    return f"{ratio.value:.3f}", f"{ratio.lower:.3f} to {ratio.upper:.3f}", ratio.verdict
