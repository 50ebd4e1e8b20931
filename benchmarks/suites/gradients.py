"""The cost of `jit(grad(...))` in all parameters, relative to the forward run under `jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import lyapjax as lj
from benchmarks.harness.benchmark import Benchmark, Options, Variant
from benchmarks.harness.timing import time_call, with_x64

FORWARD, GRADIENT = "lyapjax, forward", "lyapjax, gradient"
type Loss = Callable[[lj.System], jax.Array]


def _build_tanh_network(size: int) -> lj.System:
    system = lj.systems.tanh_network(size)
    return system.replace(weights=system.params["weights"] * 2.2 / size**0.5)


def _build_rate_network(size: int) -> lj.System:
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(size, size)) * 1.5 / size**0.5
    return lj.Flow(lambda t, x, p: p @ jnp.tanh(x) - x, weights, rng.normal(size=size), dt=0.1)


def _build_loss(duration: float, interval: float, k: int | None = None) -> Loss:
    """Return the mean of the first local exponent as a function of the system."""
    settings = {"duration": duration, "interval": interval, "transient": 0, "k": k}
    return lambda system: lj.local_exponents(system, **settings).exponents[:, 0].mean()


def _average_over_orbits(compute_loss: Loss) -> Loss:
    def compute_mean(system: lj.System) -> jax.Array:
        states = system.x0 + np.linspace(0, 0.1, 32)[:, None]
        return jax.vmap(lambda x0: compute_loss(system.replace(x0=x0)))(states).mean()

    return compute_mean


def list_benchmarks() -> Iterator[Benchmark]:
    lorenz, lorenz96 = lj.systems.lorenz63(), lj.systems.lorenz96(40).replace(dt=0.02)
    network, large_network = _build_tanh_network(100), _build_tanh_network(1000)
    # fmt: off
    for name, title, system, compute_loss in [
        ("lorenz", "Lorenz 63, 10,000 steps", lorenz.replace(dt=0.01), _build_loss(100, 0.04)),
        ("lorenz-long", "Lorenz 63 at ρ = 10, 1,000,000 steps", lorenz.replace(dt=0.01, rho=10),
         _build_loss(10_000, 10)),
        ("lorenz-adaptive", "Lorenz 63, adaptive steps", lorenz, _build_loss(100, 1)),
        ("lorenz-vmap", "Lorenz 63, 32 orbits under `vmap`", lorenz,
         _average_over_orbits(_build_loss(10, 1))),
        ("van-der-pol", "Van der Pol, `spectrum`", lj.systems.van_der_pol(),
         lambda system: lj.spectrum(system, duration=1000).exponents[1]),
        ("henon", "Hénon at a = 0.9, 100,000 iterations", lj.systems.henon(a=0.9),
         _build_loss(100_000, 100)),
        ("lorenz96-4", "Lorenz 96, n = 40, k = 4", lorenz96, _build_loss(20, 1, 4)),
        ("lorenz96-40", "Lorenz 96, n = k = 40", lorenz96, _build_loss(20, 1)),
        ("network", "tanh network, n = 100, k = 4", network, _build_loss(1000, 10, 4)),
        ("network-vmap", "tanh network, n = 100, k = 4, 32 orbits", network,
         _average_over_orbits(_build_loss(100, 10, 4))),
        ("rate-network", "Rate network, n = 300, k = 4", _build_rate_network(300),
         _build_loss(30, 1, 4)),
        ("large-network-1", "tanh network, n = 1,000, k = 1", large_network,
         _build_loss(300, 10, 1)),
        ("large-network-8", "tanh network, n = 1,000, k = 8", large_network,
         _build_loss(300, 10, 8)),
    ]:
        build = functools.partial(_build_gradient, system, compute_loss)
        yield Benchmark(f"gradient/{name}", title, build)
    # fmt: on
    yield Benchmark("response", "Lorenz 63, dλ/dρ and a spectrum to 2e-4", _build_response)


def _build_gradient(system: lj.System, compute_loss: Loss, options: Options) -> Iterator[Variant]:
    params = jax.tree.map(with_x64(lambda x: jnp.asarray(x, float)), system.params)

    def evaluate(params: object) -> jax.Array:
        return compute_loss(system.replace(params=params))

    @with_x64
    def compile_variant(tool: str, function: Callable) -> Variant:
        sample, program = time_call(lambda: jax.jit(function).lower(params).compile())
        metrics = {
            "parameter_count": sum(leaf.size for leaf in jax.tree.leaves(params)),
            "compile_seconds": sample.wall_seconds,
            "workspace_mib": program.memory_analysis().temp_size_in_bytes / 2**20,
        }
        call = functools.partial(with_x64(program), params)
        return Variant(tool, call, extract_metrics=lambda _: metrics)

    yield compile_variant(GRADIENT, jax.grad(evaluate))
    yield compile_variant(FORWARD, evaluate)


def _build_response(options: Options) -> Iterator[Variant]:
    lorenz = lj.systems.lorenz63()
    yield Variant("lyapjax, response", lambda: lj.response(lorenz, "rho", progress=False))
    yield Variant("lyapjax, spectrum", lambda: lj.spectrum(lorenz, tolerance=2e-4, progress=False))
