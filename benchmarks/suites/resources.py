"""Start-up, commands, peak memory, core scaling and checkpoint overhead. Requires Linux."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable, Iterator

import jax
import numpy as np

import lyapjax as lj
from benchmarks.harness.benchmark import Benchmark, Options, Variant
from benchmarks.harness.processes import build_process_variant, run_python
from benchmarks.harness.timing import time_call

_COMMANDS = {
    "systems": "systems",
    "spectrum": "spectrum lorenz63",
    "sweep": "sweep lozi a=1.2:1.7:100 b=0.1:0.5:100 --duration 1000 --json",
}
_PREAMBLE = "import numpy as np, lyapjax as lj\nlorenz = lj.systems.lorenz63()\n"
_GRID_PROGRAM = (
    "grid = dict(rho=np.linspace(1, 100, {0}), sigma=np.linspace(5, 15, {0}))\n"
    "lj.sweep(lorenz.replace(dt=0.01), grid, duration=20, transient=5)"
)
_MEMORY_PROGRAMS = {
    "defaults": ("Lorenz 63, `spectrum` with no arguments", "lj.spectrum(lorenz)"),
    "long-orbit": ("Lorenz 63, 1,000,000 time units", "lj.spectrum(lorenz, duration=1e6)"),
    "large-system": (
        "Lorenz 96, n = 10,000, k = 16",
        "lj.spectrum(lj.systems.lorenz96(10_000), k=16, duration=30)",
    ),
    "grid-250": ("Lorenz 63, a sweep of 62,500 cells of 2,500 steps", _GRID_PROGRAM.format(250)),
    "grid-1000": ("The same with 1,000,000 cells", _GRID_PROGRAM.format(1000)),
}
_SWEEP_TITLES = {
    "lorenz": "4,096 Lorenz orbits of 500",
    "henon": "40,000 Hénon orbits of 10,000",
    "logistic": "100,000 logistic orbits of 1,000",
}


def list_benchmarks() -> Iterator[Benchmark]:
    for name, command in _COMMANDS.items():
        build = functools.partial(_build_command, command)
        yield Benchmark(f"command/{name}", f"`lyapjax {command}`", build)
    for name, (title, program) in _MEMORY_PROGRAMS.items():
        yield Benchmark(f"memory/{name}", title, functools.partial(_build_memory, program))
    for name, title in _SWEEP_TITLES.items():
        yield Benchmark(f"cores/{name}", title, functools.partial(_build_core_scaling, name))
    for name, title in (_SWEEP_TITLES | {"orbit": "One Lorenz orbit of 600,000"}).items():
        yield Benchmark(f"checkpoint/{name}", title, functools.partial(_build_checkpoint, name))
    yield Benchmark("recompilation", "New parameter, `x0` and duration", _build_recompilation)


def _build_command(command: str, options: Options) -> Iterator[Variant]:
    """Yield a command whose first call fills an empty compilation cache, which later calls read."""
    cache_directory = tempfile.TemporaryDirectory()  # Deleted together with the closure.
    inherited = {name: x for name, x in os.environ.items() if "COMPILATION_CACHE" not in name}

    def run_command() -> str:
        environment = inherited | {"XDG_CACHE_HOME": cache_directory.name}
        return run_python("-m", "lyapjax", *command.split(), environment=environment)

    yield Variant("lyapjax", run_command)


def _build_memory(program: str, options: Options) -> Iterator[Variant]:
    yield build_process_variant("lyapjax", _PREAMBLE + options.select_size(program, ""))


def _bind_workload(name: str, is_quick: bool) -> Callable[..., object]:
    lorenz, scale = lj.systems.lorenz63().replace(dt=0.01), 0.01 if is_quick else 1
    if name == "orbit":
        return functools.partial(lj.spectrum, lorenz, duration=600_000 * scale, progress=False)
    henon_grid = {"a": np.linspace(0, 1.5, 200), "b": np.linspace(-0.4, 0.4, 200)}
    system, grid, duration = {
        "lorenz": (lorenz, {"rho": np.linspace(25, 45, 4096)}, 500),
        "henon": (lj.systems.henon(), henon_grid, 10_000),
        "logistic": (lj.systems.logistic(), {"r": np.linspace(2.5, 4, 100_000)}, 1000),
    }[name]
    return functools.partial(lj.sweep, system, grid, duration=duration * scale, progress=False)


def measure_best_seconds(name: str, is_quick: bool) -> float:
    call = _bind_workload(name, is_quick)
    return min(time_call(call)[0].wall_seconds for _ in range(1 if is_quick else 4))


def _build_core_scaling(name: str, options: Options) -> Iterator[Variant]:
    cores = sorted(os.sched_getaffinity(0))
    for label, mask in {"one core": cores[:1], "all cores": cores}.items():
        program = (
            f"import os; os.sched_setaffinity(0, {mask})\n"
            f"from {__name__} import measure_best_seconds\n"
            f"metrics['warm_seconds'] = measure_best_seconds({name!r}, {options.is_quick})"
        )
        yield build_process_variant(f"lyapjax, {label}", program)


def _build_checkpoint(name: str, options: Options) -> Iterator[Variant]:
    run = _bind_workload(name, options.is_quick)

    def run_with_checkpoint() -> object:
        with tempfile.TemporaryDirectory() as directory:
            return run(checkpoint=directory)

    yield Variant("lyapjax, checkpoint", run_with_checkpoint)
    yield Variant("lyapjax, no checkpoint", run)


def _build_recompilation(options: Options) -> Iterator[Variant]:
    lorenz, events = lj.systems.lorenz63(), []
    lj.spectrum(lorenz, progress=False)

    def record_event(event: str, *args: object, **kwargs: object) -> None:
        events.append(event)

    def count_compilations() -> dict[str, float]:
        jax.monitoring.register_event_duration_secs_listener(record_event)
        try:
            lj.spectrum(lorenz.replace(rho=35), [2, 3, 4], duration=777, progress=False)
        finally:
            jax.monitoring.unregister_event_duration_listener(record_event)
        return {"compilation_count": sum(x.endswith("backend_compile_duration") for x in events)}

    yield Variant("lyapjax", count_compilations, is_repeated=False, extract_metrics=dict)
