"""Single steps from states of the reference, which measure a difference before it is amplified."""

from __future__ import annotations

import weakref

import numpy as np
from jaxtyping import Float

from lyapjax.determinism.divergence import MIN_DIVISOR, compute_norm
from lyapjax.determinism.rollout import RolloutFunction, step_each_state

_MIN_PROBE_COUNT, _MAX_PROBE_COUNT = 8, 32
_OPERATION_BUDGET = 2e8
"""The operations for one step from every probe."""


class Probes:
    """Evenly spaced states of a reference rollout, and their successors."""

    def __init__(self, states: Float[np.ndarray, "steps+1 n"], t0: int, step_cost: float) -> None:
        max_count = int(np.clip(_OPERATION_BUDGET / step_cost, _MIN_PROBE_COUNT, _MAX_PROBE_COUNT))
        probe_count = min(len(states) - 1, max_count)
        self.indices = np.linspace(0, len(states) - 2, probe_count).round().astype(int)
        self.times = t0 + self.indices
        self.states, self.next_states = states[self.indices], states[self.indices + 1]
        self._cache = weakref.WeakKeyDictionary[RolloutFunction, np.ndarray]()

    def step(self, rollout: RolloutFunction) -> Float[np.ndarray, "probes n"]:
        """Return the result of one step of `rollout` from each probe."""
        if rollout not in self._cache:
            self._cache[rollout] = step_each_state(rollout, self.times, self.states)
        return self._cache[rollout]

    def compute_rms_error(
        self, actual: Float[np.ndarray, "probes n"], expected: Float[np.ndarray, "probes n"]
    ) -> float:
        """Return the root mean square of `actual − expected`, relative to that of `next_states`."""
        with np.errstate(all="ignore"):
            vectors = np.stack([(actual - expected).ravel(), self.next_states.ravel()])
            error, scale = compute_norm(vectors)
        return float(error / max(scale, MIN_DIVISOR)) if np.isfinite(error) else np.inf
