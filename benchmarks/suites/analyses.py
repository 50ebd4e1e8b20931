"""Every analysis function at its default accuracy: direct, under `jit` and under `vmap`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator

import jax
import numpy as np

import lyapjax as lj
from benchmarks.harness.benchmark import Benchmark, Options, Variant
from benchmarks.harness.timing import time_call, with_x64
from benchmarks.problems.diagrams import get_first_variable
from benchmarks.problems.models import ASSORTED, Workload

_BATCH_SIZE = 8
_MAX_SMALL_SIZE = 100
"""Systems with more variables get grids of 4 cells instead of 64, and no `ftle` or `section`."""


def list_benchmarks() -> Iterator[Benchmark]:
    for system_name, workload in ASSORTED.items():
        for name in _bind_analyses(workload):
            build = functools.partial(_build_variants, workload, name)
            yield Benchmark(f"{system_name}/{name}", f"`{name}`: {workload.model.title}", build)
    for name, build_system in lj.systems.CATALOGUE.items():
        if type(system := build_system()) not in (lj.Flow, lj.Map):
            title = f"`spectrum` with no arguments: {name} ({type(system).__name__})"
            yield Benchmark(f"catalog/{name}", title, functools.partial(_build_default, system))


def _build_default(system: lj.System, options: Options) -> Iterator[Variant]:
    yield Variant("lyapjax", functools.partial(lj.spectrum, system, progress=False))


def _bind_analyses(workload: Workload) -> dict[str, Callable]:
    """Return the applicable analysis functions by name, each as a function of `x0`."""
    model, k, step_count = workload.model, min(workload.k, 8), workload.step_count // 10
    # `sweep`, `bifurcation` and `response` need a parameter, so the equations get a gain near 1.
    system_type, function, dt = lj.Map if model.is_map else lj.Flow, model.function, model.dt
    system = system_type(lambda t, x, p: p["gain"] * function(t, x), {"gain": 0.999}, model.x0)
    is_large = model.size > _MAX_SMALL_SIZE
    cell_count = 4 if is_large else 64
    gains = {"gain": np.linspace(0.99, 0.999, cell_count)}
    states = {"x0[0]": model.x0[0] + np.linspace(0, 1e-3, cell_count)}
    long = {"duration": step_count * dt, "transient": 100 * dt}
    short, windows = {"duration": 40 * dt}, {"interval": 10 * dt, **long}

    def bind(name: str, *args: object, **kwargs: object) -> tuple[str, Callable]:
        analysis = getattr(lj, name)
        return name, lambda x0: analysis(system, *args, x0, progress=False, **kwargs)

    analyses = [
        bind("spectrum", k=k, **long),
        bind("local_exponents", k=k, **windows),
        bind("trajectory", **windows),
        bind("fundamental_matrix", k=k, **short),
        bind("sweep", gains, k=k, **long | {"duration": step_count // 16 * dt}),
        bind("vectors", k=k, horizon=100 * dt, **windows),
        bind("response", "gain", k=1, scale=5e-4, **long),
        bind("bifurcation", gains, k=0, points=50),
    ]
    if model.size > 1:
        analyses.append(bind("gali", **windows))
    if not is_large:
        analyses.append(bind("ftle", grid=states, **short))
    if not is_large and not model.is_map:
        analyses.append(bind("section", surface=get_first_variable, duration=200))
    return dict(analyses)


def _build_variants(workload: Workload, name: str, options: Options) -> Iterator[Variant]:
    analysis, x0 = _bind_analyses(workload)[name], workload.model.x0
    states = x0 + np.linspace(0, 1e-3, _BATCH_SIZE)[:, None]
    calls = {
        "lyapjax": functools.partial(analysis, x0),
        "lyapjax, jit": functools.partial(with_x64(jax.jit(analysis)), x0),
        "lyapjax, vmap": functools.partial(with_x64(jax.jit(jax.vmap(analysis))), states),
    }
    jax.clear_caches()  # The first call must compile what an earlier benchmark shares with it.
    for tool, call in calls.items():
        # Some analyses reject transformations, and some orbits never cross the section.
        try:
            sample, result = time_call(call)
            failure = "" if np.all(getattr(result, "ok", True)) else "an orbit failed"
        except (TypeError, ValueError, lj.ComputationError) as error:
            failure = str(error)
        if failure:
            print(f"Skipping `{name}` ({tool}): {failure}", file=sys.stderr)
            return
        yield Variant(tool, call, is_warm=True, first_call_seconds=sample.wall_seconds)
