"""Benettin's algorithm for Lyapunov exponents, as a compiled loop.

The orbit carries k orthonormal tangent vectors, the columns of Q. One *cycle* advances the state by
a few steps, whose Jacobian is M, and factorizes the advanced tangents:

    M Q = Q' R,    growthᵢ += ln Rᵢᵢ.

The i-th Lyapunov exponent is the limit of growthᵢ / time. M is never formed: the stepper advances
the tangents together with the state.

A *window* is an interval whose growth the caller wants reported. It consists of as many cycles as
floating-point precision requires, which `interval_control` decides during the run.

Under `jax.vmap`, each orbit is a *lane*. All lanes run the same cycles with the same QR interval,
and `LoopContext.any` and `LoopContext.max` reduce over them. For one orbit both are the identity.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar, IntScalar
from lyapjax.engine.qr.factorization import (
    FactorizeFunction,
    QRFactors,
    TangentValues,
    orthonormalize,
)
from lyapjax.engine.qr.failure_detection import detect_failure, update_tiny_state_flag
from lyapjax.engine.qr.interval_control import (
    MAX_LOSS_RATIO,
    MAX_QR_INTERVAL,
    adapt_qr_interval,
    compute_loss_ratio,
)
from lyapjax.engine.qr.state import UNLIMITED_STEPS, OrbitState, QRSchedule, WindowSums
from lyapjax.engine.qr.triangular_factor import TriangularFactor
from lyapjax.equations.periods import wrap_angles
from lyapjax.steppers.base import AbstractStepper, AdvanceRequest, AdvanceResult, PhasePoint
from lyapjax.steppers.tape import Tape, TapeEntry, TapeEvent

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

MAX_ADVANCE_STEPS = 2 * MAX_QR_INTERVAL
"""The most steps in one cycle. A half-step cycle of `StepErrorMonitor` takes twice the interval."""
_MAX_CYCLE_COUNT = 2**30
"""The value at which `QRSchedule.cycle_count` saturates, so that it cannot overflow int32."""


class WindowProgress(NamedTuple):
    """The result of `QRLoop.advance_window`."""

    orbit: OrbitState
    step_budget: IntScalar
    """The part of the budget that remains."""
    is_complete: Bool[Array, ""]
    """Whether every lane has reached the end of the window or has failed."""


class _WindowCarry(NamedTuple):
    orbit: OrbitState
    step_budget: IntScalar


class _WindowLimits(NamedTuple):
    """A window ends after `length` time units or `max_steps` steps, whichever comes first."""

    length: FloatScalar
    max_steps: IntScalar


class _Factorization(NamedTuple):
    factors: QRFactors
    loss_ratio: Float[Array, ""]
    triangular_factor: TriangularFactor | None


class _CycleUpdate(NamedTuple):
    """The fields of `OrbitState` that an accepted cycle changes."""

    compensation: WindowSums | None
    elapsed: Float[AnyArray, ""]
    growth: TangentValues
    has_tiny_state: BoolScalar | None
    point: PhasePoint
    rank_deficient_count: Float[AnyArray, " k"]
    triangular_factor: TriangularFactor | None


class _CycleResult(NamedTuple):
    orbit: OrbitState
    advance_result: AdvanceResult
    is_accepted: Bool[AnyArray, ""]
    cost: Int[Array, ""]
    """The charge against the step budget. It is positive even if the cycle took no step."""


@dataclasses.dataclass(frozen=True)
class QRLoop:
    """The loop over cycles, with the choices that are fixed at compile time."""

    factorize: FactorizeFunction = orthonormalize
    loops: LoopContext = dataclasses.field(default_factory=LoopContext)

    def run_cycle(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        limits: _WindowLimits,
        is_active: BoolScalar,
        tape: Tape | None = None,
    ) -> _CycleResult:
        """Run one cycle. A lane that is not `is_active` keeps its state, tangents and sums."""
        loops, schedule, monitor = self.loops, orbit.schedule, orbit.monitor

        # 1. Advance the state and the tangents by one QR interval, or to the end of the window.
        plan = request = self._plan_advance(stepper, orbit, limits, is_active, tape)
        if monitor is not None:
            request = monitor.adjust_request(plan, schedule.countdown)
        result = stepper.advance(orbit.point, request, loops)

        # 2. Factorize the tangents, and measure the precision that this loses.
        factorization = loops.evaluate_fused(
            lambda: self._factorize_tangents(stepper, orbit, plan, result, is_active)
        )
        max_loss_ratio = loops.max(factorization.loss_ratio)
        max_step_count = loops.max(result.step_count)

        # 3. Reject the cycle if it lost too much precision and can be repeated with fewer steps.
        # This also locates a divergence to a single step. A half-step cycle is always discarded.
        cycle_length = jnp.minimum(max_step_count, plan.max_steps)
        can_shorten = cycle_length > 1
        is_final = (
            is_active & ~request.is_half_step & ~((max_loss_ratio > MAX_LOSS_RATIO) & can_shorten)
        )
        failure = detect_failure(stepper, orbit, result, factorization.loss_ratio)
        failure = jnp.where(is_final, failure, orbit.failure)
        is_accepted = is_final & (failure == 0)
        if loops.uses_registers:  # Otherwise each selection below recomputes the condition.
            is_accepted = jax.lax.optimization_barrier(is_accepted)

        # 4. Add an accepted cycle to the sums of the window. A branch, unlike a mask, lets the CPU
        # start the next cycle speculatively, before the factorization has finished.
        update = jax.lax.cond(
            is_accepted,
            lambda: _accumulate_cycle(stepper, orbit, limits, plan, result, factorization),
            lambda: _CycleUpdate._make(getattr(orbit, name) for name in _CycleUpdate._fields),
        )

        # 5. Update the monitor, and choose the QR interval of the next cycle.
        if monitor is not None:
            growth = factorization.factors.growth
            monitor = monitor.update(schedule.countdown, is_accepted, result, growth)
        schedule = _update_schedule(orbit, cycle_length, max_loss_ratio, request.is_half_step)

        step_count = orbit.step_count + jnp.where(is_accepted, result.step_count, 0)
        orbit = orbit._replace(
            **update._asdict(),
            step_count=jnp.minimum(step_count, UNLIMITED_STEPS - MAX_QR_INTERVAL),
            monitor=monitor,
            failure=failure,
            schedule=schedule,
        )
        return _CycleResult(orbit, result, is_accepted, cost=max_step_count + 1)

    def advance_window(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        window_length: FloatScalar,
        max_steps: IntScalar,
        step_budget: IntScalar,
    ) -> WindowProgress:
        """Run cycles until the window has `window_length` time units or `max_steps` steps.

        The loop pauses earlier if it uses up `step_budget`, and another call then resumes it.
        """

        def get_limits(orbit: OrbitState) -> _WindowLimits:
            if not stepper.traits.is_sampled:
                return _WindowLimits(window_length, max_steps)
            # A sampled flow continues past `max_steps`, to the next integer time.
            integer_time = jnp.clip(jnp.ceil(orbit.elapsed), 1, None)
            length = jnp.where(
                orbit.step_count < max_steps,
                window_length,
                jnp.minimum(window_length, integer_time),
            )
            return _WindowLimits(length, UNLIMITED_STEPS)

        def is_running(orbit: OrbitState) -> Bool[AnyArray, ""]:
            limits = get_limits(orbit)
            is_inside = (orbit.elapsed < limits.length) & (orbit.step_count < limits.max_steps)
            return is_inside & (orbit.failure == 0)

        def should_continue(carry: _WindowCarry) -> BoolScalar:
            return self.loops.any(is_running(carry.orbit)) & (carry.step_budget > 0)

        def run_next_cycle(carry: _WindowCarry) -> _WindowCarry:
            is_active = is_running(carry.orbit) if self.loops.axis_name else np.True_
            cycle = self.run_cycle(stepper, carry.orbit, get_limits(carry.orbit), is_active)
            return _WindowCarry(cycle.orbit, carry.step_budget - cycle.cost)

        end = jax.lax.while_loop(should_continue, run_next_cycle, _WindowCarry(orbit, step_budget))
        return WindowProgress(end.orbit, end.step_budget, ~self.loops.any(is_running(end.orbit)))

    def record_cycle(
        self, stepper: AbstractStepper, orbit: OrbitState, window_length: FloatScalar, tape: Tape
    ) -> tuple[OrbitState, Tape, Bool[Array, ""]]:
        """Run one cycle and append its events to `tape`, unless every lane rejects the cycle.

        Return the orbit, the tape, and whether the cycle was the last of its window.
        """

        def is_running(orbit: OrbitState) -> Bool[AnyArray, ""]:
            return (orbit.elapsed < window_length) & (orbit.failure == 0)

        limits = _WindowLimits(window_length, UNLIMITED_STEPS)
        cycle = self.run_cycle(stepper, orbit, limits, is_running(orbit), tape)
        is_last = ~self.loops.any(is_running(cycle.orbit))

        point, tape_with_steps = cycle.advance_result.point, cycle.advance_result.tape
        assert tape_with_steps is not None
        extras = stepper.get_tape_extras(point)
        event = TapeEvent.QR + is_last  # That is LAST_QR at the end of the window.
        entry = TapeEntry(
            event, cycle.orbit.get_equation_time(stepper), 0, (point.state, point.tangents), extras
        )
        extended = tape_with_steps.write(entry)
        is_kept = self.loops.any(cycle.is_accepted) | is_last
        entry_count = jnp.where(is_kept, extended.entry_count, tape.entry_count)
        return cycle.orbit, Tape(extended.rows, entry_count), is_last

    def _plan_advance(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        limits: _WindowLimits,
        is_active: BoolScalar,
        tape: Tape | None,
    ) -> AdvanceRequest:
        """Return the request for one QR interval. An inactive lane gets a `max_time` of zero."""
        remaining_time = jnp.where(is_active, limits.length - orbit.elapsed, 0)
        remaining_steps = jnp.where(is_active, limits.max_steps - orbit.step_count, 0)
        max_steps = jnp.minimum(orbit.schedule.qr_interval, self.loops.max(remaining_steps))
        return AdvanceRequest(
            time=cast("Array", orbit.get_equation_time(stepper)),
            max_time=remaining_time,
            max_steps=max_steps,
            total_step_count=cast("Array", orbit.total_step_count),
            is_half_step=jnp.bool_(False),
            tape=tape,
            total_time=cast("Array", orbit.clock + orbit.elapsed * stepper.time_unit),
        )

    def _factorize_tangents(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        plan: AdvanceRequest,
        result: AdvanceResult,
        is_active: BoolScalar,
    ) -> _Factorization:
        traits, tangents = stepper.traits, result.point.tangents
        triangular_factor = orbit.triangular_factor
        if triangular_factor is not None:
            # Only the last cycle of a window may defer its factorization, and only if
            # `StepErrorMonitor` does not need its growth.
            is_due = (result.elapsed < plan.max_time) | (
                (orbit.schedule.countdown <= 0) & (not traits.is_discrete)
            )
            step_count = jnp.where(is_due, jnp.inf, result.step_count).astype(orbit.elapsed.dtype)
            factors, triangular_factor = triangular_factor.factorize(
                stepper, tangents, orbit.growth, step_count, orbit.schedule.qr_interval
            )
        elif stepper.layout.tangent_count:
            # Only a map or an event can scale a tangent by an arbitrary factor in one step.
            is_bounded = not (traits.is_discrete or traits.has_spikes)
            factors = self.factorize(
                stepper.layout, tangents, stepper.weights, is_bounded=is_bounded
            )
        else:  # Without tangents, all of these are empty.
            factors = QRFactors(tangents, orbit.growth, (), orbit.rank_deficient_count)

        loss_ratio = compute_loss_ratio(stepper, result.point.state, factors)
        loss_ratio = jnp.where(is_active, loss_ratio, 0)
        if result.growth is not None:  # The stepper has rescaled the tangents itself.
            factors = factors._replace(growth=cast("Array", factors.growth) + result.growth)
        # Only the loss ratio needs `cancellation`, so a fused kernel need not output it.
        return _Factorization(factors._replace(cancellation=()), loss_ratio, triangular_factor)


def _accumulate_cycle(
    stepper: AbstractStepper,
    orbit: OrbitState,
    limits: _WindowLimits,
    plan: AdvanceRequest,
    result: AdvanceResult,
    factorization: _Factorization,
) -> _CycleUpdate:
    factors = factorization.factors
    sums, compensation = add_compensated(
        WindowSums(orbit.elapsed, orbit.growth),
        WindowSums(result.elapsed, factors.growth),
        orbit.compensation,
    )
    state = result.point.state
    if stepper.periods is not None:
        state = jax.tree.map(wrap_angles, state, stepper.layout.split(stepper.periods))
    return _CycleUpdate(
        point=result.point._replace(state=state, tangents=factors.tangents),
        # A completed window has exactly its requested length, whatever the rounding of the sum.
        elapsed=jnp.where(result.elapsed >= plan.max_time, limits.length, sums.elapsed),
        growth=sums.growth,
        rank_deficient_count=jax.tree.map(
            jnp.add, orbit.rank_deficient_count, factors.rank_deficient_count
        ),
        compensation=compensation,
        triangular_factor=factorization.triangular_factor,
        has_tiny_state=update_tiny_state_flag(orbit, result.point.state),
    )


def _update_schedule(
    orbit: OrbitState,
    cycle_length: Int[Array, ""],
    loss_ratio: Float[Array, ""],
    is_half_step: BoolScalar,
) -> QRSchedule:
    """Return the schedule after a cycle of `cycle_length` steps that started from `orbit`."""
    schedule, countdown = orbit.schedule, orbit.schedule.countdown
    if orbit.monitor is not None:
        countdown = jnp.where(
            countdown < 0, orbit.monitor.compute_period(schedule.cycle_count), countdown - 1
        )
    if orbit.triangular_factor is not None and orbit.triangular_factor.deferral is not None:
        # Deferred steps of earlier windows add to the loss, but a rejection cannot repeat them.
        deferred_steps = orbit.triangular_factor.deferral.step_count
        cycle_length += jnp.where(loss_ratio > MAX_LOSS_RATIO, 0, deferred_steps).astype(jnp.int32)
    qr_interval = adapt_qr_interval(schedule.qr_interval, cycle_length, loss_ratio)
    return QRSchedule(
        qr_interval=jnp.where(is_half_step, schedule.qr_interval, qr_interval),
        cycle_count=jnp.minimum(schedule.cycle_count + 1, _MAX_CYCLE_COUNT),
        countdown=countdown,
    )


def add_compensated[Tree](
    sums: Tree, terms: Tree, compensation: Tree | None
) -> tuple[Tree, Tree | None]:
    """Return `sums + terms` and its rounding error, by Kahan summation on each leaf.

    `compensation` is the rounding error of `sums`. If it is None, the addition is a plain one.
    """
    if compensation is None:
        return jax.tree.map(jnp.add, sums, terms), None
    terms = jax.tree.map(jnp.add, terms, compensation)
    new_sums = jax.tree.map(jnp.add, sums, terms)
    return new_sums, jax.tree.map(lambda term, new, old: term - (new - old), terms, new_sums, sums)
