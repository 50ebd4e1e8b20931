"""The steps that `local_exponents` and `vectors` share, for a free run or a supplied trajectory."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from lyapjax.analysis.supplied_trajectory import SuppliedTrajectory
from lyapjax.analysis.windows import count_windows
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import check_positive
from lyapjax.dynamics.system import System
from lyapjax.engine.diagnostics.failures import estimate_step_bias
from lyapjax.engine.diagnostics.orbit_diagnostics import diagnose_orbit
from lyapjax.engine.drivers.measurement import Measurement
from lyapjax.engine.drivers.problem import Problem, check_system
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.engine.vectors.alignment import count_alignment_windows
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree


class WindowPlan(NamedTuple):
    """The validated arguments that determine the windows. Lengths are in system time."""

    system: System
    supplied: SuppliedTrajectory | None
    """The trajectory to follow, or None for a free run."""
    window_count: int
    """The windows to report in a free run, or all the windows of `supplied`."""
    duration: float | None
    interval: float | None
    """The length of each window. It can be None only if `supplied` gives the lengths."""
    transient: float | None
    """None for a transient that lasts until the tangents are aligned."""

    @classmethod
    def from_arguments(
        cls,
        system: System,
        x0: PyTree,
        *,
        duration: float | None,
        interval: float | None,
        transient: float | None,
        along: PyTree,
    ) -> Self:
        transient = check_positive("transient", transient, allow_zero=True)
        check_system(system)
        duration = check_positive("duration", duration)
        if along is None:
            duration, transient = system.allot(duration, transient)
            interval, window_count = count_windows(system, duration, interval)
            return cls(system, None, window_count, duration, interval, transient)
        supplied = SuppliedTrajectory.from_arguments(system, x0, along, interval)
        window_count = len(supplied.window_lengths)
        return cls(supplied.system, supplied, window_count, duration, interval, transient)

    @property
    def named_lengths(self) -> dict[str, float | None]:
        """The `lengths` argument of `prepare_problem`."""
        return {"duration": self.duration, "interval": self.interval, "transient": self.transient}

    def get_window_lengths(self, selection: slice) -> Float[np.ndarray, "windows 1"] | float:
        """Return the lengths of the selected windows, in a shape that broadcasts against growth."""
        if self.supplied is not None:
            return self.supplied.window_lengths[selection, None]
        assert self.interval is not None
        return self.interval

    def count_transient_windows(self, growth: Float[AnyArray, "windows k"]) -> int:
        """Return the number of recorded windows that belong to the transient.

        A free run discards its transient before it records any window.
        """
        if self.supplied is None:
            return 0
        if self.transient is None:
            return count_alignment_windows(growth)
        return self.supplied.count_covering_windows(self.transient)

    def select_windows(self, leading_count: int, trailing_count: int) -> slice:
        """Return the recorded windows to report, given the counts to discard at the two ends.

        A free run is extended by its trailing windows, whereas a supplied trajectory loses them.
        """
        if self.supplied is None:
            return slice(leading_count, leading_count + self.window_count)
        return self.supplied.select_windows(leading_count, trailing_count, self.duration)


def make_measurement[Result](
    problem: Problem,
    stepper: AbstractStepper,
    orbit: OrbitState,
    windows: WindowResults,
    result: Result,
) -> Measurement[Result]:
    """Return `result`, with the self-check statistics of the `windows` that ended at `orbit`."""
    return Measurement(
        result=result,
        orbit=orbit,
        diagnostics=diagnose_orbit(stepper, problem.start, orbit, windows),
        bias=estimate_step_bias(stepper, orbit),
        rank_deficient_count=problem.runner.xp.max(windows.rank_deficient_count),
    )
