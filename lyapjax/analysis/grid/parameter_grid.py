"""A grid of systems: which numbers vary, and their values in each cell."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree
from numpy.typing import ArrayLike

from lyapjax.analysis.grid.axis_values import (
    AxisValues,
    check_axis_values,
    convert_axis_values,
    convert_initial_states,
)
from lyapjax.analysis.grid.parameter_names import Parameter, locate_parameter
from lyapjax.core.formatting import format_value
from lyapjax.core.memory import require_memory
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.problem import check_system
from lyapjax.equations.state_structure import StateStructure, flatten_series
from lyapjax.results.axes import Axes
from lyapjax.storage.digest import compute_digest

_MAX_CORNER_COUNT = 64
_UNNAMED_AXIS = "(index)"

type GridLike = Mapping[str, PyTree]
"""The values along each axis, by name. See `sweep`."""
type CellValues = dict[str, dict[int, AnyArray]]
"""The leaves that vary, by the name of the system's field and their index within it."""


class AxisTarget(NamedTuple):
    """Axis number `axis` assigns its `values` to `entry` of one leaf of the system's `field`."""

    axis: int
    field: str
    leaf_index: int
    entry: tuple[int, ...]
    values: AxisValues


@dataclasses.dataclass(frozen=True)
class Grid:
    """Every combination of the values along `axes`. Cells are numbered in row-major order."""

    system: System
    axes: dict[str, AxisValues]
    targets: list[AxisTarget]

    @classmethod
    def from_arguments(
        cls, system: System, grid: GridLike | Grid | None, x0: PyTree, *, is_required: bool = False
    ) -> Grid:
        """Return the grid of an analysis function's arguments. Without `grid` it has one cell."""
        if isinstance(grid, Grid):
            return grid
        check_system(system)
        if x0 is not None:
            system = _replace_initial_state(system, x0)
        if grid is None and not is_required:
            return cls(system, {}, [])
        return cls._from_mapping(system, grid)

    @classmethod
    def from_system(cls, system: System, x0: PyTree) -> Self:
        """Return the grid of one cell, whose `x0` may have any structure."""
        check_system(system)
        return cls(system if x0 is None else system.replace(x0=x0), {}, [])

    @classmethod
    def from_rows(
        cls,
        system: System,
        parameters: Mapping[Parameter, AxisValues],
        states: PyTree,
        times: Float[np.ndarray, " cells"],
    ) -> Self:
        """Return a grid with one axis, along which `parameters`, `x0` and `t0` vary together."""
        targets = [
            *(AxisTarget(0, "params", p.leaf_index, p.entry, x) for p, x in parameters.items()),
            *(AxisTarget(0, "x0", i, (), x) for i, x in enumerate(jax.tree.leaves(states))),
            AxisTarget(0, "t0", 0, (), times),
        ]
        return cls(system, {"t0": times}, targets)._cover_all_cells()

    @classmethod
    def _from_mapping(cls, system: System, grid: GridLike | None) -> Self:
        if not isinstance(grid, Mapping) or not grid:
            raise TypeError(
                '`grid` must name what varies, such as {"rho": np.linspace(20, 200, 100)} or '
                f'{{"x0": starts}}, not {format_value(grid)}.'
            )
        axes: dict[str, AxisValues] = {}
        targets: list[AxisTarget] = []
        for axis, (key, values) in enumerate(grid.items()):
            if key == "x0":
                system, states = convert_initial_states(system, values)
                leaves = jax.tree.leaves(states)
                targets += [AxisTarget(axis, "x0", i, (), leaf) for i, leaf in enumerate(leaves)]
                axes[key] = (
                    leaves[0] if len(leaves) == 1 else flatten_series(states, np.dtype(float))
                )
            else:
                axes[str(key)] = convert_axis_values(str(key), values)
        system.start()  # Raises if neither the system nor the grid has an `x0`.
        for axis, (name, values) in enumerate(axes.items()):
            if name != "x0":
                location = locate_parameter(system, name, "name in the grid,")
                values = check_axis_values(system, name, location, values)
                targets.append(
                    AxisTarget(axis, location.field, location.leaf_index, location.entry, values)
                )

        locations = {(target.field, target.leaf_index, target.entry) for target in targets}
        if len(locations) < len(targets) or len(axes) < len(grid):
            raise ValueError(f"Two of the names {', '.join(axes)} mean the same. Remove one.")
        # An entry that has its own axis is assigned last, so it overrides its array's axis.
        targets.sort(key=lambda target: len(target.entry))
        return cls(system, axes, targets)._cover_all_cells()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def state_structure(self) -> StateStructure:
        return StateStructure.from_state(self.system.start())

    def prepend_axis(self, length: int, leaves: Mapping[tuple[str, int], np.ndarray]) -> Self:
        """Return the grid with a new first axis that varies `leaves`, keyed by field and index."""
        targets = [AxisTarget(0, field, index, (), x) for (field, index), x in leaves.items()]
        # The existing axes come later, so they override a leaf that the new axis also sets.
        targets += [target._replace(axis=target.axis + 1) for target in self.targets]
        axes = {_UNNAMED_AXIS: np.arange(length)} | self.axes
        return dataclasses.replace(self, axes=axes, targets=targets)._cover_all_cells()

    def varies_field(self, field: str) -> bool:
        return any(target.field == field for target in self.targets)

    def require_memory(self, elements_per_cell: float, remedy: str) -> None:
        description = f"{self.size:,} cells" if self.axes else "The result"
        require_memory(self.size * elements_per_cell, np.dtype(float), description, remedy)

    def allocate_time(
        self, duration: float | None, transient: float | None
    ) -> tuple[float | None, float | None]:
        """Return `System.allot` for the cell whose input ends first."""
        system = self.system
        if self.axes and system.time_left is not None and not is_traced((system, self.targets)):
            system = min(self._iterate_corners(), key=lambda corner: corner.time_left or 0)
        return system.allot(duration, transient)

    def get_result_axes(self) -> Axes:
        """Return the axes for a result. A traced axis, which cannot be stored, holds indices."""
        return Axes(
            {
                name: np.arange(len(x)) if is_traced(x) else np.asarray(x)
                for name, x in self.axes.items()
            }
        )

    def compute_digest(self) -> str:
        return compute_digest(
            [[(t.axis, t.field, t.leaf_index, t.entry), t.values] for t in self.targets]
        )

    def get_cell_values(self, cells: Int[np.ndarray, " cells"]) -> CellValues:
        """Return the leaves that vary, each with a leading axis over `cells`."""
        positions = np.unravel_index(cells, self.shape)
        cell_values: CellValues = {}
        for target in self.targets:
            leaves = cell_values.setdefault(target.field, {})
            values = target.values[positions[target.axis]]
            if target.entry:
                original = jax.tree.leaves(getattr(self.system, target.field))[target.leaf_index]
                array, shape = leaves.get(target.leaf_index, original), np.shape(original)
                is_entry = np.zeros(shape, bool)
                is_entry[target.entry] = True
                entry_rank = len(target.entry)
                values = values.reshape(len(cells), *[1] * entry_rank, *shape[entry_rank:])
                values = get_namespace(values, array).where(is_entry, values, array)
            leaves[target.leaf_index] = values
        return cell_values

    def make_system(self, values: CellValues) -> System:
        """Return the system of one cell, from its row of `get_cell_values`."""
        fields = {name: replace_leaves(getattr(self.system, name), x) for name, x in values.items()}
        return self.system.replace(**fields) if fields else self.system

    def make_sample_system(self) -> System:
        """Return the first cell's system with the smallest `dt`, which takes the most steps."""
        values = self._get_row(0)
        for target in self.targets:
            if target.field == "dt":
                values["dt"] = {0: np.min(target.values)}
        return self.make_system(values)

    def _get_row(self, cell: int | np.integer) -> CellValues:
        return jax.tree.map(lambda x: x[0, ...], self.get_cell_values(np.array([cell])))

    def _cover_all_cells(self) -> Self:
        """Return the grid with a system whose stepper serves every cell, whatever its delay."""
        if is_traced(self.targets):
            return self
        system = self.make_sample_system().covering(self._iterate_corners())
        return dataclasses.replace(self, system=system)

    def _iterate_corners(self) -> Iterator[System]:
        """Yield the systems in which every axis but those of `x0` is at an extreme value."""
        extremes: list[set[int]] = [set() for _ in self.axes]
        for target in self.targets:
            if target.field != "x0":
                rows = np.asarray(target.values).real.reshape(len(target.values), -1).astype(float)
                row_maxima = rows.max(axis=1, initial=-np.inf)
                extremes[target.axis] |= {int(row_maxima.argmin()), int(row_maxima.argmax())}
        corners = itertools.product(*(sorted(indices) or [0] for indices in extremes))
        for corner in itertools.islice(corners, _MAX_CORNER_COUNT):
            yield self.make_system(self._get_row(np.ravel_multi_index(corner, self.shape)))


def replace_leaves(tree: PyTree, leaves: Mapping[int, ArrayLike]) -> PyTree:
    """Return `tree` with `leaves` in place of those with the same indices."""
    old_leaves, structure = jax.tree.flatten(tree)
    if not old_leaves:  # `dt` may be None.
        return leaves[0]
    return jax.tree.unflatten(structure, {**dict(enumerate(old_leaves)), **leaves}.values())


def _replace_initial_state(system: System, x0: PyTree) -> System:
    """Return `system` with `x0`, rejecting values that were probably meant as a grid."""
    old_state, system = system.x0, system.replace(x0=x0)
    if isinstance(old_state, np.ndarray):
        if isinstance(x0, Mapping):
            raise TypeError("`x0` is a mapping, but must be one initial state. Pass `grid={...}`.")
        shape = getattr(system.x0, "shape", ())
        if shape[1:] == old_state.shape and shape[:1] > (1,):
            raise ValueError(
                f"`x0` has shape {shape}, but must be one initial state. Pass many as "
                '`grid={"x0": starts}`.'
            )
    return system
