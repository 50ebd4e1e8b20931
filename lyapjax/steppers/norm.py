"""The norm in which the errors of a step are measured."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from lyapjax.compiler.layout import AbstractLayout, Vector, find_max_element, sum_elements
from lyapjax.core.typing import AnyArray
from lyapjax.steppers.methods.base import StepResult


@dataclasses.dataclass(frozen=True, eq=False)
class WeightedNorm:
    """The norm ‖x‖ = Σ weights[i] * |x[i]|. Unlike a sum of squares, it does not overflow."""

    layout: AbstractLayout
    weights: Float[AnyArray, " n"]

    def __call__(self, vector: Vector) -> Float[Array, ""]:
        weights = self.layout.split(self.weights)
        return sum_elements(lambda x, weight: jnp.abs(x) * weight, vector, weights)

    def compute_state_error(self, result: StepResult) -> Float[Array, ""]:
        """Return the absolute error of the state."""
        state_error, *_ = result.error
        return self(state_error)

    def compute_tangent_error(self, result: StepResult) -> Float[Array, ""]:
        """Return the largest relative error of any tangent, or zero if there are no tangents."""
        dtype = self.weights.dtype
        if not self.layout.tangent_count:
            return jnp.zeros((), dtype)

        def compute_relative_error(error: Vector, tangent: Vector) -> Float[Array, ""]:
            return self(error) / (self(tangent) + jnp.finfo(dtype).tiny)

        _, tangents = result.y
        _, errors, *_ = result.error
        return find_max_element(self.layout.map_tangents(compute_relative_error, errors, tangents))
