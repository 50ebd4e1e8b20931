"""The states of an orbit at equal intervals, as a grid task."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from lyapjax.analysis.grid.driver import run_grid
from lyapjax.analysis.grid.parameter_grid import Grid
from lyapjax.analysis.grid.task import AbstractGridTask, CellOutput
from lyapjax.core.status import Status
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, Codes, FloatScalar, Json
from lyapjax.dynamics.derived_map import DerivedMap
from lyapjax.engine.drivers.map_iteration import can_iterate_directly, iterate_map
from lyapjax.engine.drivers.options import RunOptions, RunSpec, Tangents
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.transient import run_transient
from lyapjax.engine.execution.batched_values import mark_batched, unmark_batched
from lyapjax.engine.qr.state import OrbitState
from lyapjax.results.grid import mask_failed_cells
from lyapjax.steppers.base import AbstractStepper, Accuracy


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingTask(AbstractGridTask[CellOutput]):
    """Records `variables` after each of `count` intervals, following the `transient`."""

    name: str
    accuracy: Accuracy
    variables: range
    count: int
    transient: float
    interval: float = 1.0
    includes_start: bool = False
    """Whether the state at the end of the transient is recorded too, together with its time."""
    is_explicit_map: bool = False
    """Whether a batch is iterated without the QR loop, and so needs no table of windows."""

    @property
    def spec(self) -> RunSpec:
        lengths = {
            "duration": self.count * self.interval,
            "interval": self.interval,
            "transient": self.transient,
        }
        has_many_windows = self.includes_start or self.window_count > 1
        return RunSpec(self.accuracy, lengths, Tangents.NONE, has_many_windows)

    @property
    def settings(self) -> Mapping[str, Json]:
        settings: dict[str, Json] = {"interval": self.interval, "transient": self.transient}
        if self.includes_start:  # A trajectory has every variable.
            return settings
        return settings | {
            "first variable": self.variables.start,
            "variable count": len(self.variables),
        }

    @property
    def window_count(self) -> int:
        return 1 if self.is_explicit_map else self.count

    def make_template(self, problem: Problem) -> CellOutput:
        dtype = problem.stepper.dtype
        shape = self.count + self.includes_start, len(self.variables)
        return CellOutput.make_template(shape, dtype, dtype if self.includes_start else None)

    def measure(self, problem: Problem) -> CellOutput:
        runner, stepper = problem.runner, problem.stepper
        first = run_transient(problem, stepper, problem.init_orbit(stepper), self.transient, None)
        time = runner.apply(OrbitState.get_time, first, stepper) if self.includes_start else None
        states, status_code = self._iterate_map(problem, first) or self._run_windows(problem, first)
        return CellOutput(states, status_code, time)

    def _iterate_map(
        self, problem: Problem, first: OrbitState
    ) -> tuple[Float[AnyArray, "*members rows variables"], Codes] | None:
        """Return the states and the status code, or None if the QR loop is required."""
        if not can_iterate_directly(problem, first, self.count, self.interval):
            return None
        stride = round(self.interval)
        rows = iterate_map(problem, first, self.count, stride, self.variables, self.name)
        rows = rows if self.includes_start else rows[1:]
        if not problem.is_batched:  # The QR loop finds the time of a failure.
            return None if np.isnan(np.min(rows)) else (rows, first.failure)
        code = mark_batched(Status.DIVERGED.code * np.isnan(rows[..., 0]).any(axis=0))
        orbit = problem.runner.check_failure(problem.stepper, first, code)
        return rows.swapaxes(0, 1), orbit.failure

    def _run_windows(
        self, problem: Problem, first: OrbitState
    ) -> tuple[Float[AnyArray, "*members rows variables"], Codes]:
        runner, stepper = problem.runner, problem.stepper
        window_lengths = runner.apply(
            _make_window_lengths, stepper, self.interval, count=self.count
        )
        last, windows = runner.advance(stepper, first, window_lengths, label=self.name)
        status_code = runner.check_failure(stepper, last, 0).failure
        columns = slice(self.variables.start, self.variables.stop)
        states = unmark_batched(windows.states)[..., columns]
        if self.includes_start:
            start = unmark_batched(first.point.state)[..., None, columns]
            states = runner.xp.concatenate([start, states], axis=-2)
        return states, status_code


def sample_iterates(
    name: str,
    grid: Grid,
    variables: range,
    count: int,
    transient: float,
    accuracy: Accuracy,
    options: RunOptions,
) -> CellOutput:
    """Return `variables` at `count` iterations of a map in each cell, or NaN where it failed."""
    grid.require_memory(2 * count * len(variables), "Pass fewer points or a coarser `grid`")
    task = SamplingTask(
        name=name,
        accuracy=accuracy,
        variables=variables,
        count=count,
        transient=transient,
        is_explicit_map=bool(grid.axes) and not isinstance(grid.system, DerivedMap),
    )
    output = run_grid(task, grid, options)
    return output._replace(values=mask_failed_cells(output.status_code, output.values))


def _make_window_lengths(
    stepper: AbstractStepper, interval: FloatScalar, *, count: int
) -> Float[AnyArray, " windows"]:
    length = stepper.to_time_units(interval)
    return get_namespace(stepper, interval).broadcast_to(length, (count,))
