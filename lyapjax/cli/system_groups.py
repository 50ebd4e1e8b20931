"""Partitioning of a factory's systems into groups that can share one compiled sweep."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Hashable, Iterable
from typing import TypeGuard

import jax
import numpy as np

from lyapjax.compiler.cache_key import UncacheableError, make_cache_key
from lyapjax.dynamics.system import System

type LeafPath = tuple[str, int]
"""A field of a system, and the index of a leaf of that field."""

_SWEEPABLE_FIELDS = "params", "x0", "t0", "dt", "delay", "seed", "period"


@dataclasses.dataclass
class SystemGroup:
    """Systems that differ only in values that a sweep can vary between its cells."""

    first_leaves: dict[LeafPath, np.ndarray]
    changed_leaves: dict[int, dict[LeafPath, np.ndarray]] = dataclasses.field(default_factory=dict)
    """For each system's index, the leaves that differ from `first_leaves`."""

    def stack_varying_leaves(self) -> dict[LeafPath, np.ndarray]:
        """Return the leaves that vary, with a leading axis over the systems."""
        paths = sorted({path for leaves in self.changed_leaves.values() for path in leaves})
        return {
            path: np.stack(
                [x.get(path, self.first_leaves[path]) for x in self.changed_leaves.values()]
            )
            for path in paths
        }


def group_systems(systems: Iterable[System]) -> list[SystemGroup]:
    """Partition `systems`, in order of first appearance. Shared arrays are stored only once."""
    groups: dict[Hashable, SystemGroup] = {}
    for index, system in enumerate(systems):
        key, leaves = _split_system(system)
        group = groups.setdefault(key, SystemGroup(leaves))
        group.changed_leaves[index] = {
            path: leaf
            for path, leaf in leaves.items()
            if not np.array_equal(leaf, group.first_leaves[path])
        }
    return list(groups.values())


def _split_system(system: System) -> tuple[Hashable, dict[LeafPath, np.ndarray]]:
    """Return a key for what a sweep cannot vary, and copies of the leaves that it can."""
    key: list[Hashable] = [type(system)]
    sweepable = {}
    for field in dataclasses.fields(system):
        leaves, structure = jax.tree.flatten(getattr(system, field.name))
        key.append(structure)
        for index, leaf in enumerate(leaves):
            # An integer in `params` may be a size or an index, which the trace holds as a constant.
            kinds = "fc" if field.name == "params" else "fciu"
            is_array = isinstance(leaf, float | complex | int | np.number | np.ndarray | jax.Array)
            array = np.array(leaf) if is_array and not _is_prng_key(leaf) else None
            if array is not None and field.name in _SWEEPABLE_FIELDS and array.dtype.kind in kinds:
                sweepable[field.name, index] = array
                key.append((array.shape, array.dtype))
            else:
                key.append(_compute_leaf_key(leaf))
    return tuple(key), sweepable


def _is_prng_key(leaf: object) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _compute_leaf_key(leaf: object) -> Hashable:
    """Return a key that is equal only for leaves that behave identically."""
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        data = jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf
        return leaf.shape, leaf.dtype, hashlib.sha256(np.asarray(data).tobytes()).digest()
    try:
        return make_cache_key(leaf)
    except UncacheableError:  # It may read state that the factory modifies.
        return object()
