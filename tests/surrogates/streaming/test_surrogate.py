"""The streaming surrogate."""

import functools

import jax
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.surrogates import Dataset, Streaming, dataset, fit, load

SYSTEMS = {
    "lorenz": (lj.systems.lorenz63().replace(dt=0.01), {"interval": 0.04}),
    "henon": (lj.systems.henon(), {}),
    "lorenz96": (lj.systems.lorenz96(size=7).replace(dt=0.02), {"exponents": [0]}),
}


@functools.cache
def get_dataset(name, seed):
    system, options = SYSTEMS[name]
    return dataset(system, examples=20_000, seed=seed, **options)


@functools.cache
def get_surrogate(name):
    return fit(Streaming(epochs=8), *get_dataset(name, 0).split()[:2])


@pytest.mark.slow
def test_map_is_learned_from_arrays_with_a_constant_column(x64):
    def insert_constant_column(seed):
        data = get_dataset("henon", seed)
        return Dataset(np.insert(data.inputs[:, 0] * 1e-9, 1, 5.0, axis=1), data.targets)

    assert np.all(
        fit(Streaming(epochs=8), insert_constant_column(0)).score(insert_constant_column(1)) > 0.999
    )


@pytest.mark.slow
def test_leading_exponent_of_lorenz96_is_learned():
    assert get_surrogate("lorenz96").score(get_dataset("lorenz96", 1)) > 0.8


@pytest.mark.slow
def test_batch_and_stepwise_predictions_of_lorenz_agree(tmp_path):
    surrogate, test = get_surrogate("lorenz"), get_dataset("lorenz", 1)
    assert np.all(surrogate.score(test) > 0.99)
    predicted, (lower, upper) = surrogate.predict(test), surrogate.predict_interval(test)
    coverage = np.mean((lower <= test.targets) & (test.targets <= upper), axis=0)
    np.testing.assert_allclose(coverage, 0.9, atol=0.06)

    states = test.inputs[:2100, 0]  # More than one batch.
    memory = surrogate.start(states[0])
    assert sum(np.size(leaf) for leaf in memory) == 3 + 9 + 1
    scanned = jax.jit(lambda: jax.lax.scan(surrogate.step, memory, states)[1])()
    np.testing.assert_allclose(scanned[-200:], predicted[1900:2100], atol=0.05)
    for index, state in enumerate(states[:3]):
        bounds = surrogate.step_interval(memory, state)[1]
        memory, exponents = surrogate.step(memory, state)
        np.testing.assert_allclose(exponents, predicted[index], atol=0.01)
        np.testing.assert_allclose(bounds, (lower[index], upper[index]), atol=0.01)

    # The intervals retain their coverage during the spin-up of a new stream.
    streams = test[:19_200]
    spin_up_bounds = jax.jit(jax.vmap(surrogate.predict_interval))(
        streams.inputs.reshape(640, 30, 1, 3)
    )
    true = streams.targets.reshape(640, 30, 3)
    assert 0.8 < np.mean((spin_up_bounds[0] <= true) & (true <= spin_up_bounds[1])) < 0.98
    assert 30 < surrogate.spin_up < 1000

    surrogate.save(tmp_path / "stream.npz")
    loaded = load(tmp_path / "stream.npz")
    np.testing.assert_array_equal(loaded.predict_interval(test), (lower, upper))

    shuffled = test.split(shuffle=True)[0]
    for call, message in [
        (lambda: surrogate.score(shuffled), "shuffle=False"),
        (lambda: surrogate.predict(shuffled.inputs), "do not follow the learned dynamics"),
        (lambda: surrogate.predict(test.inputs[::-1]), "do not follow the learned dynamics"),
        (lambda: surrogate.predict(test.inputs[::2]), "do not follow the learned dynamics"),
        (lambda: surrogate.predict(test.inputs[0]), "one stream"),
        (lambda: surrogate.step(memory, states[:2]), "one state"),
        (lambda: surrogate.step(states[0], memory), "memory first"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_fit_rejects_histories_and_shuffled_data():
    with pytest.raises(ValueError, match="history=1"):
        fit(Streaming(), Dataset(np.zeros((100, 2, 3)), np.zeros(100)))
    with pytest.raises(ValueError, match="shuffle=False"):
        fit(Streaming(), *Dataset(np.zeros((100, 3)), np.zeros(100)).split(shuffle=True)[:2])
