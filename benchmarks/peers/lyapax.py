"""lyapax. A plain call traces and compiles every time, so its fastest form is under `jax.jit`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import lyapax
import numpy as np

from benchmarks.harness.selection import Candidate
from benchmarks.harness.timing import with_x64
from benchmarks.problems.spectra import SpectrumProblem

_BATCH_SIZES = 1, 16, 64, 256


def list_spectrum_candidates(problem: SpectrumProblem) -> Iterator[Candidate]:
    model = problem.model
    if model.is_forced:  # lyapax supports only autonomous vector fields.
        return
    schedules = [(1, 4), (1, 8)]
    if not model.is_map:
        schedules = itertools.product(problem.step_sizes, problem.qr_intervals[-2:])
    batch_sizes = _BATCH_SIZES if problem.is_divisible else (1,)
    for (dt, interval), batch_size in itertools.product(schedules, batch_sizes):
        parts = ["jit" if batch_size == 1 else f"jit and vmap of {batch_size}"]
        parts += [] if model.is_map else [f"RK4 at {dt:g}"]
        label = ", ".join([*parts, f"QR every {interval:g}"])
        yield Candidate(label, _bind_spectrum(problem, dt, round(interval / dt), batch_size))


def _bind_spectrum(
    problem: SpectrumProblem, dt: float, qr_interval: int, batch_size: int
) -> Callable[[float], np.ndarray]:
    model = problem.model
    settings = {"k": problem.k, "renorm_every": qr_interval, "t_transient": problem.transient}
    initial_states = model.build_initial_states(batch_size)

    @functools.partial(jax.jit, static_argnums=1)
    def compute_exponents(states: jax.Array, step_count: int) -> jax.Array:
        function = functools.partial(model.function, 0.0)
        step = function if model.is_map else lyapax.ode_step(function, dt)

        def run_orbit(x0: jax.Array) -> jax.Array:
            return lyapax.lyapunov_spectrum(step, x0, dt, step_count, **settings).exponents

        return jax.vmap(run_orbit)(states).mean(axis=0) if batch_size > 1 else run_orbit(states[0])

    @with_x64
    def run(duration: float) -> np.ndarray:
        step_count = max(1, round(duration / batch_size / dt / qr_interval)) * qr_interval
        return np.asarray(compute_exponents(initial_states, step_count))

    return run
