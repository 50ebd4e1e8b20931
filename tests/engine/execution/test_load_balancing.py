"""Stragglers, workload order and runaway detection, on plain arrays."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lyapjax.compiler.layout import ScalarLayout
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.engine.execution.cost_model import estimate_cpu_seconds, estimate_step_seconds
from lyapjax.engine.execution.load_balancing import (
    FIRST_SAMPLE_STEPS,
    StepRateHistory,
    find_stragglers,
    sort_by_workload,
)


def test_only_orbits_that_delay_their_group_are_stragglers():
    steps = np.full(128, 1e6)
    assert len(find_stragglers(steps, lane_count=64, cost=100)) == 0
    steps[[3, 100]] = 1e8
    assert list(find_stragglers(steps, lane_count=64, cost=100)) == [3, 100]
    # The saving on so short a run does not repay another compilation.
    assert len(find_stragglers(steps / 1e5, lane_count=64, cost=100)) == 0


@given(st.lists(st.floats(0, 1e9), min_size=16, max_size=16))
def test_separating_stragglers_never_increases_cost(remaining_steps):
    remaining_steps = np.array(remaining_steps)
    batched_steps = remaining_steps.copy()
    batched_steps[find_stragglers(remaining_steps, lane_count=8, cost=100)] = 0

    def compute_batch_seconds(steps):
        return steps.reshape(2, 8).max(axis=1).sum() * estimate_step_seconds(100, lane_count=8)

    straggler_seconds = np.sum(remaining_steps - batched_steps) * estimate_cpu_seconds(100)
    total_seconds = straggler_seconds + compute_batch_seconds(batched_steps)
    assert total_seconds <= compute_batch_seconds(remaining_steps) * (1 + 1e-12)


def test_orbits_are_sorted_only_if_workloads_differ():
    plan, spread = BatchPlan(2, ScalarLayout(3, 3), group_count=2), np.zeros(4)
    assert sort_by_workload(np.array([100, 99, 98, 97]) * 1e3, spread, plan, cost=100) is None
    order = sort_by_workload(np.array([9, 1, 8, 2]) * 1e3, spread, plan, cost=100)
    assert list(order) == [1, 3, 2, 0]


def test_runaway_needs_growing_state_and_shrinking_steps():
    history = StepRateHistory.init(3)
    for doubling_count in range(5):
        growth, step_count = 2.0**doubling_count, FIRST_SAMPLE_STEPS * 2.0**doubling_count
        elapsed = np.array([doubling_count + 1, doubling_count + 1, step_count])
        states = np.array([[growth], [1.0], [growth]])
        history = history.update(np.ones(3, bool), elapsed, np.full(3, step_count), states)
    assert list(history.is_running_away) == [True, False, False]
