"""One workload for each main code path, timed cold and warm in a fresh process.

Only the public API of release 0.1.0 is used, so `compare` can time any later commit.

If XLA stops compiling a small loop as one function, every operation becomes a separate task and the
loop is many times slower, with identical results. Most systems here are therefore small, and there
is a row for each type of loop: direct, `jit`, `vmap`, lanes, delays, noise, events, and the replays
of `vectors` and `grad`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import lyapjax as lj
from benchmarks.harness.benchmark import Benchmark, Options, Variant
from benchmarks.harness.processes import run_python
from benchmarks.harness.timing import with_x64
from benchmarks.problems import diagrams, known_spectra, spectra
from benchmarks.problems.models import LORENZ

type Call = Callable[[], object]


def _bind(function: Callable, *args: object, **kwargs: object) -> Call:
    """Bind the arguments. Resolving `function` here keeps its lazy import out of the cold time."""
    return functools.partial(function, *args, progress=False, **kwargs)


def _build_spectrum(name: str, label: str, options: Options) -> Call:
    problem = spectra.PROBLEMS[name]
    problem = problem.shrink() if options.is_quick else problem
    settings = spectra.list_solver_settings(problem.model)[label]
    return functools.partial(spectra.build_call(problem, **settings), problem.duration)


def _build_import(options: Options) -> Call:
    return lambda: run_python("-c", "import lyapjax as lj; lj.spectrum, lj.systems.lorenz63")


def _build_defaults(options: Options) -> Call:
    return _bind(lj.spectrum, lj.systems.lorenz63(), tolerance=options.select_size(None, 0.05))


def _build_short_call(options: Options) -> Call:
    return _bind(lj.spectrum, lj.systems.lorenz63(), duration=10, transient=1)


def _build_transformed(batch_size: int, options: Options) -> Call:
    duration = options.select_size(4000 if batch_size == 1 else 500, 10)
    spectrum = _bind(lj.spectrum, LORENZ.build_system(dt=0.01), duration=duration, transient=20)
    if batch_size == 1:
        return functools.partial(with_x64(jax.jit(spectrum)), LORENZ.x0)
    states = LORENZ.build_initial_states(batch_size)
    return functools.partial(with_x64(jax.jit(jax.vmap(spectrum))), states)


def _build_delay(options: Options) -> Call:
    run = known_spectra.build_call(known_spectra.build_mackey_glass(4), dt=known_spectra.DELAY / 8)
    return functools.partial(run, options.select_size(100_000, 2000))


def _build_noise(options: Options) -> Call:
    system = lj.systems.noisy_hopf().replace(dt=0.002)
    return _bind(lj.spectrum, system, duration=options.select_size(500, 20), transient=10)


def _build_events(options: Options) -> Call:
    duration = options.select_size(20_000, 200)
    return _bind(lj.spectrum, lj.systems.izhikevich(), duration=duration, transient=100)


def _build_trajectory(options: Options) -> Call:
    duration = options.select_size(4000, 10)
    return _bind(lj.trajectory, LORENZ.build_system(), duration=duration, interval=0.04)


def _build_vectors(options: Options) -> Call:
    lengths = {"duration": options.select_size(800, 10), "transient": 20, "horizon": 20}
    return _bind(lj.vectors, LORENZ.build_system(dt=1 / 128), interval=1 / 16, **lengths)


def _build_gradient(options: Options) -> Call:
    system = lj.systems.lorenz63().replace(dt=0.01)
    local_exponents = _bind(lj.local_exponents, duration=100, interval=0.04, transient=0)

    def compute_loss(rho: jax.Array) -> jax.Array:
        return local_exponents(system.replace(rho=rho)).exponents[:, 0].mean()

    return functools.partial(with_x64(jax.jit(jax.grad(compute_loss))), 28.0)


def _build_ftle(options: Options) -> Call:
    size = options.select_size(500, 10)
    grid = {"x0[0]": np.linspace(0, 2, 2 * size), "x0[1]": np.linspace(0, 1, size)}
    return _bind(lj.ftle, lj.systems.double_gyre().replace(rtol=1e-4), grid=grid, duration=10)


def _build_gali(options: Options) -> Call:
    grid = {"x0": np.random.default_rng(0).random((options.select_size(10_000, 64), 2))}
    system = lj.Map(diagrams.evaluate_standard_map, 1.5)
    return _bind(lj.gali, system, grid=grid, duration=1000, k=2)


def _build_section(options: Options) -> Call:
    problem = diagrams.SectionProblem(100, options.select_size(500, 5))
    states, crossing_count = problem.get_workload(True, is_peer=False)
    settings = {"surface": diagrams.get_first_variable, "duration": crossing_count}
    return _bind(lj.section, lj.systems.henon_heiles(), grid={"x0": states}, **settings)


def _build_bifurcation(options: Options) -> Call:
    grid = {"c": np.linspace(2.5, 6, options.select_size(500, 8))}
    system = lj.systems.rossler(a=0.2, b=0.2)
    return _bind(lj.bifurcation, system, grid, k=0, transient=600, points=100)


def list_benchmarks() -> Iterator[Benchmark]:
    def define(name: str, title: str, build_call: Callable[..., Call], *args: object) -> Benchmark:
        def build_variants(options: Options) -> list[Variant]:
            return [Variant("lyapjax", build_call(*args, options))]

        return Benchmark(name, title, build_variants, is_isolated=True)

    yield define("import", "A process that imports `lj.spectrum`", _build_import)
    yield define("defaults", "Lorenz 63, `spectrum` with no arguments", _build_defaults)
    yield define("short-call", "Lorenz 63, 10 time units", _build_short_call)
    for name, label in {
        "lorenz": "RK4 at 0.01",
        "local": "RK4 at 0.01",
        "henon": "defaults",
        "lorenz96-40": "Tsit5 at 0.04",
        "lorenz96-10000": "RK4 at 0.04",
        "tolerance": "Tsit5 at 0.02",
        "sweep": "Tsit5 at 0.03",
    }.items():
        title = f"{spectra.PROBLEMS[name].title} ({label})"
        yield define(name, title, _build_spectrum, name, label)
    yield define("jit", "Lorenz 63, 4,000 time units under `jit` (RK4)", _build_transformed, 1)
    yield define("vmap", "Lorenz 63, 64 orbits of 500 under `vmap` (RK4)", _build_transformed, 64)
    yield define("delay", "Mackey-Glass, k = 4, over 100,000 time units", _build_delay)
    yield define("noise", "Stochastic Hopf oscillator, 250,000 steps", _build_noise)
    yield define("events", "Izhikevich neuron with resets, 20,000 time units", _build_events)
    yield define("trajectory", "`trajectory`: 100,000 states of Lorenz 63", _build_trajectory)
    yield define("vectors", "`vectors`: 12,800 covariant bases of Lorenz 63", _build_vectors)
    yield define("gradient", "`jit(grad(...))` through 10,000 Lorenz 63 steps", _build_gradient)
    yield define("ftle", "`ftle`: double gyre, 1000 × 500 cells (rtol 1e-4)", _build_ftle)
    yield define("gali", "`gali`: standard map, 10,000 orbits of 1,000 iterations", _build_gali)
    yield define("section", "`section`: Hénon-Heiles, 100 orbits of 500 crossings", _build_section)
    yield define("bifurcation", "`bifurcation`: Rössler, 500 × 100 maxima", _build_bifurcation)
