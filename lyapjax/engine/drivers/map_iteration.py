"""Iterating a map without the QR loop, whose bookkeeping for a window costs several iterations."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PyTree

from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.fusion import run_as_kernel
from lyapjax.compiler.layout import Vector, reduce_elements
from lyapjax.core.typing import AnyArray
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.execution import cost_model
from lyapjax.engine.execution.batched_values import unmark_batched, vmap_members
from lyapjax.engine.execution.host_loop import iterate_slices
from lyapjax.engine.qr.state import OrbitState
from lyapjax.engine.qr.window_loop import write_row
from lyapjax.steppers.base import AbstractStepper

_CHUNK_ELEMENTS, _BATCH_CHUNK_ROWS = 2**16, 100
"""The size of one chunk's table, for a single orbit and for a batch."""


class _MapState(NamedTuple):
    state: Vector
    time: Int[AnyArray, ""]


class _Table(NamedTuple):
    """The static description of a chunk's output."""

    row_count: int
    variables: range
    is_batched: bool


def can_iterate_directly(problem: Problem, orbit: OrbitState, count: int, stride: float) -> bool:
    """Return whether `iterate_map` applies to `count` windows of `stride`, and is faster."""
    stepper, runner = problem.stepper, problem.runner
    if problem.is_traced or not stepper.traits.is_discrete or runner.max_steps is not None:
        return False
    window_seconds = cost_model.estimate_cpu_seconds(stride * stepper.hints.cost)
    is_cheap = window_seconds <= cost_model.WINDOW_OVERHEAD_SECONDS
    if (eager_runner := problem.eager_runner) is None:
        return is_cheap or stride == 1
    # The QR loop writes the checkpoints, and finds the time of a failure.
    is_past_input = stepper.is_past_input(orbit.get_time(stepper) + count * stride)
    has_checkpoint = eager_runner.host_loop.checkpoints.is_enabled
    return is_cheap and not (orbit.failure or is_past_input or has_checkpoint)


def iterate_map(
    problem: Problem, orbit: OrbitState, count: int, stride: int, variables: range, label: str
) -> Float[np.ndarray, "count+1 *members variables"]:
    """Return `variables` of `orbit` now, and `count` times after `stride` more iterations.

    A row is NaN if its state is not finite. Time is the leading axis, because XLA transposes a
    batch's table slowly.
    """
    stepper, runner = problem.stepper, problem.eager_runner
    row_count = _BATCH_CHUNK_ROWS if problem.is_batched else _CHUNK_ELEMENTS // len(variables) + 1
    table = _Table(row_count, variables, problem.is_batched)
    compiled = get_backend().compile_chunk(_iterate_chunk, stepper.hints, stepper.layout)
    current = _MapState(
        orbit.point.state, problem.runner.apply(OrbitState.get_equation_time, orbit, stepper)
    )

    first_row = np.asarray(unmark_batched(current.state))[..., variables.start : variables.stop]
    rows = np.empty((count + 1, *first_row.shape), first_row.dtype)
    rows[0] = first_row
    for chunk in iterate_slices(count, row_count, runner.progress if runner else None):
        size = chunk.stop - chunk.start
        current, new_rows = compiled(table, stepper, current, np.array([size, stride], np.int32))
        rows[1:][chunk] = np.asarray(new_rows)[:size]
        if runner:
            runner.progress.report(label, 1.0)
    return rows


def _iterate_chunk(
    is_fused: bool,
    table: _Table,
    stepper: AbstractStepper,
    start: _MapState,
    limits: Int[jax.Array, " 2"],
) -> tuple[_MapState, Float[jax.Array, "rows *members variables"]]:
    (count, stride), layout, variables = limits, stepper.layout, table.variables
    for_each_orbit: Callable[..., PyTree] = vmap_members if table.is_batched else operator.call

    def take_step(stepper: AbstractStepper, current: _MapState) -> _MapState:
        state = stepper.evaluate(current.time, layout.join(current.state))
        return _MapState(layout.split(state), current.time + 1)

    def make_row(state: Vector) -> jax.Array:
        is_finite = reduce_elements(operator.and_, jnp.all, jax.tree.map(jnp.isfinite, state))
        return jnp.where(is_finite, layout.join(state[variables.start : variables.stop]), np.nan)

    def run_window(
        index: jax.Array, carry: tuple[_MapState, jax.Array]
    ) -> tuple[_MapState, jax.Array]:
        current, rows = carry
        current = jax.lax.fori_loop(
            0, stride, lambda _, current: for_each_orbit(take_step, stepper, current), current
        )
        row = unmark_batched(for_each_orbit(make_row, current.state))
        return current, write_row(rows, row, index, 0)

    def run_windows() -> tuple[_MapState, jax.Array]:
        current = start._replace(state=for_each_orbit(layout.split, start.state))
        current, rows = jax.lax.fori_loop(0, count, run_window, (current, empty_rows))
        return current._replace(state=for_each_orbit(layout.join, current.state)), rows

    state = unmark_batched(start.state)
    empty_rows = jnp.zeros((table.row_count, *state.shape[:-1], len(variables)), state.dtype)
    return run_as_kernel(run_windows, is_fused=is_fused and not table.is_batched)
