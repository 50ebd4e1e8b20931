"""`lj.determinism` against plain floating-point rollouts in NumPy and JAX."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import jax
import numpy as np

import lyapjax as lj
from benchmarks.harness.benchmark import Benchmark, Options, Variant
from benchmarks.harness.timing import with_x64
from benchmarks.problems.networks import get_layers, roll_out_in_jax, roll_out_in_numpy

EXACT_JAX, EXACT_NUMPY = "lyapjax, JAX", "lyapjax, NumPy"
PLAIN_JAX, PLAIN_NUMPY = "lax.scan", "NumPy loop"
_MAX_INFERENCE_SIZE = 200


def list_benchmarks() -> Iterator[Benchmark]:
    for size, layer_count in [(10, 1), (50, 1), (100, 1), (300, 1), (1000, 1), (100, 3)]:
        title = f"n = {size:,}, {layer_count} layer{'s' if layer_count > 1 else ''}"
        build = functools.partial(_build_exact_rollout, size, layer_count)
        yield Benchmark(f"exact/{size}x{layer_count}", title, build)
    for size, network_count in [(10, 1000), (100, 100), (1000, 20)]:
        title = f"{network_count:,} networks of n = {size:,}, 100 steps"
        build = functools.partial(_build_ensemble, size, network_count)
        yield Benchmark(f"ensemble/{size}", title, build)
    for size in (50, 200, 1000):
        title = f"`compare` for 100 steps and `infer` from 20 n states, n = {size:,}"
        yield Benchmark(f"diagnosis/{size}", title, functools.partial(_build_diagnosis, size))


def _build_exact_rollout(size: int, layer_count: int, options: Options) -> Iterator[Variant]:
    network = lj.systems.tanh_network(size, layers=layer_count)
    layers = get_layers(network)
    step_count = options.select_size(10_000, 20)
    roll_out = functools.partial(
        lj.determinism.exact_rollout, network, steps=step_count, progress=False
    )

    def compute_metrics(states: np.ndarray) -> dict[str, float]:
        expected = states[:-1]
        for weights, bias in layers:
            expected = np.tanh(expected @ weights.T + bias)
        is_different = states.view(np.int64) != roll_out(backend="numpy").view(np.int64)
        return {
            "max_step_error": np.abs(expected - states[1:]).max(),
            "mismatch_count": np.count_nonzero(is_different),
        }

    arguments = layers, network.x0, step_count
    yield Variant(EXACT_JAX, roll_out, extract_metrics=compute_metrics)
    yield Variant(PLAIN_JAX, with_x64(lambda: np.asarray(roll_out_in_jax(*arguments))))
    yield Variant(EXACT_NUMPY, functools.partial(roll_out, backend="numpy"), is_warm=True)
    yield Variant(PLAIN_NUMPY, functools.partial(roll_out_in_numpy, *arguments), is_warm=True)


def _build_ensemble(size: int, network_count: int, options: Options) -> Iterator[Variant]:
    seeds, step_count = range(options.select_size(network_count, 2)), 100
    networks = [lj.systems.tanh_network(size, seed) for seed in seeds]
    stacks = [np.stack([x.params[name] for x in networks]) for name in ("weights", "bias")]
    stacks.append(np.stack([network.x0 for network in networks]))

    def roll_out_all() -> list[np.ndarray]:
        return [roll_out_in_numpy(get_layers(x), x.x0, step_count) for x in networks]

    def compute_error_growth() -> None:
        """Do the work of `blow_up`: draw each network, and compare its two precisions."""
        for seed in seeds:
            network = lj.systems.tanh_network(size, seed)
            inputs = get_layers(network), network.x0
            double = roll_out_in_numpy(*inputs, step_count)
            single = roll_out_in_numpy(*jax.tree.map(np.float32, inputs), step_count)
            np.linalg.norm(single - double, axis=1) / np.linalg.norm(double, axis=1)

    for dtype in ("float64", "float32"):
        roll_out = functools.partial(lj.determinism.flax_rollouts, steps=step_count, dtype=dtype)
        yield Variant(f"lyapjax, flax_rollouts in {dtype}", functools.partial(roll_out, *stacks))
    yield Variant(PLAIN_NUMPY, roll_out_all)
    blow_up = functools.partial(lj.determinism.blow_up, size, networks=len(seeds), progress=False)
    yield Variant("lyapjax, blow_up", blow_up)
    yield Variant(f"{PLAIN_NUMPY}, both precisions", compute_error_growth)


def _build_diagnosis(size: int, options: Options) -> Iterator[Variant]:
    network = lj.systems.tanh_network(options.select_size(size, 20))
    compare = functools.partial(lj.determinism.compare, network)
    yield Variant("lyapjax, compare", compare)
    yield Variant("lyapjax, compare with processes=0", functools.partial(compare, processes=0))
    if size <= _MAX_INFERENCE_SIZE:
        states = roll_out_in_numpy(get_layers(network), network.x0, 20 * len(network.x0))
        for method in ("least_squares", "adam"):
            infer = functools.partial(lj.determinism.infer, states, method=method, progress=False)
            yield Variant(f"lyapjax, infer with {method}", infer)
