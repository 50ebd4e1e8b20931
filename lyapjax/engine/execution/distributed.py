"""Dividing the batches of a grid among the processes of `jax.distributed`.

Process i of n takes batches i, i + n, ... So the processes communicate only at the end, and a
restarted process knows its batches.
"""

from __future__ import annotations

import jax
import numpy as np

from lyapjax.compiler.multihost import gather_from_processes, wait_for_processes


def has_several_processes() -> bool:
    return jax.process_count() > 1


def select_local_batches(batch_count: int) -> range:
    return range(jax.process_index(), batch_count, jax.process_count())


def check_same_call(call_digest: str) -> None:
    """Wait for all processes, and raise `ValueError` unless they have the same `call_digest`."""
    wait_for_processes()
    digests = gather_from_processes(np.frombuffer(call_digest.encode(), np.uint8))
    if np.any(digests != digests[0]):
        raise ValueError(
            "The processes of `jax.distributed` have made different calls, or have different "
            "devices. Make the same call in each, or pass `distributed=False`."
        )


def gather_batches(batches: np.ndarray) -> None:
    """Fill in the rows of `batches` that the other processes have computed, in place."""
    process_count, indices = jax.process_count(), np.arange(len(batches))
    # Every process must send the same number of rows.
    local_indices = np.resize(select_local_batches(len(batches)), len(indices[::process_count]))
    for process, rows in enumerate(gather_from_processes(batches[local_indices.astype(int)])):
        batches[process::process_count] = rows[: len(indices[process::process_count])]
