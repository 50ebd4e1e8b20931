"""Propagation of a tangent basis along observed states, with the learned Jacobian."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lyapjax.compiler.layout import ArrayLayout
from lyapjax.core.pytree import pytree
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.engine.qr.factorization import orthonormalize
from lyapjax.surrogates.batching import (
    call_compiled,
    concatenate_batches,
    get_batch_starts,
    get_padded_batch,
    remove_padding,
)
from lyapjax.surrogates.streaming.dynamics import advance_state
from lyapjax.surrogates.training import TrainedNetwork

_MAX_WINDOW_COUNT = 2**30
"""`StreamState.window_count` saturates here, so that it cannot overflow int32."""


class StreamState(NamedTuple):
    """The state that a stream carries from one window to the next."""

    state: Float[AnyArray, " n"]
    """The standardized state at the end of the last window."""
    basis: Float[AnyArray, "vectors n"]
    """One orthonormal tangent vector in each row."""
    window_count: Int[AnyArray, ""]
    """The number of windows since the start of the stream."""


class TangentHistory(NamedTuple):
    bases: Float[Array, "m vectors n"]
    """The basis at the start of each window."""
    features: Float[Array, "m vectors+n"]
    """The readout's input: the log growth of each vector, then the state at the window's start."""


@pytree
class TangentPropagator:
    dynamics: TrainedNetwork
    norm_weights: Float[Array, " n"]
    """The weights that make a standardized vector's norm proportional to its Euclidean norm."""
    variable_mask: Float[Array, " n"]
    """0 for a constant variable, which would appear as a neutral direction, and otherwise 1."""

    def propagate(
        self, stream: StreamState, states: Float[Array, "m n"]
    ) -> tuple[StreamState, TangentHistory]:
        """Advance `stream` through the windows that end at `states`, with one QR per window."""
        vector_count, n = stream.basis.shape
        layout = ArrayLayout(n, vector_count)
        start_states = jnp.concatenate([stream.state[None], states[:-1]])
        # For small n, one batch of full Jacobians is cheaper than a JVP in each iteration.
        uses_jacobians = n <= 2 * vector_count + 4
        xs = jax.vmap(jax.jacfwd(self._advance))(start_states) if uses_jacobians else start_states

        def step(basis: Array, jacobian_or_state: Array) -> tuple[Array, tuple[Array, Array]]:
            if uses_jacobians:
                tangents = jnp.sum(basis[:, None] * jacobian_or_state, axis=-1)
            else:
                _, tangents = layout.apply_jvp(self._advance, jacobian_or_state, basis)
            factors = orthonormalize(layout, tangents, self.norm_weights)
            return cast("Array", factors.tangents), (basis, cast("Array", factors.growth))

        basis, outputs = jax.lax.scan(step, cast("Array", stream.basis), xs)
        bases, log_growth = outputs
        increment = jnp.where(stream.window_count < _MAX_WINDOW_COUNT, len(states), 0)
        window_count = stream.window_count + increment
        return (
            StreamState(states[-1], basis, window_count),
            TangentHistory(bases, jnp.hstack([log_growth, start_states])),
        )

    def compute_history(
        self, stream: StreamState, states: Float[AnyArray, "m n"]
    ) -> TangentHistory:
        return self._scan_batches(TangentPropagator.propagate, stream, states)

    def compute_features(
        self, stream: StreamState, states: Float[AnyArray, "m n"]
    ) -> Float[Array, "m features"]:
        """Return `compute_history(stream, states).features`, without storing the bases."""
        return self._scan_batches(TangentPropagator._propagate_features, stream, states)

    def _scan_batches[Output](
        self,
        propagate: Callable[..., tuple[StreamState, Output]],
        stream: StreamState,
        states: Float[AnyArray, "m n"],
    ) -> Output:
        """Apply `propagate` to successive padded batches, so that few shapes are compiled."""
        if is_traced((self, stream, states)):
            _, output = propagate(self, stream, states)
            return output
        outputs = []
        for start in get_batch_starts(states):
            stream, output = call_compiled(propagate, self, stream, get_padded_batch(states, start))
            outputs.append(remove_padding(output, len(states) - start))
        return concatenate_batches(outputs)

    def _propagate_features(
        self, stream: StreamState, states: Float[Array, "m n"]
    ) -> tuple[StreamState, Float[Array, "m features"]]:
        stream, history = self.propagate(stream, states)
        return stream, history.features

    def _advance(self, state: Float[Array, " n"]) -> Float[Array, " n"]:
        return self.variable_mask * advance_state(self.dynamics, state)
