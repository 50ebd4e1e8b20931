"""The successive maxima of one variable, for a batch of flows.

They are interpolated from the solver's own steps, so forcing and delays need no special treatment.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lyapjax.core.status import Status
from lyapjax.core.typing import BoolScalar
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.transient import run_transient
from lyapjax.engine.execution.batched_values import mark_batched, unmark_batched
from lyapjax.engine.qr.state import OrbitState
from lyapjax.statistics.maxima import MaximaCollector

ROUND_STEPS = 256
"""The number of steps between two inspections of the series."""

_MAX_ADAPTIVE_GAP, _MAX_FIXED_GAP = 20_000, 200_000
"""The number of steps without a maximum after which the search stops."""
_SUBSTEP_COUNT = 10
"""The number of windows into which the long steps of a flow with events are divided."""
_LONG_STEP_PERCENTILE = 90


class Maxima(NamedTuple):
    values: Float[np.ndarray, "members count"]
    mean_spacing: Float[np.ndarray, " members"]
    """The mean time between two maxima. NaN for an orbit at rest."""
    status_code: Int[np.ndarray, " members"]


def find_maxima(
    problem: Problem, variable: int, count: int, transient: float, skipped_count: int
) -> Maxima:
    """Return `count` maxima of `variable`, after the `transient` and `skipped_count` maxima."""
    runner, stepper = problem.runner, problem.stepper
    orbit = run_transient(problem, stepper, problem.init_orbit(stepper), transient, None)
    initial_moduli = np.abs(np.asarray(unmark_batched(problem.start))[..., variable])
    member_count = len(unmark_batched(orbit.failure))
    collector = MaximaCollector(member_count, count, skipped_count, initial_moduli)
    max_gap = _MAX_ADAPTIVE_GAP if stepper.traits.is_adaptive else _MAX_FIXED_GAP
    is_too_slow = np.zeros(member_count, bool)

    # Each window is one step.
    window_lengths = np.full(ROUND_STEPS, np.inf)
    if stepper.traits.is_adaptive and stepper.traits.can_collapse:
        # Between two events an orbit may be a polynomial, which one step would cross entirely.
        _, trial = runner.advance(stepper, orbit, window_lengths, np.int32(1), label="maxima")
        sizes = unmark_batched(trial.elapsed)
        max_size = np.percentile(sizes, _LONG_STEP_PERCENTILE, 1, keepdims=True) / _SUBSTEP_COUNT
        max_size = np.where(max_size > 0, max_size, np.inf)
        window_lengths = mark_batched(np.minimum(max_size, window_lengths))

    def run_round(orbit: OrbitState) -> tuple[OrbitState, OrbitState, BoolScalar]:
        orbit, windows = runner.advance(stepper, orbit, window_lengths, np.int32(1), label="maxima")
        states, sizes = map(np.asarray, unmark_batched((windows.states, windows.elapsed)))
        collector.add_steps(states[..., variable], sizes)
        is_open = (collector.found_count < count) & (collector.gap_steps < max_gap)
        is_open &= np.asarray(unmark_batched(orbit.failure)) == 0
        if runner.max_steps is not None:
            step_count = np.asarray(unmark_batched(orbit).total_step_count)
            is_too_slow[is_open & (step_count > runner.max_steps)] = True
        return orbit, orbit, mark_batched(is_open & ~is_too_slow)

    orbit = runner.repeat(run_round, orbit, sys.maxsize)
    time = collector.elapsed * np.asarray(unmark_batched(stepper.time_unit))
    spacing = np.where(collector.is_resting, np.nan, time / (collector.found_count + skipped_count))
    code = mark_batched(is_too_slow * Status.TOO_SLOW.code)
    failure = np.asarray(unmark_batched(runner.check_failure(stepper, orbit, code).failure))
    # An orbit whose input has ended only has fewer maxima.
    failure = np.where(failure == Status.INPUT_RAN_OUT.code, 0, failure)
    return Maxima(collector.maxima.astype(stepper.dtype), spacing, failure)
