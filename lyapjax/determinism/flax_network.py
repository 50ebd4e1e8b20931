"""Tanh networks as Flax dense layers, which replace the Keras layers of Andrecut's experiments."""

from __future__ import annotations

import functools
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from lyapjax.compiler.backend import get_backend
from lyapjax.determinism.layers import Layer


def apply_dense_layer(layer: Layer, x: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """Return tanh(x @ layer.weights + layer.bias). The weights have Flax's transposed layout."""
    params = {"kernel": layer.weights, "bias": layer.bias}
    module = nn.Dense(len(layer.bias), param_dtype=x.dtype)
    preactivation: Any = module.apply({"params": params}, x)
    return nn.tanh(preactivation)


@functools.partial(jax.jit, static_argnums=2)
def roll_out_networks(
    layers: list[Layer], initial_states: Float[Array, "networks n"], steps: int
) -> Float[Array, "networks steps+1 n"]:
    """Roll out `layers`, which have a leading network axis, in the dtype of `initial_states`."""

    def roll_out_network(network: tuple[list[Layer], Array]) -> Array:
        layers, x0 = jax.tree.map(lambda x: x.astype(initial_states.dtype), network)
        dense_layers = [Layer(layer.weights.T, layer.bias) for layer in layers]

        def step(x: Array, _: None) -> tuple[Array, Array]:
            return functools.reduce(
                lambda x, layer: apply_dense_layer(layer, x), dense_layers, x
            ), x

        return jax.lax.scan(step, x0, length=steps + 1)[1]

    if get_backend().prefers_small_blocks:  # One network's weights stay in the cache.
        return jax.lax.map(roll_out_network, (layers, initial_states))
    return jax.vmap(roll_out_network)((layers, initial_states))
