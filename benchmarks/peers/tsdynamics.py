"""TSDynamics. It returns no local exponents, so it times a spectrum at that QR interval."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import symengine
import tsdynamics as ts

from benchmarks.harness.selection import Candidate, Method
from benchmarks.peers.shared import MAX_SYMBOLIC_SIZE, TOLERANCES
from benchmarks.problems import diagrams, known_spectra
from benchmarks.problems.known_spectra import KnownSpectrumProblem
from benchmarks.problems.models import Model
from benchmarks.problems.spectra import SpectrumProblem

SOLVERS = "tsit5", "dop853"
_MAX_MAP_SIZE = 100


def build_system(model: Model) -> ts.DiscreteMap | ts.ContinuousSystem:
    class Map(ts.DiscreteMap):
        params, dim = {}, model.size
        _step = staticmethod(lambda x: model.equations(0, x, np))

    return Map() if model.is_map else _build_flow(model.equations, model.size)


def _build_flow(equations: Callable, size: int) -> ts.ContinuousSystem:
    class Flow(ts.ContinuousSystem):
        params, dim = {}, size
        _equations = staticmethod(lambda y, t: equations(t, [y(i) for i in range(size)], symengine))

    return Flow()


def _bind_spectrum(system, problem, x0, **settings) -> Callable[[float], np.ndarray]:
    def run(duration: float) -> np.ndarray:
        is_map = isinstance(system, ts.DiscreteMap)
        length = {"n": int(duration)} if is_map else {"final_time": duration}
        shared = {"k": problem.k, "transient": problem.transient, "ic": np.atleast_1d(x0)}
        return np.asarray(ts.analysis.lyapunov_spectrum(system, **length, **shared, **settings))

    return run


def list_spectrum_candidates(problem: SpectrumProblem) -> Iterator[Candidate]:
    model = problem.model
    is_small_map = model.is_map and model.size < _MAX_MAP_SIZE
    if model.size * problem.k > MAX_SYMBOLIC_SIZE and not is_small_map:
        return
    bind = functools.partial(_bind_spectrum, build_system(model), problem, model.x0)
    if model.is_map:
        for interval in (1, 4, 8):
            yield Candidate(f"QR every {interval}", bind(reortho_interval=interval))
        return
    for solver, tolerance, interval in itertools.product(SOLVERS, TOLERANCES, problem.qr_intervals):
        run = bind(solver=solver, rtol=tolerance, atol=tolerance, dt=interval)
        yield Candidate(f"{solver} at {tolerance:g}, QR every {interval:g}", run)


def list_delay_candidates(problem: KnownSpectrumProblem) -> Iterator[Candidate]:
    class MackeyGlass(ts.DelaySystem):
        params, dim = {"tau": known_spectra.DELAY}, 1

        @staticmethod
        def _equations(y, t, *, tau):
            return [known_spectra.evaluate_mackey_glass(y(0), y(0, t - tau))]

    # One run takes about a minute, so only the coarsest usable step is offered.
    dt = known_spectra.DELAY / 8
    yield Candidate(
        f"dt = {dt:g}", _bind_spectrum(MackeyGlass(), problem, problem.system.x0, dt=dt)
    )


def list_stiff_candidates(problem: KnownSpectrumProblem) -> Iterator[Candidate]:
    """Yield the explicit solvers; the implicit one, "bdf", is over ten times slower."""
    system = _build_flow(lambda t, x, xp: known_spectra.evaluate_van_der_pol(*x), 2)
    for dt, rtol, solver in itertools.product((0.1, 0.05, 0.02), TOLERANCES[:4], SOLVERS):
        settings = {"solver": solver, "rtol": rtol, "atol": rtol / 1e3, "dt": dt}
        run = _bind_spectrum(system, problem, problem.system.x0, **settings)
        yield Candidate(f"{solver} at {rtol:g}, QR every {dt:g}", run)


def list_field_methods(problem: diagrams.FieldProblem) -> Iterator[Method]:
    system = _build_flow(diagrams.evaluate_double_gyre, 2)

    def compute_field(solver: str, rtol: float, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        region = [(xs[0], xs[-1], len(xs)), (ys[0], ys[-1], len(ys))]
        settings = {"solver": solver, "rtol": rtol, "atol": rtol / 100}
        field = ts.analysis.ftle_field(system, region, final_time=problem.duration, **settings)
        return field.values.T

    for solver in SOLVERS:
        yield problem.build_method(f"{solver}, rtol", functools.partial(compute_field, solver))


def list_section_methods(problem: diagrams.SectionProblem) -> Iterator[Method]:
    def run(dt: float, is_full: bool) -> list[np.ndarray]:
        states, count = problem.get_workload(is_full, is_peer=True)
        system, settings = ts.systems.HenonHeiles(), {"crossings": count, "dt": dt, "max_time": 1e7}
        return [ts.analysis.poincare_section(system, (0, 0.0), ic=x, **settings).y for x in states]

    yield Method("dt", diagrams.STEP_SIZES, run)


def list_bifurcation_methods(problem: diagrams.BifurcationProblem) -> Iterator[Method]:
    def run(dt: float, is_full: bool) -> np.ndarray:
        system = ts.systems.Rossler().with_params(a=0.2, b=0.2)
        values = problem.get_values(is_full, is_peer=True)
        # `transient` counts maxima, of which the problem's 600 time units contain 100.
        settings = {"points_per_value": problem.point_count, "transient": 100, "ic": problem.x0}
        return ts.analysis.orbit_diagram(system, "c", values, dt=dt, **settings).points

    yield Method("dt", diagrams.STEP_SIZES, run)


def build_gali_call(x0: np.ndarray, duration: float, dt: float) -> Callable[[], object]:
    settings = {"final_time": duration, "dt": 32 * dt, "n_internal": 32, "transient": 0}
    return lambda: ts.analysis.gali(ts.systems.HenonHeiles(), 3, ic=x0, **settings)


def build_logistic_diagram_call(values: np.ndarray, x0: float, transient: int) -> Callable:
    system = ts.systems.Logistic()
    return lambda: ts.analysis.orbit_diagram(system, "r", values, ic=[x0], transient=transient)
