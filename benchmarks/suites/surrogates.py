"""Surrogates for the local exponents of Lorenz 63, from six consecutive states."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import jax
import numpy as np

import lyapjax as lj
from benchmarks.harness.benchmark import Benchmark, Options, Variant
from benchmarks.harness.environment import count_cores
from benchmarks.peers import load_peer
from lyapjax.surrogates import LSTM, MLP, Dataset, Network

_EPOCH_COUNT = 4
_NETWORKS = [
    MLP(layers=3, units=100),
    MLP(layers=3, units=100, batch_size=32),
    MLP(layers=2, units=32),
    MLP(layers=6, units=200),
    LSTM(layers=1, units=64),
    LSTM(layers=1, units=64, batch_size=32),
    LSTM(layers=2, units=32),
    LSTM(layers=3, units=100),
]


def list_benchmarks() -> Iterator[Benchmark]:
    for shape in [(1000, 3), (60_000, 18), (600_000, 18)]:
        for name in ("RegressionTree", "BoostedTrees"):
            title = "`{}`, {:,} examples × {} features".format(name, *shape)
            yield Benchmark(
                f"{name}/{shape[0]}", title, functools.partial(_build_trees, name, *shape)
            )
    for network in _NETWORKS:
        name = f"{type(network).__name__}/{network.layers}x{network.units}/{network.batch_size}"
        title = f"{_EPOCH_COUNT} epochs of 60,000 examples in batches of {network.batch_size}"
        yield Benchmark(name, title, functools.partial(_build_training, network))
    for name in ("RegressionTree", "MLP", "Streaming"):
        title = f"`{name}`, the latency of one prediction"
        yield Benchmark(f"latency/{name}", title, functools.partial(_build_latency, name))


@functools.cache
def _sample_dataset(example_count: int, history: int = 6) -> Dataset:
    lorenz = lj.systems.lorenz63().replace(dt=0.01)
    settings = {"interval": 0.04, "history": history, "progress": False}
    return lj.surrogates.dataset(lorenz, examples=example_count, **settings)


def _build_trees(
    name: str, example_count: int, feature_count: int, options: Options
) -> Iterator[Variant]:
    """Yield fits, and predictions of as many unseen examples, with their R²."""
    data = _sample_dataset(2 * options.select_size(example_count, 500))
    features = np.reshape(data.inputs, (len(data), -1))[:, -feature_count:]
    train_x, test_x = map(np.ascontiguousarray, np.split(features, 2))
    train_y, test_y = np.split(np.asarray(data.targets)[:, 0], 2)
    models = {"lyapjax": getattr(lj.surrogates, name)()}
    if peer := load_peer("sklearn"):
        models["scikit-learn"] = peer.build_regressor(name)
    for tool, model in models.items():
        yield Variant(f"{tool}, fit", functools.partial(model.fit, train_x, train_y))
        yield Variant(
            f"{tool}, predict",
            functools.partial(model.predict, test_x),
            extract_metrics=lambda y: {"r2": 1 - np.mean((y - test_y) ** 2) / np.var(test_y)},
        )


def _build_training(network: Network, options: Options) -> Iterator[Variant]:
    """Yield whole fits. lyapjax's also calibrates its prediction intervals."""
    network = network.clone(epochs=_EPOCH_COUNT, learning_rate=0.003)
    train, valid, _ = _sample_dataset(options.select_size(100_000, 1000)).split(shuffle=True)
    yield Variant("lyapjax", lambda: lj.surrogates.fit(network, train, valid, progress=False))
    if peer := load_peer("torch"):
        for thread_count in sorted({1, count_cores()}):
            call = functools.partial(peer.fit_network, network, train, valid, thread_count)
            yield Variant("PyTorch", call, f"{thread_count} threads")


def _build_latency(name: str, options: Options) -> Iterator[Variant]:
    data = _sample_dataset(5000, history=1)
    model = getattr(lj.surrogates, name)(**{} if name == "RegressionTree" else {"epochs": 1})
    surrogate = lj.surrogates.fit(model, data, progress=False)
    if name == "Streaming":
        state = data.inputs[0, 0]
        predict, arguments = surrogate.step, (surrogate.start(state), state)
    else:
        predict, arguments = surrogate.predict, (data.inputs[0],)
    yield Variant("lyapjax", functools.partial(predict, *arguments))
    yield Variant("lyapjax, jit", functools.partial(jax.jit(predict), *arguments))
