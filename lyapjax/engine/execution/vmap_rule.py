"""The batching rule of a traced run, which executes a user's `vmap` like a batch of a grid.

JAX's own rule masks every value at every step of a loop. For a small system that is slower than
running the members one after another.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Float, PyTree

from lyapjax.compiler.backend import get_backend
from lyapjax.core.status import Status
from lyapjax.core.typing import AnyArray, BoolScalar, IntScalar
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.engine.execution.batched_values import (
    Batched,
    is_batched,
    map_batched,
    map_sequentially,
    mark_batched,
    unmark_batched,
)
from lyapjax.engine.execution.lanes import BatchProgram, advance_batch_chunk
from lyapjax.engine.qr.cycle import QRLoop
from lyapjax.engine.qr.state import UNLIMITED_STEPS, OrbitState, WindowResults
from lyapjax.engine.qr.window_loop import ChunkState, WindowSchedule
from lyapjax.steppers.base import AbstractStepper

_MAX_PARAMETER_COUNT = 2**12
"""With more, JAX's rule is faster, because its members share each read of a large matrix."""

type AdvanceOutput = tuple[OrbitState, Float[jax.Array, "windows width"]]
"""The last orbit state, and one row for each window."""


class AdvanceArguments(NamedTuple):
    """The arguments of `AbstractRunner.advance`."""

    stepper: AbstractStepper
    orbit: OrbitState
    window_lengths: Float[jax.Array, " windows"]
    max_steps: IntScalar
    override_states: Float[AnyArray, "windows n"] | None
    step_limit: Float[jax.Array, ""] | None = None
    """An orbit fails as too slow once its total step count exceeds this."""


def limit_steps(
    orbit: OrbitState, arguments: AdvanceArguments, is_complete: BoolScalar = True
) -> OrbitState:
    """Return `orbit`, marked as too slow if it has exceeded `arguments.step_limit`.

    Rejected cycles use the step budget but add no steps, so an incomplete window counts as well.
    """
    if arguments.step_limit is None:
        return orbit
    is_exceeded = (orbit.failure == 0) & (
        (orbit.total_step_count > arguments.step_limit) | jnp.logical_not(is_complete)
    )
    return orbit._replace(failure=jnp.where(is_exceeded, Status.TOO_SLOW.code, orbit.failure))


def compute_step_budget(arguments: AdvanceArguments) -> IntScalar:
    """Return the steps after which the loop pauses so that `limit_steps` can be applied."""
    if arguments.step_limit is None:
        return UNLIMITED_STEPS
    return jnp.minimum(arguments.step_limit + 1, UNLIMITED_STEPS).astype(jnp.int32)


def run_with_vmap_rule(
    loop: QRLoop,
    advance_orbit: Callable[[AdvanceArguments], AdvanceOutput],
    arguments: AdvanceArguments,
) -> AdvanceOutput:
    """Return `advance_orbit(arguments)`, in a form that `vmap` turns into a batch."""
    if sum(map(np.size, jax.tree.leaves(arguments.stepper.equations))) > _MAX_PARAMETER_COUNT:
        return broadcast_over_vmap(arguments, advance_orbit(arguments))

    @custom_vmap
    def advance(arguments: AdvanceArguments) -> AdvanceOutput:
        if not (batch_shape := _get_batch_shape(arguments)):
            return advance_orbit(arguments)
        plan = BatchPlan.for_vmap(arguments.stepper, *batch_shape)
        if plan.lane_count == 1:
            return unmark_batched(map_sequentially(advance_orbit, arguments))
        return _advance_in_lanes(loop, plan, arguments)

    @advance.def_vmap
    def advance_members(
        axis_size: int, has_axis: list[AdvanceArguments], arguments: AdvanceArguments
    ) -> tuple[AdvanceOutput, PyTree]:
        shape = (axis_size, *_get_batch_shape(arguments))
        output = advance(_merge_batch_axes(arguments, has_axis[0], shape))
        output = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), output)
        return output, jax.tree.map(lambda _: True, output)

    return advance(arguments)


def broadcast_over_vmap[Tree](arguments: AdvanceArguments, results: Tree) -> Tree:
    """Return `results`, each with the axis of every `vmap` that maps any of `arguments`.

    JAX assumes that a function and its JVP rule agree on which outputs have those axes.
    """
    flags = [jnp.ravel(leaf)[0] == 0 for leaf in jax.tree.leaves(arguments) if np.size(leaf)]
    mapped_flag = functools.reduce(jnp.logical_or, flags)
    return jax.tree.map(lambda x: jax.lax.select(mapped_flag, x, x), results)


def _get_batch_shape(arguments: AdvanceArguments) -> tuple[int, ...]:
    """Return the size of the batch that an inner `vmap` has made, or () if there is none."""
    clock = arguments.orbit.clock
    return unmark_batched(clock).shape[-1:] if is_batched(clock) else ()


def _merge_batch_axes(
    arguments: AdvanceArguments, has_axis: AdvanceArguments, shape: tuple[int, ...]
) -> AdvanceArguments:
    """Flatten the new `vmap` axis and any inner batch axis, of sizes `shape`, into one."""

    def merge_leaf(is_orbit: bool, leaf: PyTree, has_new_axis: PyTree) -> PyTree:
        has_inner_axis = is_batched(leaf)
        leaf, has_new_axis = unmark_batched((leaf, has_new_axis))
        if not (is_orbit or has_inner_axis or has_new_axis):
            return leaf
        leaf = leaf if has_new_axis else leaf[None]
        leaf = leaf if has_inner_axis or len(shape) == 1 else leaf[:, None]
        member_shape = leaf.shape[len(shape) :]
        leaf = jnp.broadcast_to(leaf, shape + member_shape)
        return Batched(leaf.reshape(math.prod(shape), *member_shape))

    def merge_tree(tree: PyTree, flags: PyTree) -> PyTree:
        merge = functools.partial(merge_leaf, isinstance(tree, OrbitState))
        return jax.tree.map(merge, tree, flags, is_leaf=is_batched)

    return AdvanceArguments(*map(merge_tree, arguments, has_axis))


def _advance_in_lanes(loop: QRLoop, plan: BatchPlan, arguments: AdvanceArguments) -> AdvanceOutput:
    (member_count,) = _get_batch_shape(arguments)
    window_count = unmark_batched(arguments.window_lengths).shape[-1]
    stepper = dataclasses.replace(arguments.stepper, layout=plan.layout)
    is_fused = get_backend().can_fuse(stepper.hints, plan.layout)
    schedule = WindowSchedule(
        arguments.window_lengths,
        np.int32(window_count),
        arguments.max_steps,
        arguments.override_states,
    )
    # The lanes that pad the last group start with all their windows complete.
    stepper, orbit, schedule = map_batched(
        lambda x: jnp.resize(x, (plan.size, *x.shape[1:])), (stepper, arguments.orbit, schedule)
    )
    row_width = WindowResults.get_row_width(stepper, orbit)
    table = jnp.zeros((plan.size, window_count, row_width), stepper.dtype)
    completed_count = np.where(np.arange(plan.size) < member_count, 0, window_count)

    def has_open_windows(state: ChunkState) -> jax.Array:
        state = unmark_batched(state)
        return jnp.any((state.completed_count < window_count) & (state.orbit.failure == 0))

    def advance_chunk(state: ChunkState) -> ChunkState:  # One chunk counts at most 2³¹ steps.
        program, budget = BatchProgram(loop, plan.lane_count), compute_step_budget(arguments)
        state = advance_batch_chunk(is_fused, program, stepper, state, schedule, budget)
        orbit = limit_steps(unmark_batched(state.orbit), arguments)
        return state._replace(orbit=mark_batched(orbit))

    start = ChunkState(orbit, *mark_batched((table, completed_count.astype(np.int32))))
    end = jax.lax.while_loop(has_open_windows, advance_chunk, start)
    return jax.tree.map(lambda x: x[:member_count], unmark_batched((end.orbit, end.table)))
