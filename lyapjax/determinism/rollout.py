"""Iteration of a step function, in a compiled loop or in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree, Shaped

from lyapjax.core.progress import Progress
from lyapjax.core.typing import AnyArray, IntScalar
from lyapjax.engine.execution.host_loop import iterate_slices

_MAX_CHUNK_ELEMENTS = 2**16
_MAX_CHUNK_STEPS = 4096


class RolloutFunction(Protocol):
    def __call__(
        self, t: int, x: Shaped[np.ndarray, " *state"], steps: int, /
    ) -> Float[np.ndarray, " steps+1 *state"]:
        """Return `x` and the next `steps` states in float64, which represents every precision."""


class _Chunk(NamedTuple):
    final_state: Shaped[AnyArray, " *state"]
    buffer: Shaped[AnyArray, " capacity *state"]
    """Row i is the state before step i. Rows beyond the chunk's step count are unused."""


def make_python_rollout(
    step: Callable[..., AnyArray], dtype: DTypeLike, progress: Progress | None = None
) -> RolloutFunction:
    """Return a rollout function that calls `step(t, x)` in a Python loop."""

    def advance(t: int, x: AnyArray, step_count: int) -> _Chunk:
        buffer = np.empty((step_count, *x.shape))
        for i in range(step_count):
            buffer[i], x = x, step(t + i, x)
        return _Chunk(x, buffer)

    return functools.partial(_run_chunks, advance, dtype, progress)


def make_compiled_rollout(
    step: Callable[..., AnyArray],
    operands: PyTree,
    dtype: DTypeLike,
    progress: Progress | None = None,
    *,
    device: jax.Device | None = None,
) -> RolloutFunction:
    """Return a rollout function that calls `step(operands, t, x)` in a compiled loop.

    The trip count is dynamic, so one compilation serves any number of steps.
    """
    needs_x64 = np.dtype(dtype).itemsize == 8
    with jax.enable_x64(needs_x64):
        operands = jax.device_put(operands, device)

    def advance(t: int, x: AnyArray, step_count: int) -> _Chunk:
        with jax.enable_x64(needs_x64):
            return _advance_compiled(step, operands, t, x, step_count)

    return functools.partial(_run_chunks, advance, dtype, progress)


def step_each_state(
    rollout: RolloutFunction, times: Int[np.ndarray, " rows"], states: Float[np.ndarray, "rows n"]
) -> Float[np.ndarray, "rows n"]:
    """Advance each state by one step, so that no error is amplified by later steps."""
    return np.array([rollout(int(t), x, 1)[1] for t, x in zip(times, states, strict=True)])


def _compute_chunk_capacity(x: AnyArray) -> int:
    return min(max(_MAX_CHUNK_ELEMENTS // x.size, 1), _MAX_CHUNK_STEPS)


def _run_chunks(
    advance: Callable[[int, AnyArray, int], _Chunk],
    dtype: DTypeLike,
    progress: Progress | None,
    t: int,
    x: Shaped[np.ndarray, " *state"],
    steps: int,
) -> Float[np.ndarray, " steps+1 *state"]:
    states, capacity = np.empty((steps + 1, *x.shape)), _compute_chunk_capacity(x)
    with np.errstate(all="ignore"):  # Callers detect overflow from the returned states.
        chunk = advance(t, x.astype(dtype), min(capacity, steps))
        for rows in iterate_slices(steps, capacity):
            buffer, start, end = chunk.buffer, rows.start, rows.stop
            if end < steps:  # Dispatch is asynchronous, so this overlaps with the copy below.
                chunk = advance(t + end, chunk.final_state, min(capacity, steps - end))
            states[rows] = np.asarray(buffer)[: end - start]
            if progress is not None and end < steps:
                progress.report("rollout", end / steps)
    states[-1] = chunk.final_state
    return states


@functools.partial(jax.jit, static_argnums=0)
def _advance_compiled(
    step: Callable[..., AnyArray], operands: PyTree, t: IntScalar, x: Array, step_count: IntScalar
) -> _Chunk:
    def advance_one_step(i: IntScalar, chunk: _Chunk) -> _Chunk:
        buffer = jax.lax.dynamic_update_index_in_dim(
            chunk.buffer, chunk.final_state, i, 0, allow_negative_indices=False
        )
        return _Chunk(step(operands, t + i, chunk.final_state), buffer)

    buffer = jnp.zeros((_compute_chunk_capacity(x), *x.shape), x.dtype)
    return jax.lax.fori_loop(0, step_count, advance_one_step, _Chunk(x, buffer))
