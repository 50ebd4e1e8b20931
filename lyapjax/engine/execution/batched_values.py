"""Pytrees in which some leaves have a leading batch axis and the others are shared."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree, Shaped
from numpy.typing import ArrayLike

from lyapjax.core.typing import AnyArray


class Batched(NamedTuple):
    """Marks an array as having one entry for each member of a batch."""

    values: Shaped[AnyArray, "members ..."]


def mark_batched(tree: PyTree) -> PyTree:
    return jax.tree.map(Batched, tree)


def unmark_batched(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.values if is_batched(x) else x, tree, is_leaf=is_batched)


def is_batched(value: object) -> bool:
    return isinstance(value, Batched)


def map_batched(function: Callable[..., ArrayLike], *trees: PyTree) -> PyTree:
    """Apply `function` to the values of each batched leaf, and keep the shared leaves."""

    def map_leaf(first: Batched | ArrayLike, *others: Batched) -> PyTree:
        if not isinstance(first, Batched):
            return first
        return mark_batched(function(first.values, *(other.values for other in others)))

    return jax.tree.map(map_leaf, *trees, is_leaf=is_batched)


def take_members[Tree](tree: Tree, indices: ArrayLike | None) -> Tree:
    """Return the members of `tree` at `indices`, or all of them for None."""
    if indices is None:
        return tree
    return map_batched(lambda values: values[np.asarray(indices)], tree)


def label_batched(tree: PyTree, batched_label: object, shared_label: object) -> PyTree:
    """Return `tree` with a label in place of each leaf, as for `in_axes` or `in_specs`."""
    return jax.tree.map(
        lambda x: batched_label if is_batched(x) else shared_label, tree, is_leaf=is_batched
    )


def broadcast_shared(tree: PyTree, member_count: int) -> PyTree:
    """Return `tree` with each shared leaf copied for every member."""

    def broadcast_leaf(leaf: Batched | ArrayLike) -> Batched:
        if isinstance(leaf, Batched):
            return leaf
        return Batched(np.repeat(np.asarray(leaf)[None], member_count, axis=0))

    return jax.tree.map(broadcast_leaf, tree, is_leaf=is_batched)


def vmap_members[Result](function: Callable[..., Result], *arguments: PyTree) -> Result:
    """Return `function` of each member's `arguments`, vectorized with `vmap`."""
    in_axes = label_batched(arguments, 0, None)
    return mark_batched(jax.vmap(function, in_axes)(*unmark_batched(arguments)))


def map_groups[Result](
    function: Callable[..., Result], group_size: int, *arguments: PyTree
) -> Result:
    """Apply `function` to `group_size` members at a time, in a compiled loop."""
    leaves, structure = jax.tree.flatten(arguments, is_leaf=is_batched)
    batched_leaves = {index: leaf for index, leaf in enumerate(leaves) if is_batched(leaf)}

    def apply_to_group(group: dict[int, Batched]) -> Result:
        return function(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | group).values()))

    groups = map_batched(
        lambda x: x.reshape(len(x) // group_size, group_size, *x.shape[1:]), batched_leaves
    )
    return map_batched(lambda x: jax.lax.collapse(x, 0, 2), jax.lax.map(apply_to_group, groups))


def map_sequentially[Result](function: Callable[..., Result], *arguments: PyTree) -> Result:
    """Return `function` of each member's `arguments`, one member after another."""

    def apply_to_member(*member: PyTree) -> Result:
        result = function(*unmark_batched(map_batched(lambda x: x[0], member)))
        return mark_batched(jax.tree.map(lambda x: x[None], result))

    return map_groups(apply_to_member, 1, *arguments)
