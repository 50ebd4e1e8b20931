"""The accuracy of predicted divergence horizons, and of network inference under noise."""

from __future__ import annotations

import argparse
import itertools
import warnings

import numpy as np

import lyapjax as lj
from benchmarks.harness.formatting import print_table
from benchmarks.problems.networks import get_layers, roll_out_in_numpy


def summarize_horizons(size: int, dtype: str, network_count: int = 20) -> list[object]:
    """Assess `compare`'s prediction for single networks; `blow_up` predicts for an ensemble."""
    networks = (lj.systems.tanh_network(size, 1000 + i) for i in range(network_count))
    reports = [lj.determinism.compare(x, steps=200, dtype=dtype, processes=0) for x in networks]
    measured, predicted = np.array([(x.horizon, x.predicted_horizon) for x in reports]).T
    medians = np.median(measured), np.median(predicted)
    errors = np.nan_to_num(np.abs(predicted / measured - 1), nan=np.inf)
    bias = np.median(predicted) / np.median(measured) - 1
    return [size, dtype, *np.round(medians, 1), f"{bias:+.1%}", f"{np.median(errors):.1%}"]


def summarize_inference(noise: float, network_count: int = 20) -> list[object]:
    scores = []
    for seed in range(network_count):
        network = lj.systems.tanh_network(50, seed)
        states = roll_out_in_numpy(get_layers(network), network.x0, 1000)
        observed = states + noise * np.random.default_rng(seed).normal(size=states.shape)
        fits = (lj.determinism.infer(observed, method=name) for name in ("least_squares", "adam"))
        scores.append([fit.score(network, states[-1]) for fit in fits])
    (errors, adam_errors), _, (horizons, adam_horizons) = np.transpose(scores)
    ratios = horizons / adam_horizons
    return [
        noise,
        f"{np.median(errors):.2g}% (maximum {errors.max():.2g}%)",
        np.median(horizons),
        f"{np.median(adam_errors):.2g}%",
        np.median(adam_horizons),
        f"{np.median(ratios):.1f}× (minimum {ratios.min():.1f}×)",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["horizons", "inference"])
    if parser.parse_args().experiment == "horizons":
        header = "n", "dtype", "Horizon", "Predicted", "Error of the median", "Median error"
        cases = itertools.product((50, 100, 1000), ("float32", "float64"))
        print_table(header, itertools.starmap(summarize_horizons, cases))
    else:
        warnings.simplefilter("ignore", UserWarning)  # Large noise leaves weights unidentified.
        header = "Noise", "Weight error", "Forecast", "Adam's error", "Adam's forecast", "Ratio"
        print_table(header, map(summarize_inference, (0, 0.001, 0.01, 0.1)))


if __name__ == "__main__":
    main()
