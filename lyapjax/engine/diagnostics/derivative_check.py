"""Comparison of the JVP of a system's functions with finite differences of their values.

The samples follow an approximate orbit from the start, since a mismatch elsewhere does not change
the exponents. A function without a `DerivativeOverride` is not evaluated at all.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.compiler.backend import Workload, jit_for_workload
from lyapjax.compiler.derivative_overrides import DerivativeOverride, OverrideKind, remove_overrides
from lyapjax.compiler.program import Program
from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.core.tracers import is_inside_jit, is_traced
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar
from lyapjax.dynamics.hamiltonian import HamiltonianFlow
from lyapjax.dynamics.system import System
from lyapjax.equations.base import AbstractEquations
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.traced import TracedEquations
from lyapjax.equations.tracing import (
    Signature,
    flatten_real_result,
    trace_equations,
    use_default_jvp,
)
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int, PyTree

_STENCIL = np.array([-1.0, -0.37, 0.11, 0.83, 1.19])
"""In finite-difference steps. It omits 0, where the orbit may lie exactly on a kink."""
_STEP_EXPONENTS = np.array([0.55, 1 / 3, 1 / 3])
_MIN_STEPS = np.array([0, 0, 2e-3])
"""The samples cycle through the relative steps `max(eps ** _STEP_EXPONENTS, _MIN_STEPS)`."""
_RELATIVE_TOLERANCE = 3e-4
"""Of the largest among the value, the JVP and the secant. A smaller residual is no mismatch."""
_ROUNDING_ULPS = 32
"""The rounding error that is allowed for one value of the function."""
_MAX_RESIDUAL_SPREAD = 0.1
"""As a fraction of the residual. Those of a kink, a jump or curvature differ by more than this
between the stencil's intervals, while an incorrect JVP gives the same residual in each."""
_MAX_APPROXIMATION_ERROR = 1 / 3
"""Relative. A custom rule with a larger error is not an approximation of the derivative."""
_MIN_MISMATCH_COUNT = 2
"""In samples. A single mismatch may be a coincidence."""
_OPERATION_BUDGET = 2e6
"""The sample count times the cost of the equations, within the following limits."""
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 12, 512

_STEP_TIMES_RATE = 0.25
"""The approximate orbit's step size times its fastest rate, within Adams-Bashforth's stability."""
_MAX_STEP_INCREASE = 1.5
"""The largest ratio of consecutive step sizes, which keeps the extrapolation accurate."""
_RELATIVE_JITTER = 0.25
"""The largest relative distance of a sample from an orbit that ignores noise, delays or resets."""
_STREAM_COUNT = 4
_JITTER_STREAM, _DIRECTION_STREAM, _FLAG_STREAM = 0, 1, 3
"""Independent streams of pseudo-random numbers for each sample."""

_MAIN_PART, _ENERGY_PART, _FLAGGED_PART = "function", "H", "flagged"
_STATE_CHANGING_PARTS = frozenset({"delayed", "diffusion", _FLAGGED_PART})
"""The parts that affect the true orbit, but not the approximate one."""
_PART_LABELS = {"delayed": "`function`", _FLAGGED_PART: "`function` or `reset`"}
"""The user's names for the parts that are derived from the user's functions."""


class _Cause(NamedTuple):
    """A possible cause of a mismatch: one override in one part of the equations."""

    part_name: str
    override: DerivativeOverride


class _MismatchCounts(NamedTuple):
    """Numbers of samples."""

    suspected: Int[Array, ""]
    """With a mismatch in any part."""
    attributed: Int[Array, " causes"]
    """With a mismatch that is due to each cause."""
    approximate: Int[Array, " causes"]
    """Those among `attributed` at which the override approximates the default JVP."""


class _ApproximateOrbit(NamedTuple):
    """The state of a map's iteration, or of a flow's second-order Adams-Bashforth method."""

    time: Float[Array, ""]
    state: Float[Array, " n"]
    magnitudes: Float[Array, " n"]
    """The largest absolute value of each variable so far."""
    previous_field: Float[Array, " n"]
    previous_step_size: Float[Array, ""]


class _Comparison(NamedTuple):
    """The JVP along one direction compared with finite differences, for each output."""

    is_mismatch: Bool[Array, " outputs"]
    is_quantized: Bool[Array, " outputs"]
    """Whether the JVP is exactly zero where the finite differences have a uniform slope."""
    is_approximation: Bool[Array, " outputs"]
    residual: Float[Array, " outputs"]
    """The secant minus the JVP."""


class _PartSample(NamedTuple):
    """One part of the equations, evaluated on a stencil near the orbit and at the orbit itself."""

    comparison: _Comparison
    direction: Float[Array, " inputs"]
    scales: Float[Array, " inputs"]
    stencil_point: Float[Array, " inputs"]
    """The first point of the stencil."""
    stencil_slope: Float[Array, " outputs"]
    """The JVP along `direction` at `stencil_point`."""
    orbit_value: Float[Array, " outputs"]
    orbit_slope: Float[Array, " outputs"]


class _ApproximateRuleError(ValueError):
    """The only mismatches are those of custom `rules` that approximate the default JVP."""

    rules: frozenset[DerivativeOverride]


def build_checked_stepper(
    build_stepper: Callable[[], AbstractStepper],
    system: System,
    structure: StateStructure,
    start: Float[AnyArray, " n"],
    t0: FloatScalar,
) -> tuple[AbstractStepper, BoolScalar]:
    """Return `build_stepper()` for `system`, and the result of `check_derivatives` for it.

    A custom rule that only approximates the derivative is replaced by the exact default JVP.
    """

    def build_and_check() -> tuple[AbstractStepper, BoolScalar]:
        stepper = checked_stepper = build_stepper()
        is_hamiltonian = isinstance(getattr(system, "flow", system), HamiltonianFlow)
        if is_hamiltonian and stepper.equations.properties.has_derivative_overrides:
            # The field is itself a derivative of H, which the field's JVP cannot validate.
            function = AdaptedFunction(_compute_energy, system.function, "H(t, q, p, params)")
            signature = Signature(structure, structure, flatten_real_result)
            energy = trace_equations(function, system.params, signature, start.dtype, float)
            equations = stepper.equations.with_parts(**{_ENERGY_PART: energy})
            checked_stepper = dataclasses.replace(stepper, equations=equations)
        return stepper, check_derivatives(checked_stepper, start, t0)

    try:
        return build_and_check()
    except _ApproximateRuleError as error:
        rules = error.rules
    with use_default_jvp(rules):
        return build_and_check()


def _compute_energy(
    hamiltonian: Callable[..., Array], t: Float[Array, ""], x: Float[Array, " n"], params: PyTree
) -> Float[Array, ""]:
    return hamiltonian(t, *jnp.split(x, 2), params)


def check_derivatives(
    stepper: AbstractStepper, start: Float[AnyArray, " n"], t0: FloatScalar
) -> BoolScalar:
    """Raise `ValueError` if a JVP of the equations is not the derivative of their values.

    Returns True otherwise. With traced values nothing can be raised, and the result is a traced
    boolean that is false for a mismatch.
    """
    equations = stepper.equations
    if not any(part.properties.has_derivative_overrides for part in equations.iterate_parts()):
        return True
    parts = {_MAIN_PART: dataclasses.replace(equations, parts={}), **equations.parts}
    causes = _list_causes(parts)
    is_only_quantized = all(cause.override.kind is OverrideKind.QUANTIZATION for cause in causes)
    # If every jump of a step function is located, its slope is in the saltation matrices.
    if is_only_quantized and stepper.traits.locates_jumps:
        return True
    input_samples = stepper.forcing.samples
    end_time = start.dtype.type(np.inf if input_samples is None else input_samples.end)
    is_eager = not (is_traced((parts, start, t0)) or is_inside_jit())
    arguments = jax.tree.map(_stop_gradient, (parts, start, t0, end_time))
    if is_traced(arguments):
        # A quantization has an exact JVP, and is not worth a cost in every member of a `vmap`.
        if is_only_quantized:
            return True
        counts = _count_optimized(*arguments, _MIN_SAMPLE_COUNT, causes)
        return jnp.all(counts.attributed < _MIN_MISMATCH_COUNT)

    affordable_count = _OPERATION_BUDGET / sum(part.cost + 1 for part in parts.values())
    sample_count = int(np.clip(affordable_count, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT))
    count_mismatches = _count_unoptimized if is_eager else _count_optimized
    with contextlib.nullcontext() if is_eager else jax.ensure_compile_time_eval():
        # Attribution compiles one more JVP for each cause, so it runs only after a mismatch.
        if int(count_mismatches(*arguments, sample_count, ()).suspected) >= _MIN_MISMATCH_COUNT:
            counts = count_mismatches(*arguments, sample_count, causes)
            _raise_for_mismatches(causes, counts, sample_count)
    return True


def _list_causes(parts: dict[str, TracedEquations]) -> tuple[_Cause, ...]:
    """Return the overrides of all `parts`, in a reproducible order."""
    causes = (
        _Cause(name, override)
        for name, part in parts.items()
        for override in part.program.derivative_overrides
    )
    return tuple(sorted(causes, key=str))


def _raise_for_mismatches(
    causes: Sequence[_Cause], counts: _MismatchCounts, sample_count: int
) -> None:
    """Raise an error for the first cause with enough mismatches, uncorrectable ones first."""
    mismatch_counts = dict(zip(causes, counts.attributed.tolist(), strict=True))
    approximation_counts = dict(zip(causes, counts.approximate.tolist(), strict=True))
    confirmed = [cause for cause in causes if mismatch_counts[cause] >= _MIN_MISMATCH_COUNT]
    if not confirmed:
        return

    def is_correctable(cause: _Cause) -> bool:
        is_custom_rule = cause.override.kind is OverrideKind.CUSTOM_RULE
        is_mostly_approximate = 2 * approximation_counts[cause] > mismatch_counts[cause]
        return is_custom_rule and is_mostly_approximate and cause.part_name != _ENERGY_PART

    uncorrectable = [cause for cause in confirmed if not is_correctable(cause)]
    cause = (uncorrectable or confirmed)[0]
    label = _PART_LABELS.get(cause.part_name, f"`{cause.part_name}`")
    message = (
        f"The JVP of {label} differs from finite differences of its values at "
        f"{mismatch_counts[cause]} of {sample_count} states, because of "
        f"{cause.override.description}. The exponents would be wrong. Remove it, or define a "
        "`custom_jvp` rule that is the derivative of the operation's values."
    )
    if uncorrectable:
        raise ValueError(message)
    error = _ApproximateRuleError(message)
    error.rules = frozenset(cause.override for cause in confirmed)
    raise error


def _stop_gradient[T](value: T) -> T:
    """Return `value` without its derivative. Under `jax.grad` alone, the result is concrete."""
    return jax.lax.stop_gradient(value) if is_traced(value) else value


def _count_mismatches(
    parts: dict[str, TracedEquations],
    start: Float[Array, " n"],
    t0: Float[Array, ""],
    end_time: Float[Array, ""],
    sample_count: int,
    causes: tuple[_Cause, ...],
) -> _MismatchCounts:
    """Compare the JVPs with finite differences at each step of an approximate orbit.

    The orbit restarts from `start` whenever it is not finite or reaches `end_time`.
    """
    is_map = jnp.issubdtype(parts[_MAIN_PART].properties.time_dtype, jnp.integer)
    needs_jitter = not _STATE_CHANGING_PARTS.isdisjoint(parts)
    initial_orbit = _ApproximateOrbit(
        time=t0,
        state=start,
        magnitudes=jnp.abs(start),
        previous_field=jnp.zeros_like(start),
        previous_step_size=jnp.asarray(np.inf, start.dtype),
    )

    def count_sample(
        index: Int[Array, ""], carry: tuple[_ApproximateOrbit, _MismatchCounts]
    ) -> tuple[_ApproximateOrbit, _MismatchCounts]:
        orbit, counts = carry
        samples = {
            name: _sample_part(part, orbit, index, needs_jitter, has_flags=name == _FLAGGED_PART)
            for name, part in parts.items()
            if name == _MAIN_PART or part.properties.has_derivative_overrides
        }
        has_mismatch = jnp.bool_(False)
        for name, sample in samples.items():
            has_mismatch |= _has_mismatch(parts[name], sample.comparison)
        attributions = [
            _attribute_mismatch(override, parts[name], orbit.time, samples[name])
            for name, override in causes
        ]
        is_attributed, is_approximate = jnp.array(attributions, bool).reshape(len(causes), 2).T
        counts = _MismatchCounts(
            suspected=counts.suspected + has_mismatch,
            attributed=counts.attributed + is_attributed,
            approximate=counts.approximate + is_approximate,
        )

        main = samples[_MAIN_PART]
        rate = None if is_map else jnp.max(jnp.abs(main.orbit_slope) / main.scales)
        orbit = _advance_orbit(orbit, main.orbit_value, rate)
        is_valid = jnp.all(jnp.isfinite(orbit.state)) & (orbit.time < end_time)
        return jax.tree.map(lambda x, x0: jnp.where(is_valid, x, x0), orbit, initial_orbit), counts

    zeros = jnp.zeros(len(causes), np.int32)
    initial_counts = _MismatchCounts(suspected=jnp.int32(0), attributed=zeros, approximate=zeros)
    _, counts = jax.lax.fori_loop(0, sample_count, count_sample, (initial_orbit, initial_counts))
    return counts


_count_optimized = jax.jit(_count_mismatches, static_argnums=5)
_count_unoptimized = jit_for_workload(_count_mismatches, Workload.ONE_OFF, static_argnums=5)
"""Optimization takes longer than the run. JAX allows options only outside any transformation."""


def _sample_part(
    part: AbstractEquations,
    orbit: _ApproximateOrbit,
    index: Int[Array, ""],
    needs_jitter: bool,
    *,
    has_flags: bool,
) -> _PartSample:
    """Evaluate sample `index` of `part`. If `has_flags`, its inputs after the state are 0 or 1."""
    n, dtype = orbit.state.size, orbit.state.dtype
    size = part.properties.input_size
    center, scales = _choose_center(orbit, index, size, needs_jitter)
    if has_flags:
        flags = _draw_uniform(index, _FLAG_STREAM, size - n, dtype) > 0
        center = center.at[n:].set(flags.astype(dtype))
        scales = scales.at[n:].set(0)
    direction = scales * _choose_direction(index, size, dtype)
    eps = max(float(jnp.finfo(float_type).eps) for float_type in part.properties.float_types)
    steps = jnp.asarray(np.maximum(eps**_STEP_EXPONENTS, _MIN_STEPS), dtype)
    step = steps[index % len(steps)]
    stencil = center + step * _STENCIL[:, None].astype(dtype) * direction
    # The orbit's own state is one more row, so that the function is compiled only once.
    points = jnp.concatenate([stencil, jnp.resize(orbit.state, (size,))[None]])
    values, slopes = _evaluate_jvps(part, orbit.time, points, direction)
    return _PartSample(
        comparison=_compare_slopes(values[:-1], slopes[:-1], step, eps, scales[:n]),
        direction=direction,
        scales=scales,
        stencil_point=points[0],
        stencil_slope=slopes[0],
        orbit_value=values[-1],
        orbit_slope=slopes[-1],
    )


def _draw_uniform(
    index: Int[Array, ""], stream: int, size: int, dtype: np.dtype
) -> Float[Array, " size"]:
    """Return pseudo-random numbers in (-1, 1) for sample `index`."""
    offset = (_STREAM_COUNT * index + stream).astype(np.uint32) * size + 1
    return 2 * hash_to_uniform(offset + jnp.arange(size, dtype=np.uint32), dtype) - 1


def _choose_center(
    orbit: _ApproximateOrbit, index: Int[Array, ""], size: int, needs_jitter: bool
) -> tuple[Float[Array, " size"], Float[Array, " size"]]:
    """Return the center of a stencil, and the scale of each of its entries."""
    center, magnitudes = jnp.resize(orbit.state, (size,)), jnp.resize(orbit.magnitudes, (size,))
    scales = jnp.where(magnitudes > 0, magnitudes, 1)
    if needs_jitter:
        noise = _draw_uniform(index, _JITTER_STREAM, size, center.dtype)
        center = jnp.where(magnitudes > 0, center * (1 + _RELATIVE_JITTER * noise), noise)
    return center, scales


def _choose_direction(index: Int[Array, ""], size: int, dtype: np.dtype) -> Float[Array, " size"]:
    """Return a random vector for an even `index`, and a coordinate axis for an odd one."""
    samples_per_axis = 2 * len(_STEP_EXPONENTS)  # Each axis is tested with every step.
    is_axis = jnp.arange(size) == index // samples_per_axis % size
    return jnp.where(index % 2 == 0, _draw_uniform(index, _DIRECTION_STREAM, size, dtype), is_axis)


def _evaluate_jvps(
    part: AbstractEquations,
    t: Float[Array, ""],
    points: Float[Array, "points inputs"],
    direction: Float[Array, " inputs"],
) -> tuple[Float[Array, "points outputs"], Float[Array, "points outputs"]]:
    """Return the flattened values at `points`, and their derivatives along `direction`."""
    values, slopes = jax.vmap(lambda x: part.jvp(t, x, direction))(points)
    return values.reshape(len(points), -1), slopes.reshape(len(points), -1)


def _compare_slopes(
    values: Float[Array, "stencil outputs"],
    slopes: Float[Array, "stencil outputs"],
    step: Float[Array, ""],
    eps: float,
    state_scales: Float[Array, " n"],
) -> _Comparison:
    """Compare the secants between the stencil's points with the trapezoidal mean of `slopes`."""
    secants = jnp.diff(values, axis=0) / (step * np.diff(_STENCIL)[:, None].astype(step.dtype))
    residuals = secants - (slopes[1:] + slopes[:-1]) / 2
    # The first row sets the scales, because elementwise operations compile faster than reductions.
    residual, secant = jnp.abs(residuals[0]), jnp.abs(secants[0])
    value, slope = jnp.abs(values[0]), jnp.abs(slopes[0])
    rounding_scale = value + slope
    if value.shape == state_scales.shape:  # An output may be small because its terms cancel.
        rounding_scale += state_scales * jnp.max(value / state_scales)
    is_mismatch = (
        (residual > _RELATIVE_TOLERANCE * jnp.maximum(value, jnp.maximum(slope, secant)))
        & (residual > _ROUNDING_ULPS * eps * rounding_scale / step)
        & _are_rows_close(residuals, _MAX_RESIDUAL_SPREAD * residual)
        & _are_rows_close(slopes, residual)
    )
    return _Comparison(
        is_mismatch=is_mismatch,
        is_quantized=is_mismatch & (slope == 0) & _are_rows_close(slopes, slope),
        is_approximation=residual <= _MAX_APPROXIMATION_ERROR * jnp.maximum(slope, secant),
        residual=residuals[0],
    )


def _are_rows_close(
    rows: Float[Array, "rows outputs"], tolerance: Float[Array, " outputs"]
) -> Bool[Array, " outputs"]:
    """Return, for each column, whether all of `rows` are within `tolerance` of the first."""
    is_close = jnp.bool_(True)
    for row in rows[1:]:
        is_close &= jnp.abs(row - rows[0]) <= tolerance
    return is_close


def _has_mismatch(part: TracedEquations, comparison: _Comparison) -> BoolScalar:
    """Return whether `comparison` has a mismatch that an override in `part` could cause."""
    kinds = {override.kind for override in part.program.derivative_overrides}
    if not kinds:
        return False
    is_only_quantized = kinds == {OverrideKind.QUANTIZATION}
    return jnp.any(comparison.is_quantized if is_only_quantized else comparison.is_mismatch)


def _attribute_mismatch(
    override: DerivativeOverride, part: TracedEquations, t: Float[Array, ""], sample: _PartSample
) -> tuple[BoolScalar, BoolScalar]:
    """Return whether `override` causes a mismatch, and whether it approximates the default JVP.

    If the JVP is the same without `override`, the finite differences are inaccurate instead: the
    function may lose the step in rounding, or vary on a finer scale.
    """
    comparison = sample.comparison
    if override.kind is OverrideKind.QUANTIZATION:
        return jnp.any(comparison.is_quantized), False
    program = Program(remove_overrides(part.program.jaxpr, {override}), part.program)
    try:
        _, (default_slope,) = _evaluate_jvps(
            dataclasses.replace(part, program=program),
            t,
            sample.stencil_point[None],
            sample.direction,
        )
    except (NotImplementedError, TypeError, ValueError):  # A callback has no default JVP.
        return jnp.any(comparison.is_mismatch), False
    change, residual = default_slope - sample.stencil_slope, comparison.residual
    is_unchanged = jnp.abs(change) < _MAX_RESIDUAL_SPREAD * jnp.abs(residual)
    is_affected = comparison.is_mismatch & ~is_unchanged
    is_default_exact = jnp.abs(change - residual) < jnp.abs(residual) / 2
    is_correctable = jnp.all(comparison.is_approximation & is_default_exact, where=is_affected)
    is_cause = jnp.any(is_affected)
    return is_cause, is_cause & is_correctable


def _advance_orbit(
    orbit: _ApproximateOrbit, field: Float[Array, " n"], rate: Float[Array, ""] | None
) -> _ApproximateOrbit:
    """Take one step. `rate` estimates the norm of a flow's Jacobian, and is None for a map."""
    if rate is None:
        time, state, step_size = orbit.time + 1, field, orbit.previous_step_size
    else:
        relative_speeds = jnp.where(orbit.magnitudes > 0, jnp.abs(field) / orbit.magnitudes, 0)
        rate = jnp.maximum(rate, jnp.max(relative_speeds))
        stable_step_size = jnp.where(rate > 0, _STEP_TIMES_RATE / rate, 1)
        step_size = jnp.minimum(stable_step_size, _MAX_STEP_INCREASE * orbit.previous_step_size)
        correction = step_size / (2 * orbit.previous_step_size) * (field - orbit.previous_field)
        time, state = orbit.time + step_size, orbit.state + step_size * (field + correction)
    return _ApproximateOrbit(
        time=time,
        state=state,
        magnitudes=jnp.maximum(orbit.magnitudes, jnp.abs(state)),
        previous_field=field,
        previous_step_size=step_size,
    )
