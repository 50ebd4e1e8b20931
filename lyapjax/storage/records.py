"""Pytrees as NumPy record arrays, whose fields have the names of the stored format."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from lyapjax.storage.schema_v1 import STORED_NAMES


def to_records(tree: PyTree, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Return one array of `batch_shape`, with a field for each leaf of `tree`.

    Every leaf must have `batch_shape` as its leading axes.
    """
    leaves = {name: np.asarray(leaf) for name, leaf in _get_named_leaves(tree).items()}
    fields = [(name, leaf.dtype, leaf.shape[len(batch_shape) :]) for name, leaf in leaves.items()]
    records = np.empty(batch_shape, fields)
    for name, leaf in leaves.items():
        records[name] = leaf
    return records


def from_records[Tree](records: np.ndarray, template: Tree) -> Tree:
    """Invert `to_records`. A field that an earlier version lacked takes the value in `template`."""
    stored_names = records.dtype.names or ()
    leaves = [
        np.array(
            records[name]
            if name in stored_names
            else np.broadcast_to(default, records.shape + np.shape(default))
        )
        for name, default in _get_named_leaves(template).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _get_named_leaves(tree: PyTree) -> dict[str, ArrayLike]:
    return {
        STORED_NAMES[jax.tree_util.keystr(path, simple=True, separator=".")]: leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
