"""A trajectory that the caller supplies as `along`, to be followed in place of a free run."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import check_finite_array, check_positive
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.problem import Problem, check_system
from lyapjax.equations.state_structure import StateStructure, as_state
from lyapjax.results.grid import GridResult

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree

_ROUNDING_FACTOR = 1 + 1e-9
"""The factor by which a sum of window lengths may differ from a length that it should equal."""
_INTERVAL_TOLERANCE = 1e-3
"""The relative difference that is allowed between `interval` and the spacing of `along.times`."""


class SuppliedTrajectory(NamedTuple):
    """Windows that each start from a supplied state. The tangents continue across the windows."""

    system: System
    """The system, with `x0` and `t0` taken from the start of the trajectory."""
    end_states: PyTree
    """The state at the end of each window, along a leading axis."""
    window_lengths: Float[np.ndarray, " windows"]
    """In system time."""

    @classmethod
    def from_arguments(
        cls, system: System, x0: PyTree, along: PyTree, interval: float | None
    ) -> Self:
        """Validate `along`, which is a pytree of states or an object with `times` and `states`."""
        check_system(system)
        system.check_restartable("along")
        if x0 is not None:
            raise ValueError("The first state of `along` is the initial state. Omit `x0`.")
        if isinstance(along, GridResult) and along.axes:
            raise ValueError(
                f"`along` holds a grid of shape {along.shape}, but must be one orbit. Select a "
                "cell by its index, as in `result[0]`."
            )
        has_times = hasattr(along, "times") and hasattr(along, "states")
        states = as_state(along.states if has_times else along, "along")
        window_count = _count_states(states) - 1
        first_state = jax.tree.map(lambda leaf: leaf[0], states)
        _check_state_structure(system, states, first_state)

        interval = check_positive("interval", interval)
        if is_traced(interval):
            raise TypeError(
                "`interval` sets the shape of the result, so it cannot be traced. Pass a plain "
                "number."
            )
        if has_times and not (is_traced(along.times) and interval):
            lengths = _compute_window_lengths(along.times, window_count, interval)
        elif interval := interval or system.step:
            lengths = np.full(window_count, interval)
        else:
            raise ValueError("`along` has no times. Pass `interval`, the time between its states.")
        # A map needs integer lengths, so the one with the largest fractional part is validated.
        system.length("the time between states", float(lengths[np.argmax(lengths % 1)]))

        system = system.replace(x0=first_state, t0=along.times[0] if has_times else system.t0)
        return cls(system, jax.tree.map(lambda leaf: leaf[1:], states), lengths)

    def encode_windows(
        self, problem: Problem
    ) -> tuple[Float[AnyArray, " windows"], Float[AnyArray, "windows n"]]:
        """Return the arguments `window_lengths` and `override_states` of a runner's `advance`."""
        stepper, leading_shape = problem.stepper, self.window_lengths.shape
        states = problem.state_structure.flatten(self.end_states, stepper.dtype, leading_shape)
        return stepper.to_time_units(self.window_lengths), states

    def count_covering_windows(self, length: float, *, from_end: bool = False) -> int:
        """Return the smallest number of leading or trailing windows that cover `length`."""
        end_times = np.cumsum(self.window_lengths[::-1] if from_end else self.window_lengths)
        return int(np.searchsorted(end_times * _ROUNDING_FACTOR, length)) + (length > 0)

    def select_windows(
        self, leading_count: int, trailing_count: int, duration: float | None
    ) -> slice:
        """Return the windows to report, after discarding the given counts at the two ends.

        With a `duration`, these are the first remaining windows that fit into it.
        """
        start, stop = leading_count, len(self.window_lengths) - trailing_count
        if duration is not None and start < stop:
            end_times = np.cumsum(self.window_lengths[start:])
            is_long_enough = duration <= end_times[stop - start - 1] * _ROUNDING_FACTOR
            count = int(np.searchsorted(end_times, duration * _ROUNDING_FACTOR, side="right"))
            stop = start + count if is_long_enough else start
        if stop <= start:
            raise ValueError(
                f"`along` covers a time of {self.window_lengths.sum():g}, which leaves too few "
                "windows to report. Pass more states, or reduce `duration` or the time that is "
                "discarded, such as `transient`."
            )
        return slice(start, stop)


def _count_states(states: PyTree) -> int:
    leading_shapes = {leaf.shape[:1] for leaf in jax.tree.leaves(states)}
    if len(leading_shapes) > 1 or max(leading_shapes) < (2,):
        raise ValueError(
            f"`along` has shape {jax.tree.map(np.shape, states)}. Pass at least two states, on "
            "the leading axis of every array."
        )
    (state_count,) = max(leading_shapes)
    return state_count


def _check_state_structure(system: System, states: PyTree, first_state: PyTree) -> None:
    if system.x0 is None:
        return
    if StateStructure.from_state(first_state) != StateStructure.from_state(system.x0):
        raise ValueError(
            f"`along` has shape {jax.tree.map(np.shape, states)}, but a state has shape "
            f"{jax.tree.map(np.shape, system.x0)}. Pass the states with time as the leading axis."
        )


def _compute_window_lengths(
    times: ArrayLike, window_count: int, interval: float | None
) -> Float[np.ndarray, " windows"]:
    if is_traced(times):
        raise TypeError("`along.times` is traced. Pass `interval`, the time between the states.")
    times = check_finite_array("The values of `along.times`", times)
    if times.shape != (window_count + 1,) or np.any(np.diff(times) <= 0):
        raise ValueError(
            f"`along.times`, of shape {times.shape}, must hold one time for each of the "
            f"{window_count + 1} states, in increasing order."
        )
    lengths = np.diff(times)
    if interval and not np.allclose(lengths, interval, rtol=_INTERVAL_TOLERANCE, atol=0):
        raise ValueError(
            f"The spacing of `along.times` differs from `interval` = {interval:g}. Omit `interval`."
        )
    return lengths
