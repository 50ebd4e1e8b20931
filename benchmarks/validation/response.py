"""The accuracy of `lj.response` for Lorenz's dλ₁/dρ, and of truncated gradients for comparison."""

from __future__ import annotations

import types

import jax
import numpy as np

import lyapjax as lj
from benchmarks.harness.formatting import print_table
from benchmarks.harness.timing import time_call, with_x64

_EXPECTED_SLOPE = 0.0244
_HISTORY_LENGTH = 20
"""The number of states, one time unit apart, along which a tangent aligns before a short run."""


def summarize_response(seed_count: int = 20) -> list[str]:
    lorenz = lj.systems.lorenz63()
    results = [lj.response(lorenz, "rho", seed=i + 1, progress=False) for i in range(seed_count)]
    slopes, errors = np.array([(result.value[0], result.error[0]) for result in results]).T
    largest_z = np.max(np.abs(slopes - _EXPECTED_SLOPE) / errors)
    statistics = slopes.mean(), slopes.std(ddof=1), errors.mean()
    return [*(f"{value:.5f}" for value in statistics), f"{largest_z:.1f}"]


@with_x64
def summarize_truncated_gradients(duration: int, orbit_count: int = 4000) -> list[str]:
    """Return the mean derivative of the exponent over `duration`, from aligned tangents."""
    system, state_count = lj.systems.lorenz63().replace(dt=0.01), _HISTORY_LENGTH + 1
    orbit = lj.trajectory(system, duration=state_count * orbit_count, interval=1, transient=50)
    histories = orbit.states[1:].reshape(orbit_count, state_count, 3)
    transient = _HISTORY_LENGTH - 1
    times = np.append(np.arange(float(_HISTORY_LENGTH)), transient + duration)

    def compute_exponent(rho: jax.Array, states: jax.Array) -> jax.Array:
        along = types.SimpleNamespace(times=times, states=states)
        result = lj.local_exponents(system.replace(rho=rho), along=along, transient=transient, k=1)
        return result.exponents[0, 0]

    @jax.jit
    def compute_slopes(histories: jax.Array) -> jax.Array:
        return jax.lax.map(lambda states: jax.grad(compute_exponent)(28.0, states), histories)

    slopes = np.asarray(compute_slopes(histories))
    sample, _ = time_call(lambda: compute_slopes(histories))
    estimate = f"{slopes.mean():.3f} ± {slopes.std() / orbit_count**0.5:.3f}"
    return [str(duration), estimate, f"{sample.wall_seconds:.1f}"]


def main() -> None:
    header = "Mean of `response`", "Standard deviation", "Mean stated error", "Largest z"
    print_table(header, [summarize_response()])
    header = "Truncated after", "dλ₁/dρ", "Time, s"
    print_table(header, map(summarize_truncated_gradients, (1, 2, 4, 8)))


if __name__ == "__main__":
    main()
