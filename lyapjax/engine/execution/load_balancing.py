"""Predicting the steps that each orbit of a batch still needs, to regroup or stop the slow ones."""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from lyapjax.core.status import Status
from lyapjax.core.typing import AnyArray
from lyapjax.engine.execution import cost_model
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.engine.execution.batched_values import unmark_batched
from lyapjax.engine.qr.state import UNLIMITED_STEPS
from lyapjax.engine.qr.window_loop import ChunkState, WindowSchedule
from lyapjax.steppers.base import AbstractStepper

FIRST_SAMPLE_STEPS = 2048
"""The step count at which a `StepRateHistory` takes its first sample."""

_MIN_EVIDENCE_FRACTION = 1 / 300
"""The fraction of the step limit that an orbit must have used before its projection stops it."""
_RUNAWAY_LIMIT_FRACTION = 1 / 100
"""The fraction of the step limit that a runaway orbit gets, since its step rate only grows."""
_MIN_RATE_INCREASE = 1.2
_MIN_RUNAWAY_INCREASE_COUNT = 3
_MIN_RUNAWAY_GROWTH = 3
"""The factor by which a runaway orbit's state grows during those increases of its step rate."""
_SPREAD_PER_EXTRA_STEP = 4
"""In e-folds per step. At this spread of growth rates, QR takes as long as the steps."""
_MAX_BALANCED_RATIO = 0.9
"""A batch is not sorted if its smallest workload exceeds this fraction of its largest."""

type MemberValues = Float[np.ndarray, " members"]


class StepRateHistory(NamedTuple):
    """Each orbit's step rate, sampled whenever its step count has doubled."""

    step_count: MemberValues
    elapsed: MemberValues
    rate: MemberValues
    """Steps per time unit, between the last two samples."""
    increase_count: MemberValues
    """The number of consecutive samples at which `rate` has increased."""
    initial_norm: MemberValues
    """The maximum norm of the state before those increases."""
    norm: MemberValues

    @classmethod
    def init(cls, member_count: int) -> Self:
        return cls(*np.zeros((len(cls._fields), member_count)))

    @property
    def is_running_away(self) -> Bool[np.ndarray, " members"]:
        """Whether the state keeps growing while the step size keeps shrinking."""
        has_grown = self.norm > _MIN_RUNAWAY_GROWTH * self.initial_norm
        return (self.increase_count >= _MIN_RUNAWAY_INCREASE_COUNT) & has_grown

    def update(
        self,
        is_active: Bool[np.ndarray, " members"],
        elapsed: MemberValues,
        step_count: MemberValues,
        states: Float[AnyArray, "members n"],
    ) -> StepRateHistory:
        """Return the history with a new sample for each orbit whose `step_count` has doubled."""
        if np.max(step_count) < FIRST_SAMPLE_STEPS and not self.step_count.any():
            return self
        # An orbit with fewer steps than at its last sample has been restarted.
        old = StepRateHistory(*(field * (step_count >= self.step_count) for field in self))
        is_due = is_active & (step_count >= np.maximum(2 * old.step_count, FIRST_SAMPLE_STEPS))
        rate = (step_count - old.step_count) / (elapsed - old.elapsed)
        has_increased = (old.rate > 0) & (rate > _MIN_RATE_INCREASE * old.rate)
        norm = np.max(np.abs(np.asarray(states)), axis=1)
        new = StepRateHistory(
            step_count=step_count,
            elapsed=elapsed,
            rate=rate,
            increase_count=(old.increase_count + 1) * has_increased,
            initial_norm=np.where(has_increased, old.initial_norm, norm),
            norm=norm,
        )
        return StepRateHistory(*np.where(is_due, new, old))


class RemainingWork(NamedTuple):
    """The position of each orbit in its schedule. Times are in the stepper's time units."""

    is_active: Bool[np.ndarray, " members"]
    elapsed: MemberValues
    """Since the start of the orbit, like `step_count`."""
    step_count: MemberValues
    remaining_time: MemberValues
    max_remaining_steps: MemberValues
    """The schedule ends after these steps or after `remaining_time`, whichever comes first."""

    @classmethod
    def measure(
        cls, stepper: AbstractStepper, state: ChunkState, schedule: WindowSchedule
    ) -> Self | None:
        """Return the remaining work of `Batched` orbits, or None if all have finished or failed."""

        def fetch(batched: object) -> np.ndarray:
            return np.asarray(unmark_batched(batched), float)

        orbit, completed_count = state.orbit, fetch(state.completed_count)
        is_active = (completed_count < schedule.window_count) & (fetch(orbit.failure) == 0)
        if not is_active.any():
            return None

        # The lengths stay on their device, since on an accelerator they are too many to fetch.
        lengths = unmark_batched(schedule.window_lengths)
        xp = lengths.__array_namespace__()
        if completed_count[is_active].any():
            first_open = unmark_batched(state.completed_count)[:, None]
            lengths = xp.where(xp.arange(lengths.shape[1]) >= first_open, lengths, 0)
        open_time = np.asarray(xp.einsum("ij->i", lengths))  # Faster than `sum` along short rows.
        open_steps = fetch(schedule.max_steps) * (schedule.window_count - completed_count)
        window_time, window_steps = fetch(orbit.elapsed), fetch(orbit.step_count)
        return cls(
            is_active=is_active,
            elapsed=fetch(orbit.clock) / fetch(stepper.time_unit) + window_time,
            step_count=fetch(orbit.previous_step_count) + window_steps,
            remaining_time=open_time - window_time,
            max_remaining_steps=open_steps - window_steps,
        )

    def predict_steps(self, previous: RemainingWork | None = None) -> MemberValues:
        """Return the remaining steps at each orbit's rate since `previous`, or its mean rate."""
        rate = np.where(self.elapsed > 0, self.step_count / self.elapsed, 1)
        if previous is not None:
            new_steps = self.step_count - previous.step_count
            rate = np.where(new_steps > 0, new_steps / (self.elapsed - previous.elapsed), rate)
        steps = np.fmin(rate * self.remaining_time, self.max_remaining_steps)
        return np.where(self.is_active, np.maximum(steps, 0), 0)

    def find_failures(
        self,
        schedule: WindowSchedule,
        remaining_steps: MemberValues,
        history: StepRateHistory,
        max_steps: float,
    ) -> Int[np.ndarray, " members"]:
        """Return the `Status` code of each orbit that would exceed `max_steps`, and else zero."""
        projected_steps = self.step_count + remaining_steps
        # Windows that end after a number of steps are already within their driver's budget.
        is_too_slow = (
            (np.asarray(unmark_batched(schedule.max_steps)) == UNLIMITED_STEPS)
            & (self.step_count > _MIN_EVIDENCE_FRACTION * max_steps)
            & (projected_steps > max_steps)
        )
        is_runaway = history.is_running_away & (
            projected_steps > _RUNAWAY_LIMIT_FRACTION * max_steps
        )
        codes = np.select([is_runaway, is_too_slow], [Status.RAN_AWAY.code, Status.TOO_SLOW.code])
        return codes.astype(np.int32) * self.is_active


def sort_by_workload(
    remaining_steps: MemberValues, growth_spread: MemberValues, plan: BatchPlan, cost: float
) -> Int[np.ndarray, " members"] | None:
    """Return a permutation that groups orbits of similar workload, or None if none is needed.

    `growth_spread` is the range of the tangents' growth in one step, in e-folds, which sets the
    frequency of QR factorizations. Orbits stay on their devices.
    """
    workload = remaining_steps * (1 + np.nan_to_num(growth_spread) / _SPREAD_PER_EXTRA_STEP)
    max_seconds = cost_model.estimate_cpu_seconds(np.max(remaining_steps) * cost)
    is_balanced = np.min(workload) > _MAX_BALANCED_RATIO * np.max(workload)
    if is_balanced or max_seconds < cost_model.SORTING_SECONDS:
        return None
    by_device = np.argsort(workload.reshape(plan.device_count, -1), stable=True)
    return (by_device + np.arange(0, len(workload), by_device.shape[1])[:, None]).ravel()


def find_stragglers(
    remaining_steps: MemberValues, lane_count: int, cost: float
) -> Int[np.ndarray, " stragglers"]:
    """Return the orbits that delay their group so much that they should run alone."""
    if np.mean(remaining_steps) >= np.max(remaining_steps) / 2:  # The usual case needs no sort.
        return np.arange(0)
    groups = remaining_steps.reshape(-1, lane_count)
    ranks = np.argsort(-groups, axis=1, stable=True)
    descending = np.pad(np.take_along_axis(groups, ranks, axis=1), ((0, 0), (0, 1)))
    # Column j is the time if the j slowest orbits run alone, and the rest in lockstep.
    seconds = (np.cumsum(descending, axis=1) - descending) * cost_model.estimate_cpu_seconds(cost)
    seconds += descending * cost_model.estimate_step_seconds(cost, lane_count)
    is_worthwhile = seconds[:, 0] - seconds.min(axis=1) > cost_model.COMPILATION_SECONDS
    is_straggler = np.arange(lane_count) < (seconds.argmin(axis=1) * is_worthwhile)[:, None]
    return (ranks + np.arange(0, len(remaining_steps), lane_count)[:, None])[is_straggler]
