"""Scalar summaries of the equations and of their Jacobian at given points."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.backend import get_backend
from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.core.typing import AnyArray
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, UInt32

MAX_DENSE_JACOBIAN_SIZE = 64
"""The largest number of variables for which the whole Jacobian is computed."""
_MAX_VECTORIZED_ELEMENTS = 2**15
"""In Jacobian entries over all samples. Above it, a loop over the samples is faster on a CPU."""
_MAX_VECTORIZED_COST = 1e4
"""In operations per evaluation. Costlier equations are evaluated in a loop, to limit memory."""


class FieldSamples(NamedTuple):
    """The rows of the table that `sample_field` returns. Norms are weighted maximum norms."""

    speed: Float[AnyArray, "*samples"]
    """The norm of a flow's vector field or of a map's displacement, without the angles."""
    divergence: Float[AnyArray, "*samples"]
    """The trace of the Jacobian J."""
    jacobian_norm: Float[AnyArray, "*samples"]
    jacobian_projection: Float[AnyArray, "*samples"]
    """uᵀ J v for fixed pseudo-random vectors u and v, which changes with any entry of J."""
    feedback: Float[AnyArray, "*samples"]
    """The largest √|Jᵢⱼ Jⱼᵢ|."""


@jax.jit
def sample_field(
    stepper: AbstractStepper,
    times: Float[AnyArray, " samples"],
    states: Float[AnyArray, "samples n"],
    is_angle: Bool[AnyArray, " n"],
) -> Float[Array, "5 samples"]:
    """Return the fields of `FieldSamples` as the rows of one array, which takes one transfer.

    Above `MAX_DENSE_JACOBIAN_SIZE` variables, they are estimated from J z for random signs z.
    """
    stepper, times, states = jax.lax.stop_gradient((stepper, times, states))
    n = stepper.traits.variable_count
    weights = stepper.weights[:n]
    is_dense = n <= MAX_DENSE_JACOBIAN_SIZE
    counters = jnp.arange(1, n + 1, dtype=np.uint32)
    probe = 2 * hash_to_uniform(counters, states.dtype) - 1

    def summarize_point(
        t: Float[Array, ""], x: Float[Array, " n"], index: UInt32[Array, ""]
    ) -> Float[Array, " 5"]:
        def evaluate_weighted(y: Float[Array, " n"]) -> Float[Array, " n"]:
            return stepper.equations.evaluate(t, y / weights) * weights

        value, apply_jacobian = jax.linearize(evaluate_weighted, x * weights)
        if is_dense:
            jacobian = jax.vmap(apply_jacobian)(jnp.eye(n, dtype=x.dtype))
            divergence = jnp.trace(jacobian)
            jacobian_norm = jnp.max(jnp.abs(jacobian))
            feedback = jnp.sqrt(jnp.max(jnp.abs(jacobian * jacobian.T)))
        else:
            signs = jnp.sign(hash_to_uniform(counters + index * np.uint32(n), x.dtype) - 0.5)
            product = apply_jacobian(signs)
            divergence = jnp.sum(signs * product)  # Hutchinson's estimator of the trace.
            feedback = jacobian_norm = jnp.max(jnp.abs(product))
        velocity = (value - x * weights if stepper.traits.is_discrete else value) * ~is_angle
        projection = jnp.sum(probe[::-1] * apply_jacobian(probe))
        speed = jnp.max(jnp.abs(velocity))
        return jnp.stack(FieldSamples(speed, divergence, jacobian_norm, projection, feedback))

    sample_count = len(times)
    element_count = sample_count * n * (n if is_dense else 1)
    is_vectorized = stepper.equations.cost < _MAX_VECTORIZED_COST and (
        element_count <= _MAX_VECTORIZED_ELEMENTS or not get_backend().prefers_small_blocks
    )
    return jax.lax.map(
        lambda point: summarize_point(*point),
        (times, states, jnp.arange(sample_count, dtype=np.uint32)),
        batch_size=sample_count if is_vectorized else None,
    ).T
