"""Training of one tanh layer with Adam and the defaults of Keras, as in Andrecut's paper."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from lyapjax.compiler.backend import jit_with_wide_vectors
from lyapjax.core.progress import Progress
from lyapjax.core.status import ComputationError
from lyapjax.core.typing import FloatScalar, IntScalar
from lyapjax.determinism.flax_network import apply_dense_layer
from lyapjax.determinism.layers import Layer

_KERAS_ADAM = optax.scale_by_adam(eps=1e-7)
_UPDATES_PER_CALL = 1000
_PADDING_INDEX = -1
"""Fills the last batch of an epoch. The loss ignores these rows."""


class _TrainingState(NamedTuple):
    layer: Layer
    optimizer_state: optax.OptState


def train_layer(
    inputs: Float[np.ndarray, "pairs n"],
    targets: Float[np.ndarray, "pairs n"],
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
    progress: Progress,
) -> Layer[np.ndarray]:
    """Minimize the mean squared error in float32, from Glorot weights, with shuffled epochs."""
    (pair_count, size), generator = inputs.shape, np.random.default_rng(seed)
    batch_size, glorot_limit = min(batch_size, pair_count), np.sqrt(3 / size)
    kernel = generator.uniform(-glorot_limit, glorot_limit, (size, size))
    layer = Layer(kernel.astype(np.float32), np.zeros(size, np.float32))
    shapes = jax.eval_shape(_KERAS_ADAM.init, layer)
    state = _TrainingState(layer, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
    data = jax.device_put((inputs.astype(np.float32), targets.astype(np.float32)))
    batch_count = -(-pair_count // batch_size)
    epochs_per_call = max(_UPDATES_PER_CALL // batch_count, 1)
    for epoch in range(0, epochs, epochs_per_call):
        indices = np.full((epochs_per_call, batch_count * batch_size), _PADDING_INDEX, np.int32)
        unshuffled = np.tile(np.arange(pair_count), (epochs_per_call, 1))
        indices[:, :pair_count] = generator.permuted(unshuffled, axis=1)
        update_count = min(epochs_per_call, epochs - epoch) * batch_count
        batches = indices.reshape(-1, batch_size)
        state = _run_updates(
            jax.block_until_ready(state), data, batches, update_count, learning_rate
        )
        progress.report("Adam", epoch / epochs)
    kernel, bias = (np.asarray(x, float) for x in state.layer)
    if not np.isfinite(kernel).all():
        raise ComputationError(f"Adam diverged. Reduce `learning_rate` from {learning_rate:g}.")
    return Layer(kernel.T.copy(), bias)


@jit_with_wide_vectors
def _run_updates(
    state: _TrainingState,
    data: tuple[Float[Array, "pairs n"], Float[Array, "pairs n"]],
    batches: Int[Array, "updates batch"],
    update_count: IntScalar,
    learning_rate: FloatScalar,
) -> _TrainingState:
    def compute_loss(layer: Layer, rows: Int[Array, " batch"]) -> Float[Array, ""]:
        inputs, targets = (x[rows] for x in data)
        return jnp.mean((apply_dense_layer(layer, inputs) - targets) ** 2, where=rows[:, None] >= 0)

    def apply_update(i: IntScalar, state: _TrainingState) -> _TrainingState:
        gradient = jax.grad(compute_loss)(state.layer, batches[i])
        direction, optimizer_state = _KERAS_ADAM.update(gradient, state.optimizer_state)
        layer = jax.tree.map(lambda x, d: x - learning_rate * d, state.layer, direction)
        return _TrainingState(layer, optimizer_state)

    return jax.lax.fori_loop(0, update_count, apply_update, state)
