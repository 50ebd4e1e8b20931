"""An eager run that records its tangents at every window, for a backward pass in bounded memory.

The run is divided into *segments* of equal capacity. A *boundary* is the start or the end of a
window, so a segment of m windows has m + 1 boundaries.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from lyapjax.core.memory import require_memory
from lyapjax.core.typing import AnyArray, IntScalar
from lyapjax.engine.execution.eager import EagerRunner
from lyapjax.engine.execution.host_loop import iterate_slices
from lyapjax.engine.execution.threads import submit_task
from lyapjax.engine.qr.state import UNLIMITED_STEPS, OrbitState, WindowResults
from lyapjax.engine.qr.triangular_factor import TriangularFactor
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Float, Int

_SEGMENT_ELEMENT_COUNT = 2**19
"""The target size of the window results of one segment."""
_SEGMENT_WINDOW_RANGE = 16, 8192
"""The bounds on the number of windows in a segment."""
_MAX_CACHED_ELEMENTS = 2**26
"""The total size of the segments whose tangents are kept in memory."""
_WORKING_COPY_COUNT = 6
"""The copies of a segment's results that the backward pass can hold at once."""
_CACHE_LINE_BYTES = 64
_FORWARD_LABEL, _BACKWARD_LABEL = "vectors", "vectors, backward pass"


class RecordedSegment(NamedTuple):
    """Consecutive windows, with the arguments of `advance` that recompute them."""

    first_window: int
    orbit: OrbitState
    """The orbit at the start of the segment."""
    window_lengths: Float[AnyArray, " windows"]
    max_steps: IntScalar
    override_states: Float[AnyArray, "windows n"] | None
    windows: WindowResults
    """The results, without the tangents."""

    @property
    def window_count(self) -> int:
        return len(self.window_lengths)

    @property
    def end_window(self) -> int:
        return self.first_window + self.window_count


class Transitions(NamedTuple):
    """The tangent dynamics of a segment: window i maps `frames[i].T` to `frames[i + 1].T @ D @ U`.

    D is diag(exp(`growth[i]`)), and U is as in `TriangularFactor`.
    """

    frames: Float[np.ndarray, "windows+1 k n"]
    factorized_indices: Int[np.ndarray, " factorized"]
    """The windows in which D U is not the identity. The others deferred their factorization."""
    uppers: Float[np.ndarray, "factorized k k"]
    """U for each of those windows."""
    growth: Float[AnyArray, "windows k"]


class SegmentVectors(NamedTuple):
    """Lyapunov vectors along a segment."""

    vectors: Float[np.ndarray, "boundaries n k"]
    """Unit columns."""
    growth: Float[np.ndarray, "windows k"]
    """The growth of each vector over each window, in e-folds."""


type DeferredVectors = Callable[[], SegmentVectors]
"""The part of a segment's computation that no other segment depends on. Any thread can run it."""


class ForwardRecording:
    """A run whose `Transitions` are cached for the latest segments, and recomputed for the rest."""

    def __init__(
        self,
        runner: EagerRunner,
        stepper: AbstractStepper,
        orbit: OrbitState,
        *,
        allow_deferral: bool = True,
    ) -> None:
        """Start at `orbit`. Without `allow_deferral`, every recorded frame is orthonormal."""
        factor = TriangularFactor.init_per_window(stepper, allow_deferral=allow_deferral)
        self.stepper = stepper
        self.orbit = orbit._replace(triangular_factor=factor)
        self.segments: list[RecordedSegment] = []

        width = WindowResults.get_row_width(stepper, self.orbit)
        self.capacity = int(np.clip(_SEGMENT_ELEMENT_COUNT // width, *_SEGMENT_WINDOW_RANGE))
        """The maximum number of windows in a segment."""
        segment_size = self.capacity * width
        subject = f"The workspace for {stepper.layout.tangent_count} tangents"
        require_memory(_WORKING_COPY_COUNT * segment_size, stepper.dtype, subject, "Reduce `k`")
        self.runner = dataclasses.replace(runner, capacity=self.capacity)
        # Pairs of a segment's first window and a function that waits for its transitions.
        self._cache: collections.deque[tuple[int, Callable[[], Transitions]]] = collections.deque(
            maxlen=max(_MAX_CACHED_ELEMENTS // segment_size, 1)
        )

    @property
    def window_count(self) -> int:
        return self.segments[-1].end_window if self.segments else 0

    def extend(
        self,
        window_lengths: Float[AnyArray, " windows"],
        max_steps: IntScalar = UNLIMITED_STEPS,
        override_states: Float[AnyArray, "windows n"] | None = None,
    ) -> Float[np.ndarray, " k"]:
        """Record further windows, until the orbit fails, and return their total growth."""
        growth = np.zeros(self.stepper.layout.tangent_count)
        for rows in self.iterate_segments(len(window_lengths)):
            states = None if override_states is None else override_states[rows]
            segment = self._record_segment(window_lengths[rows], max_steps, states)
            # A matrix product is much faster than NumPy's sum over the rows of a narrow array.
            growth = growth + np.ones(len(segment.windows.growth)) @ segment.windows.growth
            if self.orbit.failure:
                break
        return growth

    def iterate_segments(self, window_count: int) -> Iterator[slice]:
        """Yield the rows of each segment, while progress refers to that part of the windows."""
        return iterate_slices(window_count, self.capacity, self.runner.progress)

    def discard_segments(self) -> None:
        """Treat the run so far as a transient."""
        self.orbit = self.orbit.reset_monitor(self.stepper)
        self.segments = []
        self._cache.clear()

    def concatenate_windows(self) -> WindowResults:
        """Return the results of all recorded windows, without the tangents."""
        results = [segment.windows for segment in self.segments]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)

    def iterate_backward(self, first_window: int) -> Iterator[RecordedSegment]:
        """Yield the segments from the last one to the one that contains `first_window`."""
        progress = self.runner.progress
        for segment in reversed(self.segments):
            visited_count = self.window_count - segment.first_window
            fraction = visited_count / (self.window_count - first_window)
            with progress.use_subrange(fraction, fraction):
                yield segment
            progress.report(_BACKWARD_LABEL, min(fraction, 1))
            if segment.first_window <= first_window:
                return

    def get_transitions(self, segment: RecordedSegment) -> Transitions:
        """Return the transitions of `segment`, which are recomputed if they are not cached."""
        if wait_for_transitions := dict(self._cache).get(segment.first_window):
            return wait_for_transitions()
        _, windows = self.runner.advance(
            self.stepper,
            segment.orbit,
            segment.window_lengths,
            segment.max_steps,
            label=_BACKWARD_LABEL,
            override_states=segment.override_states,
        )
        return self._decode_transitions(segment.orbit, windows)

    def _record_segment(
        self,
        window_lengths: Float[AnyArray, " windows"],
        max_steps: IntScalar,
        override_states: Float[AnyArray, "windows n"] | None,
    ) -> RecordedSegment:
        start, first_window = self.orbit, self.window_count
        self.orbit, windows = self.runner.advance(
            self.stepper,
            start,
            window_lengths,
            max_steps,
            label=_FORWARD_LABEL,
            override_states=override_states,
        )
        # These are copies, so that they do not keep the table with the tangents alive.
        results = jax.tree.map(np.array, windows._replace(tangents=None))
        # The page faults of new memory take as long as the run, so another thread incurs them.
        self._cache.append((first_window, submit_task(self._decode_transitions, start, windows)))
        segment = RecordedSegment(
            first_window, start, window_lengths, max_steps, override_states, results
        )
        self.segments.append(segment)
        return segment

    def _decode_transitions(self, start: OrbitState, windows: WindowResults) -> Transitions:
        assert windows.tangents is not None
        n, k = self.stepper.layout.state_size, self.stepper.layout.tangent_count
        table = np.asarray(windows.tangents)
        window_count = len(table)
        frames = _allocate_aligned((window_count + 1, k, n), table.dtype)
        frames[0] = start.point.tangents
        frames[1:] = table[:, : k * n].reshape(window_count, k, n)
        uppers = table[:, k * n :].reshape(window_count, k, k)

        is_factorized = np.abs(windows.growth) @ np.ones(k) != 0
        is_factorized |= (uppers != np.eye(k, dtype=table.dtype)).reshape(window_count, -1).any(1)
        indices = np.flatnonzero(is_factorized)
        return Transitions(frames, indices, uppers[indices], windows.growth.copy())


def pad_rows(rows: AnyArray, row_count: int) -> AnyArray:
    """Append uninitialized rows up to `row_count`, so that all segments share one compilation."""
    if len(rows) == row_count:
        return rows
    padded = _allocate_aligned((row_count, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an empty array that starts on a cache line, which XLA's CPU client does not copy."""
    size = math.prod(shape)
    buffer = np.empty(size + _CACHE_LINE_BYTES // dtype.itemsize, dtype)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // dtype.itemsize
    return buffer[offset : offset + size].reshape(shape)
