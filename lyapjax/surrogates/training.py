"""The training loop of the networks: Adam with a cosine schedule and early stopping."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from lyapjax.compiler.backend import jit_with_wide_vectors
from lyapjax.core.memory import require_memory
from lyapjax.core.pytree import pytree, static
from lyapjax.core.status import ComputationError
from lyapjax.core.typing import AnyArray
from lyapjax.surrogates.networks import Network

type ProgressCallback = Callable[[float, float], None]
"""Receives the completed fraction and the best validation loss. It may raise to stop training."""

_ADAM = optax.scale_by_adam(b2=0.99)
_MIN_STEPS_PER_EPOCH = 32
"""The batch size is reduced to reach this count, so that a small data set gets enough updates."""
_MIN_REDUCED_BATCH_SIZE = 16
_WARM_UP_FRACTION = 0.03
_VALIDATION_BATCH_SIZE = 512
"""Small enough for the activations to stay in the CPU cache."""
_DIVERGED_LOSS = 100.0
"""A training loss that indicates divergence. Predicting the mean has a loss of 1."""
_NO_PROGRESS_RATIO = 0.9
"""Training has made no progress if the validation loss exceeds this fraction of its first value."""


class Examples(NamedTuple):
    """Standardized float32 data."""

    inputs: Float[np.ndarray, " m *input_shape"]
    targets: Float[np.ndarray, "m k"]


@pytree
class TrainedNetwork:
    network: Network = static()
    output_count: int = static()
    weights: PyTree[Array]

    def __call__(self, states: Float[Array, "m history n"]) -> Float[Array, "m k"]:
        outputs, _ = self.predict_with_activations(states)
        return outputs

    def predict_with_activations(
        self, states: Float[Array, "m history n"]
    ) -> tuple[Float[Array, "m k"], list[Array]]:
        return _apply_network(self.network, self.weights, states, self.output_count)

    @property
    def size(self) -> int:
        return _count_elements(self.weights)


class _ValidationBatches(NamedTuple):
    inputs: Float[AnyArray, "batches batch history n"]
    targets: Float[AnyArray, "batches batch k"]
    loss_weights: Float[AnyArray, "batches batch"]
    """The weight of each example in the mean loss: 1 / m, or 0 for padding."""


class _OptimizerState(NamedTuple):
    flat_weights: Float[Array, " weights"]
    moments: optax.OptState


def train_network(
    network: Network, train: Examples, valid: Examples, callback: ProgressCallback
) -> TrainedNetwork:
    """Train `network`, and return the weights of the epoch with the least validation loss."""
    example_count, output_count = train.targets.shape
    reduced_batch_size = max(example_count // _MIN_STEPS_PER_EPOCH, _MIN_REDUCED_BATCH_SIZE)
    batch_size = min(network.batch_size, reduced_batch_size, example_count)
    step_count = example_count // batch_size
    rng = np.random.default_rng(network.seed)
    weights = _initialize_weights(network, train.inputs.shape[1:], output_count, batch_size, rng)
    moments = _initialize_moments(_count_elements(weights))
    run_epoch = _compile_epoch(network.architecture)
    device_data = jax.device_put((train, _make_validation_batches(valid)))
    activity = np.float32(network.activity)

    initial_loss = float(np.mean(valid.targets**2))  # An untrained network predicts zero.
    best_weights, best_loss, epochs_since_best = weights, initial_loss, 0
    max_train_loss = 0.0
    for epoch in range(network.epochs):
        indices = rng.permutation(example_count)[: step_count * batch_size].astype(np.int32)
        batch_indices = indices.reshape(step_count, batch_size)
        learning_rates = _compute_learning_rates(network, epoch, step_count)
        weights, moments, losses = run_epoch(
            weights, moments, *device_data, batch_indices, learning_rates, activity
        )
        train_loss, valid_loss = np.asarray(losses).tolist()
        max_train_loss = max(max_train_loss, train_loss)
        if not math.isfinite(train_loss + valid_loss):
            raise _make_divergence_error(network, f"the loss overflowed in epoch {epoch + 1}")
        epochs_since_best += 1
        if valid_loss < best_loss:
            best_weights, best_loss, epochs_since_best = weights, valid_loss, 0
        callback((epoch + 1) / network.epochs, best_loss)
        if epochs_since_best >= network.patience:
            break
    if max_train_loss > _DIVERGED_LOSS and best_loss > _NO_PROGRESS_RATIO * initial_loss:
        raise _make_divergence_error(
            network, f"the loss reached {max_train_loss:.0e} and the validation loss did not fall"
        )
    return TrainedNetwork(network.architecture, output_count, jax.device_put(best_weights))


def scale_progress(callback: ProgressCallback, start: float, width: float) -> ProgressCallback:
    """Return a callback for a stage that covers the fractions from `start` to `start + width`."""
    return lambda fraction, loss: callback(start + width * fraction, loss)


def count_activations_and_weights(
    network: Network, input_shape: tuple[int, ...], output_count: int
) -> tuple[int, int]:
    """Return the number of hidden activations for one input, and the number of weights."""
    activations, weights = _infer_shapes(network.architecture, input_shape, output_count)
    return _count_elements(activations), _count_elements(weights)


def _count_elements(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _make_divergence_error(network: Network, symptom: str) -> ComputationError:
    return ComputationError(
        f"Training diverged: {symptom}. Pass a `learning_rate` below {network.learning_rate:g}."
    )


def _compute_learning_rates(
    network: Network, epoch: int, step_count: int
) -> Float[np.ndarray, " steps"]:
    """Return the rate at the midpoint of each step: a linear warm-up, then cosine decay."""
    fraction = (epoch + np.arange(0.5, step_count) / step_count) / network.epochs
    factor = np.minimum(fraction / _WARM_UP_FRACTION, 0.5 + 0.5 * np.cos(np.pi * fraction))
    return (network.learning_rate * factor).astype(np.float32)


def _apply_network(
    network: Network,
    weights: PyTree[Array],
    states: Float[AnyArray, "m history n"],
    output_count: int,
) -> tuple[Float[Array, "m k"], list[Array]]:
    # At the default precision, a matrix product on an accelerator has three significant digits.
    with jax.default_matmul_precision("highest"):
        return network.apply({"params": weights}, states, output_count)  # type: ignore[return-value]


@functools.lru_cache(maxsize=64)
def _infer_shapes(
    network: Network, input_shape: tuple[int, ...], output_count: int
) -> tuple[list[jax.ShapeDtypeStruct], PyTree[jax.ShapeDtypeStruct]]:
    """Return the shapes of the hidden activations for one input, and those of the weights."""

    def initialize() -> tuple[list[Array], PyTree[Array]]:
        inputs = jnp.zeros((1, *input_shape), np.float32)
        (_, activations), variables = network.init_with_output(
            jax.random.key(0), inputs, output_count
        )
        return activations, variables["params"]

    return jax.eval_shape(initialize)


def _initialize_weights(
    network: Network,
    input_shape: tuple[int, ...],
    output_count: int,
    batch_size: int,
    rng: np.random.Generator,
) -> PyTree[np.ndarray]:
    """Sample the weights in NumPy. Compiling Flax's initializers takes longer than many epochs."""
    activations, weights = _infer_shapes(network.architecture, input_shape, output_count)
    activation_count = max(batch_size, _VALIDATION_BATCH_SIZE) * _count_elements(activations)
    require_memory(
        8 * (_count_elements(weights) + activation_count),  # With gradients, moments and copies.
        np.dtype(np.float32),
        "Training this network",
        "Reduce `units`, `layers` or `batch_size`",
    )

    def sample_leaf(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        std = network.first_spread(path[0].key, leaf.shape)
        return (std * rng.standard_normal(leaf.shape)).astype(np.float32)

    return jax.tree.map_with_path(sample_leaf, weights)


def _initialize_moments(weight_count: int) -> optax.OptState:
    """Return Adam's initial state in NumPy, which needs no compilation."""
    shapes = jax.eval_shape(_ADAM.init, jax.ShapeDtypeStruct((weight_count,), np.float32))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def _make_validation_batches(valid: Examples) -> _ValidationBatches:
    count = len(valid.inputs)
    indices = np.arange(count + -count % _VALIDATION_BATCH_SIZE).reshape(-1, _VALIDATION_BATCH_SIZE)
    return _ValidationBatches(
        inputs=valid.inputs[indices % count],
        targets=valid.targets[indices % count],
        loss_weights=((indices < count) / count).astype(np.float32),
    )


@functools.lru_cache(maxsize=16)  # Bounded, because tuning compiles many architectures.
def _compile_epoch(network: Network) -> Callable[..., tuple[PyTree[Array], optax.OptState, Array]]:
    def run_epoch(
        weights: PyTree[Array],
        moments: optax.OptState,
        train: Examples,
        valid: _ValidationBatches,
        batch_indices: Int[Array, "steps batch"],
        learning_rates: Float[Array, " steps"],
        activity: Float[Array, ""],
    ) -> tuple[PyTree[Array], optax.OptState, Float[Array, " 2"]]:
        """Return the new weights and moments, and the training and validation losses."""
        output_count = train.targets.shape[-1]
        # On flat weights, Adam's update is one loop and not one for each array.
        flat_weights, unravel = ravel_pytree(weights)

        def compute_objective(flat_weights: Array, indices: Array) -> tuple[Array, Array]:
            predicted, activations = _apply_network(
                network, unravel(flat_weights), train.inputs[indices], output_count
            )
            loss = jnp.mean((predicted - train.targets[indices]) ** 2)
            penalty = activity * sum(jnp.sum(x**2) for x in activations) / len(indices)
            return loss + penalty, loss

        def step(
            state: _OptimizerState, batch: tuple[Array, Array]
        ) -> tuple[_OptimizerState, Array]:
            indices, learning_rate = batch
            gradient, loss = jax.grad(compute_objective, has_aux=True)(state.flat_weights, indices)
            direction, moments = _ADAM.update(gradient, state.moments)
            return _OptimizerState(state.flat_weights - learning_rate * direction, moments), loss

        initial_state = _OptimizerState(flat_weights, moments)
        state, losses = jax.lax.scan(step, initial_state, (batch_indices, learning_rates))
        new_weights = unravel(state.flat_weights)

        def compute_validation_loss(batch: _ValidationBatches) -> Array:
            predicted, _ = _apply_network(network, new_weights, batch.inputs, output_count)
            errors = predicted - batch.targets
            return jnp.sum(batch.loss_weights[:, None] * errors**2) / output_count

        train_loss, valid_loss = losses.mean(), jax.lax.map(compute_validation_loss, valid).sum()
        return new_weights, state.moments, jnp.stack([train_loss, valid_loss])

    return jit_with_wide_vectors(run_epoch)
