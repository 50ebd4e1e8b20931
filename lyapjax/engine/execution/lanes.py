"""Compiled chunks for many orbits in lockstep, in SIMD lanes or in an accelerator's threads."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from lyapjax.compiler.layout import select_tree
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.typing import IntScalar
from lyapjax.engine.execution.batched_values import (
    label_batched,
    map_groups,
    map_sequentially,
    mark_batched,
    unmark_batched,
)
from lyapjax.engine.qr.cycle import QRLoop
from lyapjax.engine.qr.state import MEMBER_AXES, UNLIMITED_STEPS
from lyapjax.engine.qr.window_loop import ChunkState, WindowSchedule, advance_chunk
from lyapjax.steppers.base import AbstractStepper

_LANE_AXIS = "lanes"
_IDLE = -1
"""A non-zero failure code, which stops a lane that has completed its windows."""


class BatchProgram(NamedTuple):
    """The static argument of `advance_batch_chunk`."""

    loop: QRLoop
    lane_count: int
    mesh: jax.sharding.Mesh | None = None


def vectorize_lanes(
    advance_orbit: Callable[..., ChunkState],
    is_fused: bool,
    loop: QRLoop,
    in_axes: tuple[PyTree, ...],
    out_axes: PyTree = 0,
) -> Callable[..., ChunkState]:
    """Vectorize `advance_orbit(loop, ...)` over lanes that share every branch and trip count."""
    loop = dataclasses.replace(loop, loops=LoopContext(_LANE_AXIS, uses_registers=is_fused))
    return jax.vmap(functools.partial(advance_orbit, loop), in_axes, out_axes, _LANE_AXIS)


def advance_batch_chunk(
    is_fused: bool,
    program: BatchProgram,
    stepper: AbstractStepper,
    state: ChunkState,
    schedule: WindowSchedule,
    step_budget: IntScalar,
) -> ChunkState:
    """Run `advance_chunk` for `Batched` arguments, one group of lanes at a time on each device."""

    def advance_device(*arguments: PyTree) -> ChunkState:
        if program.lane_count == 1:
            advance_orbit = functools.partial(advance_chunk, is_fused, program.loop)
            return map_sequentially(advance_orbit, *arguments)
        advance_group = functools.partial(_advance_group, is_fused, program.loop)
        return map_groups(advance_group, program.lane_count, *arguments)

    arguments = stepper, state, schedule, step_budget
    if program.mesh is None:
        return advance_device(*arguments)
    sharded, replicated = jax.P(*program.mesh.axis_names), jax.P()
    return jax.shard_map(
        advance_device,
        mesh=program.mesh,
        in_specs=label_batched(arguments, sharded, replicated),
        out_specs=sharded,
        check_vma=False,
    )(*arguments)


def _advance_group(
    is_fused: bool,
    loop: QRLoop,
    stepper: AbstractStepper,
    state: ChunkState,
    schedule: WindowSchedule,
    step_budget: IntScalar,
) -> ChunkState:
    before = unmark_batched(state)
    is_active = before.completed_count < schedule.window_count
    # The lanes may come from different groups, so they adopt the shortest QR interval among them.
    qr_schedule, completed_count = jax.tree.map(
        lambda x: jnp.min(jnp.where(is_active, x, UNLIMITED_STEPS)),
        (before.orbit.schedule, before.completed_count),
    )
    failure = jnp.where(is_active, before.orbit.failure, _IDLE)
    orbit = before.orbit._replace(schedule=qr_schedule, failure=failure)
    in_axes = (
        label_batched(stepper, 0, None),
        ChunkState(MEMBER_AXES, 0, None),  # type: ignore[arg-type]
        label_batched(schedule, 0, None),
        None,
    )
    after = vectorize_lanes(functools.partial(advance_chunk, is_fused), is_fused, loop, in_axes)(
        unmark_batched(stepper),
        ChunkState(orbit, before.table, completed_count),
        unmark_batched(schedule),
        step_budget,
    )
    return mark_batched(jax.vmap(select_tree)(is_active, after, before))
