"""Measures of the divergence of two rollouts, and its prediction from the leading exponent."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from lyapjax.analysis.spectrum import spectrum
from lyapjax.dynamics.map import Map
from lyapjax.equations.purity import allow_impure_functions

DIVERGENCE_THRESHOLD = 0.1
"""The relative error that defines the horizon."""
MIN_DIVISOR = 1e-300
"""A lower bound on norms that avoids division by zero."""
_MIN_SQUARABLE, _MAX_SQUARABLE = 1e-140, 1e140
"""Outside this range of norms, a sum of squares may underflow or overflow float64."""
_MIN_EXPONENT_STEPS, _MAX_EXPONENT_STEPS = 20, 5000


class Difference(NamedTuple):
    """The first step at which two rollouts differ."""

    step: int
    ulp: int
    """The largest difference of any variable, in units in the last place."""
    variables: int
    """The number of variables that differ."""


class ExponentEstimate(NamedTuple):
    value: float
    standard_error: float


def compute_relative_error(
    states: Float[np.ndarray, "*batch steps n"], reference: Float[np.ndarray, "*batch steps n"]
) -> Float[np.ndarray, "*batch steps"]:
    """Return ‖states − reference‖ / ‖reference‖, with infinity in place of NaN.

    The divisor is at least half the running root mean square of ‖reference‖. Otherwise the error
    would be large whenever the reference passes near zero or converges to it.
    """
    with np.errstate(all="ignore"):
        norms = compute_norm(reference)
        step_counts = np.arange(1, norms.shape[-1] + 1)
        running_rms = np.hypot.accumulate(norms, axis=-1) / np.sqrt(step_counts)
        divisor = np.maximum(np.maximum(norms, running_rms / 2), MIN_DIVISOR)
        error = compute_norm(states - reference) / divisor
    return np.where(np.isnan(error), np.inf, error)


def compute_norm(vectors: Float[np.ndarray, "*batch n"]) -> Float[np.ndarray, " *batch"]:
    """Return the Euclidean norm along the last axis, without intermediate overflow or underflow."""
    norms = np.sqrt(np.vecdot(vectors, vectors))
    is_extreme = ~((norms > _MIN_SQUARABLE) & (norms < _MAX_SQUARABLE))
    norms[is_extreme] = np.hypot.reduce(vectors[is_extreme], axis=-1, initial=0)
    return norms


def find_horizon(error: Float[np.ndarray, "*batch steps"]) -> Float[np.ndarray, " *batch"]:
    """Return the first step at which `error` reaches `DIVERGENCE_THRESHOLD`, or infinity."""
    has_diverged = error >= DIVERGENCE_THRESHOLD
    return np.where(has_diverged.any(axis=-1), has_diverged.argmax(axis=-1), np.inf)[()]


def format_horizon(horizon: float, steps: int) -> str:
    return f"{horizon:.10g}" if horizon < math.inf else f"> {steps}"


def find_first_nonzero_error(error: Float[np.ndarray, " steps"]) -> float:
    """Return the first positive error, or 0.

    It replaces the one-step error when rounding differs so rarely that no probe detects it.
    """
    return float(error[np.argmax(error > 0)])


def predict_horizon(
    step_error: float | Float[np.ndarray, " *batch"], exponent: float | Float[np.ndarray, " *batch"]
) -> Float[np.ndarray, " *batch"]:
    """Return the horizon of error(t) = step_error × exp(exponent × (t − 1))."""
    with np.errstate(divide="ignore", invalid="ignore"):
        log_growth = np.log(DIVERGENCE_THRESHOLD / np.asarray(step_error))
        return np.ceil(1 + np.where(log_growth <= 0, 0, log_growth / np.maximum(exponent, 0)))[()]


def fit_growth_rate(error: Float[np.ndarray, " steps"]) -> float:
    """Return the least-squares slope of ln(error) from step 1 to the horizon."""
    steps = np.arange(len(error))
    is_used = (steps > 0) & (steps <= find_horizon(error)) & (error > 0) & np.isfinite(error)
    if is_used.sum() < 2:
        return math.nan
    return float(np.polyfit(steps[is_used], np.log(error[is_used]), 1)[0])


def find_first_difference(
    states: Float[np.ndarray, "steps n"], reference: Float[np.ndarray, "steps n"], dtype: np.dtype
) -> Difference | None:
    """Return the first difference between the rollouts after both are rounded to `dtype`."""
    with np.errstate(over="ignore"):
        bits = [x.astype(dtype).view(f"i{dtype.itemsize}") for x in (states, reference)]
    is_different = (bits[0] != bits[1]) & ~(np.isnan(states) & np.isnan(reference))
    if not is_different.any():
        return None
    step = int(is_different.any(axis=1).argmax())
    # Convert sign and magnitude to Python integers that have the order of the floats.
    rows = [x[step, is_different[step]].astype(object) for x in bits]
    first, second = (np.where(row < 0, np.iinfo(bits[0].dtype).min - row, row) for row in rows)
    return Difference(step, int(np.abs(first - second).max()), len(first))


def choose_exponent_steps(operation_budget: float, step_cost: float) -> int:
    """Return the number of steps over which to estimate λ₁.

    An expensive map gets few steps, but its growth rate is an average over many variables.
    """
    return int(np.clip(operation_budget / step_cost, _MIN_EXPONENT_STEPS, _MAX_EXPONENT_STEPS))


def estimate_leading_exponent(
    system: Map, x0: PyTree, steps: int, transient: int
) -> ExponentEstimate:
    with allow_impure_functions():
        result = spectrum(system, x0, duration=steps, transient=transient, k=1, progress=False)
    return ExponentEstimate(float(result.exponents[0]), float(result.error[0]))
