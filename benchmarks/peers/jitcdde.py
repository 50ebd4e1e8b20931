"""JiTCDDE, which compiles a delay equation and its variational equations to C."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import jitcdde
import numpy as np

from benchmarks.harness.selection import Candidate
from benchmarks.problems.known_spectra import DELAY, KnownSpectrumProblem, evaluate_mackey_glass


def list_delay_candidates(problem: KnownSpectrumProblem) -> Iterator[Candidate]:
    equations = [evaluate_mackey_glass(jitcdde.y(0), jitcdde.y(0, jitcdde.t - DELAY))]
    solver = jitcdde.jitcdde_lyap(equations, n_lyap=problem.k, verbose=False)
    solver.compile_C(simplify=False)

    def run(tolerance: float, interval: float, duration: float) -> np.ndarray:
        solver.purge_past()
        solver.constant_past([float(problem.system.x0)])
        solver.set_integration_parameters(atol=tolerance, rtol=tolerance)
        try:
            solver.step_on_discontinuities()
            times = solver.t + np.arange(interval, problem.transient + duration, interval)
            windows = [solver.integrate(t) for t in times][int(problem.transient / interval) :]
        except jitcdde.UnsuccessfulIntegration as error:
            raise RuntimeError(str(error)) from error
        _, local_exponents, weights = zip(*windows, strict=True)
        return np.average(local_exponents, axis=0, weights=weights)

    for tolerance, interval in itertools.product((1e-1, 1e-2, 1e-3, 1e-4), (200, 100, 50)):
        label = f"tolerance {tolerance:g}, QR every {interval}"
        yield Candidate(label, functools.partial(run, tolerance, interval))
