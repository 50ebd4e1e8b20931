"""Sweeps over the arguments of a function that builds a system.

The function may derive parameters, the initial state or the equations from an argument, so each
cell must have the system that `lyapjax spectrum` builds for the same values.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lyapjax.analysis.grid.parameter_grid import Grid, replace_leaves
from lyapjax.analysis.grid.parameter_names import locate_parameter
from lyapjax.analysis.spectrum import ACCURACY
from lyapjax.analysis.sweep import sweep
from lyapjax.cli.system_builder import SystemBuilder
from lyapjax.cli.system_groups import SystemGroup, group_systems
from lyapjax.core.memory import require_memory
from lyapjax.core.progress import Progress
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.options import RunOptions, RunSpec
from lyapjax.engine.drivers.problem import prepare_problem
from lyapjax.equations.state_structure import StateStructure
from lyapjax.results.axes import Axes
from lyapjax.results.spectrum import Spectrum
from lyapjax.results.sweep import Sweep
from lyapjax.storage.files import as_path, is_occupied
from lyapjax.systems import CATALOGUE

type GridAxes = dict[str, np.ndarray]

_ELEMENTS_PER_SYSTEM = 128
"""The approximate memory of one built system's record, in float64 elements."""


def run_factory_sweep(builder: SystemBuilder, axes: GridAxes, settings: dict[str, Any]) -> Sweep:
    """Return the sweep over `axes`. `settings` are keyword arguments of `lj.sweep`."""
    factory_axes = {name: axes[name] for name in builder.swept_names}
    other_axes = {name: values for name, values in axes.items() if name not in factory_axes}
    if not factory_axes or _only_forwards_arguments(builder, factory_axes):
        return sweep(_build_cell(builder, factory_axes, 0), axes, **settings)

    system_count = math.prod(map(len, factory_axes.values()))
    description = f"Building {system_count:,} systems"
    require_memory(
        system_count * _ELEMENTS_PER_SYSTEM, np.dtype(float), description, "Pass fewer values"
    )
    with contextlib.closing(Progress(settings.get("progress"))) as progress:
        tangent_counts = set()

        def build_and_report(index: int) -> System:
            progress.report("building", index / system_count)
            system = _build_cell(builder, factory_axes, index)
            tangent_counts.add(
                system.count_tangents(StateStructure.from_state(system.start()).size, None)
            )
            return system

        groups = group_systems(map(build_and_report, range(system_count)))
        if len(groups) == 1:
            system = _build_cell(builder, factory_axes, 0)
            if _matches_plain_grid(system, factory_axes, groups[0]):
                return sweep(system, axes, **settings)  # Its checkpoint is that of `lj.sweep`.
        if len(tangent_counts) > 1:
            settings = {"k": min(tangent_counts)} | settings
        results: list[Spectrum] = []
        for group, group_settings in zip(
            groups, _split_settings(settings, len(groups)), strict=True
        ):
            if len(groups) > 1:
                progress.report("systems", len(results) / len(groups))
            # Built again, because the function may read a global that the factory assigns.
            system = _build_cell(builder, factory_axes, next(iter(group.changed_leaves)))
            grid = Grid.from_arguments(system, other_axes or None, None)
            grid = grid.prepend_axis(len(group.changed_leaves), group.stack_varying_leaves())
            results.append(sweep(system, grid, **group_settings).without_axes())
    return _merge_results(results, groups, factory_axes | other_axes, axes)


def _build_cell(builder: SystemBuilder, axes: GridAxes, index: int) -> System:
    """Build the system at a row-major `index` of `axes`."""
    indices = np.unravel_index(index, tuple(map(len, axes.values())))
    return builder.build_system(
        {name: axes[name][i].item() for name, i in zip(axes, indices, strict=True)}
    )


def _only_forwards_arguments(builder: SystemBuilder, axes: GridAxes) -> bool:
    """Return whether each argument is stored under its own name and has no other effect.

    One traced call proves this for all values, and saves a call for each cell.
    """
    first_values = {name: values[:1].astype(float) for name, values in axes.items()}
    outcomes = []

    def inspect_system(tracers: Mapping[str, AnyArray]) -> None:
        system = builder.build_system(tracers)
        for name, tracer in tracers.items():
            field, index, leaf, _ = locate_parameter(system, name, "name in the grid,")
            if leaf is not tracer:
                return
            leaves = replace_leaves(getattr(system, field), {index: first_values[name].item()})
            system = system.replace(**{field: leaves})
        if not is_traced(system):
            # The catalogue's equations read only `params`, so they need not be traced.
            outcomes.append(builder.source in CATALOGUE or not _closes_over_tracer(system))

    # A factory need not be traceable. Its real errors are raised again by the concrete calls.
    with contextlib.suppress(Exception):
        jax.vmap(inspect_system)(first_values)
    return any(outcomes)


def _closes_over_tracer(system: System) -> bool:
    """Return whether a function of `system` reads a tracer from a closure, attribute or global."""
    options = RunOptions(k=1, progress=False)
    with prepare_problem(system, None, RunSpec(ACCURACY, lengths={}), options) as problem:
        return problem.is_traced


def _matches_plain_grid(system: System, axes: GridAxes, group: SystemGroup) -> bool:
    """Return whether a grid over the parameters of `system` gives the systems of `group`."""
    try:
        grid = Grid.from_arguments(system, axes, None)
    except (TypeError, ValueError):
        return False
    fields, expected = grid.get_cell_values(np.arange(grid.size)), group.stack_varying_leaves()
    leaves = {(field, index): x for field in fields for index, x in fields[field].items()}
    return leaves.keys() == expected.keys() and all(
        np.array_equal(leaves[path], expected[path]) for path in leaves
    )


def _split_settings(settings: dict[str, Any], group_count: int) -> list[dict[str, Any]]:
    """Return the settings of each group. Several groups need a checkpoint directory each."""
    if group_count == 1:
        return [settings]
    settings = settings | {"progress": False if settings.get("progress") is False else None}
    if "checkpoint" not in settings:
        return [settings] * group_count
    directory = as_path("checkpoint", settings["checkpoint"])
    paths = [Path(directory, f"group-{index:06}") for index in range(group_count)]
    if is_occupied(directory) and not paths[0].is_dir():
        raise ValueError(
            f"`--checkpoint` {directory} holds other files or a different problem. "
            "Pass a new path or an empty directory."
        )
    return [settings | {"checkpoint": path} for path in paths]


def _merge_results(
    results: list[Spectrum], groups: list[SystemGroup], computed_axes: GridAxes, axes: GridAxes
) -> Sweep:
    """Arrange the groups' results, whose cells follow `computed_axes`, in the order of `axes`."""
    rows = np.argsort(list(itertools.chain.from_iterable(group.changed_leaves for group in groups)))
    shape = tuple(map(len, computed_axes.values()))
    positions = [list(axes).index(name) for name in computed_axes]
    cell_ndim = np.ndim(results[0].status_code)

    def merge_arrays(*parts: np.ndarray) -> np.ndarray:
        merged = np.concatenate(parts)[rows].reshape(shape + parts[0].shape[cell_ndim:])
        return np.moveaxis(merged, range(len(shape)), positions)

    # With the largest size, no partial spectrum is mistaken for a complete one.
    variable_count = max(result.variables for result in results)
    results = [dataclasses.replace(result, variables=variable_count) for result in results]
    return Sweep(**vars(jax.tree.map(merge_arrays, *results)), axes=Axes(axes))
