"""Step-size control: whether a step is accepted, and the size of the next attempt."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from lyapjax.compiler.layout import Vector, sum_elements
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import FloatScalar
from lyapjax.steppers.methods.base import StepResult
from lyapjax.steppers.norm import WeightedNorm
from lyapjax.steppers.step_limit import LAYER_STEP_FRACTION, StepLimit

type OvershootCheck = Callable[[StepLimit, Vector, Vector, Array], Bool[Array, ""]]
"""Whether a step of size h between two states has skipped a layer: `(limit, x0, x1, h) -> bool`."""

MAX_TOLERANCE = 3e-4
"""The largest automatic relative tolerance."""
TARGET_ERROR_RATIO = 0.3
"""The fraction of the allowed error for which a step is sized."""
MAX_ERROR_RATIO = 1e30
"""Error ratios are clipped to this, because an infinite one would make the step size NaN."""
STALLED_ERROR_RATIO = 1e31
"""Marks a step whose error no smaller step can reduce."""

_MIN_TOLERANCE_ULPS = 8
_MAX_TOLERANCE_STEP_COUNT = 10_000
"""Up to this many steps, the sampling error of an average hides the bias from `MAX_TOLERANCE`."""
_FAILED_ERROR_RATIO = 1e4
"""Assigned to a step that has failed or produced NaN, so that it is retried at a smaller size."""
_OVERSHOOT_ERROR_RATIO = 4.0
"""Assigned to a step that has skipped a layer."""
_MIN_STEP_FACTOR, _MAX_STEP_FACTOR = 0.01, 6.0
"""The bounds on the ratio of two consecutive step sizes."""
_STATE_TOLERANCE_DIVISOR = 30
"""The tolerance of the tangents over that of the state."""
_UNIT_STEP_RTOL, _TANGENT_ERROR_FACTOR, _ROUNDING_ULPS = 1e-5, 30, 64
"""The coefficients of the allowed error in `_compute_unit_step_error_ratio`."""


def get_min_tolerance(dtype: DTypeLike) -> np.floating:
    """Return the relative tolerance below which an error estimate is mostly rounding error."""
    return _MIN_TOLERANCE_ULPS * np.finfo(np.dtype(dtype)).eps


def compute_max_tolerance(step_count: FloatScalar) -> FloatScalar:
    """Return the largest automatic tolerance after `step_count` steps.

    Step errors displace the attractor, which no monitor measures. The tolerance therefore falls
    like the sampling error, as 1 / sqrt(step_count).
    """
    xp = get_namespace(step_count)
    fraction = _MAX_TOLERANCE_STEP_COUNT / (step_count + _MAX_TOLERANCE_STEP_COUNT)
    return MAX_TOLERANCE * xp.sqrt(fraction)


class AbstractStepSizeController(abc.ABC):
    """Chooses the step sizes within one call of `AbstractStepper.advance`.

    A controller has no state, because the loops that use it carry only the proposed size. Their
    protocol for an attempt of size `h` is:

        ratio = controller.compute_error_ratio(state, result, h, limit)
        inflated = controller.inflate_error_ratio(ratio, attempt_count)
        proposed_size = controller.adapt_step_size(h, proposed_size, ratio, inflated)
        is_accepted = ratio <= 1
    """

    @abc.abstractmethod
    def compute_error_ratio(
        self, state: Vector, result: StepResult, h: Float[Array, ""], limit: StepLimit | None
    ) -> Float[Array, ""]:
        """Return the estimated error of the step from `state`, divided by the allowed error."""

    @abc.abstractmethod
    def inflate_error_ratio(
        self, error_ratio: Float[Array, ""], attempt_count: Int[Array, ""]
    ) -> Float[Array, ""]:
        """Return a pessimistic `error_ratio`, `attempt_count` attempts after a factorization."""

    @abc.abstractmethod
    def adapt_step_size(
        self,
        h: Float[Array, ""],
        proposed_size: Float[Array, ""],
        error_ratio: Float[Array, ""],
        inflated_ratio: Float[Array, ""],
    ) -> Float[Array, ""]:
        """Return the size to propose after an attempt of size `h` <= `proposed_size`.

        A size of zero makes the engine report that the solver has failed.
        """

    @abc.abstractmethod
    def can_keep_step_size(
        self, error_ratio: Float[Array, ""], inflated_ratio: Float[Array, ""]
    ) -> Bool[Array, ""]:
        """Return whether the step is accepted and `adapt_step_size` may be skipped."""


@dataclasses.dataclass(frozen=True, eq=False)
class IntegralController(AbstractStepSizeController):
    """An I-controller of the relative errors of the state x and of each tangent v.

    With e the error estimates of a step from x0 to x1, the error ratio is

        r = max(‖e_x‖ / (state_rtol * (‖x0‖ + ‖x1‖) / 2 + atol * ‖1‖),  ‖e_v‖ / (rtol * ‖v‖))

    and the next step size is

        h * clip((TARGET_ERROR_RATIO / r) ** (1 / p), 0.01, 6)

    where p is the power of two that is nearest to `error_order`. Diffrax's `PIDController` is not
    used because it needs an absolute tolerance, which makes the result depend on the units, and
    because it calls `pow` at every step, which does not vectorize.
    """

    norm: WeightedNorm
    rtol: Float[Array, ""]
    atol: FloatScalar
    error_order: float
    min_resolved_step: FloatScalar
    """A shorter step is close to the rounding error of the time."""
    safety_margin: FloatScalar
    """The relative increase of the inflated error ratio per attempt."""
    mean_step_size: FloatScalar
    has_overshot: OvershootCheck | None = None
    controls_unit_step: bool = False
    """Whether to bound the error per unit step too, which detects jumps that no feature locates."""

    def compute_error_ratio(
        self, state: Vector, result: StepResult, h: Float[Array, ""], limit: StepLimit | None
    ) -> Float[Array, ""]:
        # No step can meet a tolerance below the rounding error of the field.
        rtol = self.rtol if limit is None else jnp.maximum(self.rtol, limit.noise)
        ratio = self._compute_local_error_ratio(state, result, rtol, h <= self.min_resolved_step)
        is_invalid = result.has_failed | jnp.isnan(ratio)
        ratio = jnp.where(is_invalid, _FAILED_ERROR_RATIO, jax.lax.stop_gradient(ratio))
        ratio = jnp.minimum(ratio, MAX_ERROR_RATIO)
        if limit and self.has_overshot:
            end_state, _ = result.y
            has_overshot = self.has_overshot(limit, state, end_state, h)
            ratio = jnp.maximum(ratio, jnp.where(has_overshot, _OVERSHOOT_ERROR_RATIO, 0))
        if self.controls_unit_step:
            unit_step_ratio = self._compute_unit_step_error_ratio(state, result, h, limit)
            is_larger = unit_step_ratio > ratio
            ratio = jnp.where(is_larger, jax.lax.stop_gradient(unit_step_ratio), ratio)
        return jax.lax.optimization_barrier(ratio)

    def inflate_error_ratio(
        self, error_ratio: Float[Array, ""], attempt_count: Int[Array, ""]
    ) -> Float[Array, ""]:
        """Return error_ratio * (1 + safety_margin * attempt_count).

        After a QR factorization the tangents align with the fastest-growing direction, and the
        errors in the other directions disappear from their norms.
        """
        return error_ratio * (1 + self.safety_margin * attempt_count.astype(error_ratio.dtype))

    def adapt_step_size(
        self,
        h: Float[Array, ""],
        proposed_size: Float[Array, ""],
        error_ratio: Float[Array, ""],
        inflated_ratio: Float[Array, ""],
    ) -> Float[Array, ""]:
        # The inflated ratio can keep the step size from growing, but never reduces it.
        ratio = jnp.maximum(error_ratio, jnp.minimum(inflated_ratio, TARGET_ERROR_RATIO))
        # At an equilibrium the step size would otherwise grow until it overflows.
        max_size = jnp.finfo(error_ratio.dtype).max ** 0.4
        size = jnp.minimum(jax.lax.stop_gradient(h) * self._compute_step_factor(ratio), max_size)
        size = jnp.where(error_ratio > MAX_ERROR_RATIO, 0, size)
        # An accepted step that was clipped gives no reason to change the proposal.
        return jnp.where((error_ratio <= 1) & (h < proposed_size), proposed_size, size)

    def can_keep_step_size(
        self, error_ratio: Float[Array, ""], inflated_ratio: Float[Array, ""]
    ) -> Bool[Array, ""]:
        return (error_ratio <= 2 * TARGET_ERROR_RATIO) & (inflated_ratio >= TARGET_ERROR_RATIO / 2)

    def _compute_step_factor(self, error_ratio: Float[Array, ""]) -> Float[Array, ""]:
        # Repeated square roots replace `pow`. Control is stable for any exponent near 1 / order.
        sqrt_count = max(1, round(np.log2(self.error_order)))
        root = error_ratio
        for _ in range(sqrt_count):
            root = jnp.sqrt(root)
        target_root = TARGET_ERROR_RATIO ** (1 / 2**sqrt_count)
        return jnp.clip(target_root / root, _MIN_STEP_FACTOR, _MAX_STEP_FACTOR)

    def _compute_local_error_ratio(
        self,
        state: Vector,
        result: StepResult,
        rtol: Float[Array, ""],
        is_instantaneous: Bool[Array, ""],
    ) -> Float[Array, ""]:
        """Return the ratio r that the class docstring defines."""
        norm, layout = self.norm, self.norm.layout
        weights = layout.split(norm.weights)
        end_state, _ = result.y
        state_rtol = rtol
        if layout.tangent_count:
            # The engine measures the error of the tangents, but not how far that of the state
            # displaces the attractor. The tangents limit the step size, so this is nearly free.
            state_rtol = jnp.maximum(rtol / _STATE_TOLERANCE_DIVISOR, get_min_tolerance(rtol.dtype))
        start_norm = norm(state)
        allowed_error = (
            state_rtol * (start_norm + norm(end_state)) / 2
            + self.atol * sum_elements(jnp.abs, weights)
            + jnp.finfo(rtol.dtype).tiny
        )
        # A force that switches on moves a state of exactly zero with a large relative error.
        is_exempt = (start_norm == 0) & is_instantaneous
        ratio = jnp.where(is_exempt, 0, norm.compute_state_error(result) / allowed_error)
        if layout.tangent_count:
            ratio = jnp.maximum(ratio, norm.compute_tangent_error(result) * (1 / rtol))
        return ratio

    def _compute_unit_step_error_ratio(
        self, state: Vector, result: StepResult, h: Float[Array, ""], limit: StepLimit | None
    ) -> Float[Array, ""]:
        """Return the state's error relative to its displacement, divided by the allowed value.

        The flow direction is itself a tangent, so ‖e_x‖ / ‖x1 − x0‖ should be as small as the
        relative error of the tangents. Across a jump it does not decrease with `h`, so the step is
        rejected until the layer is resolved. If rounding prevents that, the result is
        `STALLED_ERROR_RATIO`.
        """
        finfo, norm = jnp.finfo(h.dtype), self.norm
        end_state, _ = result.y
        displacement = norm(jax.tree.map(jnp.subtract, end_state, state))
        ulp = finfo.eps * norm(state)
        step_fraction = jnp.minimum(h / self.mean_step_size, 1)
        # In a short step, the error of the tangents may come from the layer itself.
        tangent_error = step_fraction * norm.compute_tangent_error(result)
        rtol = _UNIT_STEP_RTOL + _TANGENT_ERROR_FACTOR * tangent_error
        allowed_error = rtol * displacement + _ROUNDING_ULPS * ulp * step_fraction + finfo.tiny
        ratio = jnp.minimum(norm.compute_state_error(result) / allowed_error, MAX_ERROR_RATIO)
        is_near_rounding = displacement < finfo.eps**-0.25 * ulp
        is_stalled = is_near_rounding & (step_fraction < LAYER_STEP_FRACTION)
        ratio = jnp.where(is_stalled & (ratio > 1), STALLED_ERROR_RATIO, ratio)
        if limit is None:
            return ratio
        return jnp.where(limit.crosses_time | limit.crosses_state, 0, ratio)
