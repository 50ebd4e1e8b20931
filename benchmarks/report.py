"""Regeneration of the documentation's tables from result files.

A generated block lies between the lines `<!-- benchmark: NAME -->` and `<!-- /benchmark -->`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.harness.benchmark import BASELINE, DEFAULTS, TUNED, UsageError
from benchmarks.harness.formatting import format_seconds, format_table
from benchmarks.harness.results import Measurement, Results, Row, read_results
from benchmarks.peers import get_display_name
from benchmarks.suites import determinism, gradients, load_suite

_DOCUMENTS = "README.md", "docs/speed.md"
_SUITES = "headline", "regression", "costs"
_BLOCK = re.compile(r"(<!-- benchmark: ([\w-]+) -->\n).*?(<!-- /benchmark -->)", re.DOTALL)
_GRID_ANALYSES = "ftle", "gali", "section", "bifurcation"


def update_documents(results_directory: Path, root: Path) -> list[Path]:
    """Rewrite the generated blocks of the documents under `root`, and return the changed paths."""
    blocks = render_blocks({suite: _read_suite(results_directory, suite) for suite in _SUITES})
    changed_paths = []
    for path in (root / name for name in _DOCUMENTS):
        text = path.read_text(encoding="utf-8")
        if (updated := replace_blocks(text, blocks)) != text:
            path.write_text(updated, encoding="utf-8")
            changed_paths.append(path)
    return changed_paths


def replace_blocks(text: str, blocks: dict[str, str]) -> str:
    def replace(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        if name not in blocks:
            raise UsageError(f"Unknown block {name!r}. Use one of: {', '.join(blocks)}.")
        return f"{opening}\n{blocks[name]}\n\n{closing}"

    return _BLOCK.sub(replace, text)


def _read_suite(directory: Path, suite: str) -> Results:
    """Return a complete run at full size, with its rows in the order of the suite."""
    path = directory / f"{suite}.json"
    results, names = read_results(path), [benchmark.name for benchmark in load_suite(suite)]
    if results.options["is_quick"]:
        raise UsageError(f"{path} was written with `--quick`. Run `{suite}` without it.")
    if missing := [name for name in names if name not in results.rows]:
        raise UsageError(f"{path} lacks {', '.join(missing)}. Run `{suite}` again to resume it.")
    for name in names:
        results.rows[name] = results.rows.pop(name)
    return results


def render_blocks(runs: dict[str, Results]) -> dict[str, str]:
    headline, regression, costs = (runs[suite] for suite in _SUITES)
    if any(run.machine != headline.machine for run in runs.values()):
        raise UsageError("The result files differ in `machine`. Run all suites on one machine.")
    calls = [row for name, row in regression.rows.items() if name not in _GRID_ANALYSES]
    grids = [regression.rows[name] for name in _GRID_ANALYSES]

    def select_costs(prefix: str) -> list[Row]:
        return [row for name, row in costs.rows.items() if name.startswith(prefix)]

    call_header = "Call", "First call", "Warm"
    return {
        "environment": _describe_environment(headline),
        "headline": render_headline(list(headline.rows.values())),
        "settings": _render_settings(headline),
        "calls": _render_rows(call_header, calls, _format_call),
        "grids": _render_rows(call_header, grids, _format_call),
        "commands": _render_rows(
            ("Command", "Empty cache", "Cached"), select_costs("command/"), _format_call
        ),
        "memory": _render_rows(
            ("Process", "Peak memory"), select_costs("memory/"), _format_peak_memory
        ),
        "gradients": _render_rows(
            ("System", "Parameters", "Forward run", "Gradient", "Compilation", "Workspace"),
            select_costs("gradient/"),
            _format_gradient,
        ),
        "exact-rollouts": _render_rows(
            ("Network", "Largest one-step error", "JAX", "NumPy"),
            select_costs("exact/"),
            _format_exact_rollout,
        ),
    }


def _render_rows(
    header: Sequence[str], rows: Sequence[Row], format_cells: Callable[[Row], Sequence[str]]
) -> str:
    return format_table(header, ([row.title, *format_cells(row)] for row in rows))


def _get_measurement(row: Row, tool: str) -> Measurement:
    return next(item for item in row.measurements if item.tool == tool)


def _describe_environment(results: Results) -> str:
    machine, versions = results.machine, results.versions
    tools = {item.tool for row in results.rows.values() for item in row.measurements}
    peers = [
        f"{get_display_name(package)} {version}"
        for package, version in versions.items()
        if get_display_name(package) in tools
    ]
    processor = " with ".join(filter(None, (machine["processor"], machine["simd"])))
    return (
        f"Measured in float64 on {machine['core_count']} cores of {processor}, with Python "
        f"{versions['python']} and JAX {versions['jax']}.\nPeers: {', '.join(peers) or 'none'}."
    )


def render_headline(rows: Sequence[Row]) -> str:
    header = "Problem", "Defaults", "Tuned", "Fastest peer", "Speedup, defaults", "Speedup, tuned"
    return _render_rows(header, rows, _format_speedups)


def _find_tuned(row: Row) -> Measurement:
    """Return the tuned measurement, or the defaults where there is nothing to tune (a map)."""
    tuned = (item for item in row.measurements if item.tool == TUNED)
    return next(tuned, _get_measurement(row, DEFAULTS))


def _find_fastest_peer(row: Row) -> Measurement | None:
    peers = [item for item in row.measurements if item.tool not in (DEFAULTS, TUNED, BASELINE)]
    return min(peers, key=lambda item: item.best_seconds, default=None)


def _format_speedups(row: Row) -> list[str]:
    times = _get_measurement(row, DEFAULTS).best_seconds, _find_tuned(row).best_seconds
    if not (peer := _find_fastest_peer(row)):
        return [*map(format_seconds, times), "", "", ""]
    name = "lyapax under `jit`" if peer.tool == "lyapax" else peer.tool
    speedups = [f"{peer.best_seconds / seconds:.1f}×" for seconds in times]
    return [*map(format_seconds, times), f"{format_seconds(peer.best_seconds)} ({name})", *speedups]


def _render_settings(results: Results) -> str:
    def describe(item: Measurement | None) -> str:
        return f"{item.settings} ({item.error:.0e})".strip() if item else ""

    rows = []
    for name, row in results.rows.items():
        items = _get_measurement(row, DEFAULTS), _find_tuned(row), _find_fastest_peer(row)
        baselines = [format_seconds(x.best_seconds) for x in row.measurements if x.tool == BASELINE]
        rows.append([f"`{name}`", *map(describe, items), "".join(baselines)])
    return format_table(("Benchmark", "Defaults", "Tuned", "Fastest peer", BASELINE), rows)


def _format_call(row: Row) -> list[str]:
    (item,) = row.measurements
    return [format_seconds(item.first_call_seconds), format_seconds(item.best_seconds)]


def _format_peak_memory(row: Row) -> list[str]:
    (item,) = row.measurements
    return [f"{item.metrics['peak_mib']:,.0f} MiB"]


def _format_relative(item: Measurement, baseline: Measurement) -> str:
    return f"{format_seconds(item.best_seconds)} ({item.best_seconds / baseline.best_seconds:.1f}×)"


def _format_gradient(row: Row) -> list[str]:
    forward = _get_measurement(row, gradients.FORWARD)
    gradient = _get_measurement(row, gradients.GRADIENT)
    return [
        f"{gradient.metrics['parameter_count']:,.0f}",
        format_seconds(forward.best_seconds),
        _format_relative(gradient, forward),
        format_seconds(gradient.metrics["compile_seconds"]),
        f"{gradient.metrics['workspace_mib']:.1f} MiB",
    ]


def _format_exact_rollout(row: Row) -> list[str]:
    get = functools.partial(_get_measurement, row)
    return [
        f"{get(determinism.EXACT_JAX).metrics['max_step_error']:.1e}",
        _format_relative(get(determinism.EXACT_JAX), get(determinism.PLAIN_JAX)),
        _format_relative(get(determinism.EXACT_NUMPY), get(determinism.PLAIN_NUMPY)),
    ]
