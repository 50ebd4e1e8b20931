"""Self-checks that run inside the QR loop, each on a small fraction of its cycles."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.layout import select_tree
from lyapjax.core.typing import AnyArray, BoolScalar, IntScalar
from lyapjax.engine.qr.factorization import TangentValues
from lyapjax.steppers.base import AbstractStepper, AdvanceRequest, AdvanceResult

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

_CYCLES_PER_PERIOD_INCREMENT = 16
_MIN_CHECK_PERIOD, _MAX_CHECK_PERIOD = 23, 211
"""The range of the countdown between two half-step checks, in cycles."""
_MIN_UNSTABLE_GROWTH = 8.0
"""A growth, in e-folds, that a stable periodic orbit does not reach even over part of a period."""


class AbstractMonitor(Protocol):
    """A pytree of statistics that the QR loop updates in every cycle.

    The loop keeps a countdown for the monitor. It falls by one per cycle, and after the cycle in
    which it is −1 it restarts from `compute_period`. This is a protocol because the monitors are
    named tuples, which cannot have another base class.
    """

    def compute_period(self, cycle_count: IntScalar) -> IntScalar:
        """Return the value from which the countdown restarts after `cycle_count` cycles."""

    def adjust_request(self, request: AdvanceRequest, countdown: IntScalar) -> AdvanceRequest:
        """Return the request that the stepper is to execute in place of `request`."""

    def update(
        self,
        countdown: IntScalar,
        is_accepted: Bool[AnyArray, ""],
        result: AdvanceResult,
        growth: TangentValues,
    ) -> Self:
        """Return the monitor after a cycle in which the tangents grew by `growth` e-folds."""


class StepErrorMonitor(NamedTuple):
    """Measures the discretization error of a flow's exponents along the orbit itself.

    At countdown 0 the cycle runs at half the step size, and the loop discards it. At countdown −1
    the next cycle covers the same interval at the full step size. The difference in growth
    estimates the error of each exponent, for any solver.
    """

    half_step_elapsed: Float[AnyArray, ""]
    """The time units of the previous cycle, which at countdown −1 is the half-step cycle."""
    half_step_growth: TangentValues
    elapsed: Float[AnyArray, ""]
    """The total time units of the compared cycles."""
    discrepancy: Float[AnyArray, " k"]
    """The sum of |full-step growth − half-step growth| over the compared cycles."""

    @classmethod
    def init(cls, k: int, dtype: np.dtype) -> Self:
        return cls(dtype.type(0), np.zeros(k, dtype), dtype.type(0), np.zeros(k, dtype))

    def compute_period(self, cycle_count: IntScalar) -> IntScalar:
        # A long run needs to check a smaller fraction of its cycles.
        period = cycle_count // _CYCLES_PER_PERIOD_INCREMENT
        return jnp.clip(period, _MIN_CHECK_PERIOD, _MAX_CHECK_PERIOD)

    def adjust_request(self, request: AdvanceRequest, countdown: IntScalar) -> AdvanceRequest:
        max_time = jnp.where(
            countdown < 0, jnp.minimum(request.max_time, self.half_step_elapsed), request.max_time
        )
        max_steps = jnp.where(countdown <= 0, 2 * request.max_steps, request.max_steps)
        return request._replace(max_time=max_time, max_steps=max_steps, is_half_step=countdown == 0)

    def update(
        self,
        countdown: IntScalar,
        is_accepted: Bool[AnyArray, ""],
        result: AdvanceResult,
        growth: TangentValues,
    ) -> Self:
        elapsed = result.elapsed
        is_comparable = (
            (countdown == -1) & is_accepted & (elapsed == self.half_step_elapsed) & (elapsed > 0)
        )

        def add_difference(total: Array, full_step: Array, half_step: Array) -> Array:
            is_valid = is_comparable & jnp.isfinite(half_step)
            return total + jnp.where(is_valid, jnp.abs(full_step - half_step), 0)

        discrepancy = jax.tree.map(add_difference, self.discrepancy, growth, self.half_step_growth)
        return self._replace(
            half_step_elapsed=elapsed,
            half_step_growth=growth,
            elapsed=self.elapsed + jnp.where(is_comparable, elapsed, 0),
            discrepancy=discrepancy,
        )


class CycleMonitor(NamedTuple):
    """Detects, by Brent's algorithm, that rounding has put a map on an unstable periodic orbit.

    The stepper compares each iterate with `reference_state`. In exact arithmetic, a generic orbit
    never returns to a state after its perturbations have grown.
    """

    reference_state: Float[AnyArray, " n"]
    growth: Float[AnyArray, ""]
    """The growth of the leading tangent since `reference_state`, in e-folds."""
    has_spurious_cycle: BoolScalar

    @classmethod
    def init(cls, state: Float[AnyArray, " n"]) -> Self:
        return cls(state, state.dtype.type(0), np.False_)

    def compute_period(self, cycle_count: IntScalar) -> IntScalar:
        # The period grows geometrically, so that an orbit of any length is detected eventually.
        return cycle_count // 2

    def adjust_request(self, request: AdvanceRequest, countdown: IntScalar) -> AdvanceRequest:
        return request._replace(reference_state=self.reference_state)

    def update(
        self,
        countdown: IntScalar,
        is_accepted: Bool[AnyArray, ""],
        result: AdvanceResult,
        growth: TangentValues,
    ) -> Self:
        total_growth = self.growth + jnp.where(is_accepted, growth[0], 0)
        has_spurious_cycle = self.has_spurious_cycle | (
            is_accepted & result.has_met_reference & (total_growth > _MIN_UNSTABLE_GROWTH)
        )
        restarted = result.point.state, jnp.zeros_like(total_growth)
        continued = self.reference_state, total_growth
        reference_state, total_growth = select_tree(countdown < 0, restarted, continued)
        return type(self)(reference_state, total_growth, has_spurious_cycle)


def init_monitor(stepper: AbstractStepper, state: Float[AnyArray, " n"]) -> AbstractMonitor | None:
    """Return the monitor that applies to `stepper`, if any. Both monitors need tangents."""
    if not (stepper.layout.tangent_count and stepper.traits.is_monitored):
        return None
    if stepper.traits.is_discrete:
        return CycleMonitor.init(state)
    return StepErrorMonitor.init(stepper.layout.tangent_count, state.dtype)
