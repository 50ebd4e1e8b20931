"""A delay equation and a stiff flow, with known exponents as the accuracy criterion."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

import lyapjax as lj
from benchmarks.harness.selection import Accuracy, Candidate

DELAY = 17.0


@dataclasses.dataclass(frozen=True)
class KnownSpectrumProblem:
    title: str
    system: lj.System
    duration: float
    transient: float
    expected: tuple[float, ...]
    max_errors: tuple[float, ...]
    """The largest accepted absolute error of each exponent."""

    @property
    def k(self) -> int:
        return len(self.expected)

    def shrink(self) -> KnownSpectrumProblem:
        return dataclasses.replace(self, duration=self.duration / 50)

    def assess(self, exponents: np.ndarray, fraction: float) -> Accuracy:
        errors = np.abs(exponents - np.array(self.expected))
        return Accuracy(errors.max(), bool(np.all(errors <= self.max_errors)))


def evaluate_mackey_glass(x, past):
    """Return dx/dt. The power is a constant; as a parameter it costs a `pow` call per stage."""
    return 0.2 * past / (1 + past**10) - 0.1 * x


def evaluate_van_der_pol(x, v):
    return [v, 100 * (1 - x**2) * v - x]


def build_mackey_glass(k: int) -> KnownSpectrumProblem:
    return KnownSpectrumProblem(
        f"Mackey-Glass, k = {k}, over 100,000 time units",
        lj.DelayFlow(lambda t, x, past, p: evaluate_mackey_glass(x, past), x0=1.2, delay=DELAY),
        duration=100_000,
        transient=1000,
        expected=tuple(lj.systems.REFERENCES["mackey_glass"].exponents[:k]),
        max_errors=(5e-4, 5e-4, 1e-3, 1e-3)[:k],
    )


def build_van_der_pol() -> KnownSpectrumProblem:
    return KnownSpectrumProblem(
        "Van der Pol at μ = 100, 20 periods",
        lj.Flow(lambda t, x, p: jnp.array(evaluate_van_der_pol(*x)), x0=[2.0, 0.0]),
        duration=3256.74,  # An integer number of periods, so the final phase adds no error.
        transient=200,
        expected=(0, -178.08),
        max_errors=(0.01, 0.2),
    )


def build_call(problem: KnownSpectrumProblem, **settings: object) -> Callable[[float], np.ndarray]:
    system, spectrum = problem.system.replace(**settings), lj.spectrum
    shared = {"transient": problem.transient, "k": problem.k, "progress": False}
    return lambda duration: spectrum(system, duration=duration, **shared).exponents


def list_delay_candidates(problem: KnownSpectrumProblem) -> Iterator[Candidate]:
    for step_count in (6, 8, 12, 16):
        yield Candidate(f"dt = 17 / {step_count}", build_call(problem, dt=DELAY / step_count))
