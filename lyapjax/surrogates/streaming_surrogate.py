"""A fitted surrogate that processes a trajectory window by window, in constant memory."""

from __future__ import annotations

import itertools
from typing import ClassVar

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.formatting import format_value
from lyapjax.core.pytree import pytree
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, IntScalar
from lyapjax.surrogates.batching import call_compiled
from lyapjax.surrogates.datasets import Dataset
from lyapjax.surrogates.streaming.dynamics import compute_relative_error
from lyapjax.surrogates.streaming.predictor import StreamingPredictor
from lyapjax.surrogates.streaming.tangents import StreamState
from lyapjax.surrogates.surrogate import Surrogate
from lyapjax.surrogates.training import Examples

_CHECKED_WINDOW_COUNT = 256
"""The number of leading states of a direct call that are checked for being consecutive."""
_MAX_RELATIVE_ERROR, _MAX_VALIDATION_ERROR_RATIO = 0.45, 3
"""States are not consecutive if the relative error of the dynamics exceeds both the first constant
and the second times the error on the validation set."""
_RESTART_COUNT = 64
"""The number of new streams from which the errors during spin-up are estimated."""
_MAX_SPIN_UP_WINDOWS = 2048
_SPIN_UP_BIN_EDGE_COUNT = 24
"""Errors are pooled in bins of the window count, with this many geometrically spaced edges."""
_SPIN_UP_QUANTILE = 0.9
_ERROR_FLOOR = 1e-12
"""Keeps the ratio of two normalized errors finite if the predictions are exact."""
_CONVERGED_WIDENING = 1.25
"""The spin-up ends when the errors are within this factor of those of a converged stream."""


@pytree
class StreamingSurrogate(Surrogate):
    """A fitted `Streaming` model.

    `predict`, `predict_interval` and `score` treat their inputs as one stream of consecutive
    windows, oldest first. `start` and `step` process one window at a time.
    """

    _STORED_NAME: ClassVar[str] = "StreamingSurrogate"

    predictor: StreamingPredictor
    widening: Float[AnyArray, "windows k"]
    """The factor on the interval width, by the number of windows since the stream's start."""

    @property
    def spin_up(self) -> int:
        """The number of windows after which a new stream has its full accuracy."""
        return int(np.sum(np.max(self.widening, axis=1) > _CONVERGED_WIDENING))

    @support_shard_map
    def start(self, state: ArrayLike) -> StreamState:
        """Return the initial `memory` of a stream whose first `step` receives `state`, (n,)."""
        return call_compiled(
            StreamingPredictor.init, self.predictor, self._standardize_state(state)[0, 0]
        )

    @support_shard_map
    def step(
        self, memory: StreamState, state: ArrayLike
    ) -> tuple[StreamState, Float[AnyArray, " k"]]:
        """Return the next `memory`, and the exponents of the window that ends at `state`."""
        next_memory, states, outputs = self._step_standardized(memory, state)
        return next_memory, self._unstandardize_outputs(outputs, states, ())

    @support_shard_map
    def step_interval(
        self, memory: StreamState, state: ArrayLike, level: float = 0.9
    ) -> tuple[StreamState, tuple[Float[AnyArray, " k"], Float[AnyArray, " k"]]]:
        """Return the next `memory`, and the window's bounds as in `predict_interval`."""
        next_memory, states, center = self._step_standardized(memory, state)
        half_width = self._compute_half_width(states, level, memory.window_count)
        return next_memory, self._compute_bounds(center, half_width, states, ())

    def _step_standardized(
        self, memory: StreamState, state: ArrayLike
    ) -> tuple[StreamState, Float[AnyArray, "1 1 n"], Float[AnyArray, "1 k"]]:
        """Return the next `memory`, and the standardized input and prediction."""
        if not isinstance(memory, StreamState):
            raise TypeError(
                f"`memory` must come from `start` or `step`, but is {format_value(memory)}. "
                "Pass the memory first and the state second."
            )
        states = self._standardize_state(state)
        memory, outputs = call_compiled(
            StreamingPredictor.step, self.predictor, memory, states[0, 0]
        )
        return memory, states, get_namespace(outputs).asarray(outputs)

    def _standardize_state(self, state: ArrayLike) -> Float[AnyArray, "1 1 n"]:
        n = self.input_shape[-1]
        if np.shape(state) not in ((n,), (1, n)):
            raise ValueError(f"`state` must be one state of shape ({n},), not {np.shape(state)}.")
        inputs = get_namespace(state).asarray(state).reshape(1, *self.input_shape)
        states, _ = super()._standardize_inputs(inputs)
        return states

    def _standardize_inputs(
        self, inputs: Dataset | ArrayLike
    ) -> tuple[Float[AnyArray, "m 1 n"], tuple[int, ...]]:
        if isinstance(inputs, Dataset):
            check_stream(inputs)
        states, batch_shape = super()._standardize_inputs(inputs)
        if len(batch_shape) != 1 or not len(states):
            raise ValueError(
                f"`inputs` must be one stream of shape (m, *{self.input_shape}), oldest state "
                f"first, not {(*batch_shape, *self.input_shape)}. Use `step` for single states, "
                "and `vmap` for several streams."
            )
        return states, batch_shape

    def _predict_standardized(self, states: Float[AnyArray, "m 1 n"]) -> Float[AnyArray, "m k"]:
        if not is_traced((self.predictor, states)) and len(states) > 2:
            self._check_consecutive(states[:_CHECKED_WINDOW_COUNT])
        return self.predictor(states)

    def _check_consecutive(self, states: Float[AnyArray, "m 1 n"]) -> None:
        error = compute_relative_error(self.predictor.propagator.dynamics, states)
        validation_error = float(self.predictor.validation_error)
        max_error = max(_MAX_RELATIVE_ERROR, _MAX_VALIDATION_ERROR_RATIO * validation_error)
        if error > max_error:
            raise ValueError(
                "The states in `inputs` do not follow the learned dynamics: the relative error of "
                f"their increments is {error:.2g}, above the limit of {max_error:.2g}. Pass "
                "consecutive windows of the same system and interval, oldest first."
            )

    def _compute_half_width(
        self, states: Float[AnyArray, "m 1 n"], level: float, window_count: IntScalar = 0
    ) -> Float[AnyArray, "m k"]:
        xp = get_namespace(self, states, window_count)
        indices = xp.asarray(window_count) + xp.arange(len(states))
        indices = xp.minimum(indices, len(self.widening) - 1)
        return super()._compute_half_width(states, level) * xp.asarray(self.widening)[indices]


def check_stream(data: Dataset) -> None:
    if data.inputs.ndim == 3 and data.inputs.shape[1] > 1:
        raise ValueError(
            f"Streaming requires one state per window, not {data.inputs.shape[1]}. "
            "Generate the data set with history=1."
        )
    if not data.is_consecutive:
        raise ValueError("Streaming requires consecutive windows. Split with shuffle=False.")


def estimate_spin_up_widening(
    predictor: StreamingPredictor, valid: Examples, error_scales: Float[AnyArray, "m k"]
) -> Float[np.ndarray, "windows k"]:
    """Return the ratio of a new stream's errors to a converged stream's, by window count.

    New streams start at evenly spaced points of `valid`, and the converged stream runs through all
    of it. The result is nonincreasing, and its last row is 1.
    """
    states, targets = valid.inputs, valid.targets
    length = min(_MAX_SPIN_UP_WINDOWS, len(states) // 3)
    starts = np.linspace(length // 2, len(states) - length, _RESTART_COUNT).astype(int)
    indices = starts[:, None] + np.arange(length)
    restart_predictions = np.array([predictor(states[row]) for row in indices])
    restart_errors = np.abs(restart_predictions - targets[indices]) / error_scales[indices]
    converged_errors = (np.abs(predictor(states) - targets) / error_scales)[indices]

    def compute_ratio(start: int, stop: int) -> Float[np.ndarray, " k"]:
        restart, converged = (
            np.quantile(errors[:, start:stop], _SPIN_UP_QUANTILE, axis=(0, 1))
            for errors in (restart_errors, converged_errors)
        )
        return restart / (converged + _ERROR_FLOOR)

    edges = np.unique(np.geomspace(1, length + 1, _SPIN_UP_BIN_EDGE_COUNT).round().astype(int) - 1)
    ratios = list(itertools.starmap(compute_ratio, itertools.pairwise(edges)))
    envelope = np.maximum.accumulate([np.ones(targets.shape[1]), *ratios[::-1]])[::-1]
    return np.repeat(envelope, [*np.diff(edges), 1], axis=0)
