"""Orbits, sampled at equal intervals."""

from __future__ import annotations

import os

from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from lyapjax.analysis.grid.driver import run_grid
from lyapjax.analysis.grid.parameter_grid import Grid, GridLike
from lyapjax.analysis.grid.sampling_task import SamplingTask
from lyapjax.analysis.grid.task import CellOutput
from lyapjax.analysis.windows import check_transient, count_windows
from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.options import RunOptions
from lyapjax.results.grid import mask_failed_cells
from lyapjax.results.trajectory import Trajectory
from lyapjax.steppers.base import Accuracy

_ACCURACY = Accuracy(short_run=1e-10, long_run=1e-9)


@support_shard_map
def trajectory(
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
) -> Trajectory:
    """Compute the state at the end of the transient, and after every `interval` from then on.

    Args:
        duration: The time to cover. A remainder shorter than `interval` is left out.
        interval: The time between two states. By default one iteration, or one step `dt`.
        grid: Initial states or parameters to vary, as for `sweep`. The states then have one
            leading axis for each name.
        transient: The time to discard first.
        checkpoint: A directory that stores the work, from which the same call resumes. Without
            a `grid`, a call with a longer `duration` extends it.

    The other arguments are those of `sweep`, but `distributed` is False by default.

    Example:
        >>> import lyapjax as lj
        >>> lj.trajectory(lj.systems.lorenz63(), duration=50, interval=0.01).states.shape
        (5001, 3)
        >>> lj.trajectory(lj.systems.henon(), duration=10, grid={"a": [1.2, 1.4]}).states.shape
        (2, 11, 2)
    """
    options = RunOptions(
        seed=seed,
        dtype=dtype,
        progress=progress,
        checkpoint=checkpoint,
        max_steps=max_steps,
        distributed=distributed,
    )
    cells = Grid.from_system(system, x0) if grid is None else Grid.from_arguments(system, grid, x0)
    interval, count = count_windows(cells.system, duration, interval)
    cells.system.length("duration", duration)
    structure = cells.state_structure
    cells.require_memory(count * structure.size, "Pass a longer `interval` or a shorter `duration`")
    task = SamplingTask(
        name="trajectory",
        accuracy=_ACCURACY,
        variables=range(structure.size),
        count=count,
        transient=check_transient(transient),
        interval=interval,
        includes_start=True,
    )
    output = run_grid(task, cells, options)
    return Trajectory(
        status_code=output.status_code,
        axes=cells.get_result_axes(),
        times=_make_times(cells, output, task),
        states=structure.unflatten(mask_failed_cells(output.status_code, output.values)),
    )


def _make_times(
    grid: Grid, output: CellOutput, task: SamplingTask
) -> Float[AnyArray, "*cells rows"]:
    """Return the sample times, which all cells share unless the grid varies `t0`."""
    xp = get_namespace(output)
    times = xp.arange(task.count + 1, dtype=output.values.dtype)
    times *= task.interval  # In place, since allocating takes longer than a small map's iterations.
    if grid.varies_field("t0"):
        return times + xp.asarray(output.time)[..., None]
    # A cell that failed during the transient has an earlier time.
    times += xp.max(output.time) if grid.axes else output.time
    return times
