"""FTLE fields, Poincaré sections and bifurcation diagrams, with SciPy's DOP853 as the reference.

Each problem has a full workload, which is timed, and a small probe, whose error is measured.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import lyapjax as lj
from benchmarks.harness.selection import Method

TOLERANCES = [10.0 ** (-i / 2) for i in range(4, 23)]
STEP_SIZES = [2.0 ** (-i / 2) for i in range(2, 21)]
_solve_precisely = functools.partial(solve_ivp, method="DOP853", rtol=1e-12, atol=1e-13)


def evaluate_double_gyre(t, state, xp):
    x, y = state
    amplitude = 0.25 * xp.sin(np.pi / 5 * t)
    phase_x, phase_y = np.pi * (x + amplitude * x * (x - 2)), np.pi * y
    slope = 1 + 2 * amplitude * (x - 1)
    return [
        -np.pi / 10 * xp.sin(phase_x) * xp.cos(phase_y),
        np.pi / 10 * slope * xp.cos(phase_x) * xp.sin(phase_y),
    ]


class FieldProblem:
    """The double gyre's FTLE field. The error is the median over random interior cells."""

    duration = 10.0
    peer_fraction = 1.0
    is_divisible = True

    def __init__(self, shape: tuple[int, int], probe_count: int, max_error: float) -> None:
        self.xs, self.ys = np.linspace(0, 2, shape[0]), np.linspace(0, 1, shape[1])
        self.max_error = max_error
        rows, columns = np.random.default_rng(0).integers(1, shape[1] - 1, (2, probe_count))
        self._probe_cells = list(zip(2 * rows - 1, columns, strict=True))

    def build_method(self, label: str, compute_field: Callable) -> Method:
        """Wrap `compute_field(rtol, xs, ys)`, which returns an array of shape (len(xs), len(ys)).

        The probe evaluates it on 3 × 3 patches, which is enough for finite differences.
        """

        def run(rtol: float, is_full: bool) -> np.ndarray:
            if is_full:
                return compute_field(rtol, self.xs, self.ys)
            patches = (
                (self.xs[i - 1 : i + 2], self.ys[j - 1 : j + 2]) for i, j in self._probe_cells
            )
            return np.array([compute_field(rtol, *patch)[1, 1] for patch in patches])

        return Method(label, TOLERANCES[:13], run)

    def list_methods(self) -> list[Method]:
        def compute_field(rtol: float | None, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
            system, grid = lj.systems.double_gyre(), {"x0[0]": xs, "x0[1]": ys}
            system = system.replace(rtol=rtol) if rtol else system
            return lj.ftle(system, grid=grid, duration=self.duration, progress=False).exponents

        return [self.build_method("rtol", compute_field)]

    def compute_error(self, exponents: np.ndarray) -> float:
        return np.median(np.abs(exponents - self._reference))

    @functools.cached_property
    def _reference(self) -> np.ndarray:
        """The exponents of the probe cells, from complex-step derivatives of the flow map."""
        exponents = []
        for i, j in self._probe_cells:
            final_states = [
                _solve_precisely(evaluate_double_gyre, (0, self.duration), x0, args=(np,)).y[:, -1]
                for x0 in np.array([self.xs[i], self.ys[j]]) + 1e-30j * np.eye(2)
            ]
            exponents.append(np.log(np.linalg.norm(np.imag(final_states) * 1e30, 2)))
        return np.array(exponents) / self.duration


def build_henon_heiles_states(y: np.ndarray, energy: float = 1 / 8) -> np.ndarray:
    """Return the states (x, y, u, v) with x = v = 0 that have the given `energy`."""
    return np.stack([0 * y, y, np.sqrt(2 * energy - y**2 + 2 * y**3 / 3), 0 * y], axis=-1)


def get_first_variable(t, state, params):
    return state[0]


@dataclasses.dataclass(frozen=True)
class SectionProblem:
    """A Hénon-Heiles section. The error is the largest in 20 crossings of a regular orbit."""

    orbit_count: int
    crossing_count: int
    max_error = 1e-5
    _PROBE_CROSSING_COUNT = 20
    _MAX_PEER_ORBIT_COUNT = 5

    @property
    def is_divisible(self) -> bool:
        return self.orbit_count > 1

    @property
    def peer_fraction(self) -> float:
        return len(self.get_workload(True, is_peer=True)[0]) / self.orbit_count

    def get_workload(self, is_full: bool, *, is_peer: bool) -> tuple[np.ndarray, int]:
        """Return the initial states and the number of crossings of each orbit."""
        states = build_henon_heiles_states(np.linspace(0.1, -0.3, self.orbit_count))
        if not is_full:
            return states[:1], self._PROBE_CROSSING_COUNT
        stride = max(self.orbit_count // self._MAX_PEER_ORBIT_COUNT, 1) if is_peer else 1
        return states[::stride], self.crossing_count

    def list_methods(self) -> list[Method]:
        def run(rtol: float | None, is_full: bool) -> np.ndarray:
            states, count = self.get_workload(is_full, is_peer=False)
            initial = {"grid": {"x0": states}} if len(states) > 1 else {"x0": states[0]}
            system = lj.systems.henon_heiles()
            system = system.replace(rtol=rtol) if rtol else system
            return lj.section(
                system, surface=get_first_variable, duration=count, progress=False, **initial
            ).states

        return [Method("rtol", TOLERANCES, run)]

    def compute_error(self, states: np.ndarray) -> float:
        count = self._PROBE_CROSSING_COUNT
        states = np.reshape(states, (count, 4))
        # Some tools count the initial state, which lies on the surface, as the first crossing.
        return min(np.max(np.abs(states - self._reference[i : i + count])) for i in (0, 1))

    @functools.cached_property
    def _reference(self) -> np.ndarray:
        def evaluate(t, s):
            return [s[2], s[3], -s[0] - 2 * s[0] * s[1], -s[1] - s[0] ** 2 + s[1] ** 2]

        x0 = build_henon_heiles_states(np.array(0.1))
        crossings = _solve_precisely(evaluate, (0, 200), x0, events=lambda t, s: s[0]).y_events[0]
        return crossings[crossings[:, 2] > 0]


def _evaluate_rossler(t, s, c, xp=jnp):
    return xp.array([-s[1] - s[2], s[0] + 0.2 * s[1], 0.2 + s[2] * (s[0] - c)])


@dataclasses.dataclass(frozen=True)
class BifurcationProblem:
    """Rössler's diagram over c. The error is that of the highest maximum at c = 3.5."""

    value_count: int
    x0 = np.array([1.0, 1.0, 0.0])
    transient = 600
    point_count = 100
    max_error = 1e-4
    is_divisible = True
    _PROBE_VALUE = 3.5
    _PEER_STRIDE = 50

    @property
    def peer_fraction(self) -> float:
        return len(self.get_values(True, is_peer=True)) / self.value_count

    def get_values(self, is_full: bool, *, is_peer: bool) -> np.ndarray:
        if not is_full:
            return np.array([self._PROBE_VALUE])
        values = np.linspace(2.5, 6, self.value_count)
        return values[self._PEER_STRIDE // 2 :: self._PEER_STRIDE] if is_peer else values

    def list_methods(self) -> list[Method]:
        rossler = lj.Flow(_evaluate_rossler, self._PROBE_VALUE, self.x0)
        shared = {"transient": self.transient, "points": self.point_count, "progress": False}

        def run(rtol: float | None, is_full: bool) -> np.ndarray:
            system = rossler.replace(rtol=rtol) if rtol else rossler
            grid = {"params": self.get_values(is_full, is_peer=False)}
            return lj.bifurcation(system, grid, k=0, **shared).points

        return [Method("rtol", TOLERANCES, run)]

    def compute_error(self, maxima: np.ndarray) -> float:
        return abs(np.max(maxima) - self._reference)

    @functools.cached_property
    def _reference(self) -> float:
        solution = _solve_precisely(
            _evaluate_rossler,
            (0, self.transient + 40),
            self.x0,
            args=(self._PROBE_VALUE, np),
            events=lambda t, s, c, xp: s[1] + s[2],
        )
        return solution.y_events[0][-8:, 0].max()


def evaluate_standard_map(t, state, k):
    momentum = (state[1] + k / (2 * np.pi) * jnp.sin(2 * np.pi * state[0])) % 1
    return jnp.array([(state[0] + momentum) % 1, momentum])
