"""The requested length of a run: a duration, an error tolerance, both, or neither."""

from __future__ import annotations

from typing import NamedTuple


class RunLength(NamedTuple):
    """The only arguments that may differ between two calls on one checkpoint."""

    duration: float | None = None
    tolerance: float | None = None

    @property
    def is_fixed(self) -> bool:
        return self.duration is not None and self.tolerance is None

    def extends(self, earlier: RunLength) -> bool:
        """Return whether this run can continue from the end of the `earlier` one."""
        if self.tolerance is None and not (self.is_fixed and earlier.is_fixed):
            return False
        if self.duration and self.duration < (earlier.duration or 0):
            return False
        return not earlier.tolerance or (self.tolerance or 0) <= earlier.tolerance

    def __str__(self) -> str:
        arguments = [f"{name}={value:g}" for name, value in self._asdict().items() if value]
        return " and ".join(arguments) or "no duration or tolerance"
