"""The problem of a batch of cells, derived from that of the grid's sample system."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from lyapjax.analysis.grid.parameter_grid import CellValues, Grid, replace_leaves
from lyapjax.core.cpu_count import count_usable_cpus
from lyapjax.core.memory import require_memory
from lyapjax.core.typing import AnyArray
from lyapjax.engine.diagnostics.derivative_check import check_derivatives
from lyapjax.engine.drivers.problem import Problem, count_working_elements
from lyapjax.engine.execution.batch_loop import BatchLoop
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.engine.execution.batched import BatchedRunner
from lyapjax.engine.execution.batched_values import Batched, mark_batched
from lyapjax.steppers.base import AbstractStepper

_CHECKED_CELL_COUNT = 8


class Batch(NamedTuple):
    problem: Problem
    """Every value in it that varies between the cells is `Batched`."""
    runner: BatchedRunner
    sample: Problem
    """The eager problem of the grid's sample system."""


def plan_batch(grid: Grid, sample: Problem) -> BatchPlan:
    """Return the plan of one batch, or raise `ValueError` if the batches do not fit in memory."""
    stepper = sample.stepper
    parameters = grid.get_cell_values(np.zeros(1, int)).get("params", {})
    parameter_count = sum(leaf.size for leaf in parameters.values())
    plan = BatchPlan.for_grid(stepper, grid.size, parameter_count)
    cell_count = min(count_usable_cpus() * plan.size, grid.size) if plan.is_on_host else 1
    element_count = count_working_elements(stepper.layout, sample.block_count) + 2 * parameter_count
    require_memory(
        cell_count * element_count,
        stepper.dtype,
        f"{cell_count} cells at once",
        "Pass a smaller `k`",
    )
    return plan


def check_cell_derivatives(grid: Grid, sample: Problem) -> None:
    """Check the JVP in further cells, since the sample's parameters may hide a mismatch."""
    stepper = sample.stepper
    has_overrides = any(
        x.properties.has_derivative_overrides for x in stepper.equations.iterate_parts()
    )
    if not (has_overrides and stepper.layout.tangent_count):
        return
    for cell in np.unique(np.linspace(0, grid.size - 1, _CHECKED_CELL_COUNT).astype(int)):
        values = grid.get_cell_values(np.array([cell]))
        equations = stepper.equations.with_parameters(values, lambda x: x[0, ...])
        start = _flatten_starts(grid, sample, values, 1)[0] if "x0" in values else sample.start
        check_derivatives(dataclasses.replace(stepper, equations=equations), start, sample.t0)


def make_batch(
    grid: Grid,
    sample: Problem,
    cells: Int[np.ndarray, " cells"],
    batch_loop: BatchLoop,
    report_time: Callable[[float], None],
) -> Batch:
    size, stepper, start, t0 = batch_loop.plan.size, sample.stepper, sample.start, sample.t0
    # Repeats of the cells pad the batch, and stay inactive.
    values = grid.get_cell_values(np.resize(cells, size))
    if "seed" in values:  # A seeded system adds the call's seed to its own.
        values["seed"] = {0: values["seed"][0].astype(np.uint32) + sample.seed}
    changes = {"equations": stepper.equations.with_parameters(values, Batched)}
    if "dt" in values:  # A stepper with events keeps the time unit 1, and has `dt` as a field.
        field = "dt" if stepper.traits.is_adaptive else "time_unit"
        changes[field] = mark_batched(values["dt"][0].astype(stepper.dtype))
    if "t0" in values:
        t0 = mark_batched(values["t0"][0].astype(stepper.dtype))
    if "x0" in values:
        start = mark_batched(_flatten_starts(grid, sample, values, size))
    stepper = dataclasses.replace(stepper, **changes).with_start(start)  # type: ignore[arg-type]

    runner = BatchedRunner(batch_loop, len(cells), start, report_time, sample.runner.max_steps)
    if stepper.traits.has_derived_time_unit:
        stepper = dataclasses.replace(stepper, time_unit=runner.apply(_compute_time_unit, stepper))
    problem = dataclasses.replace(sample, stepper=stepper, runner=runner, start=start, t0=t0)
    return Batch(problem, runner, sample)


def _flatten_starts(
    grid: Grid, sample: Problem, values: CellValues, cell_count: int
) -> Float[np.ndarray, "cells n"]:
    states = jax.tree.map(lambda x: np.broadcast_to(x, (cell_count, *x.shape)), grid.system.x0)
    states = replace_leaves(states, values["x0"])
    return np.asarray(sample.state_structure.flatten(states, sample.stepper.dtype, (cell_count,)))


def _compute_time_unit(stepper: AbstractStepper) -> Float[AnyArray, ""]:
    return stepper.compute_time_unit()
