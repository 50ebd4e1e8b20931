"""pynamicalsys, with Numba vector fields and Jacobians. It chooses its own QR interval."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np
from pynamicalsys import ContinuousDynamicalSystem, DiscreteDynamicalSystem

from benchmarks.harness.selection import Candidate, Method
from benchmarks.peers.shared import TOLERANCES, compile_with_jacobian
from benchmarks.problems import diagrams
from benchmarks.problems.models import Model
from benchmarks.problems.spectra import SpectrumProblem

_MAX_SIZE = 40
# At coarser levels an orbit can diverge, and the search for its crossings does not terminate.
_LEVELS = {"rk4": diagrams.STEP_SIZES[4:], "rk45": diagrams.TOLERANCES[4:]}


def _build_system(model: Model) -> ContinuousDynamicalSystem | DiscreteDynamicalSystem:
    function, jacobian = compile_with_jacobian(model, "u, p, *_" if model.is_map else "t, u, p")
    shared = {"jacobian": jacobian, "system_dimension": model.size, "parameters": [0.0]}
    if model.is_map:
        return DiscreteDynamicalSystem(mapping=function, **shared)
    return ContinuousDynamicalSystem(equations_of_motion=function, **shared)


def _set_integrator(
    system: ContinuousDynamicalSystem, integrator: str, level: float
) -> ContinuousDynamicalSystem:
    settings = {"time_step": level} if integrator == "rk4" else {"rtol": level, "atol": level}
    system.integrator(integrator, **settings)
    return system


def list_spectrum_candidates(problem: SpectrumProblem) -> Iterator[Candidate]:
    model, transient = problem.model, problem.transient
    if model.size > _MAX_SIZE:
        return
    system = _build_system(model)
    if model.is_map:
        yield Candidate(
            "defaults",
            lambda duration: system.lyapunov(model.x0, int(duration), transient_time=transient),
        )
        return

    def run(integrator: str, level: float, duration: float) -> np.ndarray:
        _set_integrator(system, integrator, level)
        return system.lyapunov(model.x0, duration + transient, transient_time=transient)

    for integrator, levels in {"rk4": problem.step_sizes, "rk45": TOLERANCES[1:4]}.items():
        for level in levels:
            yield Candidate(f"{integrator} at {level:g}", functools.partial(run, integrator, level))


def _list_integrators(run: Callable) -> list[Method]:
    return [Method(name, levels, functools.partial(run, name)) for name, levels in _LEVELS.items()]


def list_section_methods(problem: diagrams.SectionProblem) -> list[Method]:
    def run(integrator: str, level: float, is_full: bool) -> list[np.ndarray]:
        states, count = problem.get_workload(is_full, is_peer=True)
        system = _set_integrator(ContinuousDynamicalSystem(model="henon heiles"), integrator, level)
        # A loop is faster than its call for an ensemble.
        return [system.poincare_section(x0, count, 0, 0.0)[:, 1:] for x0 in states]

    return _list_integrators(run)


def list_bifurcation_methods(problem: diagrams.BifurcationProblem) -> list[Method]:
    def run(integrator: str, level: float, is_full: bool) -> list[np.ndarray]:
        system = ContinuousDynamicalSystem(model="rossler system")
        find_maxima = _set_integrator(system, integrator, level).maxima_map
        return [
            find_maxima(problem.x0, problem.point_count, 0, [0.2, 0.2, c], problem.transient)[:, 1]
            for c in problem.get_values(is_full, is_peer=True)
        ]

    return _list_integrators(run)


def build_gali_call(x0: np.ndarray, duration: float, dt: float, method: str) -> Callable:
    system = _set_integrator(ContinuousDynamicalSystem(model="henon heiles"), "rk4", dt)
    return lambda: system.GALI(x0, duration, 3, method=method, threshold=0.0)


def build_sali_call(states: np.ndarray, iteration_count: int, k: float) -> Callable:
    """Return the call for the standard map. It stops an orbit once its index is below 1e-16."""
    system = DiscreteDynamicalSystem(model="standard map")
    return lambda: [system.SALI(x0, iteration_count, parameters=k) for x0 in states]


def build_logistic_diagram_call(values: np.ndarray, x0: float, transient: int) -> Callable:
    compute_diagram = DiscreteDynamicalSystem(model="logistic map").bifurcation_diagram
    return lambda: compute_diagram(x0, 0, values, transient + 200, transient_time=transient)


def build_vectors_call(model: Model, duration: float, qr_interval: int, margin: float) -> Callable:
    system = _set_integrator(_build_system(model), "rk4", model.dt)
    lengths = {"warmup_time": margin, "tail_time": margin, "qr_time_step": qr_interval * model.dt}
    return lambda: system.CLV(model.x0, duration, **lengths)
