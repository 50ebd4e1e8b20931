"""Lyapunov spectra of maps and flows, with the sum of the exponents as the accuracy criterion."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator

import diffrax
import numpy as np

import lyapjax as lj
from benchmarks.harness.selection import Accuracy, Candidate
from benchmarks.problems.models import HENON, LORENZ, Model, build_lorenz96

MAX_RELATIVE_SUM_ERROR = 1e-5
"""The limit on |sum of the exponents − divergence|, as a fraction of |divergence|."""
_MAX_STANDARD_ERRORS = 6
_MAX_RELATIVE_DEVIATION = 0.01
"""Each exponent may differ from the reference by this fraction plus `_MAX_STANDARD_ERRORS`."""


@dataclasses.dataclass(frozen=True)
class SpectrumProblem:
    title: str
    model: Model
    duration: float
    """The averaging time, summed over all orbits."""
    transient: float
    leading_count: int | None = None
    """The number of exponents, or None for all."""
    interval: float | None = None
    """The window length of local exponents, which also fixes the peers' QR interval."""
    tolerance: float | None = None
    """The standard error at which lyapjax stops. Peers average over `duration` instead."""
    orbit_count: int = 1

    @property
    def k(self) -> int:
        return self.leading_count or self.model.size

    @property
    def is_divisible(self) -> bool:
        """Whether the average may be split among cores and vector lanes."""
        return bool(self.tolerance or self.orbit_count > 1)

    @property
    def qr_intervals(self) -> list[float]:
        """The times between QR factorizations that a peer tries, in increasing order."""
        return [self.interval] if self.interval else [self.model.dt * n for n in (25, 50, 100)]

    @property
    def step_sizes(self) -> list[float]:
        """The RK4 step sizes that a peer tries."""
        sizes = [self.model.dt * factor for factor in (0.5, 1, 2)]
        return [dt for dt in sizes if not self.interval or dt <= self.interval]

    def shrink(self) -> SpectrumProblem:
        """Return a version of the problem for smoke tests."""
        orbit_count = min(self.orbit_count, 64)
        model = build_lorenz96(16) if self.model.title.startswith("Lorenz 96") else self.model
        return dataclasses.replace(
            self,
            model=model,
            duration=1000 * model.dt * orbit_count,
            tolerance=self.tolerance and 0.05,
            orbit_count=orbit_count,
        )


PROBLEMS = {
    "lorenz": SpectrumProblem("Lorenz 63, one orbit of 4,000 time units", LORENZ, 4000, 20),
    "local": SpectrumProblem(
        "Lorenz 63, 100,000 windows of local exponents", LORENZ, 4000, 20, interval=0.04
    ),
    "henon": SpectrumProblem("Hénon, 2,000,000 iterations", HENON, 2_000_000, 1000),
    "lorenz96-40": SpectrumProblem(
        "Lorenz 96, all 40 exponents over 500 time units", build_lorenz96(40), 500, 20
    ),
    "lorenz96-400": SpectrumProblem(
        "Lorenz 96, all 400 exponents over 30 time units", build_lorenz96(400), 30, 6
    ),
    "lorenz96-10000": SpectrumProblem(
        "Lorenz 96, 16 of 10,000 exponents over 30 time units", build_lorenz96(10_000), 30, 6, 16
    ),
    # The variance of λ₁ over a time T is 0.021 / T, so an error of 2e-4 requires T = 525,000.
    "tolerance": SpectrumProblem(
        "Lorenz 63, to an error of 2e-4", LORENZ, 525_000, 20, tolerance=2e-4
    ),
    "sweep": SpectrumProblem(
        "Lorenz 63, a sweep of 4,096 orbits of 500", LORENZ, 4096 * 500, 20, orbit_count=4096
    ),
}


def build_call(problem: SpectrumProblem, **settings: object) -> Callable[[float], object]:
    """Return lyapjax's public call for `problem`, as a function of the duration."""
    system = problem.model.build_system(**settings)
    spectrum, sweep, local_exponents = lj.spectrum, lj.sweep, lj.local_exponents  # Imports them.
    shared = {"transient": problem.transient, "k": problem.k, "progress": False}
    if problem.tolerance:
        return lambda _: spectrum(system, tolerance=problem.tolerance, progress=False)
    if problem.orbit_count > 1:
        grid = {"x0": problem.model.build_initial_states(problem.orbit_count)}
        return lambda total: sweep(system, grid, duration=total / problem.orbit_count, **shared)
    if problem.interval:
        shared["interval"] = problem.interval
        return lambda duration: local_exponents(system, duration=duration, **shared)
    return lambda duration: spectrum(system, duration=duration, **shared)


def list_solver_settings(model: Model) -> dict[str, dict[str, object]]:
    """Return the settings over which lyapjax is tuned, by label."""
    settings: dict[str, dict[str, object]] = {"defaults": {}}
    if model.is_map:
        return settings
    for rtol in (1e-3, 1e-4, 3e-5, 1e-5):
        settings[f"rtol {rtol:g}"] = {"rtol": rtol}
    for dt in (model.dt * factor for factor in (0.5, 1, 2)):
        settings[f"RK4 at {dt:g}"] = {"dt": dt}
    for dt in (model.dt * factor for factor in (2, 3, 4)):
        settings[f"Tsit5 at {dt:g}"] = {"dt": dt, "solver": diffrax.Tsit5()}
    return settings


def list_candidates(problem: SpectrumProblem) -> Iterator[Candidate]:
    for label, settings in list_solver_settings(problem.model).items():
        yield Candidate(label, build_call(problem, **settings))


def build_criterion(problem: SpectrumProblem) -> Callable[[object, float], Accuracy]:
    """Return the function that assesses a result from a given fraction of the duration.

    Every exponent must agree with a default run of `lj.spectrum`. A full spectrum must also sum to
    the exact divergence, and the reported error is then the error of that sum. Otherwise it is the
    largest deviation from the reference, which consists mostly of sampling error.
    """
    single_orbit = dataclasses.replace(problem, interval=None, orbit_count=1)
    reference = build_call(single_orbit)(problem.duration / math.sqrt(problem.orbit_count))
    divergence = problem.model.divergence

    def assess(result: object, fraction: float) -> Accuracy:
        exponents = _extract_exponents(result)
        deviations = np.abs(exponents - reference.exponents)
        limits = _MAX_STANDARD_ERRORS * reference.error / math.sqrt(fraction)
        limits = limits + _MAX_RELATIVE_DEVIATION * np.abs(reference.exponents)
        is_consistent = bool(np.all(deviations <= limits))
        if problem.k < problem.model.size or math.isnan(divergence):
            return Accuracy(deviations.max(), is_consistent)
        error = abs(exponents.sum() - divergence)
        return Accuracy(error, is_consistent and error <= MAX_RELATIVE_SUM_ERROR * abs(divergence))

    return assess


def _extract_exponents(result: object) -> np.ndarray:
    if isinstance(result, lj.LocalExponents | lj.Sweep):
        return result.exponents.mean(axis=0)
    return result.exponents if isinstance(result, lj.Spectrum) else np.sort(result, None)[::-1]
