"""The experiments, tables and figures of `lyapjax determinism`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from lyapjax import determinism, plot
from lyapjax.analysis.trajectory import trajectory
from lyapjax.cli.figures import save_figure
from lyapjax.cli.output import format_json, print_table
from lyapjax.core.devices import has_float64_support
from lyapjax.core.typing import Json
from lyapjax.determinism import BlowUp, Report
from lyapjax.determinism.divergence import format_horizon
from lyapjax.determinism.ensemble import check_blow_up_arguments
from lyapjax.dynamics.map import Map
from lyapjax.storage.files import check_distinct, check_writable, is_occupied, write_atomically
from lyapjax.systems import tanh_network
from lyapjax.systems.high_dimensional import validate_network_shape

JSON_FORMAT = 1
_OUTPUT_NAMES = "results.json", "rollouts.png", "learnt.png", "errors.png"
_NETWORK_SIZE = 50
"""The units of the network that is compared, inferred and rolled out exactly."""
_OBSERVED_STEPS, _FORECAST_STEPS, _EXACT_STEPS = 1000, 1000, 10_000
_DEFAULT_NETWORK_COUNT = 100
_MAX_TOTAL_WEIGHTS = 3e7
"""The default number of networks is reduced until they have at most this many weights in all."""
_MAX_FLOAT64_SIZE = 3000


class _EnsembleSettings(NamedTuple):
    """Keyword arguments of `blow_up`."""

    size: int
    networks: int
    steps: int
    layers: int
    seed: int
    dtype: str


def run_experiments(
    output_directory: Path,
    *,
    sizes: list[int],
    layer_counts: list[int],
    network_count: int | None,
    steps: int,
    seed: int,
    progress: bool | None,
) -> None:
    ensembles = _plan_ensembles(sizes, layer_counts, network_count, steps, seed)
    _prepare_directory(output_directory)
    network = tanh_network(_NETWORK_SIZE, seed)
    report = determinism.compare(network, steps=steps)
    print(report, end="\n\n")
    scores, adam_report = _run_inference(network, steps)
    differing_bits = _count_differing_bits(network)
    print(
        f"Exact rollouts of {_EXACT_STEPS:,} steps, JAX against NumPy: "
        f"{differing_bits} bits differ\n"
    )
    ensemble_records: list[Json] = []
    document: dict[str, Json] = {
        "format": JSON_FORMAT,
        "command": "determinism",
        "seed": seed,
        "comparison": report.to_dict(),
        "inference": scores,
        "exact": {"steps": _EXACT_STEPS, "differing_bits": differing_bits},
        "blow_ups": ensemble_records,
    }
    _write_results(output_directory, document)
    save_figure(_draw_rollouts(report, "The same weights"), output_directory / "rollouts.png")
    save_figure(
        _draw_rollouts(adam_report, "Weights learnt by Adam"), output_directory / "learnt.png"
    )

    results = []
    for settings in ensembles:
        results.append(determinism.blow_up(**settings._asdict(), progress=progress))
        ensemble_records.append(_serialize_ensemble(results[-1]))
        _write_results(output_directory, document)  # An interrupted run keeps finished ensembles.
    save_figure(_draw_error_growth(results), output_directory / "errors.png")
    print_table(_tabulate_horizons(results))
    print(f"Wrote rollouts.png, learnt.png, errors.png and results.json to {output_directory}")


def _plan_ensembles(
    sizes: list[int], layer_counts: list[int], network_count: int | None, steps: int, seed: int
) -> list[_EnsembleSettings]:
    """Return the settings of every ensemble, all validated before the first one runs."""

    def plan_ensemble(size: int, layer_count: int, steps: int, dtype: str) -> _EnsembleSettings:
        validate_network_shape(size, layer_count)
        max_count = _MAX_TOTAL_WEIGHTS / (layer_count * size**2)
        default_count = int(np.clip(max_count, 1, _DEFAULT_NETWORK_COUNT))
        count = default_count if network_count is None else network_count
        check_blow_up_arguments(size, count, steps, layer_count, seed)
        return _EnsembleSettings(size, count, steps, layer_count, seed, dtype)

    sizes = sorted(set(sizes))
    multilayer_size = sizes[:2][-1]
    ensembles = [plan_ensemble(size, 1, steps, "float32") for size in sizes]
    for layer_count in sorted(set(layer_counts) - {1}):
        ensembles.append(plan_ensemble(multilayer_size, layer_count, steps, "float32"))
    if has_float64_support():
        float64_sizes = [size for size in sizes if size <= _MAX_FLOAT64_SIZE]
        ensembles += [plan_ensemble(size, 1, 2 * steps, "float64") for size in float64_sizes]
    return ensembles


def _prepare_directory(directory: Path) -> None:
    """Create `directory`. It may already contain files only if this command wrote them."""
    if is_occupied(directory) and not _has_previous_results(directory):
        raise ValueError(f"{directory} holds other files. Pass a new or empty directory.")
    directory.mkdir(parents=True, exist_ok=True)
    outputs = {name: directory / name for name in _OUTPUT_NAMES}
    for path in outputs.values():
        check_writable(path)
    check_distinct(outputs)


def _has_previous_results(directory: Path) -> bool:
    try:
        return json.loads((directory / "results.json").read_bytes())["command"] == "determinism"
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _write_results(directory: Path, document: Json) -> None:
    with write_atomically(directory / "results.json") as file:
        file.write(format_json(document).encode())


def _run_inference(network: Map, steps: int) -> tuple[dict[str, Json], Report]:
    """Print and return each method's score. Also return the comparison of Adam's forecast."""
    states = trajectory(network, duration=_OBSERVED_STEPS).states
    fits = {name: determinism.infer(states, method=name) for name in ("adam", "least_squares")}
    scores = {name: fit.score(network, steps=_FORECAST_STEPS) for name, fit in fits.items()}
    table = [[f"Inferred from {_OBSERVED_STEPS:,} steps", "Weight error", "Bias error", "Horizon"]]
    for name, score in scores.items():
        errors = f"{score.weights_percent:.2g}%", f"{score.bias_percent:.2g}%"
        table.append([name, *errors, f"{format_horizon(score.horizon, _FORECAST_STEPS)} steps"])
    print_table(table)
    report = determinism.compare(fits["adam"], steps=steps, reference=network, processes=0)
    report = dataclasses.replace(report, reference_name="the true network, by NumPy in float64")
    return {name: score._asdict() for name, score in scores.items()}, report


def _count_differing_bits(network: Map) -> int:
    jax_bits, numpy_bits = (
        determinism.exact_rollout(network, steps=_EXACT_STEPS, backend=backend).view(np.uint64)
        for backend in ("jax", "numpy")
    )
    return int(np.bitwise_count(np.bitwise_xor(jax_bits, numpy_bits)).sum())


def _serialize_ensemble(result: BlowUp) -> dict[str, Json]:
    names = "size layers dtype step_error exponent horizon predicted_horizon".split()
    names += ["exponents", "horizons", "predicted_horizons"]
    record = {name: np.asarray(getattr(result, name)).tolist() for name in names}
    return record | {"mean_error": result.error.mean(axis=0).tolist()}


def _tabulate_horizons(results: list[BlowUp]) -> list[list[str]]:
    header = "Units,Layers,Flax dtype,Networks,Error at step 1,λ₁,Horizon,Predicted".split(",")
    return [header] + [
        [
            f"{result.size:,}",
            str(result.layers),
            result.dtype,
            str(len(result.error)),
            f"{result.step_error:.1e}",
            f"{result.exponent:.2f}",
            format_horizon(result.horizon, result.error.shape[1] - 1),
            f"{result.predicted_horizon:g}",
        ]
        for result in results
    ]


def _draw_rollouts(report: Report, title: str) -> Figure:
    figure = Figure(figsize=(8, 6), layout="constrained")
    plot.rollouts(report, figure.subplots(3, sharex=True))
    figure.suptitle(title)
    return figure


def _draw_error_growth(results: list[BlowUp]) -> Figure:
    float32_results = [result for result in results if result.dtype == "float32"]
    float64_results = [result for result in results if result.dtype == "float64"]
    single_layer = [result for result in float32_results if result.layers == 1]
    by_depth = [result for result in float32_results if result.layers > 1]
    if by_depth:
        by_depth = [result for result in single_layer if result.size == by_depth[0].size] + by_depth
    panels = [
        ("float32: the mean error", single_layer, "linear"),
        ("float32: the median error", single_layer, "log"),
        ("float64", float64_results, "log"),
        ("float32, deeper", by_depth, "log"),
    ]
    panels = [(title, curves, scale) for title, curves, scale in panels if curves]
    row_count = (len(panels) + 1) // 2
    figure = Figure(figsize=(10, 3.5 * row_count), layout="constrained")
    for i, (title, curves, scale) in enumerate(panels):
        ax = figure.add_subplot(row_count, 2, i + 1)
        plot.error_growth(curves, ax, scale=scale).set_title(title)
    return figure
