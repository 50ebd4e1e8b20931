"""Bifurcation diagrams, with the Lyapunov exponents of the same grid."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from lyapjax.analysis.grid.driver import run_grid
from lyapjax.analysis.grid.parameter_grid import Grid, GridLike
from lyapjax.analysis.grid.sampling_task import sample_iterates
from lyapjax.analysis.grid.task import AbstractGridTask, CellOutput
from lyapjax.analysis.sweep import compute_sweep
from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.run_length import RunLength
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray, Json
from lyapjax.core.validation import (
    check_index,
    check_integer,
    check_positive,
)
from lyapjax.dynamics.hybrid import ResetFlow
from lyapjax.dynamics.poincare import PoincareMap
from lyapjax.dynamics.stochastic import StochasticFlow
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.maxima import ROUND_STEPS, find_maxima
from lyapjax.engine.drivers.options import RunOptions, RunSpec, Tangents
from lyapjax.engine.drivers.problem import (
    Problem,
    make_tracing_error,
)
from lyapjax.results.bifurcation import Bifurcation
from lyapjax.results.grid import mask_failed_cells
from lyapjax.steppers.base import Accuracy
from lyapjax.storage.checkpoint import split_checkpoint

_ACCURACY = Accuracy(1e-7, 1e-7)
_MAP_TRANSIENT, _MAP_DURATION = 1000.0, 2000.0
_SKIPPED_MAXIMA = 300
_CONSTANT_RTOL = 1e-6
"""A variable whose range is below this fraction of another's lies on the Poincaré surface."""


class _Diagram(NamedTuple):
    output: CellOutput
    name: str
    """Of the quantity that the points show."""
    transient: float | None
    default_duration: float | None
    """For the exponents, like `transient`."""


@support_shard_map
def bifurcation(
    system: System,
    grid: GridLike,
    x0: PyTree = None,
    *,
    variable: int | None = None,
    points: int = 200,
    duration: float | None = None,
    transient: float | None = None,
    k: int = 1,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_steps: float | None = None,
    distributed: bool = False,
) -> Bifurcation:
    """Compute the iterates of a map or the maxima of a flow over a grid, and that grid's `sweep`.

    For another section of a flow, pass its `poincare_map` or `stroboscopic_map`. A flow that comes
    to rest shows its equilibrium value. Every cell starts from `x0`.

    Args:
        grid: As for `sweep`. The first name is the horizontal axis of the plot. A second, such as
            "x0", shows coexisting attractors.
        variable: The index, in the flattened state, of the variable to show. By default it is the
            first, or the second if the surface of a Poincaré map holds the first constant.
        points: The number of values to keep in each cell.
        duration: The time that the exponents average over. By default 2,000 iterations, or about
            300 maxima.
        transient: The time to discard first. By default 1,000 iterations, or 300 maxima.
        k: The number of exponents. With 0 only the diagram is computed.
        checkpoint: A directory that stores the work, from which the same call resumes. A call
            with a longer `duration` keeps the diagram and extends the exponents.

    The other arguments are those of `sweep`, but `distributed` is False by default.

    Example:
        >>> import lyapjax as lj
        >>> result = lj.bifurcation(lj.systems.logistic(), {"r": [2.5, 3.2]}, points=2)
        >>> result.points.round(3).tolist(), result.sweep.exponents[:, 0].round(2)
        ([[0.6, 0.6], [0.513, 0.799]], array([-0.69, -0.92]))
    """
    count, k = check_integer("points", points, minimum=1), check_integer("k", k, minimum=0)
    duration = check_positive("duration", duration)
    transient = check_positive("transient", transient, allow_zero=True)
    options = RunOptions(
        seed=seed,
        dtype=dtype,
        progress=progress,
        checkpoint=checkpoint,
        max_steps=max_steps,
        distributed=distributed,
    )
    if isinstance(system, ResetFlow | StochasticFlow):
        raise TypeError(
            f"The orbits of a {type(system).__name__} are not smooth enough to have maxima. "
            "Pass its `stroboscopic_map`."
        )
    cells = Grid.from_arguments(system, grid, x0, is_required=True)
    variable_count = cells.state_structure.size
    index = check_index("variable", 0 if variable is None else variable, variable_count)
    cells.system.length("duration", duration)
    if k:  # Otherwise the sweep would reject `k` only after the diagram had been computed.
        system.count_tangents(variable_count, k)
    duration, transient = cells.allocate_time(duration, transient)
    paths = (
        [None, None] if checkpoint is None else split_checkpoint(checkpoint, ["points", "sweep"])
    )
    diagram_options, sweep_options = (
        dataclasses.replace(options, checkpoint=path) for path in paths
    )

    if system.counts_iterations:
        may_be_constant = (
            variable is None and isinstance(system, PoincareMap) and variable_count > 1
        )
        variables = range(index, index + 1 + may_be_constant)
        diagram = _record_iterates(cells, variables, count, transient, diagram_options)
    else:
        diagram = _record_maxima(cells, index, count, transient, diagram_options)
    sweep = None
    if k:
        length = RunLength(diagram.default_duration if duration is None else duration)
        sweep = compute_sweep(
            cells, length, diagram.transient, dataclasses.replace(sweep_options, k=k)
        )
    status_code, values = diagram.output.status_code, diagram.output.values
    return Bifurcation(status_code, cells.get_result_axes(), values, sweep, diagram.name)


def _record_iterates(
    grid: Grid, variables: range, count: int, transient: float | None, options: RunOptions
) -> _Diagram:
    """Record the first of `variables`, or the second if there is one and the first is constant."""
    transient = _MAP_TRANSIENT if transient is None else transient
    output = sample_iterates("bifurcation", grid, variables, count, transient, _ACCURACY, options)
    column = int(len(variables) > 1 and _is_first_constant(output.values))
    output = output._replace(values=output.values[..., column])
    return _Diagram(output, f"x[{variables[column]}]", transient, _MAP_DURATION)


def _is_first_constant(points: Float[AnyArray, "*cells count 2"]) -> bool:
    if is_traced(points):
        raise TypeError("Under jit, vmap or grad, pass the `variable` of a Poincaré map to show.")
    orbits = np.reshape(points, (-1, *points.shape[-2:]))
    orbits = orbits[~np.isnan(orbits[:, 0, 0])]
    return bool(len(orbits) and np.ptp(orbits[..., 0]) <= _CONSTANT_RTOL * np.ptp(orbits[..., 1]))


def _record_maxima(
    grid: Grid, variable: int, count: int, transient: float | None, options: RunOptions
) -> _Diagram:
    grid.require_memory(3 * count, "Pass fewer `points` or a coarser `grid`")
    output = run_grid(_MaximaTask(variable, count, transient), grid, options)
    spacing = np.asarray(output.time)
    spacing = spacing[np.isfinite(spacing) & (output.status_code == 0)]
    typical_time = float(f"{_SKIPPED_MAXIMA * np.median(spacing):.2g}") if spacing.size else None
    output = output._replace(values=mask_failed_cells(output.status_code, output.values))
    transient = typical_time if transient is None else transient
    return _Diagram(output, f"maxima of x[{variable}]", transient, typical_time)


@dataclasses.dataclass(frozen=True)
class _MaximaTask(AbstractGridTask[CellOutput]):
    """Its `time` is the mean spacing of a cell's maxima."""

    variable: int
    count: int
    transient: float | None
    name: str = "bifurcation"

    @property
    def spec(self) -> RunSpec:
        lengths = {"transient": 0.0 if self.transient is None else self.transient}
        return RunSpec(_ACCURACY, lengths, Tangents.NONE)

    @property
    def settings(self) -> Mapping[str, Json]:
        return {"variable": self.variable, "points": self.count, "transient": self.transient}

    @property
    def window_count(self) -> int:
        return ROUND_STEPS

    def make_template(self, problem: Problem) -> CellOutput:
        return CellOutput.make_template((self.count,), problem.stepper.dtype, np.dtype(float))

    def measure(self, problem: Problem) -> CellOutput:
        if problem.is_traced:
            raise make_tracing_error("The search for maxima", "Pass a `poincare_map` of the flow.")
        skipped_count = _SKIPPED_MAXIMA if self.transient is None else 0
        maxima = find_maxima(
            problem, self.variable, self.count, self.transient or 0.0, skipped_count
        )
        return CellOutput(maxima.values, maxima.status_code, maxima.mean_spacing)
