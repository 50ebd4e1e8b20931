"""The benchmark harness's logic, on synthetic times."""

import dataclasses
import itertools
import json

import pytest

from benchmarks import cli, report, suites
from benchmarks.harness import comparison, ratios, runner
from benchmarks.harness.benchmark import (
    BASELINE,
    DEFAULTS,
    TUNED,
    Benchmark,
    Options,
    UsageError,
    Variant,
)
from benchmarks.harness.results import Measurement, Results, Row, read_results, write_results
from benchmarks.harness.selection import (
    Accuracy,
    Candidate,
    Method,
    select_coarsest_levels,
    select_fastest_candidate,
)
from benchmarks.harness.timing import Sample, SamplingPolicy
from benchmarks.harness.worker import WorkerError, start_worker
from benchmarks.peers import load_peer

QUICK = Options(is_quick=True)


def build_measurement(tool, *times, **fields):
    return Measurement(tool, [Sample(seconds, seconds) for seconds in times], **fields)


def write_run(path, *times, is_quick=False):
    rows = {"row": Row("Title", [build_measurement("lyapjax", *times)])}
    write_results(path, Results("suite", {"is_quick": is_quick}, {}, {}, "digest", None, rows))
    return str(path)


def build_benchmark(name, calls, error=None):
    def build_variants(options):
        calls.append(name)
        if error:
            raise error
        yield Variant("lyapjax", lambda: 3, extract_metrics=lambda result: {"value": result})

    return Benchmark(name, name, build_variants)


def test_interrupted_run_resumes_without_repeating_finished_benchmarks(tmp_path):
    path, calls = tmp_path / "run.json", []
    first = build_benchmark("first", calls)
    with pytest.raises(KeyboardInterrupt):
        runner.run_suite(
            "s", [first, build_benchmark("second", calls, KeyboardInterrupt)], QUICK, path
        )
    assert runner.run_suite("s", [first, build_benchmark("second", calls)], QUICK, path) == []
    assert calls == ["first", "second", "second"]
    assert read_results(path).rows["first"].measurements[0].metrics == {"value": 3}
    assert list(tmp_path.iterdir()) == [path]


def test_failed_benchmark_is_reported_and_later_ones_run(tmp_path):
    path = tmp_path / "run.json"
    benchmarks = [build_benchmark("invalid", [], ValueError), build_benchmark("valid", [])]
    assert runner.run_suite("s", benchmarks, QUICK, path) == ["invalid"]
    assert list(read_results(path).rows) == ["valid"]


def test_run_of_other_sources_is_replaced_only_with_overwrite(tmp_path):
    path = tmp_path / "run.json"
    runner.run_suite("s", [build_benchmark("old", [])], QUICK, path)
    write_results(path, dataclasses.replace(read_results(path), source_digest="other"))
    with pytest.raises(UsageError, match="source_digest"):
        runner.run_suite("s", [build_benchmark("new", [])], QUICK, path)
    runner.run_suite("s", [build_benchmark("new", [])], QUICK, path, overwrite=True)
    assert list(read_results(path).rows) == ["new"]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 99}'])
def test_invalid_result_file_raises_usage_error(tmp_path, text):
    (path := tmp_path / "run.json").write_text(text)
    with pytest.raises(UsageError, match="Cannot read"):
        read_results(path)


@pytest.mark.parametrize(("cpu_seconds", "expected"), [(1.0, 5.0), (2.0, 10.0), (3.0, 10.0)])
def test_core_credit_divides_cpu_time_and_never_exceeds_wall_time(cpu_seconds, expected):
    samples = [Sample(1.0, cpu_seconds)]
    measurement = Measurement("peer", samples, workload_fraction=0.1, credited_core_count=2)
    assert measurement.best_seconds == pytest.approx(expected)


@pytest.mark.parametrize(
    ("times", "exit_code", "verdict"),
    [
        ([1.2, 1.21, 1.19, 1.2, 9.0], 1, "SLOWER"),
        ([1.03, 1.04, 1.02, 1.03, 1.03], 0, "ok"),
        ([0.7, 1.5, 1.1, 0.9, 1.3], 0, "inconclusive"),
        ([0.5, 0.51, 0.49, 0.5, 0.5], 0, "faster"),
    ],
)
def test_compare_fails_only_for_significant_slowdown(tmp_path, capsys, times, exit_code, verdict):
    old = write_run(tmp_path / "old.json", 1.0, 1.01, 0.99, 1.0, 1.0)
    new, output = write_run(tmp_path / "new.json", *times), tmp_path / "comparison.json"
    assert cli.main(["compare", old, new, "--output", str(output)]) == exit_code
    assert f"| {verdict} |" in capsys.readouterr().out
    assert json.loads(output.read_text())["changes"][0]["new_seconds"] == times


def test_invalid_usage_exits_with_status_2(tmp_path):
    full, quick = (
        write_run(tmp_path / "a.json", 1),
        write_run(tmp_path / "b.json", 1, is_quick=True),
    )
    assert cli.main(["compare", full, quick]) == 2
    assert cli.main(["compare", full, full, "--match", "("]) == 2
    assert cli.main(["compare", full, full, "--match", "absent"]) == 2
    assert cli.main(["compare", "no-such-commit", ".", "--quick"]) == 2
    assert cli.main(["run", "regression", "--quick", "--match", "absent"]) == 2


def test_paired_ratio_cancels_common_drift():
    ratio = ratios.estimate_paired_ratio([[(drift, 1.1 * drift) for drift in (1, 2, 5, 0.5)]])
    assert ratio == pytest.approx((1.1, 1.1, 1.1))


def test_paired_ratio_includes_variation_between_processes():
    rounds = [[(1.0, ratio)] * 100 for ratio in (1.0, 1.1, 1.25)]
    assert ratios.estimate_paired_ratio(rounds).verdict == "inconclusive"


def test_pairs_alternate_in_order_and_separate_first_call():
    clock = itertools.count(1)
    sample = lambda: Sample(next(clock), 0)  # noqa: E731
    policy = SamplingPolicy(max_count=2)
    result = comparison.sample_pairs(sample, sample, policy, is_old_first=True)
    assert result == ((1, 2), [(4, 3), (5, 6)])


@pytest.mark.parametrize(
    ("cold_ratios", "round_count", "verdict"),
    [
        ([1.0], 1, "ok"),
        ([1.2, 0.85], 2, "ok"),
        ([2.0, 2.05, 1.95], 3, "SLOWER"),
        ([1.3, 1.0, 1.2, 0.95, 1.1], 5, "inconclusive"),
    ],
)
def test_rounds_repeat_while_slowdown_is_unconfirmed(cold_ratios, round_count, verdict):
    cold, _ = comparison.repeat_rounds(
        "row", lambda index: comparison.Round((1.0, cold_ratios[index]), [(1.0, 1.0)]), 1, 5
    )
    assert (len(cold.new_seconds), cold.ratio.verdict) == (round_count, verdict)


def test_worker_imports_lyapjax_from_requested_tree(tmp_path, capfd):
    (tmp_path / "lyapjax").mkdir()
    (tmp_path / "lyapjax" / "__init__.py").write_text("raise SystemExit('the requested tree')")
    with (
        start_worker(tmp_path, "regression", "import", QUICK) as worker,
        pytest.raises(WorkerError, match="exited with code 1"),
    ):
        worker.wait_until_ready()
    assert "the requested tree" in capfd.readouterr().err


def test_selection_falls_back_when_shortlist_is_inaccurate():
    candidates = [
        Candidate("coarse", lambda duration: 1.0),
        Candidate("diverging", lambda duration: 1 / 0),
        Candidate("fine", lambda duration: 0.01),
    ]
    arguments = "tool", candidates, 1.0, lambda error, _: Accuracy(error, error < 0.1), Options()
    variant = select_fastest_candidate(*arguments, shortlist=["coarse"])
    assert (variant.settings, variant.error) == ("fine", 0.01)


def test_selection_takes_coarsest_accurate_level():
    methods = [
        Method("accurate", [1, 0.1, 0.01], lambda level, is_full: level),
        Method("inaccurate", [1, 0.5], lambda level, is_full: level),
    ]
    (variant,) = select_coarsest_levels("tool", methods, float, 0.1, Options())
    assert variant.settings == "accurate 0.1"


def test_missing_peer_is_skipped_with_message(capsys):
    assert load_peer("absent_package") is None
    assert "absent_package" in capsys.readouterr().err


def test_headline_compares_with_fastest_peer_and_ignores_baseline():
    times = {DEFAULTS: 0.04, TUNED: 0.02, BASELINE: 0.001, "heyoka": 0.2, "lyapax": 0.03}
    row = Row("Title", [build_measurement(*item) for item in times.items()])
    expected = "| Title | 40 ms | 20 ms | 30 ms (lyapax under `jit`) | 0.8× | 1.5× |"
    assert report.render_headline([row]).splitlines()[-1] == expected


def test_block_replacement_is_idempotent_and_keeps_other_text():
    text = "before\n<!-- benchmark: a -->\nold\n<!-- /benchmark -->\nafter\n"
    updated = report.replace_blocks(text, {"a": r"new \1"})
    assert updated == "before\n<!-- benchmark: a -->\n\nnew \\1\n\n<!-- /benchmark -->\nafter\n"
    assert report.replace_blocks(updated, {"a": r"new \1"}) == updated


def test_report_rejects_quick_results(tmp_path):
    write_run(tmp_path / "headline.json", 1.0, is_quick=True)
    with pytest.raises(UsageError, match="--quick"):
        report.update_documents(tmp_path, tmp_path)


@pytest.mark.parametrize("suite", suites.DESCRIPTIONS)
def test_suite_loads_without_peers_and_has_unique_names(suite):
    names = [benchmark.name for benchmark in suites.load_suite(suite)]
    assert len(names) == len(set(names)) > 0
