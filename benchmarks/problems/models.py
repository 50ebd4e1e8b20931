"""Dynamical systems of 1 to 10,000 variables, each in a form that every tool can evaluate."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import lyapjax as lj


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    title: str
    equations: Callable
    """Maps (t, x, xp) to one expression per variable; `xp` provides sin, cos, exp and tanh."""
    x0: np.ndarray
    divergence: float = math.nan
    """The exact sum of all exponents, or NaN if it is unknown."""
    dt: float = 1
    """A step size at which RK4 is roughly accurate enough. Fixed-step tools try its multiples."""
    vectorized: Callable | None = None
    """The same equations as a function of one JAX array, where a user would write them so."""
    is_map: bool = False
    is_forced: bool = False

    @property
    def size(self) -> int:
        return len(self.x0)

    @functools.cached_property
    def function(self) -> Callable:
        """The right-hand side f(t, x, params) in JAX."""
        equations, vectorized = self.equations, self.vectorized
        if vectorized:
            return lambda t, x, params=None: vectorized(x)
        return lambda t, x, params=None: jnp.array(equations(t, x, jnp))

    def build_system(self, **settings: object) -> lj.System:
        return (lj.Map if self.is_map else lj.Flow)(self.function, x0=self.x0, **settings)

    def build_initial_states(self, count: int) -> np.ndarray:
        """Return `count` states near `x0`, inside the attractor's basin."""
        return self.x0 + np.linspace(0, 1e-3 if self.is_map else 1, count)[:, None]


def _draw_state(size: int) -> np.ndarray:
    return np.random.default_rng(size).normal(size=size)


def _evaluate_lorenz(t, x, xp):
    return [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]]


def _evaluate_henon(t, x, xp):
    return [1 - 1.4 * x[0] ** 2 + x[1], 0.3 * x[0]]


def _evaluate_gauss_map(t, x, xp):
    return [xp.exp(-6.2 * x[0] ** 2) - 0.5]


def _evaluate_tinkerbell(t, x, xp):
    return [
        x[0] ** 2 - x[1] ** 2 + 0.9 * x[0] - 0.6013 * x[1],
        2 * x[0] * x[1] + 2 * x[0] + x[1] / 2,
    ]


def _evaluate_baier_klein(t, x, xp):
    return [1.76 - x[3] ** 2 - 0.1 * x[4], x[0], x[1], x[2], x[3]]


def _evaluate_ueda(t, x, xp):
    return [x[1], 7.5 * xp.cos(t) - 0.05 * x[1] - x[0] ** 3]


def _evaluate_rucklidge(t, x, xp):
    return [6.7 * x[1] - 2 * x[0] - x[1] * x[2], x[0], x[1] ** 2 - x[2]]


def _evaluate_five_modes(t, x, xp):
    """Evaluate Boldrighini and Franceschini's truncation of the Navier-Stokes equations."""
    return [
        -2 * x[0] + 4 * x[1] * x[2] + 4 * x[3] * x[4],
        -9 * x[1] + 3 * x[0] * x[2],
        -5 * x[2] - 7 * x[0] * x[1] + 31,
        -5 * x[3] - x[0] * x[4],
        -x[4] - 3 * x[0] * x[3],
    ]


def build_lorenz96(n: int) -> Model:
    return Model(
        f"Lorenz 96, n = {n:,}",
        lambda t, x, xp: [(x[(i + 1) % n] - x[i - 2]) * x[i - 1] - x[i] + 8 for i in range(n)],
        2 + 3 * _draw_state(n),
        divergence=-n,
        dt=0.02,
        vectorized=lambda x: (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 8,
    )


def _build_sine_ring(n: int) -> Model:
    return Model(
        f"Ring of sines, n = {n:,}",
        lambda t, x, xp: [xp.sin(x[(i + 1) % n]) - 0.1 * x[i] for i in range(n)],
        _draw_state(n),
        divergence=-0.1 * n,
        dt=0.2,
        vectorized=lambda x: jnp.sin(jnp.roll(x, -1)) - 0.1 * x,
    )


def _build_rate_network(n: int) -> Model:
    weights = 3 / math.sqrt(n) * np.random.default_rng(1).normal(size=(n, n)) * (1 - np.eye(n))

    def evaluate(t, x, xp):
        rates = [xp.tanh(value) for value in x]
        return [
            sum(weight * rate for weight, rate in zip(row, rates, strict=True)) - x[i]
            for i, row in enumerate(weights.tolist())
        ]

    title = f"tanh rate network, n = {n}"
    return Model(title, evaluate, _draw_state(n), -n, 0.1, lambda x: weights @ jnp.tanh(x) - x)


def _build_logistic_lattice(n: int) -> Model:
    def evaluate(t, x, xp):
        y = 3.9 * x * (1 - x)
        return 0.9 * y + 0.05 * (xp.roll(y, 1) + xp.roll(y, -1))

    x0 = np.random.default_rng(n).uniform(0.2, 0.8, n)
    title = f"Logistic lattice, n = {n:,}"
    return Model(title, evaluate, x0, vectorized=lambda x: evaluate(0, x, jnp), is_map=True)


def _build_rucklidge_ring(node_count: int) -> Model:
    def evaluate(t, x, xp):
        derivatives = []
        for i in range(0, 3 * node_count, 3):
            dx, dy, dz = _evaluate_rucklidge(t, [x[i], x[i + 1], x[i + 2]], xp)
            derivatives += [dx + 0.2 * (x[i - 3] - x[i]), dy, dz]
        return derivatives

    def evaluate_vectorized(x):
        nodes = x.reshape(node_count, 3).T
        dx, dy, dz = _evaluate_rucklidge(0, nodes, jnp)
        return jnp.stack([dx + 0.2 * (jnp.roll(nodes[0], 1) - nodes[0]), dy, dz], axis=1).ravel()

    x0 = np.random.default_rng(node_count).normal(size=3 * node_count)
    title = f"Ring of Rucklidge flows, n = {3 * node_count}"
    return Model(title, evaluate, x0, -3.2 * node_count, 0.04, evaluate_vectorized)


LORENZ = Model("Lorenz 63", _evaluate_lorenz, np.array([1.0, 1.0, 20.0]), -41 / 3, dt=0.01)
HENON = Model("Hénon", _evaluate_henon, np.array([0.1, 0.1]), math.log(0.3), is_map=True)


class Workload(NamedTuple):
    model: Model
    k: int
    step_count: int


# fmt: off
ASSORTED = {
    "gauss": Workload(
        Model("Gauss map, n = 1", _evaluate_gauss_map, np.array([0.1]), is_map=True), 1, 10**6),
    "tinkerbell": Workload(
        Model("Tinkerbell map, n = 2", _evaluate_tinkerbell, np.array([-0.72, -0.64]), is_map=True),
        2, 10**6),
    "ueda": Workload(
        Model("Ueda's oscillator, n = 2", _evaluate_ueda, np.array([2.5, 0]), -0.05, 0.02,
              is_forced=True),
        2, 400_000),
    "rucklidge": Workload(
        Model("Rucklidge, n = 3", _evaluate_rucklidge, np.array([1, 0, 4.5]), -3, 0.04),
        3, 300_000),
    "baier-klein": Workload(
        Model("Baier-Klein map, n = 5", _evaluate_baier_klein, np.full(5, 0.1), math.log(0.1),
              is_map=True),
        5, 300_000),
    "five-modes": Workload(
        Model("Five fluid modes, n = 5", _evaluate_five_modes, np.ones(5), -22, 0.01), 5, 200_000),
    "rucklidge-ring": Workload(_build_rucklidge_ring(8), 24, 20_000),
    "lattice-64": Workload(_build_logistic_lattice(64), 64, 3000),
    "rate-network": Workload(_build_rate_network(200), 12, 2000),
    "sine-ring": Workload(_build_sine_ring(1000), 8, 2000),
    "lattice-10000": Workload(_build_logistic_lattice(10_000), 4, 1000),
}
# fmt: on
