"""Stepping a delay equation, whose state is its history at every half step, newest first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt32

from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.layout import select_tree
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.hash_random import add_stochastically, hash_to_uniform
from lyapjax.core.pytree import pytree, static
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.steppers.accuracy import FixedSettings
from lyapjax.steppers.base import AbstractStepper, AdvanceRequest, AdvanceResult, PhasePoint
from lyapjax.steppers.fixed_loop import run_fixed_steps
from lyapjax.steppers.skip_check import SkipCheck
from lyapjax.steppers.tape import TapeEntry, TapeEvent
from lyapjax.steppers.traits import SystemTraits, estimate_throughput
from lyapjax.steppers.typing import StateAndTangents

type _Sample = Float[Array, "1+k variables"]
"""The user's variables at one time in row 0, and their tangents in the other rows."""
type _History = Float[Array, "points 1+k variables"]
"""A sample for every half step, newest first."""

SPARE_POINT_COUNT = 3
"""The number of history points beyond the longest delay, which interpolation needs."""
_MAX_STEPS = 128
"""The number of steps in one `advance`, for which the buffer has free space."""
_LOOKUP_POINT_COUNT = 4
_SHIFT_POINT_COUNT = 6
"""Shifting the whole history accumulates its interpolation errors, so it takes a wider stencil."""
_STEP_COUNT_ATOL = 1e-4
"""A delay that exceeds an integer number of steps by less than this needs no further points."""
_DELAY_RTOL = 1e-5
"""The relative amount by which rounding may make a delay longer than the stored history."""
_USABLE_PRECISION = 0.8
"""The fraction of the significant digits that a tangent can lose before only rounding remains."""


class _DelayState(NamedTuple):
    buffer: _History
    """The history, preceded by free space. A step writes there, so that no old point moves."""
    sample: _Sample
    fault: Int[Array, ""] | None


class _Stencil(NamedTuple):
    """Lagrange interpolation: the value is Σ weights[i] * history[first_index + i]."""

    first_index: Int[Array, "*shape"]
    weights: list[Float[Array, "*shape"]]


class _DelayedSamples(NamedTuple):
    """The samples at t − delay for each delay, for the three stage times t of a step."""

    start: list[_Sample]
    midpoint: list[_Sample]
    end: list[_Sample]


@pytree
class DelayStepper(AbstractStepper):
    """Classical Runge-Kutta steps of one time unit, with cubic interpolation of the history.

    The equations have the parts "delay", "delayed" and optionally "history". The argument of
    "delayed" is the current state, followed by the state at each delay.
    """

    point_count: int = static()
    """The number of points in the history."""
    steps_per_delay: int | None = static()
    """The number of steps in the longest delay, or None if the user has chosen the step size."""

    def init(
        self, start: Float[AnyArray, " n"], t0: ArrayLike, tangents: Float[AnyArray, "k n"]
    ) -> PhasePoint:
        state, tangents = _init_history(self, start, t0, tangents)
        return super().init(start, t0, tangents)._replace(state=state)

    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        """Take the steps that end on points of the history, and then a partial one if needed."""
        dtype, free_point_count = request.max_time.dtype, 2 * _MAX_STEPS
        points_per_step = jnp.where(request.is_half_step, 1, 2).astype(jnp.int32)
        units_per_step = points_per_step.astype(dtype) / 2
        max_steps = jnp.minimum(request.max_steps, _MAX_STEPS)
        elapsed = jnp.minimum(max_steps.astype(dtype) * units_per_step, request.max_time)
        full_step_count = jnp.floor(elapsed / units_per_step).astype(jnp.int32)
        max_step_count = loops.max(full_step_count)
        stencil = self._make_lookup_stencil(2 * units_per_step)
        check = SkipCheck.create_for_layers(self.equations.parts["delayed"], self.layout)

        def get_head(index: Int[Array, ""]) -> Int[Array, ""]:
            """Return the position of the newest point in the buffer after `index` steps."""
            return free_point_count - index * points_per_step

        def get_time(index: Int[Array, ""]) -> Float[Array, ""]:
            return request.time + self.time_unit * units_per_step * index.astype(dtype)

        def take_step(index: Int[Array, ""], current: _DelayState) -> _DelayState:
            head, t = get_head(index), get_time(index)
            delayed = _interpolate_history(
                lambda i: _slice_points(current.buffer, head + i, _LOOKUP_POINT_COUNT), stencil
            )
            h = cast(Array, self.time_unit * units_per_step)
            step_index = request.get_step_index(index)
            end, midpoint = self._take_rk4_step(t, h, current.sample, delayed, 0.5, step_index)
            # A half step adds only one point, so it writes the previous head again.
            new_points = jnp.stack([end, jnp.where(request.is_half_step, current.sample, midpoint)])
            buffer = jax.lax.dynamic_update_slice_in_dim(
                current.buffer, new_points, head - points_per_step, 0, allow_negative_indices=False
            )
            checked_size = h * (index < full_step_count)
            start_argument = _join_arguments(current.sample, delayed.start)[0]
            end_argument = _join_arguments(end, delayed.end)[0]
            fault = check.update_fault(current.fault, t, checked_size, start_argument, end_argument)
            return _DelayState(buffer, end, fault)

        def make_tape_entry(index: Int[Array, ""], current: _DelayState) -> TapeEntry:
            head, t = get_head(index), get_time(index)
            y = self._flatten_history(_slice_points(current.buffer, head, self.point_count))
            return TapeEntry(TapeEvent.STEP, t, self.time_unit * (index < full_step_count), y)

        history = self._unflatten_history(point.y)
        buffer = jnp.pad(history, ((free_point_count, 0), (0, 0), (0, 0)))
        start = _DelayState(buffer, history[0], check.init_fault())
        end, tape = run_fixed_steps(take_step, make_tape_entry, start, max_step_count, request.tape)
        y = self._flatten_history(
            _slice_points(end.buffer, get_head(full_step_count), self.point_count)
        )

        full_step_units = full_step_count.astype(dtype) * units_per_step
        t = request.time + self.time_unit * full_step_units
        remainder = cast(Array, self.time_unit * (elapsed - full_step_units))
        if tape:
            entry = TapeEntry(TapeEvent.STEP, t, remainder, y)
            tape = tape.write(entry, is_kept=loops.any(remainder > 0))
        state, tangents = jax.lax.cond(
            loops.any(remainder > 0),
            lambda: select_tree(remainder > 0, self.step(t, remainder, y, loops), y),
            lambda: y,
        )
        step_count = full_step_count + (remainder > 0)
        end_point = PhasePoint(state, tangents, point.step_size)
        return AdvanceResult(end_point, elapsed, step_count, tape=tape, fault=end.fault)

    def step(
        self,
        time: Float[Array, ""],
        size: Float[Array, ""],
        y: StateAndTangents,
        loops: LoopContext,
    ) -> StateAndTangents:
        """Take a step of at most one time unit, and interpolate the history onto the new grid."""
        history = self._unflatten_history(y)
        shift = 2 * size / self.compute_time_unit()  # In points of the history.
        delayed = _interpolate_history(
            lambda i: history[i + np.arange(_LOOKUP_POINT_COUNT)], self._make_lookup_stencil(shift)
        )
        # If the second point of the new history lies within the step, dense output provides it.
        contains_point = shift > 1
        sample = history[0]
        fraction = 1 - 1 / jnp.where(contains_point, shift, 1)
        end, interior = self._take_rk4_step(time, size, sample, delayed, fraction)
        positions = jnp.arange(1, self.point_count, dtype=shift.dtype) - shift
        stencil = _make_stencil(positions, _SHIFT_POINT_COUNT, self._count_used_points())
        older = _sum_arrays(
            history[stencil.first_index + i] * weight[:, None, None]
            for i, weight in enumerate(stencil.weights)
        )
        second = jnp.where(contains_point, interior, older[0])
        return self._flatten_history(jnp.concatenate([end[None], second[None], older[1:]]))

    def compute_delays(self) -> Float[Array, " delays"]:
        """Return the delays, with NaN for any that is negative or longer than the history."""
        delays = self.equations.parts["delay"].evaluate_constant().reshape(-1)
        max_delay: FloatScalar = np.inf
        if not self.steps_per_delay:
            max_delay = (self.point_count - SPARE_POINT_COUNT) / 2 * self.time_unit
        return jnp.where((delays >= 0) & (delays <= max_delay * (1 + _DELAY_RTOL)), delays, np.nan)

    def compute_time_unit(self) -> Float[AnyArray, ""]:
        if self.steps_per_delay:
            return jnp.max(self.compute_delays()) / self.steps_per_delay
        return self.time_unit

    @property
    def accuracy(self) -> FixedSettings:
        return FixedSettings(self.solver_settings, compute_max_gap=self._compute_max_exponent_gap)

    def _compute_max_exponent_gap(self) -> FloatScalar:
        # A perturbation of the history that the equations ignore is rounding error after one delay.
        max_delay = self.equations.parts["delay"].evaluate_constant().max()
        return -_USABLE_PRECISION * np.log(np.finfo(self.dtype).eps) / max_delay

    def _compute_traits(self) -> SystemTraits:
        reads_time, *_ = self.equations.program.reads
        traits = super()._compute_traits()
        return traits._replace(
            variable_count=self.layout.state_size // self.point_count,
            has_history=True,
            has_neutral_direction=not reads_time,
            follows_divergence=False,
            can_collapse=True,
            has_derived_time_unit=self.steps_per_delay is not None,
        )

    def _compute_hints(self, evaluation_count: int = 1) -> CompilationHints:
        n, k = self.traits.variable_count, self.layout.tangent_count
        program = self.equations.parts["delayed"].program
        interpolation_cost = _LOOKUP_POINT_COUNT * program.jaxpr.in_avals[1].size
        operation_count = 4 * (k + 1) * (program.cost + interpolation_cost)
        factorization_cost = self.layout.state_size * (k + 1) ** 2 / 40
        cost = 60 + operation_count / estimate_throughput(n) + factorization_cost
        return super()._compute_hints()._replace(is_scalarizable=False, cost=cost)

    def _take_rk4_step(
        self,
        t: Float[Array, ""],
        h: Float[Array, ""],
        x: _Sample,
        delayed: _DelayedSamples,
        fraction: Float[Array, ""] | float,
        step_index: UInt32[Array, ""] | None = None,
    ) -> tuple[_Sample, _Sample]:
        """Return `x` at the end of the step, and after `fraction` of it.

        In float32, a `step_index` seeds the stochastic rounding of the end.
        """

        def compute_slope(node: float, x: _Sample, delayed_samples: list[_Sample]) -> _Sample:
            rows = _join_arguments(x, delayed_samples)
            slope, tangent_slopes = self.layout.apply_jvp(
                lambda argument: self.evaluate(t + node * h, argument, "delayed"), rows[0], rows[1:]
            )
            if not self.layout.tangent_count:
                return slope[None]
            return jnp.concatenate([slope[None], tangent_slopes])

        k1 = compute_slope(0.0, x, delayed.start)
        k2 = compute_slope(0.5, x + h / 2 * k1, delayed.midpoint)
        k3 = compute_slope(0.5, x + h / 2 * k2, delayed.midpoint)
        k4 = compute_slope(1.0, x + h * k3, delayed.end)

        def compute_increment(s: Float[Array, ""] | float) -> _Sample:
            """Return x(t + s h) − x(t), from the method's dense output of order 3."""
            cubic = 2 / 3 * s**3
            inner_stages = (s**2 - cubic) * (k2 + k3)
            return h * ((s - 1.5 * s**2 + cubic) * k1 + inner_stages + (cubic - s**2 / 2) * k4)

        increment = compute_increment(1.0)
        interior = x + compute_increment(fraction)
        if step_index is None or x.dtype != np.float32:
            return x + increment, interior
        return add_stochastically(x, increment, hash_to_uniform(step_index, x.dtype)), interior

    def _make_lookup_stencil(self, shift: Float[Array, ""]) -> _Stencil:
        """Return the stencils, of shape (3, delays), for a step that spans `shift` points."""
        stage_offsets = jnp.arange(3, dtype=shift.dtype)[:, None] * shift / 2
        positions = 2 * self.compute_delays() / self.compute_time_unit() - stage_offsets
        return _make_stencil(positions, _LOOKUP_POINT_COUNT, self._count_used_points())

    def _count_used_points(self) -> Int[Array, ""]:
        """Return the number of points that the current delays need.

        A sweep allocates the history for its longest delay. The surplus must not count in a norm.
        """
        step_count = jnp.ceil(
            jnp.max(self.compute_delays()) / self.compute_time_unit() - _STEP_COUNT_ATOL
        )
        point_count = 2 * step_count + SPARE_POINT_COUNT
        return jnp.clip(point_count, _SHIFT_POINT_COUNT, self.point_count).astype(jnp.int32)

    def _unflatten_history(self, y: StateAndTangents) -> _History:
        state, tangents = map(self.layout.join, y)
        vectors = jnp.concatenate([state[None], tangents])
        return vectors.reshape(-1, self.point_count, self.traits.variable_count).swapaxes(0, 1)

    def _flatten_history(self, history: _History) -> tuple[Float[Array, " n"], Float[Array, "k n"]]:
        if self.steps_per_delay is None:
            is_used = jnp.arange(self.point_count)[:, None, None] < self._count_used_points()
            history = jnp.where(is_used, history, 0)
        vectors = history.swapaxes(0, 1).reshape(-1, self.layout.state_size)
        return vectors[0], vectors[1:]


@jax.jit
def _init_history(
    stepper: DelayStepper,
    start: Float[Array, " variables"],
    t0: Float[Array, ""],
    tangents: Float[Array, "k n"],
) -> tuple[Float[Array, " n"], Float[Array, "k n"]]:
    """Return the initial state and tangents. Without a part "history", the history is constant."""
    states = jnp.broadcast_to(start, (stepper.point_count, len(start)))
    if "history" in stepper.equations.parts:
        spacing = stepper.compute_time_unit() / 2
        times = t0 - spacing * jnp.arange(stepper.point_count, dtype=start.dtype)
        states = jax.vmap(lambda t: stepper.evaluate(t, start, "history"))(times).at[0].set(start)
    return stepper._flatten_history(stepper._unflatten_history((states.ravel(), tangents)))


def _sum_arrays(terms: Iterable[Array]) -> Array:
    """Add at least one term from left to right."""
    return cast(Array, sum(terms))


def _slice_points(buffer: _History, start: Int[Array, ""], count: int) -> _History:
    return jax.lax.dynamic_slice_in_dim(buffer, start, count, allow_negative_indices=False)


def _join_arguments(current: _Sample, delayed: list[_Sample]) -> Float[Array, "1+k arguments"]:
    """Return the argument of the part "delayed" in row 0, and its tangents in the other rows."""
    return jnp.concatenate([current, *delayed], axis=1)


def _make_stencil(
    positions: Float[Array, "*shape"], width: int, point_count: Int[Array, ""]
) -> _Stencil:
    """Return stencils of `width` points around the fractional indices `positions`."""
    centered_index = jnp.floor(positions).astype(jnp.int32) - (width // 2 - 1)
    first_index = jnp.clip(centered_index, 0, point_count - width)
    offset = positions - first_index.astype(positions.dtype)
    weights = [
        math.prod((offset - j) / (i - j) for j in range(width) if j != i) for i in range(width)
    ]
    return _Stencil(first_index, cast(list[Array], weights))


def _interpolate_history(
    read_points: Callable[[Int[Array, ""]], _History], stencil: _Stencil
) -> _DelayedSamples:
    """Apply a lookup `stencil`. `read_points(i)` returns the points of a stencil from index i."""
    weights = jnp.stack(stencil.weights, axis=-1)[..., None, None]
    samples = [
        [_sum_arrays(read_points(i) * w) for i, w in zip(stage_indices, stage_weights, strict=True)]
        for stage_indices, stage_weights in zip(stencil.first_index, weights, strict=True)
    ]
    return _DelayedSamples(*samples)
