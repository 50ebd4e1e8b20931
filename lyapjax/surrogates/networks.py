"""The Flax networks: their layers and their training hyperparameters.

Inside a network the batch is the last axis. A CPU then vectorizes over the batch whatever the width
of a layer, which trains narrow networks twice as fast.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lyapjax.core.validation import check_choice, check_integer, check_positive, check_seed

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "silu": lambda x: x * (0.5 * jnp.tanh(0.5 * x) + 0.5),  # Faster than exp and a division.
    "tanh": nn.tanh,
}
_MAX_INTEGER_SETTINGS = {
    "layers": 100,
    "units": 100_000,
    "filters": 100_000,
    "batch_size": 10**9,
    "epochs": 10**9,
    "patience": 10**9,
}
_TRAINING_SETTINGS = ("learning_rate", "batch_size", "epochs", "patience", "activity", "seed")
_INITIAL_BIAS_STD = 0.3
_MAX_UNROLLED_LENGTH = 8
"""An LSTM is unrolled up to this sequence length, which is 25% faster than `lax.scan`."""


class Network(nn.Module, kw_only=True):
    """The base class of the networks. A subclass implements `hidden`. A linear layer follows."""

    learning_rate: float = 0.01
    """Adam's peak learning rate, with a short linear warm-up and cosine decay to zero."""
    batch_size: int = 256
    epochs: int = 60
    patience: int = 30
    """Training stops after this many epochs without an improvement of the validation loss."""
    activity: float = 1e-7
    """The activity regularization: the loss weight of the hidden layers' summed squared outputs."""
    seed: int = 0

    def __post_init__(self) -> None:
        validated: dict[str, float] = {
            name: check_integer(name, value, minimum=1, maximum=_MAX_INTEGER_SETTINGS[name])
            for name, value in self.settings.items()
            if name in _MAX_INTEGER_SETTINGS
        }
        validated["seed"] = check_seed(self.seed)
        validated["learning_rate"] = check_positive(
            "learning_rate", self.learning_rate, required=True
        )
        validated["activity"] = check_positive(
            "activity", self.activity, allow_zero=True, required=True
        )
        check_choice("activation", vars(self).get("activation", "relu"), ACTIVATIONS)
        vars(self).update(validated)
        super().__post_init__()

    def hidden(self, states: Float[Array, "m history n"]) -> list[Array]:
        """Return the output of each hidden layer. The last must have shape (m, units)."""
        raise NotImplementedError

    @nn.compact
    def __call__(
        self, states: Float[Array, "m history n"], outputs: int
    ) -> tuple[Float[Array, "m outputs"], list[Array]]:
        activations = self.hidden(states)
        return _Dense(outputs, name="output")(activations[-1].T).T, activations

    @nn.nowrap
    def first_spread(self, layer: str, shape: tuple[int, ...]) -> float | np.ndarray:
        """Return the standard deviation of the initial weights of that `shape` in `layer`."""
        if layer == "output":
            return 0.0  # An untrained network then predicts the mean.
        return math.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else _INITIAL_BIAS_STD

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor arguments of this network."""
        names = [field.name for field in dataclasses.fields(self)]
        return {name: vars(self)[name] for name in names if name not in ("parent", "name")}

    @property
    def architecture(self) -> Self:
        """This network with default training settings, which is the key for compiled code."""
        return self.clone(**{name: getattr(Network, name) for name in _TRAINING_SETTINGS})

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{type(self).__name__}({arguments})"


class MLP(Network, kw_only=True):
    """A multilayer perceptron: dense layers of equal width on the concatenated states."""

    layers: int = 3
    units: int = 96
    activation: str = "relu"

    def hidden(self, states: Float[Array, "m history n"]) -> list[Array]:
        activations = [states.reshape(len(states), -1).T]
        for layer in range(self.layers):
            dense = _Dense(self.units, name=f"dense{layer}")
            activations.append(ACTIVATIONS[self.activation](dense(activations[-1])))
        return [x.T for x in activations[1:]]


class CNN(MLP, kw_only=True):
    """A convolution of width 2 over time, max pooling if `history` exceeds 2, then dense layers.

    If `history` is 1, a dense layer of `2 * filters` units replaces the convolution, as in
    Ayers et al.
    """

    layers: int = 2
    filters: int = 32

    def hidden(self, states: Float[Array, "m history n"]) -> list[Array]:
        batch_size, history, _ = states.shape
        # A matrix product with adjacent pairs of states is much faster on a CPU than `lax.conv`.
        pairs = jnp.vstack([states.T[:, :-1], states.T[:, 1:]]) if history > 1 else states.T
        convolve = _Dense(self.filters * (1 if history > 1 else 2), name="convolution")
        features = ACTIVATIONS[self.activation](convolve(pairs.reshape(len(pairs), -1)))
        features = pooled = features.reshape(len(features), -1, batch_size)
        if history > 2:
            # If the number of pairs is odd, pooling drops the oldest and not the newest.
            start = features.shape[1] % 2
            pooled = jnp.maximum(features[:, start::2], features[:, start + 1 :: 2])
        return [features, *super().hidden(pooled.swapaxes(0, 1).reshape(-1, batch_size).T)]


class LSTM(Network, kw_only=True):
    """Stacked long short-term memory layers. The prediction uses the output at the newest state."""

    layers: int = 1
    units: int = 48

    def hidden(self, states: Float[Array, "m history n"]) -> list[Array]:
        sequence: Array | list[Array] = jnp.moveaxis(states, 0, -1)
        activations: list[Array] = []
        for layer in range(self.layers):
            sequence = _LSTMLayer(self.units, name=f"lstm{layer}")(sequence)
            activations += jax.tree.leaves(sequence) if layer < self.layers - 1 else [sequence[-1]]
        return [x.T for x in activations]


class _Dense(nn.Module):
    """A dense layer whose batch axis is last."""

    units: int

    @nn.compact
    def __call__(self, x: Float[Array, "features m"]) -> Float[Array, "units m"]:
        return _create_affine_weights(self, len(x), self.units).T @ _prepend_ones(x)


class _LSTMState(NamedTuple):
    cell: Float[Array, "units m"] | float
    output: Float[Array, "units m"] | None
    """None before the first step, which then skips the product with the recurrent weights."""


class _LSTMLayer(nn.Module):
    """One LSTM layer, applied to a sequence of arrays of shape (features, m)."""

    units: int

    @nn.compact
    def __call__(self, sequence: Array | list[Array]) -> Array | list[Array]:
        weights = _create_affine_weights(self, len(sequence[0]) + self.units, 4 * self.units)
        # sigmoid(x) = (1 + tanh(x / 2)) / 2, so one product and one tanh compute all four gates.
        # The forget gate has an additional bias of 1, so that it is mostly open at first.
        gate_constants = np.array([[0, 1, 0, 0], [0.5, 0.5, 1, 0.5]], np.float32)
        extra_bias, gate_scale = np.repeat(gate_constants, self.units, 1)
        weights = (weights.at[0].add(extra_bias) * gate_scale).T

        def step(state: _LSTMState, x: Array) -> tuple[_LSTMState, Array]:
            stacked = _prepend_ones(x) if state.output is None else _prepend_ones(x, state.output)
            gates = jnp.tanh(weights[:, : len(stacked)] @ stacked)
            input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4)
            cell = (0.5 * forget_gate + 0.5) * state.cell + (0.5 * input_gate + 0.5) * candidate
            output = (0.5 * output_gate + 0.5) * jnp.tanh(cell)
            return _LSTMState(cell, output), output

        state, first_output = step(_LSTMState(0.0, None), sequence[0])
        if isinstance(sequence, jax.Array) and len(sequence) > _MAX_UNROLLED_LENGTH:
            _, later_outputs = jax.lax.scan(step, state, sequence[1:])
            return jnp.concatenate([first_output[None], later_outputs])
        outputs = [first_output]
        for x in sequence[1:]:
            state, output = step(state, x)
            outputs.append(output)
        return outputs


def _create_affine_weights(
    layer: nn.Module, feature_count: int, unit_count: int
) -> Float[Array, "1+features units"]:
    """Return the bias stacked on the kernel, so that one product applies or differentiates both."""
    kernel = layer.param("kernel", nn.initializers.lecun_normal(), (feature_count, unit_count))
    return jnp.vstack([layer.param("bias", nn.initializers.zeros, (unit_count,)), kernel])


def _prepend_ones(*blocks: Float[Array, "_ m"]) -> Float[Array, "_ m"]:
    """Stack `blocks` below a row of ones, which multiplies the bias."""
    return jnp.vstack([jnp.ones_like(blocks[0][:1]), *blocks])
