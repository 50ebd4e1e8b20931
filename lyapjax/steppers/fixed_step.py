"""Stepping a flow with a fixed step size."""

from __future__ import annotations

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.core.pytree import pytree
from lyapjax.core.typing import BoolScalar
from lyapjax.steppers.base import AdvanceRequest, AdvanceResult, PhasePoint
from lyapjax.steppers.fixed_loop import run_fixed_steps
from lyapjax.steppers.flow import AbstractFlowStepper
from lyapjax.steppers.skip_check import SkipCheck
from lyapjax.steppers.tape import TapeEntry, TapeEvent
from lyapjax.steppers.typing import StateAndTangents

_MIN_JITTER_STEP_COUNT = 10_000
"""The number of steps at the start of an orbit that have exactly the requested size."""


class _FlowState(NamedTuple):
    y: StateAndTangents
    solver_state: PyTree[Array]
    has_failed: BoolScalar | None
    """None if the method cannot fail."""
    fault: Int[Array, ""] | None
    """None if the field has no features to check."""


@pytree
class FixedStepStepper(AbstractFlowStepper):
    """Steps of one time unit each, except for a shorter one that ends exactly at `max_time`."""

    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        dtype, join = request.max_time.dtype, self.layout.join
        method = self.make_diffrax_method(self.evaluate, loops, is_adaptive=False)
        units_per_step = jnp.where(request.is_half_step, 0.5, 1.0).astype(dtype)
        elapsed = jnp.minimum(request.max_steps.astype(dtype) * units_per_step, request.max_time)
        step_count = jnp.ceil(elapsed / units_per_step).astype(jnp.int32)
        max_step_count = loops.max(step_count)
        time_unit = self._jitter_time_unit(request)

        check = SkipCheck.create(self.equations, self.features, self.layout)
        costly_check = SkipCheck.create(self.equations, self._costly_features, self.layout)
        initial_fault = check.init_fault() if check.features else costly_check.init_fault()
        if costly_check.features:
            may_be_sharp = costly_check.features.may_be_sharp(
                self.equations, request.time, join(point.state), time_unit
            )
            needs_costly_check = loops.any(may_be_sharp)

        def get_interval(offset: Float[Array, ""]) -> tuple[Float[Array, ""], Float[Array, ""]]:
            """Return the start time and the size of the step that begins after `offset` units."""
            t = request.time + time_unit * offset
            return t, time_unit * jnp.clip(elapsed - offset, 0, units_per_step)

        def solve_step(
            index: Int[Array, ""], offset: Float[Array, ""], current: _FlowState
        ) -> _FlowState:
            t, h = get_interval(offset)
            step_index = request.get_step_index(index)
            result = method.step(t, h, current.y, current.solver_state, step_index)
            (state, _), (end_state, _) = current.y, result.y
            segment = t, h, join(state), join(end_state)
            fault = check.update_fault(current.fault, *segment)
            if costly_check.features:
                fault = jax.lax.cond(
                    needs_costly_check,
                    functools.partial(costly_check.update_fault, fault, *segment),
                    functools.partial(jnp.int32, fault),
                )
            has_failed = current.has_failed
            if has_failed is not None:
                has_failed |= result.has_failed
            return _FlowState(result.y, result.solver_state, has_failed, fault)

        def take_step(index: Int[Array, ""], current: _FlowState) -> _FlowState:
            offset = index.astype(dtype) * units_per_step
            return loops.evaluate_fused(lambda: solve_step(index, offset, current))

        def make_tape_entry(index: Int[Array, ""], current: _FlowState) -> TapeEntry:
            t, h = get_interval(index.astype(dtype) * units_per_step)
            return TapeEntry(TapeEvent.STEP, t, h, current.y)

        start = _FlowState(
            y=point.y,
            solver_state=method.init(request.time, point.y),
            has_failed=None if self._is_straight_line else np.False_,
            fault=initial_fault,
        )
        end, tape = run_fixed_steps(take_step, make_tape_entry, start, max_step_count, request.tape)
        return AdvanceResult(
            PhasePoint(*end.y, point.step_size),
            elapsed,
            step_count,
            has_solver_failed=np.False_ if end.has_failed is None else end.has_failed,
            tape=tape,
            fault=end.fault,
        )

    def _jitter_time_unit(self, request: AdvanceRequest) -> Float[Array, ""]:
        """Return `time_unit`, with a pseudorandom change of its last bit in float32.

        A long float32 orbit would otherwise become exactly periodic, and stop sampling the
        attractor. A change of the step size moves no equilibrium or invariant subspace.
        """
        time_unit, dtype = cast(Array, self.time_unit), self.time_unit.dtype
        if dtype == np.float64:
            return time_unit
        uniform = hash_to_uniform(request.total_step_count.astype(jnp.uint32), dtype)
        jitter = np.finfo(np.float32).eps * jnp.round(2 * uniform - 1)
        return time_unit * (1 + jitter * (request.total_step_count > _MIN_JITTER_STEP_COUNT))
