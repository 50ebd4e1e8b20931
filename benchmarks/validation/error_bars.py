"""The coverage of `lj.spectrum`'s error bars: how often two standard errors contain the reference.

    python -m benchmarks.validation.error_bars RECORD [NAME ...] [OPTIONS]

Each direct run is appended to the file RECORD, from which an interrupted experiment resumes. A NAME
is a system in either table, optionally followed by ", sweep"; "zeros" selects the second table.
"""

import argparse
import collections
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import lyapjax as lj
from benchmarks.harness.formatting import format_row, format_table


class Case(NamedTuple):
    system: lj.System
    expected: list[float]
    calls: list[tuple[dict[str, float], int]]
    """The settings of each call, with its number of runs."""
    max_perturbation: float = 0.05
    """The largest offset of each component of `x0`, which must stay in the basin."""


def apply_skew_tent(t, x, p):
    return jnp.where(x < 0.3, x / 0.3, (1 - x) / 0.7)


def apply_gaussian_matrix(t, x, key, p):
    return 10 * jax.random.normal(key, (2, 2)) @ x


def list_calls(duration, tolerance, run_counts):
    """Return (settings, run count) for `duration`, `tolerance` and no settings, omitting zeros."""
    settings = {"duration": duration}, {"tolerance": tolerance}, {}
    return [call for call in zip(settings, run_counts, strict=True) if call[1]]


# Newman's formula: ln σ + (ln 2 + ψ((3 - i) / 2)) / 2 for the ith exponent of 2 × 2 matrices.
GAUSSIAN = np.log(10) + (np.log(2) - np.euler_gamma - np.log([1, 4])) / 2
# Computed by `benchmarks.validation.long_orbits`.
HENON, INTERMITTENT, LORENZ = 0.41922, 0.132676, 0.905708
CASES = {
    "Skew tent": Case(
        lj.Map(apply_skew_tent, x0=0.41),
        [-0.3 * np.log(0.3) - 0.7 * np.log(0.7)],
        list_calls(10_000, 2e-3, (1000, 1000, 1000)),
    ),
    "Random matrices": Case(
        lj.RandomMap(apply_gaussian_matrix, x0=[1.0, 0.0]),
        list(GAUSSIAN),
        list_calls(10_000, 5e-3, (1000, 1000, 400)),
    ),
    "Hénon": Case(
        lj.systems.henon(),
        [HENON, np.log(0.3) - HENON],
        list_calls(10_000, 1e-3, (1000, 1000, 1000)),
    ),
    "Lorenz 63": Case(
        lj.systems.lorenz63(),
        [LORENZ, 0, -41 / 3 - LORENZ],
        [
            *list_calls(1000, 3e-3, (1000, 1000, 400)),
            ({"duration": 100}, 2000),
            ({"duration": 10_000}, 300),
        ],
    ),
    "Intermittent": Case(
        lj.systems.logistic(3.8284), [INTERMITTENT], list_calls(10_000, 3e-3, (1000, 1000, 300))
    ),
    # The estimator was not tuned on the maps below. References: Viswanath's constant, the catalog.
    "Random Fibonacci": Case(
        lj.systems.random_fibonacci(),
        [np.log(1.13198824), -np.log(1.13198824)],
        list_calls(10_000, 3e-3, (500, 500, 0)),
    ),
    "Ikeda": Case(lj.systems.ikeda(), [0.50748, -0.7182], list_calls(10_000, 3e-3, (500, 500, 0))),
    "Sprott's jerk": Case(
        lj.systems.sprott_jerk(),
        [0.055151, 0, -2.07215],
        list_calls(5000, 1e-3, (2000, 2000, 0)),
        1e-5,
    ),
    # This flow is one of those on which the automatic `rtol` was calibrated.
    "Thomas": Case(
        lj.systems.thomas(), [0.034837, 0, -0.574837], list_calls(2e5, 4e-4, (300, 300, 0))
    ),
}
SWEEP_CALLS = {
    "Skew tent": list_calls(10_000, 2e-3, (1000, 1000, 1000)),
    "Hénon": list_calls(10_000, 1e-3, (1000, 1000, 1000)),
    "Lorenz 63": list_calls(1000, 3e-3, (1000, 1000, 1000)),
    "Intermittent": list_calls(10_000, 3e-3, (1000, 1000, 1000)),
    "Thomas": list_calls(2e4, 1e-3, (1000, 1000, 0)),
}

# The equations, starts and periods are those of the dysts package. They are held-out data.
ZERO_FLOWS = {
    "Shimizu-Morioka": (
        lambda x, y, z: [y, x - 0.85 * y - x * z, x**2 - 0.5 * z],
        [0.016839, 0.034894, 0.353468],
        12,
    ),
    "Burke-Shaw": (
        lambda x, y, z: [-10 * (x + y), y - 10 * x * z, 10 * x * y + 13],
        [-0.791532, 0.652445, 0.225178],
        0.8,
    ),
    "Arneodo": (
        lambda x, y, z: [y, z, 5.5 * x - 4.5 * y - z - x**3],
        [-2.751570, 0.190798, 3.470363],
        3.2,
    ),
    "Genesio-Tesi": (
        lambda x, y, z: [y, z, x**2 - x - 1.1 * y - 0.44 * z],
        [-0.053773, -0.261626, 0.335016],
        6,
    ),
    "Finance": (
        lambda x, y, z: [4.999 * x + z + x * y, -0.2 * y - x**2, -x - 1.1 * z],
        [-0.516647, -3.956871, 0.001289],
        10,
    ),
    "Hadley": (
        lambda x, y, z: [
            1.8 - 0.2 * x - y**2 - z**2,
            x * y - 4 * x * z - y + 1,
            4 * x * y + x * z - z,
        ],
        [1.366442, 0.930915, 0.642834],
        1.5,
    ),
    "Newton-Leipnik": (
        lambda x, y, z: [y - 0.4 * x + 10 * y * z, 5 * x * z - x - 0.4 * y, 0.175 * z - 5 * x * y],
        [0.294308, 0.106495, 0.290811],
        8.5,
    ),
    "Sprott D": (
        lambda x, y, z: [-y, x + z, x * z + 3 * y**2],
        [-1.339691, -0.212383, 0.329822],
        4.8,
    ),
    "Lorenz-Stenflo": (
        lambda x, y, z, w: [2 * (y - x) + 1.5 * w, 26 * x - x * z - y, x * y - 0.7 * z, -x - 2 * w],
        [4.233439, 9.089706, 21.866625, -1.408070],
        3.9,
    ),
    "Sprott F": (lambda x, y, z: [y + z, 0.5 * y - x, x * x - z], [0.05, 0.05, 0.05], 6.7),
}
ZERO_PERIOD_COUNT = 1000
ZERO_CASES = {
    name: Case(
        lj.Flow(lambda t, x, p, rate=rate: jnp.array(rate(*x)), x0=x0),
        [],
        list_calls(ZERO_PERIOD_COUNT * period, None, (300, 0, 100)),
        1e-5,
    )
    for name, (rate, x0, period) in ZERO_FLOWS.items()
}


def format_settings(settings):
    return "".join(f"`{name}={value:g}`" for name, value in settings.items()) or "none"


def draw_initial_state(case, seed):
    x0 = np.asarray(case.system.x0)
    return x0 + np.random.default_rng(seed).uniform(0, case.max_perturbation, x0.shape)


def run_spectrum(case, settings, seed):
    with warnings.catch_warnings(action="ignore"):  # The table counts statuses other than `ok`.
        result = lj.spectrum(
            case.system, draw_initial_state(case, seed), seed=seed, progress=False, **settings
        )
    return [np.asarray(field).tolist() for field in get_fields(result)]


def get_fields(result):
    dimension = result.kaplan_yorke, result.kaplan_yorke_error
    return result.exponents, result.error, result.status == "ok", *dimension


def run_sweep(case, settings, run_count):
    """Return the fields of `run_count` runs, computed as the cells of one sweep."""
    grid = {"x0": np.array([draw_initial_state(case, seed) for seed in range(run_count)])}
    result = lj.sweep(case.system, grid, progress=False, **settings)
    return list(zip(*get_fields(result), strict=True))


def format_coverage(scores):
    percentages = 100 * np.mean(np.abs(scores) <= 2, axis=0).reshape(-1)
    return ", ".join(f"{x:.1f}" if 92 <= x <= 98 else f"**{x:.1f}**" for x in percentages)


def format_rms(scores):
    return ", ".join(f"{x:.2f}" for x in np.sqrt(np.mean(scores**2, axis=0)).reshape(-1))


def compute_kaplan_yorke_dimension(exponents):
    """Return the dimension of a full spectrum in descending order."""
    sums = np.cumsum(exponents)
    j = np.count_nonzero(sums >= 0)
    return j + sums[j - 1] / -exponents[j] if 0 < j < len(exponents) else j


def format_coverage_row(name, settings, runs, suffix=""):
    exponents, errors, is_ok, dimensions, dimension_errors = map(np.array, zip(*runs, strict=True))
    expected = np.array(CASES[name].expected)
    scores, dimension = (exponents - expected) / errors, compute_kaplan_yorke_dimension(expected)
    is_fractal = dimension < len(expected) and expected.sum() < 0
    columns = (
        name + suffix,
        format_settings(settings),
        f"{len(runs):,}" + ("" if is_ok.all() else f" ({np.sum(~is_ok)} not `ok`)"),
        format_coverage(scores),
        format_rms(scores),
        f"{np.max(np.abs(scores)):.1f}",
        ", ".join(f"{x:.2g}" for x in np.median(errors, axis=0)),
        format_coverage((dimensions - dimension) / dimension_errors) if is_fractal else "",
    )
    return format_row(columns)


def compute_zero_scores(runs):
    """Return each run's z for the exponent that is nearest to zero on average."""
    exponents, errors, *_ = map(np.array, zip(*runs, strict=True))
    return (exponents / errors)[:, np.argmin(np.abs(np.mean(exponents, axis=0)))]


def format_zero_row(name, settings, scores):
    statistics = f"{np.mean(scores):.2f}", format_rms(scores), f"{np.max(np.abs(scores)):.1f}"
    return format_row([name, settings, f"{len(scores):,}", format_coverage(scores), *statistics])


def print_header(*columns):
    print(format_table(["System", "Settings", "Runs", "Covered, %", *columns], []))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("record", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join([*CASES, "zeros", *ZERO_CASES]))
    kinds = ["duration", "tolerance", "none"]
    parser.add_argument("--settings", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--max-runs", type=int, default=2000)
    arguments = parser.parse_args()
    sweep_names = [f"{name}, sweep" for name in SWEEP_CALLS]
    names = arguments.names or [*sorted([*CASES, *sweep_names], key=get_table_index), "zeros"]
    completed_runs = collections.defaultdict(list)

    def select_calls(candidates):
        for settings, run_count in candidates:
            if next(iter(settings), "none") in arguments.settings:
                yield settings, min(run_count, arguments.max_runs)

    def collect_runs(name, case):
        for settings, run_count in select_calls(case.calls):
            runs = completed_runs[name, format_settings(settings)]
            for seed in range(len(runs), run_count):
                runs.append(run_spectrum(case, settings, seed))
                print(json.dumps([name, settings, runs[-1]]), file=record)
            yield settings, runs

    with arguments.record.open("a+", buffering=1) as record:
        record.seek(0)
        for name, settings, outcome in map(json.loads, record):
            completed_runs[name, format_settings(settings)].append(outcome)
        print_header("rms of z", "Largest z", "Median error", "Dimension covered, %")
        for name in names:
            if name in CASES:
                for settings, runs in collect_runs(name, CASES[name]):
                    print(format_coverage_row(name, settings, runs), flush=True)
            elif name in sweep_names:
                system = name.removesuffix(", sweep")
                for settings, run_count in select_calls(SWEEP_CALLS[system]):
                    runs = run_sweep(CASES[system], settings, run_count)
                    print(format_coverage_row(system, settings, runs, ", sweep"), flush=True)
        print()
        print_header("Mean of z", "rms of z", "Largest z")
        pooled = collections.defaultdict(list)
        for name in ZERO_CASES if "zeros" in names else filter(ZERO_CASES.get, names):
            for settings, runs in collect_runs(name, ZERO_CASES[name]):
                scores = compute_zero_scores(runs)
                pooled["with `duration`" if settings else "none"].extend(scores)
                print(format_zero_row(name, format_settings(settings), scores), flush=True)
        for settings, scores in pooled.items():
            print(format_zero_row("All", settings, np.array(scores)))


def get_table_index(name):
    return list(CASES).index(name.removesuffix(", sweep"))


if __name__ == "__main__":
    main()
