"""Running a flow backward in time: y(s) = x(c − s) obeys dy/ds = −f(c − s, y) for any c."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable

import jax
from jaxtyping import PyTree

from lyapjax.analysis.grid.parameter_grid import Grid
from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.dynamics.driven import DrivenFlow
from lyapjax.dynamics.flow import Flow
from lyapjax.dynamics.hamiltonian import HamiltonianFlow


def reverse_time(grid: Grid) -> Grid:
    """Return the grid whose orbits follow the past of those of `grid`."""
    system = grid.system
    if isinstance(system, DrivenFlow):  # c is the end of the input.
        mirror_time = (len(jax.tree.leaves(system.inputs)[0]) - 1) * system.spacing
        changes = {"inputs": jax.tree.map(lambda u: u[::-1], system.inputs)}
    elif isinstance(system, Flow | HamiltonianFlow):
        system, mirror_time, changes = system.to_flow(), 0.0, {}
    else:
        raise TypeError(
            f"`backward` is True, but a {type(system).__name__} cannot be run backward: only the "
            "past of a smooth flow follows from its equations. Pass the inverse as a system of "
            "its own, if it has one."
        )
    function = AdaptedFunction(
        _compute_reversed_field, (system.function, mirror_time), "f(t, x, params)"
    )
    system = system.replace(function=function, t0=mirror_time - system.t0, **changes)
    targets = [
        target._replace(values=mirror_time - target.values) if target.field == "t0" else target
        for target in grid.targets
    ]
    return dataclasses.replace(grid, system=system, targets=targets)


def _compute_reversed_field(
    forward: tuple[Callable[..., PyTree], float], t: jax.Array, *arguments: PyTree
) -> PyTree:
    function, mirror_time = forward
    return jax.tree.map(operator.neg, function(mirror_time - t, *arguments))
