"""Crossing a layer that is too thin for floating point to resolve, as a discontinuity."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from lyapjax.compiler.layout import AbstractLayout, Vector, sum_elements
from lyapjax.steppers.methods.base import VectorField
from lyapjax.steppers.step_limit import FeatureFunction, StepLimit

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, PyTree


class LayerCrossing(NamedTuple):
    y: PyTree[Array]
    """The pair (state, tangents) after the layer."""
    relative_jump: Float[Array, ""]
    """‖f⁺ − f⁻‖ / max(‖f⁻‖, ‖f⁺‖), for the field f⁻ before the layer and f⁺ after it."""
    is_sliding: Bool[Array, ""]
    """Whether f⁺ points back into the layer."""


def cross_layer(
    layout: AbstractLayout,
    field: VectorField,
    compute_features: FeatureFunction,
    compute_norm: Callable[[Vector], Float[Array, ""]],
    limit: StepLimit,
    t: Float[Array, ""],
    h: Float[Array, ""],
    y: PyTree[Array],
) -> LayerCrossing:
    """Take an Euler step of size `h`, and apply the saltation matrix to the tangents.

    For the crossed feature u, a tangent v becomes v + (f⁺ − f⁻) (∇u · v) / u'. That holds for any
    profile of the field inside the layer.
    """
    state, tangents = y
    start = layout.join(state)
    field_before = field(t, start)
    end = start + h * field_before
    field_after = field(t + h, end)
    jump = layout.split(field_after - field_before)

    def compute_time_shift(displacement: Vector) -> Float[Array, ""]:
        """Return (∇u · `displacement`) / u', the time by which a displaced state arrives sooner."""
        _, feature_changes = jax.jvp(
            lambda x: compute_features(t, x), (start,), (layout.join(displacement),)
        )
        total_shift = sum_elements(
            lambda change, inverse_rate: jnp.where(inverse_rate == 0, 0, change * inverse_rate),
            jax.tree.leaves(feature_changes),
            limit.inverse_rates,
        )
        return total_shift / jnp.maximum(limit.crossing_count, 1)

    def apply_saltation(tangent: Vector) -> Vector:
        time_shift = compute_time_shift(tangent)
        return jax.tree.map(lambda element, change: element + change * time_shift, tangent, jump)

    if layout.tangent_count:
        tangents = layout.map_tangents(apply_saltation, tangents)
    speed = jnp.maximum(
        compute_norm(layout.split(field_before)), compute_norm(layout.split(field_after))
    )
    return LayerCrossing(
        y=(layout.split(end), tangents),
        relative_jump=compute_norm(jump) / speed,
        is_sliding=compute_time_shift(jump) < -1,  # Then u' has changed sign.
    )
