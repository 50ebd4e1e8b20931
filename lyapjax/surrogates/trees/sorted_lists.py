"""Presorted feature lists: for each feature, the examples in ascending order of that feature.

An entry is an int64 with the sort key in its high 32 bits and the example index in its low 32 bits.
A node of a tree owns the same span of every list. A split partitions that span stably, so the lists
are sorted only once. A span is processed in chunks of static shape, which makes the cost of a node
proportional to its size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int, Int32, Int64, UInt32

from lyapjax.core.typing import IntScalar
from lyapjax.surrogates.trees.arrays import (
    gather,
    round_up_to_power_of_two,
    slice_last_axis,
    to_sort_keys,
)

_LONG_CHUNK_SIZE, _SHORT_CHUNK_SIZE = 512, 32


class Span(NamedTuple):
    """A half-open range of list positions, which is empty if `stop <= start`."""

    start: Int[Array, "*nodes"]
    stop: Int[Array, "*nodes"]


class Workspace(NamedTuple):
    """The lists and their scratch buffers. A loop carries them, so XLA updates them in place."""

    lists: Int64[Array, "features capacity"]
    scratch: Int64[Array, "features capacity"]
    goes_left: Bool[Array, " capacity"]
    """Whether each example belongs to the left child of the current split."""

    @classmethod
    def from_lists(cls, lists: Int64[Array, "features capacity"]) -> Self:
        return cls(lists, jnp.zeros_like(lists), jnp.zeros(lists.shape[1], bool))


def get_list_capacity(example_count: int) -> int:
    """Return the padded length of a list, which lets a chunk extend beyond the last example."""
    required_length = example_count + _LONG_CHUNK_SIZE + 1
    return round_up_to_power_of_two(required_length, minimum=4 * _LONG_CHUNK_SIZE)


def build_sorted_lists(
    x: Float32[np.ndarray, "m features"],
) -> Int64[np.ndarray, "features capacity"]:
    """Sort in NumPy, which on a CPU is many times faster than XLA."""
    lists = np.zeros((x.shape[1], get_list_capacity(len(x))), np.int64)
    entries = lists[:, : len(x)]
    entries[:] = to_sort_keys(x + 0).T  # Adding zero replaces -0.0 by 0.0.
    entries <<= 32
    entries |= np.arange(len(x))
    entries.sort()
    return lists


def get_keys(entries: Int64[Array, "*shape"]) -> Int32[Array, "*shape"]:
    return (entries >> 32).astype(jnp.int32)


def get_example_indices(entries: Int64[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    return entries.astype(jnp.uint32)


def slice_list(
    lists: Int64[Array, "features capacity"], feature: IntScalar, position: IntScalar, length: int
) -> Int64[Array, " length"]:
    return jax.lax.dynamic_slice(lists, (feature, position), (1, length))[0]


def fold_chunks[Carry](
    span: Span, process_chunk: Callable[[Array, int, Carry], Carry], carry: Carry
) -> Carry:
    """Fold `process_chunk(position, length, carry)` over `span`, in long and then short chunks.

    The last chunk may extend beyond `span.stop`.
    """

    def run_loop(
        state: tuple[Array, Carry], length: int, max_remainder: int
    ) -> tuple[Array, Carry]:
        def has_next_chunk(state: tuple[Array, Carry]) -> Array:
            position, _ = state
            return span.stop - position > max_remainder

        def step(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            position, carry = state
            return position + length, process_chunk(position, length, carry)

        return jax.lax.while_loop(has_next_chunk, step, state)

    state = run_loop((span.start, carry), _LONG_CHUNK_SIZE, max_remainder=_LONG_CHUNK_SIZE // 4)
    _, result = run_loop(state, _SHORT_CHUNK_SIZE, max_remainder=0)
    return result


def partition_span(
    workspace: Workspace, span: Span, feature: Int[Array, ""], cut: Int[Array, ""]
) -> Workspace:
    """Stably partition `span` of every list, as position `cut` divides the list of `feature`."""
    lists = workspace.lists
    features = jnp.arange(len(lists), dtype=jnp.int32)

    def mark_chunk(position: Array, length: int, goes_left: Array) -> Array:
        positions = position + jnp.arange(length)
        examples = get_example_indices(slice_list(lists, feature, position, length))
        # Entries beyond the span write to the last element, which belongs to no example.
        indices = jnp.where(positions < span.stop, examples, len(goes_left) - 1)
        return goes_left.at[indices].set(positions < cut, mode="promise_in_bounds")

    goes_left = fold_chunks(span, mark_chunk, workspace.goes_left)

    def scatter_chunk(
        position: Array, length: int, carry: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        scratch, previous_left_counts = carry
        entries, sources = slice_last_axis(lists, position, length), position + jnp.arange(length)
        is_left = gather(goes_left, get_example_indices(entries))
        left_counts = previous_left_counts[:, None] + jnp.cumsum(is_left, axis=1, dtype=jnp.int32)
        destinations = jnp.where(
            is_left, span.start + left_counts - 1, cut + sources - span.start - left_counts
        )
        slots = scratch.at[features[:, None], jnp.where(sources < span.stop, destinations, sources)]
        return slots.set(entries, mode="promise_in_bounds", unique_indices=True), left_counts[:, -1]

    scratch, _ = fold_chunks(span, scatter_chunk, (workspace.scratch, jnp.zeros_like(features)))

    def copy_chunk(position: Array, length: int, lists: Array) -> Array:
        chunk = slice_last_axis(scratch, position, length)
        return jax.lax.dynamic_update_slice(lists, chunk, (0, position))

    return Workspace(fold_chunks(span, copy_chunk, lists), scratch, goes_left)
