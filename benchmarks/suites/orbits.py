"""Trajectories against TSDynamics, and covariant vectors against pynamicalsys and clvlib."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import diffrax
import jax
import numpy as np

import lyapjax as lj
from benchmarks.harness.benchmark import DEFAULTS, TUNED, Benchmark, Options, Variant
from benchmarks.harness.selection import Method, select_coarsest_levels
from benchmarks.harness.timing import with_x64
from benchmarks.peers import load_peer
from benchmarks.problems.models import ASSORTED, LORENZ, Model, build_lorenz96

_MAX_SIZE = 100
_PROBE_STEP_COUNT = 200
_TOLERANCES = list(np.geomspace(1e-5, 1e-10, 11))
_VECTOR_MARGIN = 20
"""The time that every tool runs before and after the vectors that it returns."""


def list_benchmarks() -> Iterator[Benchmark]:
    for name, (model, _, step_count) in ASSORTED.items():
        if model.size > _MAX_SIZE:
            continue
        build = _build_map_trajectory if model.is_map else _build_flow_trajectory
        for stride in (1, 10):
            title = f"Trajectory: {model.title}, {step_count:,} steps, saved every {stride}"
            build_variants = functools.partial(build, model, step_count, stride)
            yield Benchmark(f"trajectory/{name}/{stride}", title, build_variants)

    # pynamicalsys may not terminate unless `dt` is exactly representable.
    lorenz = dataclasses.replace(LORENZ, dt=1 / 128)
    lorenz96 = dataclasses.replace(build_lorenz96(40), dt=1 / 64)
    for name, model, duration, stride in [
        ("lorenz", lorenz, 800, 1),
        ("lorenz", lorenz, 800, 8),
        ("lorenz96", lorenz96, 80, 1),
        ("lorenz96", lorenz96, 320, 8),
    ]:
        title = f"Covariant vectors: {model.title}, {duration} time units, saved every {stride}"
        build_variants = functools.partial(_build_vectors, model, duration, stride)
        yield Benchmark(f"vectors/{name}/{stride}", title, build_variants)


def _build_map_trajectory(
    model: Model, step_count: int, stride: int, options: Options
) -> Iterator[Variant]:
    """Yield lyapjax, a `lax.scan` without checks, and TSDynamics, which saves every state."""
    step_count, system = options.select_size(step_count, 100), model.build_system()
    yield Variant("lyapjax", lambda: lj.trajectory(system, duration=step_count, interval=stride))

    def advance_window(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        x = jax.lax.fori_loop(0, stride, lambda _, x: model.function(0, x), x)
        return x, x

    scan = jax.jit(lambda x0: jax.lax.scan(advance_window, x0, length=step_count // stride))
    yield Variant("lax.scan", functools.partial(with_x64(scan), model.x0))
    if peer := load_peer("tsdynamics"):
        run = peer.build_system(model).run
        yield Variant("TSDynamics", functools.partial(run, step_count, ic=model.x0))


def _build_flow_trajectory(
    model: Model, step_count: int, stride: int, options: Options
) -> Iterator[Variant]:
    """Tune lyapjax to the error of TSDynamics' default tolerance, for each of its two solvers."""
    interval = stride * model.dt

    def get_duration(is_full: bool) -> float:
        return (step_count if is_full and not options.is_quick else _PROBE_STEP_COUNT) * model.dt

    def run(solver: diffrax.AbstractSolver | None, rtol: float | None, is_full: bool) -> np.ndarray:
        settings = {
            name: x for name, x in {"solver": solver, "rtol": rtol}.items() if x is not None
        }
        system = model.build_system(**settings)
        return lj.trajectory(system, duration=get_duration(is_full), interval=interval).states

    reference = run(None, 1e-14, False)

    def compute_error(states: np.ndarray) -> float:
        return np.max(np.abs(states - reference))

    error = compute_error(run(None, None, False))
    yield Variant(DEFAULTS, functools.partial(run, None, None, True), error=error)
    if not (peer := load_peer("tsdynamics")):
        return
    run_peer = functools.partial(peer.build_system(model).run, ic=model.x0)
    methods = [
        Method(f"{type(solver).__name__}, rtol", _TOLERANCES, functools.partial(run, solver))
        for solver in (diffrax.Tsit5(), diffrax.Dopri8())
    ]
    for solver in peer.SOLVERS:
        error = compute_error(run_peer(get_duration(False), interval, solver=solver).y)
        call = functools.partial(run_peer, get_duration(True), interval, solver=solver)
        yield Variant("TSDynamics", call, solver, error)
        tool = f"{TUNED} to {solver}"
        yield from select_coarsest_levels(tool, methods, compute_error, error, options)


def _build_vectors(
    model: Model, duration: float, stride: int, options: Options
) -> Iterator[Variant]:
    """Yield the tools at the same RK4 steps."""
    duration, system = options.select_size(duration, 2), model.build_system(dt=model.dt)
    lengths = {
        "transient": _VECTOR_MARGIN,
        "horizon": _VECTOR_MARGIN,
        "interval": stride * model.dt,
    }
    yield Variant(
        "lyapjax", lambda: lj.vectors(system, duration=duration, progress=False, **lengths)
    )
    for package in ("pynamicalsys", "clvlib"):
        if peer := load_peer(package):
            yield Variant(package, peer.build_vectors_call(model, duration, stride, _VECTOR_MARGIN))
