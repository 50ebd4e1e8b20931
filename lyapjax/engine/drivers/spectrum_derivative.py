"""The derivative of a spectrum: exact for a regular orbit, and undefined where it diverges."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from lyapjax.compiler.layout import select_tree
from lyapjax.core.typing import AnyArray, BoolScalar
from lyapjax.core.verdict import Verdict
from lyapjax.engine.autodiff.undefined_derivative import mark_derivative_undefined
from lyapjax.engine.diagnostics.classification import is_chaotic
from lyapjax.engine.diagnostics.orbit_diagnostics import OrbitDiagnostics
from lyapjax.engine.drivers.fixed_duration import AverageResult
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.execution.traced import TracedRunner
from lyapjax.engine.qr.cycle import QRLoop
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.statistics.growth_series import MAX_NEUTRAL_GROWTH
from lyapjax.statistics.standard_error import compute_growth_statistics
from lyapjax.steppers.base import AbstractStepper

_DIVERGENCE_MESSAGE = (
    "The orbit is chaotic or unstable, so the derivative of its run grows exponentially and says "
    "nothing of the long-time exponents. Use lj.response(system, name) for theirs, or "
    "differentiate lj.local_exponents over a few Lyapunov times."
)
_MAX_REGULAR_AMPLIFICATION = 3.0
"""In e-folds: how much any orbit may amplify a perturbation, in addition to shear."""
_WINDOW_COUNT_RANGE, _TABLE_ELEMENTS = (256, 4096), 2**21
_TAPERED_DECAY = 400
"""In e-folds of the slowest decay, so that it has ended before the taper rises."""
_REGULAR_VERDICTS = Verdict.FIXED_POINT, Verdict.PERIODIC, Verdict.QUASI_PERIODIC, Verdict.STABLE


def attach_finite_time_derivative(
    problem: Problem, average: AverageResult, diagnostics: OrbitDiagnostics
) -> Float[AnyArray, " k"]:
    """Return the exponents, with the derivative of exactly this run unless that diverges."""
    orbit = average.resume_state.orbit
    is_divergent = _has_divergent_derivative(problem.stepper, orbit, average, diagnostics)
    return mark_derivative_undefined(
        is_divergent & (orbit.failure == 0), average.estimate.exponents, _DIVERGENCE_MESSAGE
    )


def attach_long_time_derivative(
    problem: Problem, average: AverageResult, diagnostics: OrbitDiagnostics
) -> Float[AnyArray, " k"]:
    """Return the exponents of an undifferentiated `average`, with the derivative of their limit."""
    stepper = average.resume_state.configure_stepper(problem.stepper)
    return _get_exponents(_Inputs(stepper, problem.init_orbit(stepper), average, diagnostics))


class _Inputs(NamedTuple):
    stepper: AbstractStepper
    initial_orbit: OrbitState
    average: AverageResult
    diagnostics: OrbitDiagnostics


@jax.custom_jvp
def _get_exponents(inputs: _Inputs) -> Float[AnyArray, " k"]:
    return inputs.average.estimate.exponents


@functools.partial(_get_exponents.defjvp, symbolic_zeros=True)
def _differentiate_exponents(
    primals: tuple[_Inputs], tangents: tuple[_Inputs]
) -> tuple[Float[AnyArray, " k"], Float[jax.Array, " k"]]:
    leaves, structure = jax.tree.flatten(primals[0])
    perturbed = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    }

    def compute_mean(values: dict[int, jax.Array]) -> AnyArray:
        inputs = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | values).values())
        return _compute_tapered_mean(inputs)

    _, tangent = jax.jvp(compute_mean, [{index: leaves[index] for index in perturbed}], [perturbed])
    return _get_exponents(*primals), tangent


def _compute_tapered_mean(inputs: _Inputs) -> Float[AnyArray, " k"]:
    """Return the growth rates averaged with the weight exp(−1 / (s (1 − s))), in descending order.

    A parameter shifts the phase of an oscillation in proportion to the time. The end of a plain
    average therefore adds a term to its derivative that never decays. This weight has no end term.
    """
    stepper, average, end = inputs.stepper, inputs.average, inputs.average.resume_state.orbit
    is_undefined = is_chaotic(average.classification.verdict) & (not stepper.is_linear)
    is_undefined |= end.failure != 0
    first, lengths = _plan_tapered_run(inputs)
    lengths = jax.lax.stop_gradient(jnp.where(is_undefined, 0, lengths))
    runner = TracedRunner(QRLoop(), first.point.state)
    last, windows = runner.advance(stepper, first, lengths, label="derivative")

    window_count = len(lengths) - 1
    s = (np.arange(window_count) + 0.5) / window_count
    weights = np.exp(-1 / (s * (1 - s)) + 4).astype(stepper.dtype)[:, None]
    time = jnp.sum(weights * windows.elapsed[1:, None]) * stepper.time_unit
    mean = jnp.sum(weights * windows.growth[1:], axis=0) / jnp.where(is_undefined, 1, time)
    has_new_failure = (last.failure != 0) & (end.failure == 0)
    exponents = mark_derivative_undefined(has_new_failure, mean[jnp.argsort(-mean)])
    is_undefined |= _has_divergent_derivative(stepper, last, average, inputs.diagnostics)
    return mark_derivative_undefined(
        is_undefined & (end.failure == 0), exponents, _DIVERGENCE_MESSAGE
    )


def _plan_tapered_run(inputs: _Inputs) -> tuple[OrbitState, Float[jax.Array, " windows"]]:
    """Return the initial orbit and the window lengths. The first window is a transient."""
    stepper, initial_orbit, average, diagnostics = inputs
    estimate, series, end = average.estimate, average.estimate.series, average.resume_state.orbit
    # Along any further neutral direction, the orbit's final position depends on its history.
    is_flow = not (stepper.traits.is_discrete or stepper.traits.is_sampled)
    neutral_count = (average.classification.verdict == Verdict.PERIODIC.code) & is_flow
    is_memoryless = _is_regular(average) & (jnp.sum(estimate.is_zero) <= neutral_count)
    resumed_orbit = end._replace(amplification=initial_orbit.amplification)
    first = select_tree(is_memoryless, resumed_orbit, initial_orbit)

    min_rate = jnp.min(jnp.where(estimate.is_zero, jnp.inf, jnp.abs(estimate.exponents)))
    row_count = _TABLE_ELEMENTS // WindowResults.get_row_width(stepper)
    count = int(np.clip(row_count, *_WINDOW_COUNT_RANGE))
    # Windows much shorter than a cycle keep the steps of the weight from resonating with it.
    interval = jnp.fmin(
        0.5 / diagnostics.characteristic_rate, 4 * series.duration / series.step_count
    )
    duration = jnp.maximum(
        count * interval, jnp.minimum(_TAPERED_DECAY / min_rate, series.duration)
    )
    transient = jnp.where(is_memoryless, 0, end.clock - series.duration) / stepper.time_unit
    interval = duration / stepper.time_unit / count
    if stepper.traits.has_integer_windows:
        transient, interval = jnp.round(transient), jnp.ceil(interval)
    return first, jnp.append(transient, jnp.full(count, interval))


def _is_regular(average: AverageResult) -> BoolScalar:
    codes = np.array([verdict.code for verdict in _REGULAR_VERDICTS], np.int32)
    return jnp.any(average.classification.verdict == codes) & ~average.estimate.is_positive[0]


def _has_divergent_derivative(
    stepper: AbstractStepper,
    orbit: OrbitState,
    average: AverageResult,
    diagnostics: OrbitDiagnostics,
) -> BoolScalar:
    """Return whether `orbit` has amplified a perturbation more than regular motion does."""
    if stepper.is_linear or orbit.amplification is None:  # The exponents ignore the state.
        return jnp.bool_(False)
    shear = jnp.log1p(jnp.nan_to_num(diagnostics.characteristic_rate) * orbit.clock)
    statistics = compute_growth_statistics(average.estimate.series)
    fluctuation = jnp.minimum(statistics.fluctuation_range[0], MAX_NEUTRAL_GROWTH)
    return orbit.amplification.peak > (
        _MAX_REGULAR_AMPLIFICATION + shear + jnp.where(_is_regular(average), fluctuation, 0)
    )
