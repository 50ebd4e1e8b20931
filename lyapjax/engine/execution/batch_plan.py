"""The arrangement of many orbits into vector lanes, groups of lanes, and devices."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import jax
import numpy as np

from lyapjax.compiler.backend import LaneGroup, get_backend
from lyapjax.compiler.layout import AbstractLayout
from lyapjax.core.cpu_count import count_usable_cpus
from lyapjax.core.devices import get_local_devices
from lyapjax.engine.execution import cost_model
from lyapjax.steppers.base import AbstractStepper

_MIN_GRID_CELLS_FOR_LANES = 5
_MAX_SMALL_GRID_CELLS = 256
_GROUP_COUNTS = 1, 4, 16, 64
"""Few distinct sizes, so that grids of similar size share a compilation."""
_MAX_GROUP_COUNT = 256
_MIN_FLOW_BATCH_COUNT, _MIN_MAP_BATCH_COUNT = 16, 8
"""Enough batches to balance the load among cores. A map's batch finishes sooner."""
_CPU_BATCH_ELEMENTS = 2**15
"""In the states, tangents and per-cell parameters of a batch that fits the cache."""
_ACCELERATOR_BATCH_ELEMENTS = 2**22
_ACCELERATOR_ENSEMBLE_ELEMENTS = 2**18
_MAX_ENSEMBLE_LANE_COUNT = 1024
_MAX_THREADED_COST = 2e5
"""For a costlier step, XLA divides each operation among the cores itself."""


class BatchPlan(NamedTuple):
    """`group_count` groups of `lane_count` orbits on each of `devices`.

    The lanes of a group take their steps in lockstep. A grid runs its groups in sequence, and an
    ensemble gives each group a thread.
    """

    lane_count: int
    layout: AbstractLayout
    group_count: int = 1
    devices: tuple[jax.Device, ...] = ()
    """Empty for the default device."""
    is_small_grid: bool = False
    """Whether the grid has too few cells to repay optimized code outside the loop."""

    @classmethod
    def for_grid(cls, stepper: AbstractStepper, cell_count: int, parameter_count: int) -> Self:
        """Return the plan of one batch of a grid whose cells each have `parameter_count` values.

        The plan ignores the number of cores, so that results do not depend on it.
        """
        devices, layout = tuple(get_local_devices()), stepper.layout
        cells_per_device = math.ceil(cell_count / len(devices))
        orbit_size = layout.state_size * (layout.tangent_count + 1)
        # A parameter needs one copy, and an element of the orbit about eight.
        max_element_count = (
            _ACCELERATOR_BATCH_ELEMENTS * orbit_size // (orbit_size + parameter_count // 8)
        )
        lanes = _choose_lanes(stepper, max_element_count)
        if not get_backend().is_host:
            # Powers of two let grids of similar size share a compilation.
            max_lane_count = 2 ** math.ceil(math.log2(cells_per_device / jax.process_count() + 0.5))
            return cls(min(lanes.lane_count, max_lane_count), lanes.layout, 1, devices)

        if cell_count < _MIN_GRID_CELLS_FOR_LANES:
            lanes = LaneGroup(1, layout)
        is_map = stepper.traits.is_discrete
        max_size = min(
            cells_per_device / (_MIN_MAP_BATCH_COUNT if is_map else _MIN_FLOW_BATCH_COUNT),
            _CPU_BATCH_ELEMENTS / (orbit_size + parameter_count),
        )
        group_count = max(n for n in _GROUP_COUNTS if n <= max(max_size / lanes.lane_count, 1))
        return cls(*lanes, group_count, devices, cell_count <= _MAX_SMALL_GRID_CELLS)

    @classmethod
    def for_ensemble(cls, stepper: AbstractStepper, max_threads: int) -> Self:
        """Return the plan of an ensemble that fills the device, or up to `max_threads` cores."""
        lanes = _choose_lanes(stepper, _ACCELERATOR_ENSEMBLE_ELEMENTS)
        is_threaded = get_backend().is_host and stepper.hints.cost < _MAX_THREADED_COST
        thread_count = min(count_usable_cpus(), max_threads) if is_threaded else 1
        return cls(min(lanes.lane_count, _MAX_ENSEMBLE_LANE_COUNT), lanes.layout, thread_count)

    @classmethod
    def for_vmap(cls, stepper: AbstractStepper, member_count: int) -> Self:
        """Return the plan that holds all `member_count` members of a user's `vmap`."""
        lanes = _choose_lanes(stepper, 1)
        if not get_backend().is_host:
            return cls(member_count, lanes.layout)
        if 2 * member_count < lanes.lane_count:  # Most of the lanes would be idle.
            lanes = LaneGroup(1, stepper.layout)
        return cls(*lanes).resize(member_count)

    @property
    def device_count(self) -> int:
        return max(len(self.devices), 1)

    @property
    def size(self) -> int:
        """The number of orbits."""
        return self.device_count * self.group_count * self.lane_count

    @property
    def is_on_host(self) -> bool:
        """Whether the only device is a CPU, so that NumPy can use its arrays without copying."""
        return self.device_count == 1 and get_backend().is_host

    @property
    def can_regroup(self) -> bool:
        """Whether moving orbits between groups can save time."""
        return self.group_count > 1 and self.lane_count > 1

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        if self.device_count == 1:
            return None
        return jax.sharding.Mesh(np.array(self.devices), ("cells",))

    def resize(self, size: int) -> Self:
        """Return the plan with the fewest groups that hold `size` orbits."""
        return self._replace(group_count=math.ceil(size / (self.device_count * self.lane_count)))

    def amortize_overhead(self, orbit_cost: float, max_size: float) -> Self:
        """Return the plan enlarged, to about `max_size`, if an orbit's whole run is cheap."""
        if not self.is_on_host:
            return self
        size = min(cost_model.BATCH_SECONDS / cost_model.estimate_cpu_seconds(orbit_cost), max_size)
        group_count = min(2 ** math.ceil(math.log2(size / self.lane_count)), _MAX_GROUP_COUNT)
        return self._replace(group_count=max(group_count, self.group_count))


def _choose_lanes(stepper: AbstractStepper, max_element_count: int) -> LaneGroup:
    return get_backend().choose_lanes(stepper.hints, stepper.layout, max_element_count)
