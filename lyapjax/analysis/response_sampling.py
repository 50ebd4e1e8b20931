"""Spectra at parameters near a system's own, on the attractor that its initial state leads to."""

from __future__ import annotations

import dataclasses
from typing import Self, cast

import numpy as np
from jaxtyping import Float, PyTree

from lyapjax.analysis.grid.driver import run_grid
from lyapjax.analysis.grid.parameter_grid import Grid
from lyapjax.analysis.grid.parameter_names import Parameter
from lyapjax.analysis.grid.spectrum_task import SpectrumTask
from lyapjax.analysis.spectrum_measurement import measure_spectrum
from lyapjax.compiler.backend import get_backend
from lyapjax.core.run_length import RunLength
from lyapjax.core.verdict import Verdict
from lyapjax.dynamics.system import System
from lyapjax.engine.diagnostics.classification import is_chaotic
from lyapjax.engine.drivers.options import RunOptions
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.resume_state import ResumeState
from lyapjax.engine.drivers.stopping import StoppingCriterion, compute_lane_work
from lyapjax.results.spectrum import Spectrum
from lyapjax.statistics.growth_series import BLOCK_COUNT
from lyapjax.steppers.base import AbstractStepper

_PILOT_RELATIVE_ERROR, _PILOT_BUDGET_FRACTION = 1e-2, 1 / 8
_ORBIT_COUNT_RANGE = 32, 1024
_ACCELERATOR_ELEMENTS = 2**18
_DEFAULT_WORK = 1.15e9
"""Of the last run of a call with no settings, in the units of `CompilationHints.cost`."""
_FIRST_DURATION_DIVISOR = 16
_MIN_STEP_COUNT, _MIN_LYAPUNOV_TIMES = 256, 100
_MIN_TRANSIENT_DIVISOR = 20
"""Each orbit discards at least its duration divided by this."""
_MIN_SAMPLE_SPACING = 7
"""In steps, between two initial states that are drawn from the pilot orbit."""
_SIGNIFICANT_ERRORS = 3
_MIN_RELATIVE_CONTRACTION = 0.01
"""The sum of a dissipative system's exponents, relative to the sum of their moduli."""


@dataclasses.dataclass(frozen=True)
class ResponseSampler:
    """Runs many orbits whose values of one parameter are spread evenly over an interval."""

    system: System
    parameters: list[Parameter]
    pilot: Spectrum
    """A rough spectrum at the system's own parameters."""
    initial_states: PyTree
    """One for each orbit, along a leading axis."""
    initial_times: Float[np.ndarray, " orbits"]
    has_random_phases: bool
    """Whether the initial states differ in phase, so that the end effects of the runs are noise."""
    transient: float
    first_duration: float
    max_duration: float
    options: RunOptions

    @classmethod
    def from_pilot_run(
        cls,
        system: System,
        parameters: list[Parameter],
        problem: Problem,
        transient: float | None,
        options: RunOptions,
    ) -> Self:
        """Measure a rough spectrum of `problem`, and choose the initial states and durations."""
        criterion = StoppingCriterion.from_length(problem.stepper, RunLength())
        criterion = criterion._replace(
            relative_error=_PILOT_RELATIVE_ERROR, budget=_PILOT_BUDGET_FRACTION * criterion.budget
        )
        pilot, end = measure_spectrum(problem, criterion, transient)
        stepper = end.configure_stepper(problem.stepper)
        lanes = get_backend().choose_lanes(stepper.hints, stepper.layout, _ACCELERATOR_ELEMENTS)
        orbit_count = int(np.clip(2 * lanes.lane_count, *_ORBIT_COUNT_RANGE))

        if has_random_phases := _is_independent_of_start(pilot):
            states, times = _sample_attractor(problem, stepper, end, orbit_count)
        else:
            states = np.tile(problem.start, (orbit_count, 1))
            times = np.full(orbit_count, problem.t0)

        step_size = float(end.series.duration / end.series.step_count)
        work_per_step = orbit_count * compute_lane_work(stepper.hints.cost, lanes.lane_count)
        max_duration = step_size * _DEFAULT_WORK * lanes.lane_count / work_per_step
        transient = float(end.start_time) if transient is None else transient
        leading_exponent = cast(float, pilot.exponents[0])
        min_duration = max(
            2 * transient,
            _MIN_STEP_COUNT * step_size,
            _MIN_LYAPUNOV_TIMES / leading_exponent if is_chaotic(pilot.verdict_code) else 0,
        )
        return cls(
            system=system,
            parameters=parameters,
            pilot=pilot,
            initial_states=problem.state_structure.unflatten(states),
            initial_times=times,
            has_random_phases=has_random_phases,
            transient=transient,
            first_duration=max(max_duration / _FIRST_DURATION_DIVISOR, min_duration),
            max_duration=max(max_duration, min_duration),
            options=options,
        )

    @property
    def offsets(self) -> Float[np.ndarray, " orbits"]:
        """The midpoints of equal subintervals of [-1, 1]."""
        count = len(self.initial_times)
        return (2 * np.arange(count) + 1) / count - 1

    def compute_spectra(self, varied: Parameter, half_width: float, duration: float) -> Spectrum:
        """Return a spectrum for each value `varied.value + half_width * offsets`."""
        # Every parameter has a value for each orbit, so that all of them share one compilation.
        values = {
            parameter: parameter.value + (parameter == varied) * half_width * self.offsets
            for parameter in self.parameters
        }
        grid = Grid.from_rows(self.system, values, self.initial_states, self.initial_times)
        transient = max(self.transient, duration / _MIN_TRANSIENT_DIVISOR)
        if step := self.system.step:
            duration, transient = np.ceil(np.divide([duration, transient], step)) * step
        return run_grid(
            SpectrumTask(RunLength(float(duration)), float(transient)), grid, self.options
        )


def _sample_attractor(
    problem: Problem, stepper: AbstractStepper, end: ResumeState, count: int
) -> tuple[Float[np.ndarray, "count n"], Float[np.ndarray, " count"]]:
    """Return `count` states, in random order, and their times from the orbit beyond `end`."""
    # An odd spacing avoids sampling only one phase of a cycle of even period.
    spacing = (
        np.int32(max(int(end.series.step_count) // (4 * BLOCK_COUNT), _MIN_SAMPLE_SPACING)) | 1
    )
    lengths = np.full(BLOCK_COUNT, np.inf)
    _, windows = problem.runner.advance(stepper, end.orbit, lengths, spacing, label="response")
    times = end.orbit.get_time(stepper) + np.cumsum(windows.elapsed) * stepper.time_unit
    permutation = np.random.default_rng(int(problem.seed)).permutation(max(count, BLOCK_COUNT))
    rows = permutation[:count] % BLOCK_COUNT
    return np.asarray(windows.states)[rows], np.asarray(times)[rows]


def _is_independent_of_start(spectrum: Spectrum) -> bool:
    """Return False for a conservative system or a line of equilibria, where the start matters."""
    exponents, error = spectrum.exponents, spectrum.error
    if spectrum.verdict == Verdict.FIXED_POINT:
        return bool(exponents[0] < -_SIGNIFICANT_ERRORS * error[0])
    if len(exponents) < spectrum.variables and is_chaotic(spectrum.verdict_code):
        return True  # A partial spectrum says nothing of the volume.
    contraction, total_rate = abs(np.sum(exponents)), np.sum(np.abs(exponents))
    threshold = max(_MIN_RELATIVE_CONTRACTION * total_rate, _SIGNIFICANT_ERRORS * np.sum(error))
    return bool(np.isinf(total_rate) or contraction > threshold)
