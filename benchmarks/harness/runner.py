"""Running a suite, with resumption from its output file."""

from __future__ import annotations

import dataclasses
import functools
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import environment
from benchmarks.harness.benchmark import Benchmark, Options, UsageError, Variant
from benchmarks.harness.formatting import format_seconds
from benchmarks.harness.results import Measurement, Results, Row, read_results, write_results
from benchmarks.harness.timing import (
    SINGLE_SAMPLE,
    Sample,
    SamplingPolicy,
    sample_alternately,
    time_call,
)
from benchmarks.harness.worker import start_worker


def run_suite(
    suite: str,
    benchmarks: Sequence[Benchmark],
    options: Options,
    output_path: Path | None,
    *,
    overwrite: bool = False,
) -> list[str]:
    """Time the `benchmarks` that `output_path` lacks, and return the names of those that raised.

    The file is rewritten after each benchmark. With `overwrite`, stored benchmarks are timed again.
    """
    results = _open_results(suite, options, output_path, overwrite)
    failed_names = []
    for benchmark in benchmarks:
        if benchmark.name in results.rows and not overwrite:
            print(f"{benchmark.name}: already in {output_path}")
            continue
        start = time.perf_counter()
        try:
            measurements = _measure_benchmark(suite, benchmark, options)
        except Exception:  # One failure must not discard the rest of a long run.
            traceback.print_exc()
            failed_names.append(benchmark.name)
            continue
        results.rows[benchmark.name] = Row(benchmark.title, measurements)
        if output_path:
            write_results(output_path, results)
        print(f"{benchmark.name}: {benchmark.title} ({time.perf_counter() - start:.0f} s)")
        for measurement in measurements:
            print(f"  {_format_measurement(measurement)}")
        sys.stdout.flush()
    return failed_names


def _open_results(suite: str, options: Options, path: Path | None, overwrite: bool) -> Results:
    current = Results(
        suite=suite,
        options=dataclasses.asdict(options),
        machine=environment.describe_machine(),
        versions=environment.get_versions(),
        source_digest=environment.hash_sources(environment.REPOSITORY_ROOT),
        commit=environment.get_commit(environment.REPOSITORY_ROOT),
    )
    if path is None or not path.exists():
        return current
    stored = read_results(path)
    differences = stored.list_differences(current)
    if differences and not overwrite:
        raise UsageError(
            f"Cannot resume {path}, which differs from this run in: {', '.join(differences)}. "
            "Pass `--overwrite`, or another `--output`."
        )
    return current if differences else dataclasses.replace(current, rows=stored.rows)


def _measure_benchmark(suite: str, benchmark: Benchmark, options: Options) -> list[Measurement]:
    policy = SINGLE_SAMPLE if options.is_quick else SamplingPolicy()
    if benchmark.is_isolated:
        with start_worker(environment.REPOSITORY_ROOT, suite, benchmark.name, options) as worker:
            tool = worker.wait_until_ready()
            first_call_seconds = worker.take_sample().wall_seconds
            (samples,) = sample_alternately([worker.take_sample], policy)
        return [Measurement(tool, samples, first_call_seconds)]

    # Settings that are too coarse warn, in lyapjax and in peers; the accuracy criteria reject them.
    with warnings.catch_warnings(action="ignore"):
        pairs = [(x, _measure_first_call(x)) for x in benchmark.build_variants(options)]
        repeated = [(variant, measurement) for variant, measurement in pairs if variant.is_repeated]
        samplers = [functools.partial(_take_sample, variant) for variant, _ in repeated]
        series = sample_alternately(samplers, policy)
    for (_, measurement), samples in zip(repeated, series, strict=True):
        measurement.samples.extend(samples)
    return [measurement for _, measurement in pairs]


def _take_sample(variant: Variant) -> Sample:
    sample, _ = time_call(variant.call)
    return sample


def _measure_first_call(variant: Variant) -> Measurement:
    first_call_seconds, metrics = variant.first_call_seconds, {}
    if not variant.is_warm:
        sample, result = time_call(variant.call)
        first_call_seconds = sample.wall_seconds
        metrics = variant.extract_metrics(result) if variant.extract_metrics else {}
    core_count = environment.count_cores() if variant.is_credited_with_all_cores else None
    return Measurement(
        tool=variant.tool,
        samples=[],
        first_call_seconds=first_call_seconds,
        settings=variant.settings,
        error=None if variant.error is None else float(variant.error),
        workload_fraction=variant.workload_fraction,
        credited_core_count=core_count,
        metrics={name: float(value) for name, value in metrics.items()},
    )


def _format_measurement(measurement: Measurement) -> str:
    parts = []
    if measurement.samples:
        parts.append(f"warm {format_seconds(measurement.best_seconds)}")
    if measurement.first_call_seconds is not None:
        parts.append(f"first call {format_seconds(measurement.first_call_seconds)}")
    if measurement.error is not None:
        parts.append(f"error {measurement.error:.1e}")
    parts += [f"{name} {value:.4g}" for name, value in measurement.metrics.items()]
    settings = f" ({measurement.settings})" if measurement.settings else ""
    return f"{measurement.tool}{settings}: {', '.join(parts)}"
