"""JiTCODE, which compiles the variational equations to C."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import jitcode
import numpy as np
import symengine

from benchmarks.harness.selection import Candidate
from benchmarks.peers.shared import MAX_SYMBOLIC_SIZE, average_growth_rates
from benchmarks.problems.spectra import SpectrumProblem


def list_spectrum_candidates(problem: SpectrumProblem) -> Iterator[Candidate]:
    model = problem.model
    if model.is_map or model.size * problem.k > MAX_SYMBOLIC_SIZE:
        return
    equations = model.equations(jitcode.t, [jitcode.y(i) for i in range(model.size)], symengine)

    @functools.cache
    def build_solver(tolerance: float) -> jitcode.jitcode_lyap:
        solver = jitcode.jitcode_lyap(equations, n_lyap=problem.k, verbose=False, simplify=False)
        solver.set_integrator("dop853", rtol=tolerance, atol=tolerance)
        return solver

    def run(tolerance: float, interval: float, duration: float) -> np.ndarray:
        solver = build_solver(tolerance)
        solver.set_initial_value(model.x0, 0.0)
        indices = itertools.count(1)

        def advance() -> np.ndarray:
            _, local_exponents, _ = solver.integrate(interval * next(indices))
            return np.exp(local_exponents * interval)

        return average_growth_rates(advance, interval, problem.transient, duration)

    for tolerance, interval in itertools.product((1e-4, 1e-6), problem.qr_intervals[-2:]):
        label = f"dop853 at {tolerance:g}, QR every {interval:g}"
        yield Candidate(label, functools.partial(run, tolerance, interval))
