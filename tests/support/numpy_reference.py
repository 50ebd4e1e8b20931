"""Reference implementations in NumPy: Benettin's algorithm and rollouts of tanh networks."""

import jax
import numpy as np


def compute_benettin_spectrum(jacobians, transient):
    """Return the exponents per step, in descending order, without the first `transient` steps."""
    Q = np.linalg.qr(np.random.default_rng(1).normal(size=jacobians[0].shape))[0]
    log_growth = []
    for jacobian in jacobians:
        Q, R = np.linalg.qr(jacobian @ Q)
        log_growth.append(np.log(np.abs(np.diag(R))))
    return np.sort(np.mean(log_growth[transient:], axis=0))[::-1]


def get_layers(network):
    """Return the (weights, bias) pair of each layer of a tanh network."""
    weights, bias = (jax.tree.leaves(network.params[name]) for name in ("weights", "bias"))
    return list(zip(weights, bias, strict=True))


def make_numpy_step(network, dtype=float):
    layers = jax.tree.map(lambda array: array.astype(dtype), get_layers(network))

    def step(x):
        x = x.astype(dtype)
        for weights, bias in layers:
            x = np.tanh(weights @ x + bias)
        return x

    return step


def iterate_map(step, x, step_count):
    """Return `x` and its first `step_count` iterates under `step`."""
    states = [x]
    for _ in range(step_count):
        states.append(step(states[-1]))
    return np.array(states)


def compute_numpy_rollout(network, step_count, dtype=float):
    return iterate_map(make_numpy_step(network, dtype), network.x0, step_count)
