"""Communication between the processes of `jax.distributed`."""

from __future__ import annotations

import time

import jax
import numpy as np
from jax.experimental import multihost_utils

_POLL_SECONDS = 0.5


def gather_from_processes(array: np.ndarray) -> np.ndarray:
    """Return the `array` of every process, stacked along a new leading axis."""
    # No device rounds 32-bit integers, whereas one may convert float64 to float32.
    words = multihost_utils.process_allgather(array.reshape(-1).view(np.uint32))
    return words.view(array.dtype).reshape(-1, *array.shape)


def wait_for_processes() -> None:
    """Block until every process has arrived, including one that is slow or is being restarted.

    A collective operation would time out instead.
    """
    while True:
        try:
            with multihost_utils.live_devices(jax.devices()) as live_devices:
                is_complete = len(live_devices) == jax.device_count()
        except multihost_utils.ProcessFailureError:
            is_complete = False
        if is_complete:
            return
        time.sleep(_POLL_SECONDS)
