"""Hashing pytrees of arrays. Checkpoints store these digests, so the algorithm is fixed."""

from __future__ import annotations

import hashlib

import jax
from jaxtyping import PyTree

from lyapjax.core.tracers import to_numpy

_DIGEST_LENGTH = 32


def compute_digest(*trees: PyTree) -> str:
    """Return a hexadecimal hash of the path, dtype, shape and bytes of every leaf."""
    sha256 = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(trees):
        array = to_numpy(leaf)
        dtype = leaf.dtype if isinstance(leaf, jax.Array) else array.dtype  # Names a key's PRNG.
        sha256.update(f"{jax.tree_util.keystr(path)} {dtype} {array.shape}".encode())
        sha256.update(array.tobytes())
    return sha256.hexdigest()[:_DIGEST_LENGTH]
