"""The search for the step that ends just past the first zero of any guard.

An axis `*guards` is absent if there is a single scalar guard.
"""

from __future__ import annotations

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from lyapjax.compiler.layout import find_max_element, reduce_elements, select_tree
from lyapjax.core.typing import AnyArray, FloatScalar

_NEWTON_ITERATION_COUNT = 3
_INTERPOLATION_RTOL = 2e-3
"""The fraction of its magnitude by which a guard may differ from a cubic within one step."""
_MAX_INTERIOR_FRACTION = 0.999
"""A maximum after this fraction of a step is at its end."""
_MAX_ROOT_OVERSHOOT = 100
"""In allowed overshoots. A guard that is further past zero after the search is discontinuous."""


def get_overshoot_fraction(dtype: np.dtype) -> float:
    """Return the fraction of a step by which it may pass a zero. The error is its cube."""
    return float(np.finfo(dtype).eps) ** (1 / 3)


def any_flag(flags: Bool[AnyArray, "*guards"]) -> Bool[Array, ""]:
    """Return `jnp.any(flags)`, with no reduction for a scalar, so that the code stays scalar."""
    return reduce_elements(jnp.logical_or, jnp.any, flags)


class Sample(NamedTuple):
    """A function of time, usually the guards along an orbit, and its derivative at one time."""

    value: Float[Array, "*guards"]
    rate: Float[Array, "*guards"]

    def orient(self, sides: Bool[Array, "*guards"]) -> Sample:
        """Return the sample with the signs that make each guard positive once it has crossed."""
        return Sample(*(jnp.where(sides, -x, x) for x in self))


class HermiteCubic(NamedTuple):
    """The interpolant p(s) of two samples, at the fraction s of a step of size `h`."""

    start: Sample
    end: Sample
    h: Float[Array, ""]

    def evaluate(self, s: Float[Array, "*guards"] | float) -> Sample:
        c1, c2, c3 = self._compute_coefficients()
        value = self.start.value + s * (c1 + s * (c2 + s * c3))
        return Sample(value, (c1 + s * (2 * c2 + 3 * s * c3)) / self.h)

    def find_maximum(self) -> Float[Array, "*guards"]:
        """Return the s at which p has a local maximum, or NaN if it has none."""
        c1, c2, c3 = self._compute_coefficients()
        return c1 / (jnp.sqrt(c2 * c2 - 3 * c1 * c3) - c2)

    def find_root(self) -> Float[Array, "*guards"]:
        """Return the time from the start to a zero of p, by Newton's method from the end."""
        s = 1 - self.end.value / (self.h * self.end.rate)
        for _ in range(_NEWTON_ITERATION_COUNT - 1):
            sample = self.evaluate(s)
            s = s - sample.value / (self.h * sample.rate)
        return s * self.h

    def compute_error_ratio(self, midpoint: Sample) -> Float[Array, ""]:
        """Return the largest error of p at the true `midpoint`, divided by the allowed error."""
        start, end, h = self.start, self.end, self.h
        predicted = self.evaluate(0.5)
        value_error = jnp.abs(midpoint.value - predicted.value)
        error = value_error + h / 4 * jnp.abs(midpoint.rate - predicted.rate)
        magnitude = jnp.abs(start.value) + jnp.abs(end.value)
        magnitude += h * (jnp.abs(start.rate) + jnp.abs(end.rate))
        return find_max_element(error / (_INTERPOLATION_RTOL * magnitude + jnp.finfo(h.dtype).tiny))

    def _compute_coefficients(self) -> tuple[Array, Array, Array]:
        """Return the coefficients of s, s² and s³."""
        start, end, h = self.start, self.end, self.h
        c2 = 3 * (end.value - start.value) - h * (2 * start.rate + end.rate)
        return h * start.rate, c2, 2 * (start.value - end.value) + h * (start.rate + end.rate)


class RootBracket(NamedTuple):
    """The state of the search, as sizes of a step from the current point."""

    trial_size: FloatScalar
    """The size to try next, or infinity if no search is in progress."""
    lower: FloatScalar
    """The largest size at which no guard has crossed."""
    upper: FloatScalar
    """The smallest size at which a guard has crossed, or infinity."""

    @classmethod
    def make_inactive(cls, dtype: np.dtype) -> Self:
        return cls(dtype.type(np.inf), dtype.type(0), dtype.type(np.inf))


class SearchResult(NamedTuple):
    is_accepted: Bool[Array, ""]
    triggered: Bool[Array, "*guards"]
    """The one guard, if any, whose event ends the step. Others follow in steps of size zero."""
    is_at_root: Bool[Array, ""]
    """False if that guard has jumped over zero."""
    flipped: Bool[Array, "*guards"]
    """The guards that have changed sides without an event."""
    bracket: RootBracket


def update_root_search(
    cubic: HermiteCubic,
    is_armed: Bool[Array, "*guards"],
    bracket: RootBracket,
    typical_step: Float[Array, ""],
    time_rounding_error: FloatScalar,
) -> SearchResult:
    """Accept a step if it passes no event or ends just past the first, and else narrow `bracket`.

    Args:
        cubic: The guards over the step, oriented so that a crossing makes them positive.
        is_armed: The guards whose crossings are events.
        bracket: The result of earlier attempts from the same point.
        typical_step: The size that the step would have without events.
        time_rounding_error: A zero that is this close to the end belongs to the next step.
    """
    start, end, h = cubic.start, cubic.end, cubic.h
    overshoot_fraction = get_overshoot_fraction(h.dtype)
    resolution = overshoot_fraction**2 * typical_step + 2 * time_rounding_error
    has_crossed = end.value > time_rounding_error * jnp.abs(end.rate)
    is_due = has_crossed & is_armed
    has_event = any_flag(is_due)
    is_trial = h == bracket.trial_size

    # For a grazing orbit, the time in which a guard's rate changes is shorter than a step.
    curvature = jnp.abs(end.rate - start.rate) / h
    time_scale = jnp.abs(end.rate) / (curvature + jnp.finfo(h.dtype).tiny)
    max_overshoot = overshoot_fraction * jnp.minimum(typical_step, time_scale) + 2 * resolution
    overshoot = jnp.where(end.rate > 0, end.value / end.rate, np.inf)
    lower = jnp.where(is_trial & ~has_event, h, jnp.where(is_trial, bracket.lower, 0))
    upper = jnp.where(
        has_event, h, jnp.where(is_trial & (h < bracket.upper), bracket.upper, np.inf)
    )
    is_converged = upper - lower <= 2 * resolution
    is_located = has_event & (is_converged | ~any_flag(is_due & (overshoot > max_overshoot)))

    # The next trial ends just past the earliest root in the bracket, or else bisects the bracket.
    is_overdue = is_due & (start.value >= 0) & (start.rate >= 0)
    root = jnp.where(is_overdue, resolution, cubic.find_root() + max_overshoot / 2)
    # A guard that rounding has left unchanged has no usable interpolant.
    root = jnp.where((end.value == start.value) & ~is_due, np.inf, root)
    first_root = _find_minimum(root, is_armed & (root > lower) & (root < upper))
    trial_size = jnp.where(
        is_converged, upper, jnp.where(first_root < upper, first_root, (lower + upper) / 2)
    )

    # A guard may also cross zero and return. A trial that ends at its maximum detects that.
    maximum_time = _find_interior_maximum(cubic, has_crossed, bracket)
    is_accepted = (is_located | (upper == np.inf)) & (maximum_time == np.inf)
    inactive = RootBracket.make_inactive(h.dtype)
    retry_bracket = select_tree(
        maximum_time < np.inf,
        inactive._replace(trial_size=maximum_time),
        RootBracket(trial_size, lower, upper),
    )

    triggered = is_due & is_accepted
    if jnp.ndim(is_due):
        triggered &= _select_earliest(is_due, overshoot)
    is_near_root = overshoot < _MAX_ROOT_OVERSHOOT * (
        overshoot_fraction * typical_step + resolution
    )
    is_at_root = any_flag(triggered & is_near_root)
    next_bracket = select_tree(is_accepted, inactive, retry_bracket)
    return SearchResult(is_accepted, triggered, is_at_root, has_crossed & ~is_armed, next_bracket)


def _find_interior_maximum(
    cubic: HermiteCubic, has_crossed: Bool[Array, "*guards"], bracket: RootBracket
) -> Float[Array, ""]:
    """Return the time of the first positive maximum of an uncrossed guard, or infinity."""
    start, end, s = cubic.start, cubic.end, cubic.find_maximum()
    is_interior = (
        ~has_crossed & (s > get_overshoot_fraction(s.dtype)) & (s < _MAX_INTERIOR_FRACTION)
    )
    has_maximum = is_interior & (cubic.evaluate(s).value > 0)
    # Where rounding cancels or reverses a short step, as in a narrowing bracket, the cubic has a
    # maximum that the guard lacks.
    has_turned = start.rate * end.rate <= 0
    has_maximum &= has_turned | ((end.value != start.value) & (bracket.upper == np.inf))
    return -find_max_element(jnp.where(has_maximum, -s * cubic.h, -np.inf))


def _find_minimum(
    values: Float[Array, "*guards"], mask: Bool[Array, "*guards"]
) -> Float[Array, ""]:
    """Return the smallest of the `values` under `mask`, or infinity."""
    return -find_max_element(jnp.where(mask, -values, -np.inf))


def _select_earliest(
    is_due: Bool[Array, " guards"], overshoot: Float[Array, " guards"]
) -> Bool[Array, " guards"]:
    """Return a mask of the due guard with the largest `overshoot`. The lowest index wins a tie."""
    indices = np.arange(len(is_due))
    is_earliest = overshoot == jnp.max(jnp.where(is_due, overshoot, 0))
    return indices == jnp.min(jnp.where(is_due & is_earliest, indices, len(is_due)))
