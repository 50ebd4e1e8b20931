"""Best-first growth of one tree in one compiled loop: the leaf of largest gain is split next."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int64

from lyapjax.compiler.backend import jit_with_wide_vectors
from lyapjax.core.devices import has_float64_support
from lyapjax.surrogates.trees.arrays import (
    compute_binary_scale,
    compute_threshold,
    from_sort_keys,
    pad_to_length,
    round_up_to_power_of_two,
)
from lyapjax.surrogates.trees.exact_split import Node, TreeLimits, evaluate_node
from lyapjax.surrogates.trees.linked_forest import NodeArrays
from lyapjax.surrogates.trees.sorted_lists import Span, Workspace, get_list_capacity, partition_span

_GROUP_SIZE = 256
"""The maximum gain of each group of nodes is cached, to find the best leaf without a full scan."""


class _GrowthState(NamedTuple):
    """A partly grown tree. A left child has an odd index, and its sibling has the next index."""

    node_count: Int[Array, ""]
    nodes: Node
    parent_indices: Int[Array, " capacity"]
    group_gains: Float[Array, " groups"]
    split_index: Int[Array, ""]
    """The index of the leaf that is being split."""
    split_node: Node
    """A copy of that leaf. Reading it from `nodes` would stop XLA from updating them in place."""
    workspace: Workspace


def estimate_peak_words(shape: tuple[int, ...], limits: TreeLimits, *, worker_count: int) -> int:
    """Return the peak memory in 64-bit words, with `worker_count` trees growing concurrently."""
    example_count, feature_count = shape
    entry_count = get_list_capacity(example_count) * feature_count
    node_words = 4 * limits.max_leaf_count * len(Node._fields)
    return entry_count + worker_count * (3 * entry_count + node_words)


def grow_tree(
    lists: Int64[np.ndarray, "features capacity"], y: Float[np.ndarray, " m"], limits: TreeLimits
) -> NodeArrays:
    """Return the tree for the targets `y`, computed in float64 if the device supports it."""
    scale, has_float64 = compute_binary_scale(y), has_float64_support()
    offset = 0 if has_float64 else np.median(y / scale)
    targets = (y / scale - offset).astype(np.float64 if has_float64 else np.float32)
    node_capacity = round_up_to_power_of_two(2 * limits.max_leaf_count, minimum=8 * _GROUP_SIZE)
    with jax.enable_x64(True):
        padded_targets = pad_to_length(targets, lists.shape[1])
        nodes, parent_indices, node_count = jax.device_get(
            _run_growth_loop_jitted(node_capacity, lists, padded_targets, len(y), limits)
        )
    nodes = jax.tree.map(lambda field: field[:node_count], nodes)
    left = np.arange(node_count)
    left[parent_indices[1:node_count:2]] = np.arange(1, node_count, 2)
    threshold = compute_threshold(from_sort_keys(nodes.lower_key), from_sort_keys(nodes.upper_key))
    value = (nodes.mean.astype(np.float64) + offset) * scale
    return NodeArrays(left, nodes.feature, threshold, value[:, None])


def _add_child(
    state: _GrowthState, y: Float[Array, " capacity"], limits: TreeLimits
) -> _GrowthState:
    """Add the next child of the leaf being split. After the right child, select the next leaf."""
    index, parent = state.node_count, state.split_node
    is_left, (start, stop), cut = index % 2 == 1, parent.span, parent.cut
    # The right child partitions an empty span. A `lax.cond` would make XLA copy the workspace.
    unpartitioned = Span(start, jnp.where(is_left, stop, 0))
    workspace = partition_span(state.workspace, unpartitioned, parent.feature, cut)
    span = Span(jnp.where(is_left, start, cut), jnp.where(is_left, cut, stop))
    child = evaluate_node(workspace.lists, y, span, parent.depth + 1, limits)

    nodes = state.nodes._replace(gain=state.nodes.gain.at[state.split_index].set(-1))
    nodes = jax.tree.map(lambda field, value: field.at[index].set(value), nodes, child)
    parent_indices = state.parent_indices.at[index].set(state.split_index)
    gains = nodes.gain.reshape(-1, _GROUP_SIZE)
    changed_groups = jnp.stack([state.split_index, index]) // _GROUP_SIZE
    group_gains = state.group_gains.at[changed_groups].set(gains[changed_groups].max(axis=1))

    best_group = group_gains.argmax()
    best_index = best_group * _GROUP_SIZE + gains[best_group].argmax()
    split_index = jnp.where(is_left, state.split_index, best_index)
    split_node = jax.tree.map(lambda field: field[split_index], nodes)
    return _GrowthState(
        index + 1, nodes, parent_indices, group_gains, split_index, split_node, workspace
    )


def _run_growth_loop(
    node_capacity: int,
    lists: Int64[Array, "features capacity"],
    y: Float[Array, " capacity"],
    example_count: Int[Array, ""],
    limits: TreeLimits,
) -> tuple[Node, Int[Array, " nodes"], Int[Array, ""]]:
    """Return the nodes, the index of each node's parent, and the number of nodes in use."""

    def should_continue(state: _GrowthState) -> Bool[Array, ""]:
        has_capacity = state.node_count < 2 * limits.max_leaf_count - 1
        can_split = has_capacity & (state.split_node.gain >= 0)
        return can_split | (state.node_count % 2 == 0)  # An even count lacks a right child.

    # The root is created as the right child of a sentinel whose split sends nothing to the left.
    zero, no_gain, zero_key = jnp.zeros((), int), -jnp.ones((), y.dtype), jnp.int32(0)
    sentinel = Node(
        span=Span(zero, zero + example_count),
        depth=zero - 1,
        mean=no_gain,
        gain=no_gain,
        feature=zero,
        cut=zero,
        lower_key=zero_key,
        upper_key=zero_key,
    )
    nodes = jax.tree.map(lambda value: jnp.full(node_capacity, value), sentinel)
    initial_state = _GrowthState(
        node_count=zero,
        nodes=nodes,
        parent_indices=jnp.zeros(node_capacity, int),
        group_gains=nodes.gain[::_GROUP_SIZE],
        split_index=zero,
        split_node=sentinel,
        workspace=Workspace.from_lists(lists),
    )
    state = jax.lax.while_loop(
        should_continue, lambda state: _add_child(state, y, limits), initial_state
    )
    return state.nodes, state.parent_indices, state.node_count


_run_growth_loop_jitted = jit_with_wide_vectors(_run_growth_loop, static_argnums=0)
