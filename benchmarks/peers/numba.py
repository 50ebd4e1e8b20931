"""A hand-written Lorenz 63 kernel without checks or error bars: the cost of the arithmetic alone.

A state `y` is a tuple of four 3-vectors: the position and three tangents.
"""

from __future__ import annotations

from collections.abc import Iterator

import numba
import numpy as np

from benchmarks.harness.selection import Candidate
from benchmarks.problems.models import LORENZ
from benchmarks.problems.spectra import SpectrumProblem

LANE_COUNT = 32
_inline = numba.njit(fastmath={"contract"}, error_model="numpy", inline="always")


@_inline
def _add_scaled(u, h, v):
    return u[0] + h * v[0], u[1] + h * v[1], u[2] + h * v[2]


@_inline
def _dot(u, v):
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@_inline
def _normalize(u):
    norm = np.sqrt(_dot(u, u))
    return _add_scaled((0.0, 0.0, 0.0), 1 / norm, u), np.log(norm)


@_inline
def _apply_jacobian(x, v):
    return (
        10 * (v[1] - v[0]),
        (28 - x[2]) * v[0] - v[1] - x[0] * v[2],
        x[1] * v[0] + x[0] * v[1] - 8 / 3 * v[2],
    )


@_inline
def _evaluate_derivative(y):
    x = y[0]
    field = 10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]
    return field, _apply_jacobian(x, y[1]), _apply_jacobian(x, y[2]), _apply_jacobian(x, y[3])


@_inline
def _add_increment(y, h, k):
    return (
        _add_scaled(y[0], h, k[0]),
        _add_scaled(y[1], h, k[1]),
        _add_scaled(y[2], h, k[2]),
        _add_scaled(y[3], h, k[3]),
    )


@_inline
def _take_rk4_step(y, dt):
    k1 = _evaluate_derivative(y)
    k2 = _evaluate_derivative(_add_increment(y, dt / 2, k1))
    k3 = _evaluate_derivative(_add_increment(y, dt / 2, k2))
    k4 = _evaluate_derivative(_add_increment(y, dt, k3))
    return _add_increment(
        _add_increment(_add_increment(_add_increment(y, dt / 6, k1), dt / 3, k2), dt / 3, k3),
        dt / 6,
        k4,
    )


@_inline
def _orthonormalize(y):
    a, first = _normalize(y[1])
    b, second = _normalize(_add_scaled(y[2], -_dot(a, y[2]), a))
    c = _add_scaled(y[3], -_dot(a, y[3]), a)
    c, third = _normalize(_add_scaled(c, -_dot(b, c), b))
    return (y[0], a, b, c), (first, second, third)


@_inline
def _load_vector(lanes, row, i):
    return (
        lanes[row * LANE_COUNT + i],
        lanes[(row + 1) * LANE_COUNT + i],
        lanes[(row + 2) * LANE_COUNT + i],
    )


@_inline
def _store_vector(lanes, row, i, v):
    (
        lanes[row * LANE_COUNT + i],
        lanes[(row + 1) * LANE_COUNT + i],
        lanes[(row + 2) * LANE_COUNT + i],
    ) = v


@_inline
def _load_state(lanes, i):
    return (
        _load_vector(lanes, 0, i),
        _load_vector(lanes, 3, i),
        _load_vector(lanes, 6, i),
        _load_vector(lanes, 9, i),
    )


@_inline
def _store_state(lanes, i, y):
    _store_vector(lanes, 0, i, y[0])
    _store_vector(lanes, 3, i, y[1])
    _store_vector(lanes, 6, i, y[2])
    _store_vector(lanes, 9, i, y[3])


@numba.njit(fastmath={"contract"}, error_model="numpy")
def _advance_lanes(lanes, dt, step_count, window_count):
    """Advance 15 rows of `LANE_COUNT` values, which LLVM vectorizes: `y`, then the log growth."""
    for _ in range(window_count):
        for _ in range(step_count):
            for i in range(LANE_COUNT):
                _store_state(lanes, i, _take_rk4_step(_load_state(lanes, i), dt))
        for i in range(LANE_COUNT):
            y, growth = _orthonormalize(_load_state(lanes, i))
            _store_state(lanes, i, y)
            _store_vector(lanes, 12, i, _add_scaled(_load_vector(lanes, 12, i), 1.0, growth))


@numba.njit(fastmath={"contract"}, error_model="numpy")
def _advance_orbit(x0, dt, step_count, window_count):
    y = (x0[0], x0[1], x0[2]), (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)
    growth = np.empty((window_count, 3))
    for window in range(window_count):
        for _ in range(step_count):
            y = _take_rk4_step(y, dt)
        y, (growth[window, 0], growth[window, 1], growth[window, 2]) = _orthonormalize(y)
    return growth


def list_spectrum_candidates(problem: SpectrumProblem) -> Iterator[Candidate]:
    if problem.model is not LORENZ or problem.tolerance:
        return
    dt, interval = LORENZ.dt, problem.interval or 0.5
    step_count = round(interval / dt)

    def run_orbit(duration: float) -> np.ndarray:
        transient_count = round(problem.transient / interval)
        window_count = transient_count + round(duration / interval)
        growth = _advance_orbit(LORENZ.x0, dt, step_count, window_count)
        return growth[transient_count:].mean(axis=0) / interval

    def run_lanes(duration: float) -> np.ndarray:
        lanes = np.zeros((15, LANE_COUNT))
        lanes[:3], lanes[3:12:4] = LORENZ.build_initial_states(LANE_COUNT).T, 1
        for phase_duration in (problem.transient, duration / LANE_COUNT):
            lanes[12:], window_count = 0, max(1, round(phase_duration / interval))
            _advance_lanes(lanes.ravel(), dt, step_count, window_count)
        return lanes[12:].mean(axis=1) / (window_count * interval)

    run = run_lanes if problem.orbit_count > 1 else run_orbit
    yield Candidate(f"RK4 at {dt:g}, QR every {interval:g}", run)
