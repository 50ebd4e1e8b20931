"""The lengths of run before and after the reported windows that make the vectors converge."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.engine.qr.alignment import compute_min_gap
from lyapjax.engine.vectors.recording import ForwardRecording

if TYPE_CHECKING:
    from jaxtyping import Float

_REQUIRED_GAP = 20.0
"""The e-folds by which each tangent must outgrow the next, for an error of about 2e-9."""
_MAX_COST = 1e9
"""The budget for one alignment, in units of `CompilationHints.cost`: about one second."""
_STEP_BUDGET_RANGE = 2048, 2**18
"""The bounds on that budget, in steps."""
_WINDOWS_PER_ROUND = 4
_MIN_WINDOW_STEPS = 16
_OVERFLOW_EXPONENT = 1 / 16
"""Alignment stops once the state has grown by the largest float to this power."""
_MAX_MARGIN_DIVISOR = 4
"""At most one in this many windows of a supplied trajectory is discarded at each end."""


def run_until_aligned(recording: ForwardRecording, *, discard: bool) -> Float[np.ndarray, " k"]:
    """Extend `recording` until the tangents are aligned, and return their growth.

    The tangents of equal exponents never align, so the number of steps is limited. If `discard` is
    set, the windows are not kept.
    """
    stepper, initial_step_count = recording.stepper, recording.orbit.total_step_count
    step_budget = np.clip(_MAX_COST / stepper.hints.cost, *_STEP_BUDGET_RANGE)
    max_state_growth = np.finfo(stepper.dtype).max ** _OVERFLOW_EXPONENT
    initial_norm = np.max(np.abs(recording.orbit.point.state))
    growth = np.zeros(stepper.layout.tangent_count)
    window_steps: FloatScalar = _MIN_WINDOW_STEPS
    while True:
        window_lengths = np.full(_WINDOWS_PER_ROUND, np.inf)
        growth = growth + recording.extend(window_lengths, np.int32(int(window_steps)))
        if discard:
            recording.discard_segments()

        orbit = recording.orbit
        step_count = orbit.total_step_count - initial_step_count
        may_overflow = 0 < initial_norm < np.max(np.abs(orbit.point.state)) / max_state_growth
        if orbit.failure or may_overflow or step_count >= step_budget:
            return growth
        if compute_min_gap(growth) >= _REQUIRED_GAP:
            return growth
        # Each round lengthens the run by half, within the budget.
        round_steps = min(step_count / 2, step_budget - step_count)
        window_steps = max(round_steps / _WINDOWS_PER_ROUND, _MIN_WINDOW_STEPS)


def count_alignment_windows(growth: Float[AnyArray, "windows k"]) -> int:
    """Return the number of leading windows that align the tangents, up to the allowed margin."""
    cumulative_growth = np.cumsum(growth[: len(growth) // _MAX_MARGIN_DIVISOR], axis=0)
    is_aligned = compute_min_gap(cumulative_growth) >= _REQUIRED_GAP
    return int(np.argmax(is_aligned)) + 1 if is_aligned.any() else len(cumulative_growth)
