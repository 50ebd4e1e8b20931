"""The suites. Each is a module whose `list_benchmarks` yields its benchmarks."""

from __future__ import annotations

import importlib

from benchmarks.harness.benchmark import Benchmark

DESCRIPTIONS = {
    "regression": "Cold and warm times of every main code path, for `compare`",
    "headline": "The README's problems against peers, at matched accuracy",
    "costs": "The rows of `gradients`, `resources` and `determinism` that the manual shows",
    "systems": "Spectra of 13 further systems against peers: long, short, `jit` and `vmap`",
    "analyses": "Every analysis function on 11 systems, and the catalog's special systems",
    "diagrams": "FTLE fields, alignment indices, sections and bifurcation diagrams against peers",
    "orbits": "Trajectories and covariant vectors against peers",
    "gradients": "Gradients and `response`, relative to the forward run",
    "resources": "Start-up, commands, peak memory, core scaling and checkpoint overhead",
    "surrogates": "Trees against scikit-learn, networks against PyTorch, and prediction latency",
    "determinism": "Exact rollouts, ensembles and inference against plain NumPy and JAX",
}


def load_suite(name: str) -> list[Benchmark]:
    return list(importlib.import_module(f"{__name__}.{name}").list_benchmarks())
