"""Fields of finite-time Lyapunov exponents."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from lyapjax.analysis.grid.driver import run_grid
from lyapjax.analysis.grid.parameter_grid import Grid, GridLike
from lyapjax.analysis.grid.task import AbstractGridTask, CellOutput
from lyapjax.analysis.grid.time_reversal import reverse_time
from lyapjax.analysis.windows import check_transient
from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, FloatScalar, Json
from lyapjax.core.validation import (
    check_flag,
    check_positive,
    check_real,
)
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.finite_time import AbstractFiniteTimeQuantity, measure_finite_time
from lyapjax.engine.drivers.options import RunOptions, RunSpec, Tangents
from lyapjax.engine.drivers.problem import Problem, check_system
from lyapjax.engine.qr.factorization import normalize_tangents
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.results.ftle import FTLE
from lyapjax.results.grid import mask_failed_cells
from lyapjax.steppers.base import AbstractStepper, Accuracy

_FIELD_ACCURACY, _POINT_ACCURACY = Accuracy(1e-4, 1e-4), Accuracy(1e-10, 1e-9)
_INITIAL_QR_INTERVAL = np.int32(64)
_MAX_INITIAL_STEP = 0.1


@support_shard_map
def ftle(
    system: System,
    x0: PyTree = None,
    *,
    duration: float,
    grid: GridLike | None = None,
    backward: bool = False,
    transient: float = 0,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_steps: float | None = None,
    distributed: bool = False,
) -> FTLE:
    """Compute ln σ / duration, where σ is the largest singular value of the `fundamental_matrix`.

    The matrix comes from the tangent equations, so a cell does not depend on its neighbors, and it
    is rescaled during the run, so no duration is too long. Ridges of the forward field mark
    repelling Lagrangian coherent structures, and those of the backward field attracting ones.

    Args:
        duration: The time over which the stretching is measured, from the system's `t0`.
        grid: As for `sweep`: usually two entries of the initial state. Without it there is one
            orbit.
        backward: Whether to integrate from `t0` to `t0 - duration`. Only a smooth flow can.
        transient: The time for which each initial state is advanced first.
        seed: Selects the noise of a random system, which all the orbits share.
        checkpoint: A directory that stores the work, from which the same call resumes.

    The other arguments are those of `sweep`, but `distributed` is False by default.

    Example:
        >>> import numpy as np, lyapjax as lj
        >>> grid = {"x0[0]": np.linspace(0, 2, 40), "x0[1]": np.linspace(0, 1, 20)}
        >>> lj.ftle(lj.systems.double_gyre(), grid=grid, duration=10).exponents.shape
        (40, 20)
    """
    if not is_traced(check_real("duration", duration)) and duration < 0:
        raise ValueError(
            f"`duration` must be positive, not {duration:g}. Pass {-duration:g} and backward=True."
        )
    backward, duration = check_flag("backward", backward), check_positive("duration", duration)
    options = RunOptions(
        seed=seed,
        dtype=dtype,
        progress=progress,
        checkpoint=checkpoint,
        max_steps=max_steps,
        distributed=distributed,
    )
    _check_finite_dimensional(system)
    cells = Grid.from_arguments(system, grid, x0)
    cells.require_memory(6, "Pass a coarser `grid`")
    accuracy = _FIELD_ACCURACY if cells.axes else _POINT_ACCURACY
    task = _FtleTask(duration, check_transient(transient), backward, accuracy)
    output = run_grid(task, reverse_time(cells) if backward else cells, options)
    exponents = mask_failed_cells(output.status_code, output.values)
    signed_duration = get_namespace(duration).asarray(
        -duration if backward else duration, exponents.dtype
    )
    return FTLE(output.status_code, cells.get_result_axes(), exponents, signed_duration[()])


def _check_finite_dimensional(system: System) -> None:
    check_system(system)
    try:
        system.check_restartable("ftle")
    except TypeError:
        raise TypeError(
            "The state of a delay equation is a segment of its history, so it has no field over "
            "initial states. Use `local_exponents`, or `sweep` with a short `duration`."
        ) from None


@dataclasses.dataclass(frozen=True)
class _FtleTask(AbstractGridTask[CellOutput]):
    duration: float
    transient: float
    is_backward: bool
    accuracy: Accuracy
    name: str = "ftle"

    @property
    def spec(self) -> RunSpec:
        lengths = {"duration": self.duration, "transient": self.transient}
        return RunSpec(self.accuracy, lengths, Tangents.COLUMNS, factorize=normalize_tangents)

    @property
    def settings(self) -> Mapping[str, Json]:
        return {"transient": self.transient, "backward": self.is_backward}

    def make_template(self, problem: Problem) -> CellOutput:
        return CellOutput.make_template((), problem.stepper.dtype)

    def measure(self, problem: Problem) -> CellOutput:
        stepper = problem.stepper
        exponent, orbit, code = measure_finite_time(
            problem,
            _LargestStretchingRate(),
            np.eye(stepper.layout.state_size, dtype=stepper.dtype),
            transient=self.transient,
            interval=self.duration,
            window_count=1,
            label=self.name,
        )
        return CellOutput(exponent, problem.runner.check_failure(stepper, orbit, code).failure)


@dataclasses.dataclass(frozen=True)
class _LargestStretchingRate(AbstractFiniteTimeQuantity):
    def configure_orbit(
        self, stepper: AbstractStepper, orbit: OrbitState, interval: FloatScalar
    ) -> OrbitState:
        """Start with long steps and QR intervals, since most runs take only a few dozen steps.

        The loop corrects both guesses. With error control, no step-error monitor is needed.
        """
        if not stepper.traits.is_adaptive or stepper.traits.is_sampled:
            return orbit
        xp = get_namespace(stepper, orbit, interval)
        duration = xp.asarray(jax.lax.stop_gradient(interval) if is_traced(interval) else interval)
        step_size = xp.minimum(duration / _INITIAL_QR_INTERVAL, _MAX_INITIAL_STEP)
        return orbit._replace(
            point=orbit.point._replace(step_size=step_size.astype(stepper.dtype)),
            monitor=None,
            schedule=orbit.schedule._replace(qr_interval=_INITIAL_QR_INTERVAL),
        )

    def compute_values(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        windows: WindowResults,
        interval: FloatScalar,
    ) -> Float[AnyArray, ""]:
        xp, tangents = get_namespace(orbit, interval), orbit.point.tangents
        # A tangent that a map has reduced to zero still has the growth from before that.
        growth = xp.where(xp.any(tangents != 0, axis=1), windows.growth[0], -np.inf)
        max_growth = xp.max(growth)
        matrix = tangents * xp.exp(growth - xp.where(max_growth > -np.inf, max_growth, 0))[:, None]
        if len(matrix) == 2:  # A library call for each cell would take as long as its orbit.
            (a, b), (c, d) = matrix
            norm = (xp.hypot(a + d, b - c) + xp.hypot(a - d, b + c)) / 2
        else:
            norm = xp.linalg.norm(xp.nan_to_num(matrix), 2)
        return ((max_growth + xp.log(norm)) / interval).astype(stepper.dtype)
