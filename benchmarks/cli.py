"""Run, compare and report lyapjax's benchmarks."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import report, suites
from benchmarks.harness import comparison, results, runner
from benchmarks.harness.benchmark import Benchmark, Options, UsageError
from benchmarks.harness.environment import REPOSITORY_ROOT, checkout_tree

RESULTS_DIRECTORY = REPOSITORY_ROOT / "benchmarks" / "results"


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 for a regression or a failed benchmark, and 2 for invalid usage."""
    arguments = _build_parser().parse_args(argv)
    try:
        return arguments.execute(arguments)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--output", type=Path, metavar="FILE", help="JSON file to write")
    shared.add_argument(
        "--match", default="", metavar="REGEX", help="select the benchmarks whose names match"
    )
    shared.add_argument(
        "--quick", action="store_true", help="smoke test at tiny sizes; the times are meaningless"
    )

    listing = commands.add_parser("list", help="list the suites, or the benchmarks of one")
    listing.add_argument("suite", nargs="?", choices=suites.DESCRIPTIONS)
    listing.set_defaults(execute=_list_benchmarks)

    run = commands.add_parser("run", parents=[shared], help="time a suite and write JSON")
    run.add_argument("suite", choices=suites.DESCRIPTIONS)
    run.add_argument(
        "--search", action="store_true", help="try every peer and setting, not only the shortlist"
    )
    run.add_argument(
        "--overwrite", action="store_true", help="measure again instead of resuming the output file"
    )
    run.set_defaults(execute=_run_suite)

    compare = commands.add_parser(
        "compare", parents=[shared], help="compare two result files, commits or directories"
    )
    compare.add_argument("old", metavar="OLD")
    compare.add_argument("new", metavar="NEW")
    compare.add_argument("--suite", choices=suites.DESCRIPTIONS, default="regression")
    compare.add_argument(
        "--min-rounds", type=int, default=1, help="pairs of fresh processes for every benchmark"
    )
    compare.add_argument(
        "--max-rounds", type=int, default=5, help="the same, for a benchmark that appears slower"
    )
    compare.set_defaults(execute=_compare)

    reporting = commands.add_parser("report", help="regenerate the tables of the documentation")
    reporting.add_argument("--results", type=Path, default=RESULTS_DIRECTORY, metavar="DIRECTORY")
    reporting.set_defaults(execute=_update_documents)
    return parser


def _list_benchmarks(arguments: argparse.Namespace) -> int:
    entries = suites.DESCRIPTIONS
    if arguments.suite:
        entries = {item.name: item.title for item in suites.load_suite(arguments.suite)}
    width = max(map(len, entries))
    for name, description in entries.items():
        print(f"{name:{width}}  {description}")
    return 0


def _run_suite(arguments: argparse.Namespace) -> int:
    options = Options(is_quick=arguments.quick, is_exhaustive=arguments.search)
    output_path = arguments.output
    if output_path is None and not options.is_quick:
        output_path = RESULTS_DIRECTORY / f"{arguments.suite}.json"
    _configure_compilation_cache(options)
    failed_names = runner.run_suite(
        arguments.suite,
        _select_benchmarks(arguments.suite, arguments.match),
        options,
        output_path,
        overwrite=arguments.overwrite,
    )
    return _report_failures(failed_names)


def _compare(arguments: argparse.Namespace) -> int:
    paths = Path(arguments.old), Path(arguments.new)
    if any(path.suffix == ".json" for path in paths):
        old, new = map(results.read_results, paths)
        outcome = comparison.compare_results(old, new, _compile_pattern(arguments.match))
    else:
        outcome = _compare_trees(arguments)
    if arguments.output:
        results.write_json(arguments.output, comparison.encode_comparison(outcome))
    print(comparison.format_comparison(outcome))
    return _report_failures(outcome.failed_names) or int(outcome.has_regression)


def _compare_trees(arguments: argparse.Namespace) -> comparison.Comparison:
    if arguments.min_rounds < 1:
        raise UsageError(f"`--min-rounds` is {arguments.min_rounds}. Pass at least 1.")
    options = Options(is_quick=arguments.quick)
    _configure_compilation_cache(options)
    benchmarks = _select_benchmarks(arguments.suite, arguments.match)
    with checkout_tree(arguments.old) as old, checkout_tree(arguments.new) as new:
        return comparison.compare_trees(
            old,
            new,
            arguments.suite,
            [benchmark.name for benchmark in benchmarks],
            options,
            min_rounds=arguments.min_rounds,
            max_rounds=max(arguments.min_rounds, arguments.max_rounds),
        )


def _update_documents(arguments: argparse.Namespace) -> int:
    for path in report.update_documents(arguments.results, REPOSITORY_ROOT):
        print(f"Updated {path}.")
    return 0


def _configure_compilation_cache(options: Options) -> None:
    """Disable JAX's persistent cache here and in subprocesses, so that first calls compile."""
    if not options.is_quick:
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        jax.config.update("jax_enable_compilation_cache", False)


def _compile_pattern(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise UsageError(f"`--match` {expression!r} is not a valid pattern: {error}.") from error


def _select_benchmarks(suite: str, expression: str) -> list[Benchmark]:
    pattern = _compile_pattern(expression)
    selected = [item for item in suites.load_suite(suite) if pattern.search(item.name)]
    if not selected:
        raise UsageError(
            f"`--match` {expression!r} selects no benchmark. "
            f"Run `python -m benchmarks list {suite}` for the names."
        )
    return selected


def _report_failures(failed_names: Sequence[str]) -> int:
    if failed_names:
        print(f"Failed benchmarks: {', '.join(failed_names)}", file=sys.stderr)
    return int(bool(failed_names))
