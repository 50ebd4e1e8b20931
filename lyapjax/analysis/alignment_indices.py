"""The alignment indices SALI and GALI, which distinguish chaotic orbits from regular ones."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from lyapjax.analysis.grid.driver import run_grid
from lyapjax.analysis.grid.parameter_grid import Grid, GridLike
from lyapjax.analysis.grid.task import AbstractGridTask, CellOutput
from lyapjax.analysis.windows import check_transient, count_windows
from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, FloatScalar, Json
from lyapjax.core.validation import (
    check_integer,
    check_positive,
)
from lyapjax.dynamics.system import System
from lyapjax.engine.autodiff.undefined_derivative import mark_derivative_undefined
from lyapjax.engine.drivers.finite_time import AbstractFiniteTimeQuantity, measure_finite_time
from lyapjax.engine.drivers.options import RunOptions, RunSpec
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.qr.state import OrbitState, WindowResults, make_random_tangents
from lyapjax.engine.qr.triangular_factor import TriangularFactor
from lyapjax.results.alignment_index import AlignmentIndex
from lyapjax.results.grid import mask_failed_cells
from lyapjax.steppers.base import AbstractStepper, Accuracy

_ACCURACY = Accuracy(1e-8, 1e-8)
"""A step error that makes a torus attract would look like chaos."""
_DEFAULT_WINDOW_COUNT = 1000
_MAX_DIVISOR_CANDIDATES = 10**5


@support_shard_map
def gali(
    system: System,
    x0: PyTree = None,
    *,
    duration: float,
    k: int = 2,
    interval: float | None = None,
    grid: GridLike | None = None,
    transient: float = 0,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_steps: float | None = None,
    distributed: bool = False,
) -> AlignmentIndex:
    """Compute the generalized alignment index: the volume that `k` unit tangent vectors span.

    They start orthonormal. On a chaotic orbit the index falls as exp(-t Σᵢ (λ₁ - λᵢ)). On a torus
    of a conservative system it levels off or falls as a power of t. It is computed from the
    triangular factor of the QR loop, so it keeps its relative accuracy however small it becomes.

    Args:
        k: The order, at least 2. The result holds the lower orders too.
        interval: The time between values. By default there are up to 1,000 of them, or for a
            grid only the last.
        grid: Initial states or parameters to vary, as for `sweep`.
        transient: The time for which the state is advanced before the tangent vectors start.
        seed: Selects the initial tangent vectors, and any noise.
        checkpoint: A directory that stores the work, from which the same call resumes.

    The other arguments are those of `sweep`, but `distributed` is False by default.

    Example:
        >>> import lyapjax as lj
        >>> result = lj.gali(lj.systems.henon(), duration=1000)
        >>> bool(result.log10[-1] < -800)
        True
    """
    k = check_integer("k", k, minimum=2)
    options = RunOptions(
        k=k,
        seed=seed,
        dtype=dtype,
        progress=progress,
        checkpoint=checkpoint,
        max_steps=max_steps,
        distributed=distributed,
    )
    cells = Grid.from_arguments(system, grid, x0)
    return _compute_index("GALI", k, cells, duration, interval, transient, options)


@support_shard_map
def sali(
    system: System,
    x0: PyTree = None,
    *,
    duration: float,
    interval: float | None = None,
    grid: GridLike | None = None,
    transient: float = 0,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_steps: float | None = None,
    distributed: bool = False,
) -> AlignmentIndex:
    """Compute the smaller alignment index: min(|a + b|, |a - b|) for two unit tangent vectors.

    It starts at √2, and equals GALI₂ once it is small. The arguments are those of `gali`.

    Example:
        >>> import lyapjax as lj
        >>> bool(lj.sali(lj.systems.henon_heiles(0.01), duration=1000).values[-1] > 0.01)
        True
    """
    options = RunOptions(
        k=2,
        seed=seed,
        dtype=dtype,
        progress=progress,
        checkpoint=checkpoint,
        max_steps=max_steps,
        distributed=distributed,
    )
    cells = Grid.from_arguments(system, grid, x0)
    return _compute_index("SALI", 2, cells, duration, interval, transient, options)


def _compute_index(
    name: str,
    k: int,
    grid: Grid,
    duration: float,
    interval: float | None,
    transient: float,
    options: RunOptions,
) -> AlignmentIndex:
    transient = check_transient(transient)
    if interval is None and not is_traced(duration) and check_positive("duration", duration):
        interval = duration if grid.axes else _choose_interval(grid.system, duration)
    interval, count = count_windows(grid.system, duration, interval)
    grid.require_memory(4 * count * k, "Pass a longer `interval` or a coarser `grid`")
    output = run_grid(_IndexTask(name, float(duration), interval, count, transient), grid, options)
    log10 = output.values
    if is_traced(log10):
        log10 = mark_derivative_undefined(True, log10, f"{name} has no derivative here.")
    times = interval * np.arange(1, count + 1, dtype=log10.dtype)
    log10 = mask_failed_cells(output.status_code, log10)
    return AlignmentIndex(output.status_code, grid.get_result_axes(), name, times, log10)


def _choose_interval(system: System, duration: float) -> float:
    """Return a multiple of any fixed step, which divides `duration` if a near one does."""
    if system.step is None or is_traced(system.step):
        return duration / _DEFAULT_WINDOW_COUNT
    step_count = max(round(duration / system.step), 1)
    min_steps = math.ceil(step_count / _DEFAULT_WINDOW_COUNT)
    candidates = range(min_steps, min(10 * min_steps, min_steps + _MAX_DIVISOR_CANDIDATES))
    window_steps = next((n for n in candidates if step_count % n == 0), min_steps)
    return min(window_steps * system.step, duration)


@dataclasses.dataclass(frozen=True)
class _IndexTask(AbstractGridTask[CellOutput]):
    name: str
    duration: float
    interval: float
    count: int
    transient: float

    @property
    def spec(self) -> RunSpec:
        lengths = {
            "duration": self.duration,
            "interval": self.interval,
            "transient": self.transient,
        }
        return RunSpec(_ACCURACY, lengths, has_many_windows=self.count > 1)

    @property
    def settings(self) -> Mapping[str, Json]:
        return {"interval": self.interval, "transient": self.transient}

    @property
    def window_count(self) -> int:
        return self.count

    def make_template(self, problem: Problem) -> CellOutput:
        shape = self.count, problem.stepper.layout.tangent_count - 1
        return CellOutput.make_template(shape, problem.stepper.dtype)

    def measure(self, problem: Problem) -> CellOutput:
        stepper = problem.stepper
        log10, orbit, code = measure_finite_time(
            problem,
            _LogarithmicIndex(is_sali=self.name == "SALI"),
            make_random_tangents(stepper, problem.seed, stepper.dtype),
            transient=self.transient,
            interval=self.interval,
            window_count=self.count,
            label=self.name,
        )
        return CellOutput(log10, problem.runner.check_failure(stepper, orbit, code).failure)


@dataclasses.dataclass(frozen=True)
class _LogarithmicIndex(AbstractFiniteTimeQuantity):
    is_sali: bool

    def configure_orbit(
        self, stepper: AbstractStepper, orbit: OrbitState, interval: FloatScalar
    ) -> OrbitState:
        return orbit._replace(triangular_factor=TriangularFactor.init_cumulative(stepper))

    def compute_values(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        windows: WindowResults,
        interval: FloatScalar,
    ) -> Float[AnyArray, "windows k-1"]:
        """Tangent j multiplies the volume by Rⱼⱼ over the norm of column j of R."""
        xp, k = get_namespace(orbit, windows), stepper.layout.tangent_count
        assert windows.tangents is not None
        growth = xp.cumsum(windows.growth, axis=0)
        upper = windows.tangents[:, -k * k :].reshape(-1, k, k)
        is_rank_deficient = xp.cumsum(windows.rank_deficient_count, axis=0) > 0
        log_volume, log_volumes = 0, []
        for j in range(1, k):
            # ln |Rᵢⱼ / Rⱼⱼ| for i < j, whose squares are summed relative to the largest.
            log_ratios = xp.log(xp.abs(upper[:, :j, j])) + growth[:, :j] - growth[:, j, None]
            shift = xp.max(log_ratios, axis=1, initial=0)
            squares = xp.exp(2 * (log_ratios - shift[:, None]))
            excess = xp.sum(squares, axis=1) + xp.expm1(-2 * shift)
            log_volume = xp.where(
                is_rank_deficient[:, j], -np.inf, log_volume - shift - xp.log1p(excess) / 2
            )
            log_volumes.append(log_volume)
        if self.is_sali:
            # GALI₂ is the sine of the angle between the two, and SALI the shorter chord.
            cosine = xp.sqrt(xp.abs(xp.expm1(2 * log_volume)))
            log_volumes = [log_volume + xp.log(2 / (1 + cosine)) / 2]
        return xp.stack(log_volumes, axis=1) / math.log(10)
