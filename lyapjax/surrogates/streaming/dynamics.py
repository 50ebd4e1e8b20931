"""A network that maps each state to the next, accurately enough that its Jacobian is usable."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lyapjax.core.typing import AnyArray
from lyapjax.surrogates.batching import apply_in_batches
from lyapjax.surrogates.networks import Network
from lyapjax.surrogates.training import (
    Examples,
    ProgressCallback,
    TrainedNetwork,
    scale_progress,
    train_network,
)


class _Stage(NamedTuple):
    """A Runge-Kutta stage that depends only on the preceding stage."""

    node: float
    weight: float


_RK4_STAGES = (_Stage(0, 1 / 6), _Stage(1 / 2, 1 / 3), _Stage(1 / 2, 1 / 3), _Stage(1, 1 / 6))
_EULER_STAGES = (_Stage(0, 1),)
_MAX_FLOW_INCREMENT = 0.25
"""Data with a larger RMS increment per window, in standard deviations, may come from a map."""
_GATE_SCALE_RANGE = (0.01, 2)
"""The factors on the initial weights of the most nearly linear and of the sharpest unit."""
_MIN_INCREMENT_NORM = 1e-6
"""A lower bound on the denominator of the relative error, in units of `increment_scale`."""
_REFINEMENT_COUNT = 3
_REFINEMENT_CHUNK_SIZE = 16_384
"""The number of examples whose features are in memory at once."""
_REFINEMENT_RIDGE = 1e-15
"""The regularization of the normal equations, relative to the trace of the Gram matrix."""


class DynamicsNetwork(Network, kw_only=True):
    """The increment of a standardized state over one window, divided by `increment_scale`.

    The vector field is one gated layer. A gate multiplies two functions of the state, which is the
    form of the nonlinear terms of most equations.
    """

    units: int = 128
    increment_scale: float = 1.0
    rk4_step_count: int = 1
    """The number of RK4 steps per window. If it is 0, the layer's output is the increment."""

    @nn.compact
    def __call__(
        self, states: Float[Array, "m 1 n"], outputs: int
    ) -> tuple[Float[Array, "m n"], list[Array]]:
        """Return the increment, and the features whose product with the output kernel it is."""
        gated_layer = nn.Dense(2 * self.units, name="gates")
        output_layer = nn.Dense(outputs, use_bias=False, name="output")

        def compute_features(state: Float[Array, "m n"]) -> Float[Array, "m features"]:
            value, gate = jnp.split(gated_layer(state), 2, axis=-1)
            return jnp.hstack([value * nn.silu(gate), state, jnp.ones_like(state[:, :1])])

        x0, scale = states[:, 0], self.increment_scale
        stages = _RK4_STAGES if self.rk4_step_count else _EULER_STAGES
        step_count = self.rk4_step_count or 1
        increment, weighted_features = jnp.zeros_like(x0), []
        for _ in range(step_count):
            state, slope = x0 + scale * increment, jnp.zeros_like(x0)
            for stage in stages:
                features = compute_features(state + scale * stage.node / step_count * slope)
                slope = output_layer(features)
                increment += stage.weight / step_count * slope
                weighted_features.append(stage.weight / step_count * features)
        return increment, [functools.reduce(jnp.add, weighted_features)]

    @nn.nowrap
    def first_spread(self, layer: str, shape: tuple[int, ...]) -> float | np.ndarray:
        """Vary the units from nearly linear to sharp, to fit both polynomials and oscillations."""
        std = super().first_spread(layer, shape)
        if layer == "gates" and len(shape) > 1:
            return std * np.tile(np.geomspace(*_GATE_SCALE_RANGE, self.units), 2)
        return std


def advance_state(dynamics: TrainedNetwork, state: Float[Array, " n"]) -> Float[Array, " n"]:
    """Return the standardized state one window later."""
    return state + _get_increment_scale(dynamics) * dynamics(state[None, None])[0]


def compute_relative_error(dynamics: TrainedNetwork, states: Float[AnyArray, "m 1 n"]) -> float:
    """Return the median error of the predicted increments, divided by their median norm."""
    increments = np.diff(states[:, 0], axis=0).astype(float) / _get_increment_scale(dynamics)
    predicted = apply_in_batches(TrainedNetwork.__call__, dynamics, states[:-1])
    error, norm = np.median(np.linalg.norm([predicted - increments, predicted], axis=-1), axis=1)
    return float(error / max(norm, _MIN_INCREMENT_NORM))


def train_dynamics(
    network: DynamicsNetwork,
    train_states: Float[np.ndarray, "train 1 n"],
    valid_states: Float[np.ndarray, "valid 1 n"],
    callback: ProgressCallback,
) -> TrainedNetwork:
    """Fit `network` to the increments between consecutive states.

    If the increments are large, both a flow of two RK4 steps and a map are fitted, and the one with
    the lower validation loss is returned.
    """
    rms_increment = float(np.sqrt(np.mean(np.diff(train_states, axis=0) ** 2)))
    # The scale is static, so it is rounded to a power of 2 to let similar data share a compilation.
    scale = 2.0 ** round(np.log2(rms_increment or 1))
    train, valid = (
        Examples(states[:-1], np.diff(states[:, 0], axis=0) / np.float32(scale))
        for states in (train_states, valid_states)
    )
    step_counts = (1,) if scale <= _MAX_FLOW_INCREMENT else (2, 0)
    candidates = []
    for index, step_count in enumerate(step_counts):
        variant = network.clone(increment_scale=scale, rk4_step_count=step_count)
        stage_callback = scale_progress(callback, index / len(step_counts), 1 / len(step_counts))
        dynamics = train_network(variant, train, valid, stage_callback)
        candidates.append(_refine_output_layer(dynamics, train, valid))
    return min(candidates, key=lambda candidate: _compute_loss(candidate, valid))


@np.errstate(invalid="ignore", over="ignore")  # An iteration can diverge if the window is long.
def _refine_output_layer(
    dynamics: TrainedNetwork, train: Examples, valid: Examples
) -> TrainedNetwork:
    """Solve for the output kernel by least squares, which is digits more accurate than Adam.

    The increment is linear in that kernel except through the states at which the stages are
    evaluated, so a few iterations converge. The iterate with the least validation loss is returned.
    """
    iterates = [dynamics]
    for _ in range(_REFINEMENT_COUNT):
        kernel = dynamics.weights["output"]["kernel"]
        gram, right_side = np.zeros((len(kernel), len(kernel))), np.zeros(kernel.shape)
        for start in range(0, len(train.inputs), _REFINEMENT_CHUNK_SIZE):
            chunk = slice(start, start + _REFINEMENT_CHUNK_SIZE)
            predicted, (features,) = apply_in_batches(
                TrainedNetwork.predict_with_activations, dynamics, train.inputs[chunk]
            )
            features = features.astype(float)
            gram += features.T @ features
            right_side += features.T @ (train.targets[chunk] - predicted)
        if not np.isfinite(np.sum(gram) + np.sum(right_side)):
            break
        ridge = _REFINEMENT_RIDGE * np.trace(gram) * np.eye(len(gram))
        correction = np.linalg.solve(gram + ridge, right_side).astype(np.float32)
        weights = dynamics.weights | {"output": {"kernel": kernel + correction}}
        dynamics = dataclasses.replace(dynamics, weights=weights)
        iterates.append(dynamics)
    return min(iterates, key=lambda iterate: _compute_loss(iterate, valid))


def _compute_loss(dynamics: TrainedNetwork, examples: Examples) -> float:
    """Return the mean squared error, or infinity if that is NaN."""
    predicted = apply_in_batches(TrainedNetwork.__call__, dynamics, examples.inputs).astype(float)
    return float(np.nan_to_num(np.mean((predicted - examples.targets) ** 2), nan=np.inf))


def _get_increment_scale(dynamics: TrainedNetwork) -> float:
    return dynamics.network.settings["increment_scale"]
