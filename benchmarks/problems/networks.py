"""Plain floating-point rollouts of x ↦ tanh(Wx + b), the baselines for `lj.determinism`."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

import lyapjax as lj

type Layers = list[tuple[np.ndarray, np.ndarray]]


def get_layers(network: lj.Map) -> Layers:
    weights, biases = (jax.tree.leaves(network.params[name]) for name in ("weights", "bias"))
    return list(zip(weights, biases, strict=True))


def roll_out_in_numpy(layers: Layers, x: np.ndarray, step_count: int) -> np.ndarray:
    states = np.empty((step_count + 1, len(x)), x.dtype)
    states[0] = x
    for t in range(step_count):
        for weights, bias in layers:
            x = np.tanh(weights @ x + bias)
        states[t + 1] = x
    return states


@functools.partial(jax.jit, static_argnums=2)
def roll_out_in_jax(layers: Layers, x0: jax.Array, step_count: int) -> jax.Array:
    def step(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        for weights, bias in layers:
            x = jnp.tanh(weights @ x + bias)
        return x, x

    _, states = jax.lax.scan(step, x0, length=step_count)
    return states
