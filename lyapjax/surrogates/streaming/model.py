"""The hyperparameters and the training of a streaming surrogate."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from lyapjax.core.memory import require_memory
from lyapjax.engine.qr.factorization import make_generic_frame
from lyapjax.surrogates.networks import MLP
from lyapjax.surrogates.scaling import Scaler
from lyapjax.surrogates.streaming.dynamics import (
    DynamicsNetwork,
    compute_relative_error,
    train_dynamics,
)
from lyapjax.surrogates.streaming.predictor import StreamingPredictor
from lyapjax.surrogates.streaming.readout import Readout
from lyapjax.surrogates.streaming.tangents import StreamState, TangentHistory, TangentPropagator
from lyapjax.surrogates.training import Examples, ProgressCallback, scale_progress

_UNITS_PER_VARIABLE, _MIN_DEFAULT_UNITS, _MAX_DEFAULT_UNITS = 6, 128, 1024
_MAX_DISCARDED_WINDOWS = 2000
_MAX_EXEMPLAR_COUNT = 2048
_MAX_EXEMPLAR_ELEMENTS = 2**18
"""The total number of array elements in the exemplars' bases, which bounds the size of a file."""
_DYNAMICS_PROGRESS_FRACTION, _READOUT_PROGRESS_FRACTION = 0.8, 0.2
"""The fractions of the reported progress that the two stages of training cover."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Streaming:
    """The most accurate model. It requires complete states of consecutive windows (`history=1`).

    The hyperparameters are as in `Network`, and apply to the network that learns the dynamics.
    """

    units: int | None = None
    """Defaults to six per state variable, limited to the range from 128 to 1,024."""
    learning_rate: float = 0.004
    batch_size: int = 128
    epochs: int = 30
    seed: int = 0

    def __post_init__(self) -> None:
        _build_network(self, variable_count=1)  # Validates the hyperparameters.


def get_converged_windows(window_count: int) -> slice:
    """Return the windows of a stream in which the basis is independent of its initial value."""
    return slice(min(window_count // 5, _MAX_DISCARDED_WINDOWS), None)


def train_streaming_predictor(
    model: Streaming,
    max_vector_count: int,
    input_scaler: Scaler,
    train: Examples,
    valid: Examples,
    callback: ProgressCallback,
) -> StreamingPredictor:
    """Fit the dynamics, propagate a basis along the states, and fit the readout to its growth."""
    scales, is_varying = np.ravel(input_scaler.scale), np.ravel(input_scaler.std > 0)
    network = _build_network(model, len(scales))
    vector_count = int(np.clip(is_varying.sum(), 1, max_vector_count))
    require_memory(
        2 * (vector_count + 2) * max(train.inputs.size, valid.inputs.size),
        np.dtype(np.float32),
        "Streaming",
        "Use fewer examples or exponents",
    )

    dynamics_callback = scale_progress(callback, 0, _DYNAMICS_PROGRESS_FRACTION)
    dynamics = train_dynamics(network, train.inputs, valid.inputs, dynamics_callback)
    max_scale = scales.max(where=is_varying, initial=1e-300)  # Positive even if nothing varies.
    norm_weights = np.where(is_varying, scales / max_scale, 1).astype(np.float32)
    propagator = TangentPropagator(
        dynamics, *jax.device_put((norm_weights, is_varying.astype(np.float32)))
    )
    basis = make_generic_frame(0, vector_count, len(scales), np.dtype(np.float32)) / norm_weights
    converged_train, train_history = _record_converged_windows(propagator, basis, train)
    converged_valid, valid_history = _record_converged_windows(propagator, basis, valid)

    epochs = math.ceil(network.epochs / 2)
    readout = Readout.fit(
        MLP(layers=2, units=64, activation="silu", epochs=epochs, seed=network.seed),
        Examples(np.asarray(train_history.features), converged_train.targets),
        Examples(np.asarray(valid_history.features), converged_valid.targets),
        scale_progress(callback, _DYNAMICS_PROGRESS_FRACTION, _READOUT_PROGRESS_FRACTION),
    )

    indices = _sample_exemplar_indices(train_history, network.seed)
    predictor = StreamingPredictor(
        propagator=propagator,
        readout=readout,
        exemplars=converged_train.inputs[indices],
        exemplar_streams=StreamState(
            state=train_history.features[indices, vector_count:],
            basis=train_history.bases[indices],
            window_count=np.zeros(len(indices), np.int32),
        ),
        validation_error=np.array(compute_relative_error(dynamics, valid.inputs), np.float32),
    )
    return jax.device_put(predictor)


def _build_network(model: Streaming, variable_count: int) -> DynamicsNetwork:
    settings: dict[str, Any] = dataclasses.asdict(model)
    if model.units is None:
        units = _UNITS_PER_VARIABLE * variable_count
        settings["units"] = min(max(units, _MIN_DEFAULT_UNITS), _MAX_DEFAULT_UNITS)
    return DynamicsNetwork(**settings, activity=0.0, patience=model.epochs)


def _record_converged_windows(
    propagator: TangentPropagator, initial_basis: Float[np.ndarray, "vectors n"], examples: Examples
) -> tuple[Examples, TangentHistory]:
    """Return the examples after the basis has converged, with inputs (m, n), and their history."""
    stream = StreamState(examples.inputs[0, 0], initial_basis, np.zeros((), np.int32))
    later = Examples(examples.inputs[1:, 0], examples.targets[1:])
    history = propagator.compute_history(stream, later.inputs)
    windows = get_converged_windows(len(later.inputs))
    return jax.tree.map(lambda array: array[windows], (later, history))


def _sample_exemplar_indices(history: TangentHistory, seed: int) -> np.ndarray:
    count = min(_MAX_EXEMPLAR_COUNT, max(_MAX_EXEMPLAR_ELEMENTS // history.bases[0].size, 1))
    return np.random.default_rng(seed).permutation(len(history.bases))[:count]
