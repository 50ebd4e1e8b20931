"""Exhaustive search for the split of one node that reduces its squared error most."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int32, Int64

from lyapjax.core.typing import BoolScalar
from lyapjax.surrogates.trees.arrays import gather, slice_last_axis
from lyapjax.surrogates.trees.sorted_lists import (
    Span,
    fold_chunks,
    get_example_indices,
    get_keys,
    slice_list,
)


class TreeLimits(NamedTuple):
    max_leaf_count: int
    max_depth: int
    min_leaf_size: int
    min_split_size: int


class Node(NamedTuple):
    """A node and its best split. With a leading axis, all nodes of a tree."""

    span: Span
    depth: Int[Array, "*nodes"]
    mean: Float[Array, "*nodes"]
    gain: Float[Array, "*nodes"]
    """The reduction in squared error. Negative if the node cannot be split or is already split."""
    feature: Int[Array, "*nodes"]
    cut: Int[Array, "*nodes"]
    """The position, in the list of `feature`, of the first example of the right child."""
    lower_key: Int32[Array, "*nodes"]
    """The sort key at position `cut - 1`."""
    upper_key: Int32[Array, "*nodes"]
    """The sort key at position `cut`."""


class _Split(NamedTuple):
    gain: Float[Array, ""]
    feature: Int[Array, ""]
    cut: Int[Array, ""]


class _SearchState(NamedTuple):
    prefix_sums: Float[Array, " features"]
    """For each list, the sum of the deviations in the chunks already searched."""
    best: _Split


def evaluate_node(
    lists: Int64[Array, "features capacity"],
    y: Float[Array, " capacity"],
    span: Span,
    depth: Int[Array, ""],
    limits: TreeLimits,
) -> Node:
    """Return the mean and the best split of the examples in `span`.

    A split with l and r examples on its sides has the gain (s − l μ)² (l + r) / (l r), where s is
    the sum of the targets on the left and μ is the mean of all.
    """
    start, stop = span
    size = (stop - start).astype(y.dtype)
    # Sums are of deviations from one of the targets. A large common offset then costs no precision,
    # and the mean of a constant node is exact.
    reference = y[get_example_indices(lists[0, start])]

    def get_deviations(entries: Int64[Array, "... length"], position: Array) -> Array:
        is_in_span = position + jnp.arange(entries.shape[-1]) < stop
        return jnp.where(is_in_span, gather(y, get_example_indices(entries)) - reference, 0)

    def sum_chunk(
        position: Array, length: int, carry: tuple[Array, BoolScalar]
    ) -> tuple[Array, BoolScalar]:
        total, is_varying = carry
        deviations = get_deviations(slice_list(lists, 0, position, length), position)
        return total + deviations.sum(), is_varying | deviations.any()

    initial_sum: tuple[Array, BoolScalar] = jnp.zeros_like(size), False
    total, is_varying = fold_chunks(span, sum_chunk, initial_sum)
    mean_deviation = total / size

    def search_chunk(position: Array, length: int, state: _SearchState) -> _SearchState:
        entries = slice_last_axis(lists, position, length)
        next_entries = slice_last_axis(lists, position + 1, length)
        sums = state.prefix_sums[:, None] + jnp.cumsum(get_deviations(entries, position), axis=1)
        cuts = position + 1 + jnp.arange(length)
        left_sizes, right_sizes = (cuts - start).astype(y.dtype), (stop - cuts).astype(y.dtype)
        is_large_enough = jnp.minimum(left_sizes, right_sizes) >= limits.min_leaf_size
        is_valid = is_large_enough & (get_keys(entries) < get_keys(next_entries))
        gains = (sums - left_sizes * mean_deviation) ** 2 * (size / (left_sizes * right_sizes))
        gains = jnp.where(is_valid, gains, -1)
        max_gains = gains.max(axis=1)
        feature = max_gains.argmax()
        candidate = _Split(max_gains[feature], feature, position + 1 + gains[feature].argmax())
        is_better = candidate.gain > state.best.gain
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), candidate, state.best)
        return _SearchState(sums[:, -1], best)

    can_split = is_varying & (depth < limits.max_depth) & (stop - start >= limits.min_split_size)
    initial_state = _SearchState(
        prefix_sums=jnp.zeros(len(lists), y.dtype),
        best=_Split(gain=-jnp.ones_like(size), feature=jnp.zeros_like(start), cut=stop),
    )
    search_span = Span(start, jnp.where(can_split, stop, 0))
    split = fold_chunks(search_span, search_chunk, initial_state).best
    lower_key, upper_key = get_keys(slice_list(lists, split.feature, split.cut - 1, 2))
    return Node(
        span=span,
        depth=depth,
        mean=reference + mean_deviation,
        gain=split.gain,
        feature=split.feature,
        cut=split.cut,
        lower_key=lower_key,
        upper_key=upper_key,
    )
