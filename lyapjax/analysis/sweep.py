"""Parameter sweeps: the Lyapunov spectrum over a grid of parameters and initial states."""

from __future__ import annotations

import os

from jax.typing import DTypeLike
from jaxtyping import PyTree

from lyapjax.analysis.grid.driver import run_grid
from lyapjax.analysis.grid.parameter_grid import Grid, GridLike
from lyapjax.analysis.grid.spectrum_task import SpectrumTask
from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.run_length import RunLength
from lyapjax.core.validation import (
    check_positive,
)
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.options import RunOptions
from lyapjax.results.sweep import Sweep


@support_shard_map
def sweep(
    system: System,
    grid: GridLike | Grid,
    x0: PyTree = None,
    *,
    duration: float | None = None,
    transient: float | None = None,
    k: int | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_steps: float | None = None,
    distributed: bool = True,
) -> Sweep:
    """Compute the `spectrum` at every point of a grid, on all available cores or devices.

    A cell that fails has NaN exponents and a status that gives the cause, and the others finish.

    Args:
        grid: The values to try, by name. Each name is one axis of the result. It is a parameter
            ("rho", "pump.gain", or "params" if there is only one), an entry of one
            ("weights[0,1]"), "x0" for whole initial states, an entry of the initial state
            ("x0[2]"), "t0", "dt", or the "delay", "seed" or "period" of a system that has one.
        duration: The time that each cell averages over.
        tolerance: Run each cell until its standard errors are below this. With neither this nor
            `duration`, the target is 1% of each exponent.
        checkpoint: A directory that stores the work. The same call resumes from it, and a call
            with a longer `duration` or a smaller `tolerance` extends it.
        max_steps: A cell fails as "too slow" once it is projected to take more steps than this.
            The default is 1e8, unless the step and the duration are both fixed. Under `jit`,
            `vmap` or `grad` there is no default, and a cell fails once it has taken more.
        distributed: Whether the processes of `jax.distributed`, if it is initialized, divide the
            work. Each must then make the same call, and each gets the whole result.

    The other arguments are those of `spectrum`.

    Example:
        >>> import lyapjax as lj
        >>> result = lj.sweep(lj.systems.logistic(), {"r": [2.5, 3.2, 4.0, 4.5]}, duration=10_000)
        >>> result.exponents[:, 0].round(2)
        array([-0.69, -0.92,  0.69,   nan])
    """
    duration = check_positive("duration", duration)
    tolerance = check_positive("tolerance", tolerance)
    transient = check_positive("transient", transient, allow_zero=True)
    options = RunOptions(
        k=k,
        seed=seed,
        dtype=dtype,
        progress=progress,
        checkpoint=checkpoint,
        max_steps=max_steps,
        distributed=distributed,
    )
    cells = Grid.from_arguments(system, grid, x0, is_required=True)
    return compute_sweep(cells, RunLength(duration, tolerance), transient, options)


def compute_sweep(
    grid: Grid, length: RunLength, transient: float | None, options: RunOptions
) -> Sweep:
    """Return the sweep of `grid`, for arguments that have been validated."""
    duration, transient = grid.allocate_time(length.duration, transient)
    k = options.k or grid.state_structure.size
    grid.require_memory(4 * k + 8, "Pass a coarser `grid` or a smaller `k`")
    spectra = run_grid(SpectrumTask(length._replace(duration=duration), transient), grid, options)
    return Sweep(**vars(spectra), axes=grid.get_result_axes())
