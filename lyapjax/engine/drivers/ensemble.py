"""Many orbits on one attractor, in vector lanes and on every core."""

from __future__ import annotations

import dataclasses
import operator
import threading
from typing import Self

import jax
import numpy as np
from jaxtyping import Float

from lyapjax.core.progress import Progress
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.engine.execution.eager import EagerRunner
from lyapjax.engine.execution.threads import map_parallel
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.statistics.growth_series import GrowthSeries
from lyapjax.steppers.base import AbstractStepper

_MIN_MEMBERS_FOR_SCATTER = 32
"""With fewer members, their scatter is too noisy to give a standard error."""
_PERTURBATION_EXPONENT = 0.4
"""Members are perturbed by eps to this power, relative to the attractor's size."""
_MAD_TO_DEVIATION = 1.5
_MIN_OUTLIER_DEVIATIONS, _MIN_OUTLIER_GROWTH = 8, 20
"""An outlier differs from the median by this many standard deviations, and this many e-folds."""


@dataclasses.dataclass
class Ensemble:
    """The members, in groups of `plan.lane_count` that each run on one thread."""

    runner: EagerRunner
    plan: BatchPlan
    groups: list[OrbitState]
    growth: Float[AnyArray, "members k"] | float = 0.0
    """Of each member since `restart_average`, like `time`."""
    time: Float[AnyArray, "members 1"] | float = 0.0

    @classmethod
    def from_orbit(
        cls,
        runner: EagerRunner,
        plan: BatchPlan,
        orbit: OrbitState,
        windows: WindowResults,
        time_unit: FloatScalar,
        seed: int,
    ) -> Self:
        """Return members that start in the second half of the latest `windows` of `orbit`.

        Each is perturbed toward a state of the first half, which keeps it in any invariant
        subspace. It is independent only once chaos has amplified that perturbation.
        """
        random, dtype, count = np.random.default_rng(seed), orbit.clock.dtype, len(windows.elapsed)
        rows = np.linspace(count - 1, count // 2, plan.size).round().astype(int)
        states = windows.states[rows]
        directions = windows.states[random.integers(count // 2, size=plan.size)] - states
        max_size = np.finfo(dtype).eps ** _PERTURBATION_EXPONENT
        sizes = max_size * random.uniform(0.5, 1, (plan.size, 1))
        elapsed = np.cumsum(windows.elapsed)
        members = orbit.map_members(lambda x: np.stack([x] * plan.size))
        members = members._replace(
            point=members.point._replace(state=(states + sizes * directions).astype(dtype)),
            clock=(orbit.clock - (elapsed[-1] - elapsed[rows]) * time_unit).astype(dtype),
        )
        lane_shape = (plan.lane_count,) if plan.lane_count > 1 else ()
        indices = np.arange(plan.size).reshape(plan.group_count, *lane_shape)
        return cls(runner, plan, [members.map_members(operator.itemgetter(i)) for i in indices])

    def advance(
        self,
        stepper: AbstractStepper,
        window_lengths: Float[AnyArray, " windows"],
        max_steps: IntScalar,
        label: str,
    ) -> GrowthSeries:
        """Advance every member, and return their mean growth."""
        host_loop = dataclasses.replace(self.runner.host_loop, stop_event=threading.Event())
        silent_runner = dataclasses.replace(
            self.runner, progress=Progress(False), host_loop=host_loop
        )

        def advance_group(index: int) -> tuple[OrbitState, WindowResults]:
            runner = silent_runner if index else self.runner
            group, windows = runner.advance(
                stepper, self.groups[index], window_lengths, max_steps, label=label
            )
            windows = windows._replace(states=windows.states[..., :0])  # They are not averaged.
            return runner.check_failure(stepper, group, 0), windows

        try:
            results = map_parallel(advance_group, range(len(self.groups)))
        finally:  # After an error or Ctrl-C, the other threads would finish the round.
            host_loop.stop_event.set()

        self.groups = [group for group, _ in results]
        windows = self._join_groups([windows for _, windows in results], axis=1)
        self.growth = self.growth + windows.growth.sum(axis=0)
        self.time = self.time + windows.elapsed.sum(axis=0)[:, None] * stepper.time_unit
        sums = jax.tree.map(lambda x: x.sum(axis=1), windows)
        series = GrowthSeries.from_windows(sums, stepper.time_unit)
        return series._replace(
            times=series.times / self.plan.size, growth=series.growth / self.plan.size
        )

    def restart_average(self, stepper: AbstractStepper) -> None:
        """Treat everything so far as transient."""
        self.growth = self.time = 0.0
        self.groups = [group.reset_monitor(stepper) for group in self.groups]

    def get_member(self, index: int) -> OrbitState:
        group_index, lane = divmod(index, self.plan.lane_count)
        group = self.groups[group_index]
        return group if self.plan.lane_count == 1 else group.map_members(operator.itemgetter(lane))

    def summarize(self) -> OrbitState:
        """Return the first member, with the monitors of all."""
        monitors = self._join_groups([group.monitor for group in self.groups], axis=0)
        return self.get_member(0)._replace(monitor=monitors)

    def get_member_exponents(self) -> Float[np.ndarray, "members k"] | None:
        """Return each member's exponents, or None if they are too few for a standard error.

        The error across independent members holds however long the correlations are.
        """
        has_scatter = self.plan.size >= _MIN_MEMBERS_FOR_SCATTER
        return np.divide(self.growth, self.time) if has_scatter else None

    def find_outlier(self, error: Float[AnyArray, " k"]) -> int | None:
        """Return a member that has left the others' regime, given the `error` of their mean."""
        exponents = np.divide(self.growth, self.time)
        distance = np.abs(exponents - np.median(exponents, axis=0))
        deviation = error * self.plan.size**0.5
        if self.plan.size >= _MIN_MEMBERS_FOR_SCATTER:
            deviation = _MAD_TO_DEVIATION * np.median(distance, axis=0)
        is_far = distance > _MIN_OUTLIER_DEVIATIONS * deviation
        is_far &= distance * self.time > _MIN_OUTLIER_GROWTH
        return int(np.argmax(np.sum(distance * is_far, axis=1))) if is_far.any() else None

    def _join_groups[Tree](self, trees: list[Tree], axis: int) -> Tree:
        """Return one tree, with all the members along `axis`."""
        if self.plan.lane_count == 1:
            return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *trees)
