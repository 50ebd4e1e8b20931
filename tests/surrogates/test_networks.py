"""Network architectures against reference implementations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.surrogates import CNN, LSTM, MLP


def evaluate_random_network(network, history):
    """Return random inputs, random weights and the network's predictions."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(7, history, 3)).astype(np.float32)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), x, 2))
    weights = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)
    return x, weights["params"], jax.jit(lambda: network.apply(weights, x, 2)[0])()


def apply_dense(x, layer):
    return x @ layer["kernel"] + layer["bias"]


@pytest.mark.parametrize("history", [1, 6, 12])
def test_lstm_matches_reference_equations(history):
    x, weights, predicted = evaluate_random_network(LSTM(layers=2, units=4), history)
    sequence = list(x.swapaxes(0, 1))
    for name in ("lstm0", "lstm1"):
        cell = output = np.zeros((7, 4))
        for time, layer_input in enumerate(sequence):
            gates = apply_dense(np.hstack([layer_input, output]), weights[name])
            input_gate, forget_gate, candidate, output_gate = np.split(gates, 4, axis=1)
            cell = cell / (1 + np.exp(-forget_gate - 1)) + np.tanh(candidate) / (
                1 + np.exp(-input_gate)
            )
            sequence[time] = output = np.tanh(cell) / (1 + np.exp(-output_gate))
    np.testing.assert_allclose(predicted, apply_dense(output, weights["output"]), atol=1e-5)


@pytest.mark.parametrize("history", [2, 3, 6])
def test_cnn_matches_flax_convolution_and_max_pooling(history):
    x, weights, predicted = evaluate_random_network(CNN(layers=1, units=5, filters=4), history)
    convolution_weights = weights["convolution"] | {
        "kernel": weights["convolution"]["kernel"].reshape(2, 3, 4)
    }
    features = nn.relu(nn.Conv(4, (2,), padding="VALID").apply({"params": convolution_weights}, x))
    if history > 2:
        features = nn.max_pool(features[:, ::-1], (2,), (2,))[:, ::-1]
    hidden = jnp.maximum(apply_dense(features.reshape(7, -1), weights["dense0"]), 0)
    np.testing.assert_allclose(predicted, apply_dense(hidden, weights["output"]), atol=1e-5)


def test_cnn_with_one_state_doubles_the_filters():
    _, weights, _ = evaluate_random_network(CNN(filters=4), 1)
    assert weights["convolution"]["kernel"].shape == (3, 8)


def test_custom_network_trains_but_cannot_be_saved(tmp_path):
    class SineNetwork(lj.surrogates.Network, kw_only=True):
        def hidden(self, states):
            return [jnp.sin(nn.Dense(16)(states[:, -1]))]

    x = np.random.default_rng(0).uniform(-3, 3, (600, 1))
    data = lj.surrogates.Dataset(x, np.sin(x))
    surrogate = lj.surrogates.fit(SineNetwork(learning_rate=0.03), data)
    assert surrogate.score(data) > 0.99
    with pytest.raises(TypeError, match="cannot be saved"):
        surrogate.save(tmp_path / "waves.npz")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"units": 0}, "`units` must be at least 1"),
        ({"layers": 2.5}, "plain integer"),
        ({"learning_rate": -1}, "positive"),
        ({"activation": "rel"}, "Did you mean relu"),
    ],
)
def test_invalid_hyperparameters_are_rejected(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MLP(**settings)
