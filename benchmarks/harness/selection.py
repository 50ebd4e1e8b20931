"""Selection of each tool's fastest settings that meet a problem's accuracy criterion."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.harness.benchmark import Options, Variant
from benchmarks.harness.timing import time_call

_RUN_ERRORS = ArithmeticError, RuntimeError, ValueError
"""What a tool raises if its settings are so coarse that the orbit diverges or is rejected."""
_PROBE_FRACTION = 0.1
"""The fraction of the duration on which candidates are ranked."""
_DIVISIBLE_PROBE_FRACTION = 0.005
_DIVISIBLE_TARGET_SECONDS = 1.0
"""The time for which a peer runs a divisible workload; the remainder is extrapolated."""


class Candidate(NamedTuple):
    settings: str
    run: Callable[[float], Any]
    """Maps the averaging time to the result. Only the first call may compile."""


class Accuracy(NamedTuple):
    error: float
    is_sufficient: bool


class Method(NamedTuple):
    """An algorithm whose accuracy is controlled by one tolerance or step size."""

    label: str
    levels: Sequence[float]
    """The tolerances or step sizes to try, from the coarsest to the finest."""
    run: Callable[[float, bool], Any]
    """Maps a level and `is_full` to the result of the full workload or of its accuracy probe."""


def select_fastest_candidate(
    tool: str,
    candidates: Iterable[Candidate],
    duration: float,
    assess: Callable[[Any, float], Accuracy],
    options: Options,
    *,
    shortlist: Sequence[str] = (),
    is_divisible: bool = False,
) -> Variant | None:
    """Return the fastest of `candidates` that is sufficiently accurate, or None.

    Args:
        assess: Maps a result and the fraction of `duration` that produced it to its accuracy.
        shortlist: The settings to try first. The others are tried only if all of these fail, or if
            `options.is_exhaustive`.
        is_divisible: Whether the workload consists of independent orbits. The variant then runs a
            fraction of it, and is credited with all cores.
    """
    by_settings = {candidate.settings: candidate for candidate in candidates}
    preferred = [] if options.is_exhaustive else [by_settings.pop(label) for label in shortlist]
    for group in (preferred, list(by_settings.values())):
        ranked = _rank_candidates(group[:1] if options.is_quick else group, duration, is_divisible)
        for candidate, fraction in ranked:
            call = functools.partial(candidate.run, duration * fraction)
            try:
                accuracy = assess(call(), fraction)
            except _RUN_ERRORS as error:
                _report_rejection(tool, candidate.settings, error)
                continue
            if accuracy.is_sufficient or options.is_quick:
                return Variant(
                    tool,
                    call,
                    candidate.settings,
                    accuracy.error,
                    workload_fraction=fraction,
                    is_credited_with_all_cores=is_divisible,
                    is_warm=True,
                )
            _report_rejection(tool, candidate.settings, f"the error is {accuracy.error:.1e}")
    return None


def _rank_candidates(
    candidates: Sequence[Candidate], duration: float, is_divisible: bool
) -> list[tuple[Candidate, float]]:
    """Return the candidates, fastest first, each with the fraction of `duration` to run."""
    if len(candidates) == 1 and not is_divisible:
        return [(candidates[0], 1.0)]
    timings = []
    for candidate in candidates:
        try:
            if is_divisible:
                # A short probe overstates the cost of the transients, most of all for large
                # batches, so it only sizes the run on which the candidate is ranked.
                estimate = _predict_seconds(candidate, duration, _DIVISIBLE_PROBE_FRACTION)
                fraction = min(1.0, _DIVISIBLE_TARGET_SECONDS / estimate)
                seconds = _predict_seconds(candidate, duration, fraction)
            else:
                fraction, seconds = 1.0, _predict_seconds(candidate, duration, _PROBE_FRACTION)
        except _RUN_ERRORS as error:
            _report_rejection("probe", candidate.settings, error)
            continue
        timings.append((seconds, (candidate, fraction)))
    return [entry for _, entry in sorted(timings, key=lambda timing: timing[0])]


def _predict_seconds(candidate: Candidate, duration: float, fraction: float) -> float:
    """Return the time for the whole `duration`, from a warm run of `fraction` of it."""
    run = functools.partial(candidate.run, duration * fraction)
    return min(time_call(run)[0].wall_seconds for _ in range(2)) / fraction


def select_coarsest_levels(
    tool: str,
    methods: Iterable[Method],
    compute_error: Callable[[Any], float],
    max_error: float,
    options: Options,
) -> Iterator[Variant]:
    """Yield each of `methods` at the first level whose probe has an error within `max_error`."""
    for method in methods:
        for level in method.levels:
            try:
                error = compute_error(method.run(level, False))
            except _RUN_ERRORS:
                if level == method.levels[-1]:  # Not caused by a coarse level.
                    raise
                continue
            if error <= max_error or options.is_quick:
                call = functools.partial(method.run, level, True)
                yield Variant(tool, call, f"{method.label} {level:.2g}", error)
                break
        else:
            _report_rejection(tool, method.label, f"the error is {error:.1e} at the finest level")


def _report_rejection(tool: str, settings: str, reason: object) -> None:
    print(f"Rejected {tool} ({settings}): {reason}"[:200], file=sys.stderr)
