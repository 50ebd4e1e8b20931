"""The Python loop around compiled chunks, which gives progress, cancellation and checkpoints."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import NamedTuple

from jaxtyping import PyTree

from lyapjax.core.progress import Progress
from lyapjax.storage.partial_checkpoint import PartialCheckpoint, PartialCheckpoints


class ChunkOutcome[State](NamedTuple):
    state: State
    progress: float
    """The argument of `report_progress`."""
    is_finished: bool


@dataclasses.dataclass(frozen=True)
class HostLoop:
    """The services that a run gets between two chunks."""

    checkpoints: PartialCheckpoints = dataclasses.field(default_factory=PartialCheckpoints)
    stop_event: threading.Event = dataclasses.field(default_factory=threading.Event)
    """Another thread sets it after an error or Ctrl-C."""

    def open_checkpoint(self, *inputs: PyTree) -> PartialCheckpoint:
        """Return the partial checkpoint of the run that `inputs` determine."""
        return self.checkpoints.open_entry(*inputs)

    def run_chunks[State](
        self,
        advance_chunk: Callable[[State], ChunkOutcome[State]],
        state: State,
        report_progress: Callable[[float], None],
        checkpoint: PartialCheckpoint | None = None,
    ) -> State:
        """Call `advance_chunk` until it has finished, and return the last state.

        Raises:
            CancelledError: If `stop_event` is set.
        """
        while not self.stop_event.is_set():
            outcome = advance_chunk(state)
            state = outcome.state
            if checkpoint:
                checkpoint.save_if_due(state, is_final=outcome.is_finished)
            report_progress(outcome.progress)
            if outcome.is_finished:
                return state
        raise CancelledError


def iterate_slices(count: int, size: int, progress: Progress | None = None) -> Iterator[slice]:
    """Yield consecutive slices of up to `size` of `count` rows.

    While the caller works on one, `progress` is restricted to that slice's fraction of the rows.
    """
    progress = progress or Progress(False)
    for start in range(0, count, size):
        stop = min(start + size, count)
        with progress.use_subrange(start / count, stop / count):
            yield slice(start, stop)
