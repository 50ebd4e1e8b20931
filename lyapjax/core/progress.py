"""A progress bar that appears only in long runs."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, NoReturn

from lyapjax.core.validation import check_flag

if TYPE_CHECKING:
    from tqdm import tqdm

_DELAY_SECONDS = 2.0
_TERMINAL_REFRESH_SECONDS, _LOG_REFRESH_SECONDS = 0.2, 5.0


def check_progress(progress: object) -> bool | None:
    return None if progress is None else check_flag("progress", progress)


class Progress:
    """A bar on standard error: always if `is_enabled` is True, and after a delay if it is None."""

    def __init__(self, is_enabled: bool | None) -> None:
        delays = {True: 0.0, None: _DELAY_SECONDS, False: math.inf}
        self._delay = delays[check_progress(is_enabled)]
        self._start_time: float | None = None
        self._bar: tqdm[NoReturn] | None = None
        self._label = ""
        self._range = 0.0, 1.0

    def report(self, label: str, fraction: float) -> None:
        """Show that `fraction` of the current subrange is complete."""
        # The delay starts at the first report, so that compilation alone opens no bar.
        self._start_time = self._start_time or time.monotonic()
        if time.monotonic() - self._start_time < self._delay or not _has_stderr():
            return
        fraction = self._to_total_fraction(fraction)
        if self._bar is None or label != self._label:
            self.close()
            self._bar, self._label = _open_bar(label, fraction), label
        self._bar.update(fraction - self._bar.n)

    @contextlib.contextmanager
    def use_subrange(self, start: float, end: float) -> Iterator[None]:
        """Map the fractions reported inside the block to [`start`, `end`]."""
        outer_range = self._range
        self._range = self._to_total_fraction(start), self._to_total_fraction(end)
        try:
            yield
        finally:
            self._range = outer_range

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _to_total_fraction(self, fraction: float) -> float:
        start, end = self._range
        return min(start + fraction * (end - start), 1.0)


class ProgressAggregator:
    """The mean progress of `job_count` jobs of similar size, which any thread may report."""

    def __init__(self, progress: Progress, label: str, job_count: int) -> None:
        self._progress = progress
        self._label = label
        self._job_count = job_count
        self._fractions: dict[Hashable, float] = {}
        self._total = 0.0
        self._lock = threading.Lock()

    def report(self, job: Hashable, fraction: float) -> None:
        with self._lock:
            previous = self._fractions.get(job, 0.0)
            self._fractions[job] = max(fraction, previous)
            self._total += self._fractions[job] - previous
            self._progress.report(self._label, min(self._total / self._job_count, 1.0))


def _has_stderr() -> bool:
    # `sys.stderr` is None under `pythonw`, and a daemon may have closed it.
    return sys.stderr is not None and not getattr(sys.stderr, "closed", False)


def _open_bar(label: str, fraction: float) -> tqdm[NoReturn]:
    from tqdm import tqdm

    is_interactive = getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules
    return tqdm(
        desc=label,
        total=1.0,
        initial=fraction,
        leave=False,
        mininterval=_TERMINAL_REFRESH_SECONDS if is_interactive else _LOG_REFRESH_SECONDS,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {remaining} left",
    )
