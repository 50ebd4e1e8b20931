"""The predictor of a streaming surrogate, on standardized states."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.surrogates.batching import apply_in_batches, call_compiled
from lyapjax.surrogates.streaming.readout import Readout
from lyapjax.surrogates.streaming.tangents import StreamState, TangentPropagator


@pytree
class StreamingPredictor:
    propagator: TangentPropagator
    readout: Readout
    exemplars: Float[AnyArray, "exemplars n"]
    """A sample of the training states."""
    exemplar_streams: StreamState
    """The stream state that preceded each exemplar in training, stacked along a leading axis."""
    validation_error: FloatScalar
    """The result of `compute_relative_error` on the validation set."""

    def init(self, state: Float[Array, " n"]) -> StreamState:
        """Return the stream state of the nearest exemplar, whose basis is nearly converged."""
        nearest = jnp.argmin(jnp.sum((self.exemplars - state) ** 2, axis=1))
        return jax.tree.map(lambda leaf: leaf[nearest], self.exemplar_streams)

    def step(
        self, stream: StreamState, state: Float[Array, " n"]
    ) -> tuple[StreamState, Float[Array, "1 k"]]:
        stream, history = self.propagator.propagate(stream, state[None])
        return stream, self.readout(history.features)

    def __call__(self, states: Float[AnyArray, "m 1 n"]) -> Float[AnyArray, "m k"]:
        """Return the exponents of a new stream of consecutive `states`."""
        states = states[:, 0]
        stream = call_compiled(StreamingPredictor.init, self, states[0])
        features = self.propagator.compute_features(stream, states)
        return apply_in_batches(Readout.__call__, self.readout, features)

    @property
    def size(self) -> int:
        return self.propagator.dynamics.size + self.readout.size
