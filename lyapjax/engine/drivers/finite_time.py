"""The outline of a finite-time analysis: transient, new tangents, equal windows, self-checks."""

from __future__ import annotations

import abc

from jaxtyping import Float

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.engine.diagnostics.failures import estimate_step_bias, find_failure
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.transient import run_transient
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.steppers.base import AbstractStepper


class AbstractFiniteTimeQuantity(abc.ABC):
    """A function of the growth of given tangents over a finite time.

    An instance is a static argument of compiled code, so subclasses are frozen dataclasses.
    """

    def configure_orbit(
        self, stepper: AbstractStepper, orbit: OrbitState, interval: FloatScalar
    ) -> OrbitState:
        """Return the state from which the windows start."""
        return orbit

    @abc.abstractmethod
    def compute_values(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        windows: WindowResults,
        interval: FloatScalar,
    ) -> AnyArray:
        """Return the quantity, from the `orbit` at the end of the `windows`."""


def measure_finite_time(
    problem: Problem,
    quantity: AbstractFiniteTimeQuantity,
    tangents: Float[AnyArray, "k n"],
    *,
    transient: FloatScalar,
    interval: FloatScalar,
    window_count: int,
    label: str,
) -> tuple[AnyArray, OrbitState, IntScalar]:
    """Run `window_count` windows of length `interval` from `tangents`, after the `transient`.

    Returns:
        The values of `quantity`, the last orbit state, and the `Status` code of the self-checks,
        for `AbstractRunner.check_failure`.
    """
    runner, stepper = problem.runner, problem.stepper
    orbit = run_transient(problem, stepper, problem.init_orbit(stepper, tangents), transient, None)
    orbit, window_lengths = runner.apply(
        _start_windows, stepper, orbit, tangents, interval, quantity=quantity, count=window_count
    )
    orbit, windows = runner.advance(stepper, orbit, window_lengths, label=label)
    values, code = runner.apply(_summarize, stepper, orbit, windows, interval, quantity=quantity)
    return values, orbit, code


def _start_windows(
    stepper: AbstractStepper,
    orbit: OrbitState,
    tangents: Float[AnyArray, "k n"],
    interval: FloatScalar,
    *,
    quantity: AbstractFiniteTimeQuantity,
    count: int,
) -> tuple[OrbitState, Float[AnyArray, " windows"]]:
    orbit = orbit._replace(point=orbit.point._replace(tangents=tangents))
    xp = get_namespace(stepper, orbit, interval)
    window_lengths = xp.broadcast_to(stepper.to_time_units(interval), (count,))
    return quantity.configure_orbit(stepper, orbit, interval), window_lengths


def _summarize(
    stepper: AbstractStepper,
    orbit: OrbitState,
    windows: WindowResults,
    interval: FloatScalar,
    *,
    quantity: AbstractFiniteTimeQuantity,
) -> tuple[AnyArray, IntScalar]:
    code = find_failure(stepper, estimate_step_bias(stepper, orbit), windows.rank_deficient_count)
    return quantity.compute_values(stepper, orbit, windows, interval), code
