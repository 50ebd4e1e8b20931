"""The variation of a streaming surrogate's accuracy between test trajectories."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import lyapjax as lj
from benchmarks.harness.formatting import print_table

# The systems, step size and window length must be those of `lyapjax study`.
_SYSTEMS = {"lorenz63": lj.systems.lorenz63(), "rossler": lj.systems.rossler(a=0.37)}
_DT, _INTERVAL = 0.01, 0.04
_TRAJECTORY_COUNT = 20


def summarize_scores(study_directory: Path, name: str, window_count: int) -> list[str]:
    surrogate = lj.surrogates.load(study_directory / "models" / f"{name}-streaming.npz")
    system, scores, coverages = _SYSTEMS[name].replace(dt=_DT), [], []
    for seed in range(1, _TRAJECTORY_COUNT + 1):
        data = lj.surrogates.dataset(
            system, examples=window_count, interval=_INTERVAL, k=3, seed=seed, progress=False
        )
        lower, upper = surrogate.predict_interval(data)
        scores.append(surrogate.score(data).min())
        coverages.append(np.mean((lower <= data.targets) & (data.targets <= upper), axis=0))
    coverage = f"{np.min(coverages):.1%} to {np.max(coverages):.1%}"
    return [
        name,
        f"{window_count:,}",
        f"{np.min(scores):.4f}",
        f"{np.median(scores):.4f}",
        coverage,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study_directory", type=Path, help="the output of `lyapjax study`")
    directory = parser.parse_args().study_directory
    print_table(
        ("System", "Windows", "Minimum R²", "Median R²", "Coverage of 90% intervals"),
        (summarize_scores(directory, name, n) for name in _SYSTEMS for n in (100_000, 20_000)),
    )


if __name__ == "__main__":
    main()
