"""`dataset`: generation of examples from an orbit of a system."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, PyTree

from lyapjax.analysis.local_exponents import compute_local_exponents
from lyapjax.core.formatting import format_value
from lyapjax.core.memory import require_memory
from lyapjax.core.tracers import is_inside_jit, is_traced
from lyapjax.core.validation import check_integer, check_positive, check_seed
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.options import RunOptions
from lyapjax.equations.state_structure import StateStructure, as_state, flatten_series
from lyapjax.surrogates.datasets import Dataset, check_distinct_indices, check_lags

_PERTURBATION_SIZE = 1e-6
"""The mean relative change that a nonzero seed makes to the initial state."""
_MAX_HISTORY = 10**6
_STEP_COUNT_TOLERANCE = 1e-9
"""The relative amount by which `interval / dt` may differ from an integer."""


def dataset(
    system: System,
    x0: PyTree = None,
    *,
    examples: int = 100_000,
    interval: float | None = None,
    history: int | None = None,
    lags: Sequence[int] | None = None,
    k: int | None = None,
    exponents: Sequence[int] | None = None,
    transient: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Dataset:
    """Generate one example for each of `examples` consecutive windows of an orbit.

    The input is the states up to the end of the window, and the target is its local exponents.
    A step is one iteration or one `dt`. A flow without `dt` has one step per window.

    Args:
        interval: The length of a window, a multiple of the step. Defaults to one step.
        history: The number of consecutive steps in an input. Defaults to 1.
        lags: An alternative to `history`: the number of steps from each state to the window's end.
        k: The number of leading exponents in a target. Defaults to all.
        exponents: An alternative to `k`: the zero-based indices of the exponents in a target.
        seed: A nonzero seed perturbs the initial state by about 1e-6 of its size, which in a
            chaotic system gives an independent trajectory.

    Example:
        >>> import lyapjax as lj
        >>> lorenz = lj.systems.lorenz63().replace(dt=0.01)
        >>> lj.surrogates.dataset(lorenz, examples=1000, interval=0.04, history=6)
        Dataset(1,000 examples, inputs (6, 3), 3 targets)
    """
    if not isinstance(system, System):
        raise TypeError(
            f"`system` must be a Flow or a Map, not {format_value(system)}. "
            "For arrays, use Dataset."
        )
    if is_traced((system, x0, interval, transient)) or is_inside_jit():
        raise TypeError("`dataset` returns NumPy arrays. Call this outside jit, vmap and grad.")
    if history is not None and lags is not None:
        raise ValueError("Pass `history` or `lags`, not both.")
    if k is not None and exponents is not None:
        raise ValueError("Pass `k` or `exponents`, not both.")
    example_count = check_integer("examples", examples, minimum=1)
    if lags is None:
        history = 1 if history is None else history
        lags = range(check_integer("history", history, minimum=1, maximum=_MAX_HISTORY))
    lags = check_lags(lags)
    if exponents is not None:
        exponents = check_distinct_indices("exponents", exponents)
        k = max(exponents) + 1
    step_size, steps_per_window = _resolve_steps(system, interval)
    x0 = system.x0 if x0 is None else as_state(x0)
    if x0 is not None:
        x0 = _perturb_state(x0, seed) if check_seed(seed) else x0
        require_memory(
            example_count * len(lags) * StateStructure.from_state(x0).size,
            np.dtype(float),
            f"{example_count:,} examples",
            "Reduce `examples` or the number of lags",
        )

    # The orbit is recorded in subwindows, of the greatest length that divides the window and every
    # lag. The exponents of a window are the mean of those of its subwindows.
    steps_per_subwindow = math.gcd(steps_per_window, *lags)
    subwindows_per_window = steps_per_window // steps_per_subwindow
    overlap = max(lags) // steps_per_window
    subwindows = compute_local_exponents(
        system,
        x0,
        duration=(overlap + example_count) * steps_per_window * step_size,
        interval=steps_per_subwindow * step_size,
        transient=transient,
        options=RunOptions(k=k, seed=seed, progress=progress),
        sort_by_mean=False,
    )
    states = np.asarray(flatten_series(subwindows.states, np.dtype(float)))
    end_indices = subwindows_per_window * np.arange(overlap + 1, overlap + example_count + 1) - 1
    rates = np.asarray(subwindows.exponents)[overlap * subwindows_per_window :]
    targets = rates.reshape(example_count, subwindows_per_window, -1).mean(axis=1)
    targets = targets if exponents is None else targets[:, exponents]
    _check_targets(targets)
    inputs = states[end_indices[:, None] - np.array(lags) // steps_per_subwindow]
    return Dataset(inputs, targets, lags=lags, exponents=exponents, overlap=overlap)


def _resolve_steps(system: System, interval: float | None) -> tuple[float, int]:
    """Return the step size, and the number of steps per window."""
    interval = check_positive("interval", interval)
    step_size = interval if system.step is None else system.step
    if step_size is None:
        raise ValueError("This flow has no `dt`. Pass `interval`, the length of a window.")
    count = 1.0 if interval is None else interval / step_size
    if count == math.inf or abs(count - round(count)) > _STEP_COUNT_TOLERANCE * count:
        raise ValueError(
            f"`interval` must be an integer multiple of the step {step_size:g}, not {interval:g}."
        )
    return step_size, round(count)


def _perturb_state(x0: PyTree, seed: int) -> PyTree:
    """Scale each variable by slightly less than 1, which preserves signs, zeros and upper bounds.

    Scaling does not move the origin, so that state is shifted instead.
    """
    rng = np.random.default_rng(seed)
    is_origin = not any(leaf.any() for leaf in jax.tree.leaves(x0))

    def perturb_leaf(leaf: np.ndarray) -> np.ndarray:
        perturbation = _PERTURBATION_SIZE * rng.uniform(0.5, 1.5, leaf.shape)
        return leaf + perturbation if is_origin else leaf * (1 - perturbation)

    return jax.tree.map(perturb_leaf, x0)


def _check_targets(targets: Float[np.ndarray, "m k"]) -> None:
    singular_columns = np.flatnonzero(np.isneginf(targets).any(axis=0))
    if len(singular_columns):
        raise ValueError(
            f"Target {singular_columns[0]} is -inf in windows where the map's Jacobian is "
            "singular. Exclude that exponent with `k` or `exponents`."
        )
