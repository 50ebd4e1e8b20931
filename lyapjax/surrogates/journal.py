"""The file that stores tuning trials: an Optuna journal, with one JSON object on each line."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

from lyapjax.storage.files import check_writable
from lyapjax.surrogates.datasets import Dataset
from lyapjax.surrogates.fitting import Model
from lyapjax.surrogates.hyperparameters import get_hyperparameters
from lyapjax.surrogates.search_spaces import SearchSpace

_FORMAT_VERSION = 1
_JOURNAL_PREFIX = b'{"op_code"'
_LOCK_TIMEOUT_SECONDS = 5
"""The time after which the lock of a killed process is broken."""


def open_journal(path: Path) -> JournalStorage:
    """Open or create the journal at `path`, and discard an incomplete last line."""
    check_writable(path)
    if path.exists():
        with path.open("rb") as file:
            if not _JOURNAL_PREFIX.startswith(file.read(len(_JOURNAL_PREFIX))):
                raise ValueError(f"{path} is not a journal of trials. Pass another `storage` path.")
    lock = JournalFileOpenLock(str(path), grace_period=_LOCK_TIMEOUT_SECONDS)
    backend = JournalFileBackend(str(path), lock)
    with contextlib.ExitStack() as stack, path.open("r+b") as file:
        lock.acquire()
        stack.callback(lock.release)
        *lines, incomplete_line = file.read().split(b"\n")
        # A full disk leaves an incomplete line, which would corrupt the next appended line.
        file.truncate(file.tell() - len(incomplete_line))
    try:
        for line in lines:  # Optuna ignores an invalid last line, and fails once another follows.
            json.loads(line)
        return JournalStorage(backend)
    except (ValueError, LookupError, TypeError, AssertionError) as error:
        raise ValueError(f"{path} is damaged. Delete it to restart the search.") from error


def compute_study_name(
    model: Model,
    datasets: Sequence[Dataset],
    search_space: SearchSpace,
    budget: float | None,
    seed: int,
) -> str:
    """Return a name that is equal only for searches whose scores are comparable.

    A journal is resumed by this name, so the hashed text is part of the stored format.
    """
    description = repr((get_hyperparameters(model), (search_space, budget, seed)))
    # Memory addresses differ between processes.
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", description).encode())
    for data in datasets:
        for array in (data.inputs, data.targets):
            digest.update(np.ascontiguousarray(array).data)
    return f"lyapjax-{_FORMAT_VERSION}-{type(model).__name__}-{digest.hexdigest()[:16]}"
