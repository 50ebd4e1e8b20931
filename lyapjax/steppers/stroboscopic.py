"""Stepping a flow that is viewed once per period."""

from __future__ import annotations

import dataclasses
import functools
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar, IntScalar
from lyapjax.steppers.accuracy import AbstractAccuracyControl
from lyapjax.steppers.base import AbstractStepper, AdvanceRequest, AdvanceResult, PhasePoint
from lyapjax.steppers.tape import TapeEntry
from lyapjax.steppers.traits import SystemTraits
from lyapjax.steppers.typing import StateAndTangents


@pytree
class StroboscopicStepper(AbstractStepper):
    """The steps of a flow, with the time counted in periods. A tape stores the flow's own time.

    The equations are the flow's, with the further parts "origin" and "period".
    """

    flow_template: AbstractStepper
    """The flow's stepper without the fields that the engine replaces, which `_flow` supplies."""

    def init(
        self, start: Float[AnyArray, " n"], t0: ArrayLike, tangents: Float[AnyArray, "k n"]
    ) -> PhasePoint:
        return self._flow.init(start, self._to_flow_time(t0), tangents)

    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        period = self._evaluate_period()
        period = jnp.where(period > 0, period, np.nan)
        flow = dataclasses.replace(self._flow, time_unit=self._flow.compute_time_unit())
        max_time = flow.to_time_units(request.max_time * period)
        flow_request = request._replace(
            time=cast(Array, self._to_flow_time(request.time)),
            max_time=cast(Array, max_time),
            total_time=None if request.total_time is None else request.total_time * period,
        )
        result = flow.advance(point, flow_request, loops)
        # A completed request returns exactly its own duration, which two conversions would round.
        is_incomplete = result.elapsed < max_time
        elapsed = result.elapsed * flow.time_unit / period
        return result._replace(
            elapsed=jnp.where(is_incomplete, elapsed, request.max_time),
            has_solver_failed=result.has_solver_failed | jnp.isnan(period),
        )

    def step(
        self,
        time: Float[Array, ""],
        size: Float[Array, ""],
        y: StateAndTangents,
        loops: LoopContext,
    ) -> StateAndTangents:
        return self._flow.step(time, size, y, loops)

    def replay_step(self, entry: TapeEntry, loops: LoopContext) -> StateAndTangents:
        """Repeat a step, whose time and size are differentiable in the origin and the period."""
        origin, period = self._evaluate_origin(), self._evaluate_period()
        # This is zero, with the derivative of log(period).
        relative_change = period / jax.lax.stop_gradient(period) - 1
        elapsed = entry.time - jax.lax.stop_gradient(origin)
        time = entry.time + (origin - jax.lax.stop_gradient(origin)) + elapsed * relative_change
        size = entry.step_size * (1 + relative_change)
        return self._flow.replay_step(entry._replace(time=time, step_size=size), loops)

    def get_tape_extras(self, point: PhasePoint) -> PyTree[Array]:
        return self._flow.get_tape_extras(point)

    def is_past_input(self, time: FloatScalar | IntScalar) -> BoolScalar:
        return self._flow.is_past_input(self._to_flow_time(time))

    @property
    def is_linear(self) -> bool:
        return self._flow.is_linear

    @property
    def accuracy(self) -> AbstractAccuracyControl:
        accuracy = self._flow.accuracy
        return dataclasses.replace(
            accuracy, compute_max_gap=lambda: accuracy.max_exponent_gap * self._evaluate_period()
        )

    def _compute_traits(self) -> SystemTraits:
        return self._flow.traits._replace(
            is_sampled=True,
            is_adaptive=True,
            has_neutral_direction=False,
            has_derived_time_unit=False,
        )

    def _compute_hints(self, evaluation_count: int = 1) -> CompilationHints:
        return self._flow.hints

    @functools.cached_property
    def _flow(self) -> AbstractStepper:
        return dataclasses.replace(
            self.flow_template,
            equations=self.equations,
            layout=self.layout,
            weights=self.weights,
            solver_settings=self.solver_settings,
        )

    def _evaluate_origin(self) -> Float[AnyArray, ""]:
        return self.equations.parts["origin"].evaluate_constant()

    def _evaluate_period(self) -> Float[AnyArray, ""]:
        return self.equations.parts["period"].evaluate_constant()

    def _to_flow_time(self, time: ArrayLike) -> Float[AnyArray, ""]:
        return self._evaluate_origin() + self._evaluate_period() * time
