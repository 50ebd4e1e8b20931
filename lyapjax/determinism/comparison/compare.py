"""`compare`, which diagnoses the difference between a JAX rollout and a reference."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from lyapjax.core.memory import require_memory
from lyapjax.core.status import ComputationError
from lyapjax.core.validation import check_integer
from lyapjax.determinism.comparison import repeats
from lyapjax.determinism.comparison.ablations import run_ablations
from lyapjax.determinism.comparison.environment import describe_environment
from lyapjax.determinism.comparison.mutable_state import compare_with_carried_state
from lyapjax.determinism.comparison.probes import Probes
from lyapjax.determinism.comparison.reference import (
    Reference,
    compute_reference,
    flatten_stored_states,
    get_stored_states,
    make_stored_reference,
)
from lyapjax.determinism.comparison.report import Report
from lyapjax.determinism.comparison.rounding import RoundingAnalysis, analyze_rounding
from lyapjax.determinism.divergence import (
    ExponentEstimate,
    choose_exponent_steps,
    compute_relative_error,
    estimate_leading_exponent,
    find_first_difference,
    find_first_nonzero_error,
    find_horizon,
)
from lyapjax.determinism.model import (
    FLOAT64,
    UNSUPPORTED_ERRORS,
    Model,
    check_map,
    validate_precision,
)
from lyapjax.dynamics.map import Map
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.traced import TracedEquations

_DEFAULT_STEPS = 100
_MAX_PROCESSES = 16
_EXPONENT_OPERATION_BUDGET = 1e9
"""The operations for the estimate of λ₁."""


def compare(
    system: Map,
    x0: PyTree = None,
    *,
    steps: int | None = None,
    dtype: DTypeLike = "float32",
    reference: Map | Callable[..., PyTree] | PyTree = None,
    processes: int = 2,
) -> Report:
    """Roll out a map under `jax.jit`, and diagnose why it differs from a reference.

    Args:
        system: Any `Map`.
        x0: The initial state. By default, `system.x0` or the first row of a stored rollout.
        steps: The number of steps. By default 100, or the length of a stored rollout.
        dtype: The precision of JAX's state and `params`: bfloat16, float16, float32 or float64.
        reference: A NumPy function f(t, x, params) or f(x), another `Map`, or a stored rollout
            whose first row is the initial state. By default, `system` evaluated by NumPy in
            float64.
        processes: The number of new Python processes that repeat the rollout. Passing 0 saves one
            or two seconds.

    Example:
        >>> import lyapjax as lj
        >>> report = lj.determinism.compare(lj.systems.tanh_network(size=50), processes=0)
        >>> report.verdict, report.repeatable
        ('amplified rounding', True)
    """
    check_map(system)
    dtype = validate_precision(dtype)
    steps = None if steps is None else check_integer("steps", steps, minimum=1)
    processes = check_integer("processes", processes, minimum=0, maximum=_MAX_PROCESSES)
    notes: list[str] = []
    if reference is None or callable(reference) or isinstance(reference, Map):
        model, steps = Model.from_system(system, x0, dtype), steps or _DEFAULT_STEPS
        equations = model.trace_equations(dtype)
        _check_memory(model, equations, steps, processes)
        baseline = compute_reference(reference, model, steps)
    else:
        stored_states = get_stored_states(reference)
        model, baseline = _prepare_stored_reference(system, x0, dtype, stored_states, steps, notes)
        steps = len(baseline.states) - 1
        equations = model.trace_equations(dtype)
        _check_memory(model, equations, steps, processes)
    step_cost = equations.program.cost + 1
    return _run_comparison(model, baseline, step_cost, processes, notes)


def _run_comparison(
    model: Model, reference: Reference, step_cost: float, process_count: int, notes: list[str]
) -> Report:
    steps, dtype = len(reference.states) - 1, model.dtype
    with repeats.start_subprocess_rollouts(model, steps, process_count) as collect_rollouts:
        rollout = model.compile_rollout(dtype, use_caller_settings=True)
        states = model.roll_out(rollout, steps)
        repetitions = list(repeats.repeat_in_process(model, rollout, steps))
        probes = Probes(reference.states, model.t0, step_cost)
        rounding = analyze_rounding(reference, model, probes)
        # An ablation is meaningless if the same compiled code does not reproduce its own bits.
        is_repeatable = find_first_difference(states, repetitions[0].states, dtype) is None
        causes = run_ablations(model, rollout, probes, steps) if is_repeatable else {}
        error = compute_relative_error(states, reference.states)
        exponent, finite_time_exponent = _estimate_exponents(model, error, step_cost, notes)
        try:
            repetitions += collect_rollouts()
        except repeats.SubprocessRolloutError as failure:
            notes.append(f"Not repeated in fresh processes ({failure}).")

    differences = compare_with_carried_state(model, steps)
    for repetition in repetitions:
        if differences.get(repetition.name) is None:
            differences[repetition.name] = find_first_difference(states, repetition.states, dtype)
    step_error = probes.compute_rms_error(probes.step(rollout), probes.next_states)
    notes += _generate_reference_notes(reference, rounding, model)
    return Report(
        states=model.structure.unflatten(states.astype(dtype)),
        reference=model.structure.unflatten(reference.states),
        error=error,
        step_error=step_error or find_first_nonzero_error(error),
        first_difference=reference.find_first_difference(states, dtype),
        exponent=exponent.value,
        exponent_error=exponent.standard_error,
        finite_time_exponent=finite_time_exponent,
        repeats=differences | reference.repeats,
        mismatch=rounding.mismatch,
        causes=causes,
        notes=notes,
        dtype=dtype.name,
        reference_name=reference.name,
        environment=describe_environment(),
    )


def _prepare_stored_reference(
    system: Map,
    x0: PyTree,
    dtype: np.dtype,
    stored_states: PyTree,
    steps: int | None,
    notes: list[str],
) -> tuple[Model, Reference]:
    """Return a model that starts at the first of `stored_states`, and those as a reference."""
    has_x0 = x0 is not None or system.x0 is not None
    x0_structure = StateStructure.from_state(system.start(x0)) if has_x0 else None
    states, structure = flatten_stored_states(stored_states, x0_structure)
    if steps is not None and steps >= len(states):
        raise ValueError(
            f"`steps` is {steps}, but the stored rollout has {len(states) - 1} after its first "
            "row, which is the initial state. Reduce or omit `steps`."
        )
    reference = make_stored_reference(states[: steps and steps + 1])
    model = Model.from_system(system, x0 if has_x0 else structure.unflatten(states[0]), dtype)
    if (np.abs(model.initial_state - states[0]) <= reference.rounding_bound[0]).all():
        return model, reference
    if x0 is not None:
        raise ValueError(
            "The stored rollout does not begin at `x0`. Put the initial state in its first row."
        )
    notes.append(
        "The stored rollout does not begin at the system's x0, so JAX started from its first row."
    )
    return dataclasses.replace(model, initial_state=states[0]), reference


def _generate_reference_notes(
    reference: Reference, rounding: RoundingAnalysis, model: Model
) -> Iterator[str]:
    if rounding.matmul_format:
        yield (
            f"The reference rounds the operands of matrix products to {rounding.matmul_format}, as "
            "accelerators do by default. Run it under jax.default_matmul_precision('highest')."
        )
    if np.any(reference.decimal_error):
        yield (
            "The stored states were rounded as text, by up to "
            f"{np.max(reference.decimal_error):.0e}, which hides smaller differences and shortens "
            "the predicted horizon. Store them with np.save."
        )
    if reference.is_same_function and (names := model.float64_evaluator.fallback_primitives):
        yield f"JAX computed the reference's {', '.join(names)}, which NumPy does not implement."


def _check_memory(model: Model, equations: TracedEquations, steps: int, process_count: int) -> None:
    parameter_elements = sum(x.size for x in [*equations.constants, *equations.parameters])
    state_elements = (steps + 1) * model.structure.size
    # This process holds about 12 rollouts and 4 copies of the parameters, and each child 2 of each.
    element_count = state_elements * (12 + 2 * process_count)
    element_count += parameter_elements * (4 + 2 * process_count)
    require_memory(element_count, FLOAT64, "This comparison", "Pass fewer steps or processes")


def _estimate_exponents(
    model: Model, error: Float[np.ndarray, " steps+1"], step_cost: float, notes: list[str]
) -> tuple[ExponentEstimate, float]:
    """Return λ₁, and the finite-time exponent up to the horizon."""
    x0, steps = model.structure.unflatten(model.initial_state), len(error) - 1
    if model.trace_equations(model.dtype).is_autonomous:
        duration = choose_exponent_steps(_EXPONENT_OPERATION_BUDGET, step_cost)
        transient = duration // 4
    else:  # The input of a driven map may be undefined after the last step of the rollout.
        duration, transient = steps, 0
    horizon = int(np.clip(find_horizon(error), 1, steps))
    try:
        return (
            estimate_leading_exponent(model.system, x0, duration, transient),
            estimate_leading_exponent(model.system, x0, horizon, 0).value,
        )
    except (*UNSUPPORTED_ERRORS, ComputationError) as failure:
        first_line = str(failure).partition("\n")[0]
        notes.append(f"λ₁ is unknown. {first_line}")
        return ExponentEstimate(math.nan, math.nan), math.nan
