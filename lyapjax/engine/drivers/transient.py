"""The transient, during which the state reaches its attractor and the tangents align."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar, IntScalar
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.stopping import compute_default_budget
from lyapjax.engine.qr.alignment import compute_min_gap
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.steppers.base import AbstractStepper

_MIN_GAP = 16.0
"""In e-folds. Each tangent must outgrow the next by this much in the last round."""
_PARTIAL_GAP_FACTOR = 4
"""The gap below the last tangent of a partial spectrum is unknown, so the others must be larger."""
_MAX_LEADING_GROWTH = 100 * _MIN_GAP
_MIN_LEADING_GROWTH, _SMALL_STEP_FACTOR = 8 * _MIN_GAP, 16
"""With less growth, a fixed `dt` may be tiny, and the transient may take that many more steps."""
_WORK, _STEP_RANGE = 2e7, (256, 32768)
"""The usual limit, in the units of `CompilationHints.cost`. Equal exponents never align."""
_BATCH_STEP_DIVISOR = 16
"""A batch lowers that limit, since the transient would otherwise dominate a short sweep."""
_MIN_DURATION_DIVISOR = 20
"""A transient continues until it is at least the duration divided by this."""
_FIRST_ROUND_STEP_RANGE = 64, 512
_MAX_ROUND_COUNT = 20
_MAX_BUDGET_FRACTION = 0.4
"""The steps that a costly system's transient may take, over the default budget of its average."""
_MIN_ALIGNMENT_STEPS = 1024
"""A system is costly if that allows fewer steps. Its state converges first, with one tangent."""
_CLOCK_PRECISION_FRACTION = 0.4
"""The fraction of the clock's digits that an automatic transient may take from the run."""
_MAX_STEP_TO_DURATION = 16
"""A transient whose mean step is below this multiple of `duration` is on the run's time scale."""


class _Limits(NamedTuple):
    usual_steps: float
    max_steps: float
    duration: FloatScalar
    """Of the measurement that follows, or zero if that is unknown."""


class _Round(NamedTuple):
    orbit: OrbitState
    step_count: IntScalar


def run_transient(
    problem: Problem,
    stepper: AbstractStepper,
    orbit: OrbitState,
    transient: FloatScalar | None,
    duration: FloatScalar | None,
) -> OrbitState:
    """Return `orbit` after the time `transient`, or for None once its tangents have aligned.

    `duration` is that of the measurement that follows, if it is known.
    """
    runner = problem.runner
    if transient is None:
        max_steps = _MAX_BUDGET_FRACTION * compute_default_budget(stepper)
        is_costly = duration is None and max_steps < _MIN_ALIGNMENT_STEPS
        if is_costly and _can_converge_state(problem, stepper, orbit):
            orbit = _converge_state(problem, stepper, orbit)
        else:
            max_steps = math.inf
        orbit = _align(problem, stepper, orbit, 0 if duration is None else duration, max_steps)
    elif not (isinstance(transient, float) and transient == 0):
        window_lengths = runner.apply(_make_single_window, stepper, transient)
        orbit, _ = runner.advance(stepper, orbit, window_lengths, label="transient")
    return orbit.reset_monitor(stepper)


def _make_single_window(stepper: AbstractStepper, length: FloatScalar) -> Float[AnyArray, " 1"]:
    return get_namespace(stepper, length).reshape(stepper.to_time_units(length), (1,))


def _can_converge_state(problem: Problem, stepper: AbstractStepper, orbit: OrbitState) -> bool:
    """Return whether the state can be moved from a run with one tangent into `orbit`."""
    traits = stepper.traits
    is_plain = traits.is_ordinary and not traits.is_stiff and orbit.point.stepper_state is None
    return is_plain and stepper.layout.tangent_count > 1 and problem.eager_runner is not None


def _converge_state(problem: Problem, stepper: AbstractStepper, orbit: OrbitState) -> OrbitState:
    """Return the initial `orbit` after a transient that leaves its tangents unchanged.

    With k tangents, that is about k / 2 times cheaper than one that also aligns them.
    """
    single = stepper.with_tangent_count(1)
    converged = _align(problem, single, problem.init_orbit(single), 0, math.inf)
    return orbit._replace(
        point=converged.point._replace(tangents=orbit.point.tangents),
        clock=converged.clock,
        clock_compensation=converged.clock_compensation,
        failure=converged.failure,
    )


def _align(
    problem: Problem,
    stepper: AbstractStepper,
    orbit: OrbitState,
    duration: FloatScalar,
    max_steps: float,
) -> OrbitState:
    """Run rounds of doubling length until the tangents have aligned within one."""
    runner = problem.runner
    limits = _Limits(float(np.clip(_WORK / stepper.hints.cost, *_STEP_RANGE)), max_steps, duration)

    def run_round(current: _Round) -> tuple[_Round, OrbitState, BoolScalar]:
        orbit, window = runner.advance(
            stepper, current.orbit, np.array([np.inf]), current.step_count, label="transient"
        )
        following, is_repeated = runner.apply(
            _review_round, stepper, current, orbit, window, limits, is_batched=problem.is_batched
        )
        return following, following.orbit, is_repeated

    step_count = _FIRST_ROUND_STEP_RANGE[0]
    if not stepper.traits.is_discrete:
        step_count = int(np.clip(limits.usual_steps / 64, *_FIRST_ROUND_STEP_RANGE))
    first = _Round(orbit, np.int32(min(step_count, max_steps)))
    return runner.repeat(run_round, first, _MAX_ROUND_COUNT)


def _review_round(
    stepper: AbstractStepper,
    current: _Round,
    orbit: OrbitState,
    window: WindowResults,
    limits: _Limits,
    *,
    is_batched: bool,
) -> tuple[_Round, BoolScalar]:
    """Return the round after `current`, which ended at `orbit`, and whether to run it."""
    xp, growth = get_namespace(orbit, limits.duration), window.growth[0]
    is_full = stepper.layout.tangent_count == stepper.traits.dimension
    required_gap = _MIN_GAP * (1 if is_full else _PARTIAL_GAP_FACTOR)
    is_misaligned = compute_min_gap(growth, include_leading_growth=True) < required_gap
    old_norm, new_norm = (xp.max(xp.abs(x.point.state)) for x in (current.orbit, orbit))
    may_overflow = (old_norm > 0) & (new_norm > np.finfo(stepper.dtype).max ** (1 / 8) * old_norm)
    is_repeated = is_misaligned & _is_within_budget(stepper, orbit, growth, limits, is_batched)
    is_repeated &= ~may_overflow & (orbit.failure == 0)

    remaining_steps = limits.max_steps - orbit.total_step_count
    step_count = xp.minimum(2 * current.step_count, remaining_steps).astype(np.int32)
    is_repeated &= step_count >= current.step_count / 2
    if not stepper.traits.is_adaptive:
        return _Round(orbit, step_count), is_repeated

    is_discarded = _exhausts_clock(orbit, limits.duration)
    if xp is np:
        orbit = current.orbit if is_discarded else orbit
    else:
        orbit = jax.tree.map(
            lambda old, new: xp.where(is_discarded, old, new), current.orbit, orbit
        )
    # The start of a discarded round may still have been needed, so retry with fewer steps.
    step_count = xp.where(is_discarded, current.step_count // 4, step_count)
    return _Round(orbit, step_count), xp.where(is_discarded, step_count > 1, is_repeated)


def _is_within_budget(
    stepper: AbstractStepper,
    orbit: OrbitState,
    growth: Float[AnyArray, " k"],
    limits: _Limits,
    is_batched: bool,
) -> BoolScalar:
    """Return whether the transient may continue, given the `growth` in its last round."""
    xp, step_count = get_namespace(orbit, limits.duration), orbit.total_step_count
    has_fixed_dt = not (stepper.traits.is_adaptive or stepper.traits.is_discrete)
    has_barely_moved = has_fixed_dt & (xp.max(xp.abs(growth)) < _MIN_LEADING_GROWTH)
    max_steps = limits.usual_steps * xp.where(has_barely_moved, _SMALL_STEP_FACTOR, 1)
    is_within = (step_count < max_steps) & (xp.abs(growth[0]) < _MAX_LEADING_GROWTH)
    is_relatively_short = orbit.clock < limits.duration / _MIN_DURATION_DIVISOR
    if is_batched:
        is_within &= (step_count < max_steps / _BATCH_STEP_DIVISOR) | (
            orbit.clock < limits.duration / 2
        )
        is_relatively_short &= step_count < max_steps
    return is_within | is_relatively_short


def _exhausts_clock(orbit: OrbitState, duration: FloatScalar) -> BoolScalar:
    """Return whether adaptive steps have taken the clock too far to resolve the following run.

    Without exponential rates, error control lets the steps grow geometrically, and a longer
    transient aligns nothing. `duration` is zero if the length of the run is unknown.
    """
    xp, limits = get_namespace(orbit, duration), np.finfo(orbit.clock.dtype)
    # Error control caps a step at about max ** 0.4.
    is_step_unbounded = orbit.point.step_size > xp.minimum(orbit.clock, limits.max**0.39)
    is_step_unbounded &= orbit.failure == 0
    max_ratio = xp.maximum(
        limits.eps**-_CLOCK_PRECISION_FRACTION, _MAX_STEP_TO_DURATION * orbit.total_step_count
    )
    return is_step_unbounded | ((duration > 0) & (orbit.clock > max_ratio * duration))
