"""Poincaré sections of flows, and phase portraits of maps."""

from __future__ import annotations

import os
from collections.abc import Callable

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from lyapjax.analysis.grid.parameter_grid import Grid, GridLike
from lyapjax.analysis.grid.sampling_task import sample_iterates
from lyapjax.analysis.windows import check_transient, count_windows
from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.typing import FloatScalar
from lyapjax.core.validation import (
    check_positive,
)
from lyapjax.dynamics.poincare import poincare_map
from lyapjax.dynamics.stroboscopic import stroboscopic_map
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.options import RunOptions
from lyapjax.engine.drivers.problem import check_system
from lyapjax.results.section import Section
from lyapjax.steppers.base import Accuracy

_ACCURACY = Accuracy(short_run=1e-9, long_run=1e-9)


@support_shard_map
def section(
    system: System,
    x0: PyTree = None,
    *,
    duration: int = 1000,
    surface: Callable[..., FloatScalar] | None = None,
    direction: int = 1,
    period: float | Callable[..., FloatScalar] | None = None,
    grid: GridLike | None = None,
    transient: int = 0,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_steps: float | None = None,
    distributed: bool = False,
) -> Section:
    """Compute the iterates of a map, or the states of a flow on a surface or once per period.

    Args:
        duration: The number of points of each orbit.
        surface: As for `poincare_map`, with `direction`.
        period: As for `stroboscopic_map`.
        grid: Initial states or parameters to vary, as for `sweep`: {"x0": starts} gives many
            orbits.
        transient: The number of points to discard first.
        seed: Selects the noise of a random system.
        checkpoint: A directory that stores the work, from which the same call resumes.

    The other arguments are those of `sweep`, but `distributed` is False by default.

    Example:
        >>> import lyapjax as lj
        >>> lj.section(lj.systems.henon(), duration=500, transient=100).states.shape
        (500, 2)
    """
    check_system(system)
    options = RunOptions(
        seed=seed,
        dtype=dtype,
        progress=progress,
        checkpoint=checkpoint,
        max_steps=max_steps,
        distributed=distributed,
    )
    cells = Grid.from_arguments(_convert_to_map(system, surface, direction, period), grid, x0)
    point_count = cells.system.length("duration", check_positive("duration", duration))
    _, count = count_windows(cells.system, point_count, 1)
    structure = cells.state_structure
    output = sample_iterates(
        "section",
        cells,
        range(structure.size),
        count,
        check_transient(transient),
        _ACCURACY,
        options,
    )
    return Section(output.status_code, cells.get_result_axes(), structure.unflatten(output.values))


def _convert_to_map(
    system: System,
    surface: Callable[..., FloatScalar] | None,
    direction: int,
    period: float | Callable[..., FloatScalar] | None,
) -> System:
    if surface is None and not (np.isscalar(direction) and direction == 1):
        raise TypeError(
            f"`direction` is {direction!r}, but it selects among the crossings of a surface. "
            "Pass `surface` too."
        )
    if system.counts_iterations:
        if surface is not None or period is not None:
            raise TypeError("The section of a map is its iterates. Omit `surface` and `period`.")
        return system
    if surface is not None and period is None:
        return poincare_map(system, surface, direction)
    if period is not None and surface is None:
        return stroboscopic_map(system, period)
    raise TypeError(
        "A flow needs either a `surface`, such as surface=lambda t, x, p: x[0], or the `period` "
        "of its forcing. Pass exactly one."
    )
