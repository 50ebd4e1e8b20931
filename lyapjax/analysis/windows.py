"""Division of a duration into the equal windows that an analysis reports."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lyapjax.core.memory import require_memory
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.core.validation import check_positive
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.qr.state import WindowResults

if TYPE_CHECKING:
    from jaxtyping import Float

_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-9, 1e-12
"""The rounding error by which `duration / interval` may fall short of an integer."""
_MAX_WINDOW_COUNT = 1e18
"""A bound that keeps the count finite, so that the memory check can reject it."""


def check_transient(transient: FloatScalar | None) -> float:
    """Validate `transient` for an analysis in which None means zero."""
    return 0.0 if transient is None else check_positive("transient", transient, allow_zero=True)


def count_windows(system: object, duration: object, interval: object) -> tuple[float, int]:
    """Return the validated interval, and the number of complete intervals in `duration`."""
    total, length = check_positive("duration", duration), check_positive("interval", interval)
    if total is None:
        raise TypeError("`duration` is required, because it sets the length of the result.")
    if length is None:
        length = system.step if isinstance(system, System) else 1.0
    if length is None:
        raise ValueError(
            "`interval` has no default, because this flow has no `dt`. Pass `interval`, the time "
            "between results."
        )
    if is_traced((total, length)):
        raise TypeError(
            "`duration` and `interval` set the shape of the result, so they cannot be traced. "
            "Pass plain numbers."
        )
    if length > total * (1 + _ABSOLUTE_TOLERANCE):
        raise ValueError(
            f"`interval` = {length:g} is longer than `duration` = {total:g}. Reduce `interval` or "
            "increase `duration`."
        )
    ratio = min(total / length, _MAX_WINDOW_COUNT)
    return length, math.floor(ratio * (1 + _RELATIVE_TOLERANCE) + _ABSOLUTE_TOLERANCE)


def make_window_times(
    problem: Problem, start_time: FloatScalar, interval: float, indices: range
) -> Float[AnyArray, " windows"]:
    """Return `start_time + i * interval`, the end of the i-th window, for each i in `indices`."""
    times = problem.runner.xp.arange(indices.start, indices.stop, dtype=problem.start.dtype)
    # These are in place, because allocating memory takes longer than iterating a small map.
    times *= interval
    times += start_time
    return times


def make_window_lengths(
    problem: Problem, interval: float, window_count: int
) -> Float[AnyArray, " windows"]:
    """Return the length of each window in time units, after checking that the results fit."""
    require_memory(
        1.5 * window_count * WindowResults.get_row_width(problem.stepper),
        problem.start.dtype,
        f"A result of {window_count:.3g} windows",
        "Increase `interval` or reduce `duration`",
    )
    return problem.runner.xp.broadcast_to(problem.stepper.to_time_units(interval), (window_count,))
