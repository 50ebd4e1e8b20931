"""FTLE fields, alignment indices, sections and bifurcation diagrams against peers.

An alignment index depends on its random initial tangents and a map has no step error, so those
benchmarks match the number of steps instead of the accuracy. Bifurcation diagrams use `k=0`, since
the peers compute no exponents with theirs.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

import lyapjax as lj
from benchmarks.harness.benchmark import Benchmark, Options, Variant
from benchmarks.peers import get_display_name, load_peer
from benchmarks.problems import diagrams
from benchmarks.suites import matching

_CROSSING_PEERS = {"tsdynamics": (), "pynamicalsys": ()}
_STANDARD_MAP_K = 1.5


def list_benchmarks() -> Iterator[Benchmark]:
    for max_error in (1e-4, 1e-6):
        title = f"FTLE, double gyre, 1000 × 500, median error {max_error:.0e}"
        yield Benchmark(f"ftle-{max_error:.0e}", title, functools.partial(_match_field, max_error))
    yield Benchmark("gali", "GALI₃, Hénon-Heiles, 32,000 RK4 steps", _build_gali)
    for counts in [(1, 100_000), (2500, 1000)]:
        title = "SALI, standard map, {:,} × {:,} iterations".format(*counts)
        yield Benchmark(f"sali-{counts[0]}", title, functools.partial(_build_sali, *counts))
    for counts in [(1, 10_000), (100, 500)]:
        title = "Section, Hénon-Heiles, {:,} × {:,} crossings, error 1e-5".format(*counts)
        yield Benchmark(f"section-{counts[0]}", title, functools.partial(_match_section, *counts))
    title = "Bifurcations, logistic map, 10,000 × (1,000 + 200) iterations"
    yield Benchmark("bifurcation-map", title, _build_logistic_diagram)
    title = "Bifurcations, Rössler, 500 × (100 + 100) maxima, error 1e-4"
    yield Benchmark("bifurcation-flow", title, _match_rossler_diagram)


def _match_field(max_error: float, options: Options) -> Iterator[Variant]:
    problem = matching.build_field_problem(max_error, options)
    return matching.match_diagram(problem, {"numbacs": (), "tsdynamics": ()}, options)


def _match_section(orbit_count: int, crossing_count: int, options: Options) -> Iterator[Variant]:
    problem = diagrams.SectionProblem(orbit_count, options.select_size(crossing_count, 20))
    return matching.match_diagram(problem, _CROSSING_PEERS, options)


def _match_rossler_diagram(options: Options) -> Iterator[Variant]:
    problem = diagrams.BifurcationProblem(options.select_size(500, 50))
    return matching.match_diagram(problem, _CROSSING_PEERS, options)


def _build_gali(options: Options) -> Iterator[Variant]:
    x0, dt = diagrams.build_henon_heiles_states(np.array(0.1)), 1 / 16
    system, duration = lj.systems.henon_heiles().replace(dt=dt), options.select_size(2000, 20)
    yield Variant("lyapjax", lambda: lj.gali(system, x0, duration=duration, k=3, progress=False))
    if peer := load_peer("pynamicalsys"):
        for method in ("QR", "QR_HH", "DET"):
            yield Variant("pynamicalsys", peer.build_gali_call(x0, duration, dt, method), method)
    if peer := load_peer("tsdynamics"):
        yield Variant("TSDynamics", peer.build_gali_call(x0, duration, dt))


def _build_sali(orbit_count: int, iteration_count: int, options: Options) -> Iterator[Variant]:
    system = lj.Map(diagrams.evaluate_standard_map, _STANDARD_MAP_K)
    count, is_grid = options.select_size(iteration_count, 100), orbit_count > 1
    states = (
        np.random.default_rng(0).random((orbit_count, 2)) if is_grid else np.array([[0.5, 0.1]])
    )
    initial = {"grid": {"x0": states}} if is_grid else {"x0": states[0]}
    yield Variant("lyapjax", lambda: lj.sali(system, duration=count, progress=False, **initial))
    if peer := load_peer("pynamicalsys"):
        call = peer.build_sali_call(states, count, _STANDARD_MAP_K)
        yield Variant("pynamicalsys", call, is_credited_with_all_cores=is_grid)


def _build_logistic_diagram(options: Options) -> Iterator[Variant]:
    values, x0, transient = np.linspace(2.5, 4, options.select_size(10_000, 64)), 0.3, 1000
    system, settings = lj.systems.logistic(), {"k": 0, "transient": transient, "progress": False}
    yield Variant("lyapjax", lambda: lj.bifurcation(system, {"r": values}, x0, **settings))
    for package in _CROSSING_PEERS:
        if peer := load_peer(package):
            call = peer.build_logistic_diagram_call(values, x0, transient)
            yield Variant(get_display_name(package), call, is_credited_with_all_cores=True)
