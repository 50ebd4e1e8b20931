"""Iterating a map, with a dither against the spurious cycles that rounding creates."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.layout import Vector, choose_layout, select_tree, sum_elements
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray
from lyapjax.equations.traced import TracedEquations
from lyapjax.steppers.accuracy import DITHER_ULPS, DitherControl
from lyapjax.steppers.base import (
    AbstractStepper,
    AdvanceRequest,
    AdvanceResult,
    Forcing,
    PhasePoint,
)
from lyapjax.steppers.fixed_loop import run_fixed_steps
from lyapjax.steppers.tape import Tape, TapeEntry, TapeEvent
from lyapjax.steppers.traits import SystemTraits
from lyapjax.steppers.typing import StateAndTangents

_MIN_LONG_STATE_SIZE = 1024
"""From this number of variables, comparing two whole states takes as long as a cheap step."""


def make_map_stepper(
    equations: TracedEquations, start: Float[AnyArray, " n"], k: int, forcing: Forcing
) -> MapStepper:
    """Return the stepper, initially without dither, for `k` tangents of an orbit from `start`."""
    dtype = start.dtype
    return MapStepper(
        equations=equations,
        layout=choose_layout(len(start), k),
        time_unit=dtype.type(1),
        weights=np.ones(len(start), dtype),
        solver_settings=dtype.type(0),
        start=start,
        forcing=forcing,
    )


class _MapState(NamedTuple):
    y: StateAndTangents
    has_met_reference: Bool[Array, ""]


@pytree
class MapStepper(AbstractStepper):
    """Iterates x[t + 1] = f(t, x[t]). `solver_settings` is the relative amplitude of the dither.

    The dither moves each variable towards its value in `start`, by at most that fraction of its
    own magnitude. That preserves bounds on a variable, and equalities between variables.
    """

    start: Float[AnyArray, " n"]

    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        step_count = jnp.minimum(request.max_steps, request.max_time).astype(jnp.int32)
        max_step_count = loops.max(step_count)

        def iterate(index: Int[Array, ""], current: _MapState, is_dithered: bool) -> _MapState:
            t = request.time + index
            y = self.step(t, 1, current.y, loops)
            if is_dithered and self.layout.tangent_count:
                y = self._dither_state(t, y, current.y)
            has_met_reference = current.has_met_reference
            if request.reference_state is not None:
                state, _ = y
                has_met_reference |= _is_equal(state, request.reference_state)
            stepped = _MapState(y, has_met_reference)
            return select_tree(index < step_count, stepped, current) if loops.axis_name else stepped

        def make_tape_entry(index: Int[Array, ""], current: _MapState) -> TapeEntry:
            return TapeEntry(TapeEvent.STEP, request.time + index, index < step_count, current.y)

        def run_loop(*, is_dithered: bool) -> tuple[_MapState, Tape | None]:
            def take_step(index: Int[Array, ""], current: _MapState) -> _MapState:
                return loops.evaluate_fused(lambda: iterate(index, current, is_dithered))

            start = _MapState(point.y, jnp.bool_(False))
            return run_fixed_steps(take_step, make_tape_entry, start, max_step_count, request.tape)

        if request.tape:  # `cond` would copy the tape.
            end, tape = run_loop(is_dithered=True)
        else:
            end, tape = jax.lax.cond(
                loops.any(self.solver_settings > 0),
                lambda: run_loop(is_dithered=True),
                lambda: run_loop(is_dithered=False),
            )
        return AdvanceResult(
            PhasePoint(*end.y, point.step_size),
            elapsed=step_count.astype(request.max_time.dtype),
            step_count=step_count,
            has_met_reference=end.has_met_reference,
            tape=tape,
        )

    def step(
        self, time: Int[Array, ""], size: ArrayLike, y: StateAndTangents, loops: LoopContext
    ) -> StateAndTangents:
        return self.layout.apply_jvp(lambda x: self.evaluate(time, x), *y)

    @property
    def accuracy(self) -> DitherControl:
        return DitherControl(self.solver_settings)

    def with_start(self, start: Float[AnyArray, " n"]) -> Self:
        return dataclasses.replace(self, start=start)

    def _compute_traits(self) -> SystemTraits:
        traits = super()._compute_traits()
        # A cycle of the state cannot affect the exponents of a driven linear map.
        is_monitored = traits.is_monitored and not (traits.is_driven and self.is_linear)
        return traits._replace(
            is_discrete=True, has_neutral_direction=False, is_monitored=is_monitored
        )

    def _dither_state(
        self, t: Int[Array, ""], y: StateAndTangents, previous_y: StateAndTangents
    ) -> StateAndTangents:
        (state, tangents), (previous_state, _) = y, previous_y
        # The lower bound of 0.25 keeps the perturbation above one unit in the last place.
        fraction = 0.25 + 0.75 * hash_to_uniform(t.astype(jnp.uint32), self.solver_settings.dtype)
        dither = functools.partial(_apply_dither, self.solver_settings * fraction)
        start = self.layout.split(self.start)
        return jax.tree.map(dither, state, previous_state, tangents[0], start), tangents


def _apply_dither(
    amplitude: Float[AnyArray, ""],
    x: Float[Array, "*n"],
    previous_x: Float[Array, "*n"],
    tangent: Float[Array, "*n"],
    x0: Float[Array, "*n"],
) -> Float[Array, "*n"]:
    """Move `x` towards `x0` by at most `amplitude * |x|`, which is comparable to its rounding."""
    # A zero with a nonzero tangent comes from cancellation, whose rounding error is relative to
    # the input. After clipping or underflow the tangent is zero too, and the zero must stay.
    magnitude = jnp.abs(jnp.where((x == 0) & (tangent != 0), previous_x, x))
    # A large common offset of `x` and `x0` must not enlarge the dither beyond a few ulps.
    min_fraction = DITHER_ULPS["float32"] / DITHER_ULPS[x.dtype.name]
    scale = jnp.minimum(jnp.maximum(jnp.abs(x0 - x), min_fraction * magnitude), magnitude)
    max_change = amplitude * scale
    return x + jnp.minimum(jnp.maximum(x0 - x, -max_change), max_change)


def _is_equal(state: Vector, reference_state: Vector) -> Bool[Array, ""]:
    def compare_all_entries() -> Bool[Array, ""]:
        return sum_elements(lambda x, y: jnp.abs(x - y), state, reference_state) == 0

    if len(state) < _MIN_LONG_STATE_SIZE or not get_backend().has_cheap_branches:
        return compare_all_entries()
    return jax.lax.cond(state[0] == reference_state[0], compare_all_entries, lambda: np.False_)
