"""The training loop of the networks."""

import numpy as np
import pytest

import lyapjax as lj
from lyapjax.surrogates import MLP
from lyapjax.surrogates.training import Examples, train_network


def make_noisy_examples(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 1, 4)).astype(np.float32)
    return Examples(x, 0.5 * x[:, 0, :1] + rng.normal(size=(count, 1)).astype(np.float32))


def test_early_stopping_restores_the_best_weights():
    train, valid, losses = make_noisy_examples(64, 0), make_noisy_examples(300, 1), []
    network = MLP(layers=2, units=32, epochs=500, patience=25)
    trained = train_network(network, train, valid, lambda _, loss: losses.append(loss))
    assert len(losses) == np.argmin(losses) + 1 + 25
    assert np.mean((trained(valid.inputs) - valid.targets) ** 2) == pytest.approx(
        losses[-1], rel=1e-5
    )


def test_activity_regularization_shrinks_every_hidden_layer():
    train = make_noisy_examples(64, 0)

    def measure_activity(weight):
        network = MLP(layers=2, units=32, epochs=30, activity=weight)
        trained = train_network(network, train, train, lambda *_: None)
        _, hidden = trained.predict_with_activations(train.inputs)
        return np.array([np.mean(layer**2) for layer in hidden])

    assert np.all(measure_activity(0.1) < 0.3 * measure_activity(0))


@pytest.mark.parametrize("learning_rate", [1e3, 1e30])
def test_divergence_raises_computation_error(learning_rate):
    network = MLP(layers=2, units=32, epochs=5, learning_rate=learning_rate)
    with pytest.raises(lj.ComputationError, match=r"diverged.*learning_rate"):
        train_network(
            network, make_noisy_examples(64, 0), make_noisy_examples(300, 1), lambda *_: None
        )


def test_network_over_the_memory_limit_is_rejected():
    with pytest.raises(ValueError, match="GiB"):
        train_network(
            MLP(units=100_000),
            make_noisy_examples(64, 0),
            make_noisy_examples(64, 1),
            lambda *_: None,
        )
