"""Code that several adapters need: Benettin's average, and Jacobians derived with SymEngine."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from benchmarks.problems.models import Model

TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
MAX_SYMBOLIC_SIZE = 2000
"""The largest n × k for tools that compile each variational equation; more takes minutes."""


def average_growth_rates(
    advance: Callable[[], np.ndarray], interval: float, transient: float, duration: float
) -> np.ndarray:
    """Return the mean of log |R_ii| / `interval`; `advance` runs one interval and returns R_ii."""
    for _ in range(round(transient / interval)):
        advance()
    diagonals = [advance() for _ in range(max(1, round(duration / interval)))]
    return np.log(np.abs(diagonals)).mean(axis=0) / interval


def compile_with_jacobian(model: Model, signature: str) -> tuple[Callable, Callable]:
    """Return Numba functions for the equations and their Jacobian; the state is named `u`."""
    import symengine

    x = [symengine.Symbol(f"u[{i}]") for i in range(model.size)]
    equations = model.equations(symengine.Symbol("t"), x, symengine)
    jacobian = [[equation.diff(variable) for variable in x] for equation in equations]
    return _compile_expressions(signature, equations), _compile_expressions(signature, jacobian)


def _compile_expressions(signature: str, expressions: list) -> Callable:
    import numba

    entries = np.array(expressions)
    lines = [f"def evaluate({signature}):", f"out = np.zeros({entries.shape})"]
    lines += [f"out{list(i)} = {entry}" for i, entry in np.ndenumerate(entries) if entry != 0]
    namespace = {"__name__": "generated", "np": np}
    namespace |= {name: getattr(np, name) for name in ("sin", "cos", "tanh", "exp")}
    exec("\n    ".join([*lines, "return out"]), namespace)
    return numba.njit(namespace["evaluate"])
