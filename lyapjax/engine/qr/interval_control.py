"""Adaptive control of the QR interval, the number of steps between two factorizations.

A long interval saves factorizations. However, between two of them the tangents turn toward the
leading direction and grow or shrink exponentially, which costs digits of R and exponent range.
The *loss ratio* of a cycle is that cost divided by its budget, and the interval is adapted to keep
it near 1.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from lyapjax.compiler.layout import Vector, find_max_element, sum_elements
from lyapjax.core.typing import IntScalar
from lyapjax.engine.qr.factorization import QRFactors
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

MAX_QR_INTERVAL = 64
MAX_LOSS_RATIO = 1.6
"""The loss ratio above which a cycle is rejected, and repeated with half as many steps."""
_DECREASE_THRESHOLD = 1.3
"""The loss ratio above which the interval is decreased by about an eighth."""
_INCREASE_THRESHOLD = 0.65
"""The loss ratio below which the interval is increased by about a quarter."""

_CANCELLATION_BUDGET_FRACTION = 0.45
"""The fraction of the mantissa that orthogonalization may cancel, at a fixed step size."""
_ADAPTIVE_CANCELLATION_BUDGET = 4.5
"""The e-folds that it may cancel at an adaptive step size. This is stricter, because error control
does not resolve a direction that is far smaller than the others."""
_GROWTH_BUDGET_DIVISOR = 5
"""A cycle may grow or shrink a tangent by ln(largest float) divided by this, in e-folds."""


def compute_loss_ratio(
    stepper: AbstractStepper, state: Vector, factors: QRFactors
) -> Float[Array, ""]:
    """Return the loss ratio of a cycle, which is infinite if `state` or `factors` is not finite.

    It is the larger of maxᵢ ln(|vᵢ| / Rᵢᵢ) and maxᵢ |ln Rᵢᵢ|, each divided by its budget, where vᵢ
    is tangent i before the factorization.
    """
    ratio = sum_elements(lambda x: x - x, state)  # Zero, or NaN if the state is not finite.
    if stepper.layout.tangent_count:
        limits = jnp.finfo(ratio.dtype)
        if stepper.traits.is_adaptive:
            cancellation_budget = _ADAPTIVE_CANCELLATION_BUDGET
        else:
            cancellation_budget = -_CANCELLATION_BUDGET_FRACTION * math.log(limits.eps)
        log_squared_cancellation = jnp.log(find_max_element(factors.cancellation) + limits.tiny)
        cancellation_ratio = log_squared_cancellation * (0.5 / cancellation_budget)
        max_growth = find_max_element(jax.tree.map(jnp.abs, factors.growth))
        growth_ratio = max_growth * (_GROWTH_BUDGET_DIVISOR / math.log(limits.max))
        # Rank deficiency forces a rejection, until it has been isolated in a single step.
        penalty = 2 * MAX_LOSS_RATIO * find_max_element(factors.rank_deficient_count)
        ratio = ratio + jnp.maximum(cancellation_ratio, growth_ratio) + penalty
    return jax.lax.stop_gradient(jnp.where(jnp.isnan(ratio), jnp.inf, ratio))


def adapt_qr_interval(
    qr_interval: IntScalar, step_count: Int[Array, ""], loss_ratio: Float[Array, ""]
) -> Int[Array, ""]:
    """Return the next QR interval, given that `step_count` steps caused `loss_ratio`.

    The interval is unchanged while `loss_ratio` is between `_INCREASE_THRESHOLD` and
    `_DECREASE_THRESHOLD`, because a constant trip count helps CPU branch prediction. It does not
    increase after a cycle that was cut short by the end of its window.
    """
    increased = jnp.where(step_count < qr_interval, qr_interval, qr_interval + 1 + qr_interval // 4)
    decreased = jnp.where(
        loss_ratio > MAX_LOSS_RATIO, step_count // 2, step_count - 1 - step_count // 8
    )
    next_interval = jnp.where(
        loss_ratio > _DECREASE_THRESHOLD,
        decreased,
        jnp.where(loss_ratio < _INCREASE_THRESHOLD, increased, qr_interval),
    )
    return jnp.clip(next_interval, 1, MAX_QR_INTERVAL)
