"""Steppers that report a fault at a discontinuity, because their steps cannot end at one.

An orbit that never crosses it, such as a positive one under `where(x > 0, ...)`, is not affected.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.pytree import pytree
from lyapjax.equations.discontinuities.frozen_field import find_discontinuities
from lyapjax.equations.traced import TracedEquations
from lyapjax.steppers.base import AdvanceRequest, AdvanceResult, PhasePoint, StepFault
from lyapjax.steppers.delay import DelayStepper
from lyapjax.steppers.stochastic import StochasticStepper

type _Interval = tuple[Float[Array, ""], Float[Array, ""]]

_BISECTION_COUNT = 22
_MIN_JUMP_FRACTION = 0.01
"""A jump relative to the difference of its two branches at the segment's ends. A kink gives 0."""
_ROUNDING_ULPS = 64
"""A smaller jump is rounding error."""


@pytree
class CheckedDelayStepper(DelayStepper):
    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        result = super().advance(point, request, loops)
        # The history has a point at every half step, and the padding selects the current state.
        positions = 2 * jnp.pad(self.compute_delays(), (1, 0)) / self.compute_time_unit()
        indices = jnp.round(positions).astype(np.int32)
        start = point.state.reshape(self.point_count, -1)[indices].ravel()
        end = result.point.state.reshape(self.point_count, -1)[indices].ravel()
        times = request.time, request.time + self.time_unit * result.elapsed
        has_jump = _crosses_jump(self.equations.parts["delayed"], times, (start, end))
        return _report_jump(result, has_jump)

    @property
    def is_linear(self) -> bool:
        return False


@pytree
class CheckedStochasticStepper(StochasticStepper):
    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        result = super().advance(point, request, loops)
        times = request.time, request.time + self.time_unit * result.elapsed
        states = self.layout.join(point.state), self.layout.join(result.point.state)
        has_jump = _crosses_jump(self.equations, times, states)
        has_jump |= _crosses_jump(self.equations.parts["diffusion"], times, states)
        return _report_jump(result, has_jump)

    @property
    def is_linear(self) -> bool:
        return False


def _report_jump(result: AdvanceResult, has_jump: Bool[Array, ""]) -> AdvanceResult:
    fault = StepFault.NONE if result.fault is None else result.fault
    return result._replace(fault=jnp.where(has_jump, StepFault.DISCONTINUOUS, fault))


def _crosses_jump(
    equations: TracedEquations,
    times: _Interval,
    states: tuple[Float[Array, " n"], Float[Array, " n"]],
) -> Bool[Array, ""]:
    """Return whether `equations` jump at a switch on the line segment between two points."""
    discontinuities = find_discontinuities(equations.program)
    if discontinuities is None:
        return jnp.bool_(False)
    dtype = states[0].dtype
    is_released = jnp.ones(discontinuities.shape, bool)
    zero, one = jnp.zeros((), dtype), jnp.ones((), dtype)

    def interpolate(fraction: Float[Array, ""]) -> tuple[Float[Array, ""], Float[Array, " n"]]:
        t, x = (start + fraction * (end - start) for start, end in (times, states))
        return t, x

    def compute_modes(fraction: Float[Array, ""]) -> Float[Array, "*switches"]:
        t, x = interpolate(fraction)
        return discontinuities.update_modes(
            equations, t, x, is_released.astype(dtype), is_released, scalarize=False
        )

    def compute_field(fraction: Float[Array, ""], modes: Float[Array, "*switches"]) -> Array:
        t, x = interpolate(fraction)
        return discontinuities.compute_field(equations, t, x, modes, scalarize=False)

    initial_modes = compute_modes(zero)

    def has_switched(fraction: Float[Array, ""]) -> Bool[Array, ""]:
        is_changed = compute_modes(fraction) != initial_modes
        return jnp.any(is_changed & ~discontinuities.is_on_surface(initial_modes))

    def bisect(_: Int[Array, ""], bracket: _Interval) -> _Interval:
        lower, upper = bracket
        midpoint = (lower + upper) / 2
        is_past_switch = has_switched(midpoint)
        return jnp.where(is_past_switch, lower, midpoint), jnp.where(
            is_past_switch, midpoint, upper
        )

    def has_jump() -> Bool[Array, ""]:
        lower, upper = jax.lax.fori_loop(0, _BISECTION_COUNT, bisect, (zero, one))
        old_modes, new_modes = compute_modes(lower), compute_modes(upper)
        jump, *end_differences = (
            jnp.abs(compute_field(fraction, new_modes) - compute_field(fraction, old_modes))
            for fraction in (upper, zero, one)
        )
        rounding = _ROUNDING_ULPS * jnp.finfo(dtype).eps * jnp.abs(compute_field(upper, new_modes))
        return jnp.any(jump > _MIN_JUMP_FRACTION * jnp.nan_to_num(sum(end_differences)) + rounding)

    return jax.lax.cond(has_switched(one), has_jump, lambda: jnp.bool_(False))
