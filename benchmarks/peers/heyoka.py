"""heyoka's Taylor integrator with NumPy's QR, in SIMD batches where the problem is divisible."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import heyoka as hy
import numpy as np

from benchmarks.harness.selection import Candidate
from benchmarks.peers.shared import MAX_SYMBOLIC_SIZE, average_growth_rates
from benchmarks.problems.models import Model
from benchmarks.problems.spectra import SpectrumProblem

_MAX_UNROLLED_EQUATIONS = 120
"""Larger systems use heyoka's compact mode, which bounds the compilation time."""


def list_spectrum_candidates(problem: SpectrumProblem) -> Iterator[Candidate]:
    model, n, k = problem.model, problem.model.size, problem.k
    if model.is_map or n * k > MAX_SYMBOLIC_SIZE:
        return
    equations = _build_variational_equations(model, k)

    @functools.cache
    def build_solver(tolerance: float, batch_size: int):
        shape = (len(equations), batch_size) if batch_size > 1 else len(equations)
        solver_type = hy.taylor_adaptive_batch if batch_size > 1 else hy.taylor_adaptive
        is_compact = len(equations) > _MAX_UNROLLED_EQUATIONS
        return solver_type(equations, np.zeros(shape), tol=tolerance, compact_mode=is_compact)

    def run(tolerance: float, interval: float, batch_size: int, duration: float) -> np.ndarray:
        solver = build_solver(tolerance, batch_size)
        state = solver.state.reshape(-1, batch_size)
        state[:n] = model.build_initial_states(batch_size).T
        state[n:] = np.eye(n, k).reshape(-1, 1)
        if batch_size > 1:
            solver.set_time(0.0)
        else:
            solver.time = 0.0
        tangents = state[n:].reshape(n, k, batch_size).transpose(2, 0, 1)

        def advance() -> np.ndarray:
            solver.propagate_for(interval)
            tangents[:], R = np.linalg.qr(tangents)
            return R.diagonal(axis1=1, axis2=2)

        rates = average_growth_rates(advance, interval, problem.transient, duration / batch_size)
        return rates.mean(axis=0)

    batch_sizes = (8, 32) if problem.is_divisible else (1,)
    grid = itertools.product((1e-4, 1e-6, 1e-8), problem.qr_intervals, batch_sizes)
    for tolerance, interval, batch_size in grid:
        label = f"tolerance {tolerance:g}, QR every {interval:g}"
        label += f", batches of {batch_size}" if batch_size > 1 else ""
        yield Candidate(label, functools.partial(run, tolerance, float(interval), batch_size))


def _build_variational_equations(model: Model, k: int) -> list[tuple]:
    """Return the (variable, derivative) pairs of the state and of an n × k tangent matrix."""
    n = model.size
    x = [hy.expression(f"x{i}") for i in range(n)]
    v = [[hy.expression(f"v{i}_{column}") for column in range(k)] for i in range(n)]
    derivatives = model.equations(hy.time, x, hy)
    sparse_jacobian = [
        [(j, hy.diff(f, x[j])) for j in range(n) if f"x{j}" in hy.get_variables(f)]
        for f in derivatives
    ]
    return list(zip(x, derivatives, strict=True)) + [
        (v[i][column], hy.sum([entry * v[j][column] for j, entry in sparse_jacobian[i]]))
        for i in range(n)
        for column in range(k)
    ]
