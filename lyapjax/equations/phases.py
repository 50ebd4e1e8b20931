"""The arguments of periodic functions in the equations, which reveal slow forcing."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lyapjax.compiler.control_flow import (
    LOOP_PRIMITIVES,
    collect_from_loop,
    get_called_jaxpr,
    get_loop_body,
)
from lyapjax.compiler.interpreter import apply_primitive, interpret_jaxpr
from lyapjax.compiler.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    get_constants,
)
from lyapjax.equations.traced import TracedEquations

_PERIODS = {"sin": 2 * math.pi, "cos": 2 * math.pi, "tan": math.pi, "floor": 1.0, "round": 1.0}
_SINUSOIDS = frozenset({"sin", "cos", "tan", "exp"})
_PERIODIC_PRIMITIVES = _SINUSOIDS | {*_PERIODS, "rem"}
_MAX_OPERAND_SIZE = 4096
"""Larger operands are pairwise couplings, and would take memory quadratic in the state size."""
_MAX_BEAT_PHASE_COUNT = 8
"""Among more phases, two close frequencies are a coincidence with little effect."""
_LINEARITY_RTOL = 1e-4
"""The relative deviation of each increment of a phase from a constant rate."""
_ROUNDING_ULPS = 64
"""The assumed rounding error of a phase."""
_MIN_CHANGE_OVER_ROUNDING = 16
"""An exponential relaxation that is only a few times the rounding error would also seem uniform."""
_SHORT_STEP_DIVISOR = 1024
"""The ratio of the sampled time span of a flow to the step that reveals aliasing."""


@jax.jit(static_argnames="is_discrete")
def compute_min_frequency(
    equations: TracedEquations, times: ArrayLike, states: ArrayLike, *, is_discrete: bool
) -> jax.Array:
    """Return the lowest non-zero frequency among the phases that advance uniformly.

    Such a phase is a forcing, whether it is written with `t` or with a clock variable. The beats
    between two of them count too.

    Args:
        times: Increasing sample times along one orbit. Shape (m,).
        states: The states at those times. Shape (m, n).

    Returns:
        Cycles per unit of time, or infinity if no phase advances uniformly.
    """
    equations, times, states = jax.lax.stop_gradient((equations, times, states))
    times, states = jnp.asarray(times), jnp.asarray(states)
    # Samples alone alias a fast phase that wraps around, so one short step is added.
    step = 1 if is_discrete else (times[-1] - times[0]) / _SHORT_STEP_DIVISOR
    value = equations(times[-1], states[-1])
    times = jnp.append(times, times[-1] + step)
    states = jnp.vstack([states, value if is_discrete else states[-1] + step * value])
    phases = jax.vmap(lambda t, x: _evaluate_phases(equations, t, x))(times, states)

    rounding = _ROUNDING_ULPS * jnp.finfo(phases.dtype).eps * jnp.max(jnp.abs(phases), axis=0)
    duration = times[-1] - times[0]
    cycles = phases[-1] - phases[0]
    expected = jnp.diff(times)[:, None] / duration * cycles
    residual = jnp.abs(jnp.diff(phases, axis=0) - expected)
    is_uniform = jnp.all(residual <= _LINEARITY_RTOL * jnp.abs(expected) + rounding, axis=0)
    is_significant = jnp.abs(cycles) > _MIN_CHANGE_OVER_ROUNDING * rounding
    cycles = jnp.where(is_uniform & is_significant, jnp.abs(cycles), np.inf)
    if len(cycles) <= _MAX_BEAT_PHASE_COUNT:
        beats = jnp.abs(cycles[:, None] - cycles)
        is_beat = beats > rounding[:, None] + rounding
        cycles = jnp.append(cycles, jnp.where(is_beat, beats, np.inf))
    return jnp.min(cycles, initial=np.inf) / duration


@jax.jit(static_argnames="only_sinusoids")
def count_phase_cycles(
    equations: TracedEquations,
    first: tuple[jax.Array, jax.Array],
    last: tuple[jax.Array, jax.Array],
    *,
    only_sinusoids: bool = False,
) -> jax.Array:
    """Return the largest change of a phase, in cycles, between two pairs of a time and a state."""
    equations, first, last = jax.lax.stop_gradient((equations, first, last))
    primitives = _SINUSOIDS if only_sinusoids else _PERIODIC_PRIMITIVES
    start, end = (_evaluate_phases(equations, t, x, primitives) for t, x in (first, last))
    return jnp.max(jnp.nan_to_num(jnp.abs(end - start)), initial=0)


def _evaluate_phases(
    equations: TracedEquations,
    t: jax.Array,
    x: jax.Array,
    primitives: frozenset[str] = _PERIODIC_PRIMITIVES,
) -> jax.Array:
    """Return the operands of those periodic `primitives` as one vector, in cycles."""
    jaxpr = equations.program.jaxpr
    arguments = t.astype(jaxpr.in_avals[0].dtype), x, *equations.parameters
    _, phases = _collect_phases(primitives, jaxpr, arguments, equations.constants)
    used = [phase for phase in phases if phase.size <= _MAX_OPERAND_SIZE]
    return jnp.concatenate([jnp.zeros(0, x.dtype), *(p.astype(x.dtype).ravel() for p in used)])


def _collect_phases(
    primitives: frozenset[str],
    jaxpr: ClosedJaxpr,
    arguments: Sequence[ArrayLike],
    constants: Sequence[ArrayLike] | None = None,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Return the results of `jaxpr`, and the phases in it at any depth."""
    phases = []

    def apply_and_collect(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        name = eqn.primitive.name
        if called := get_called_jaxpr(eqn):
            results, inner_phases = _collect_phases(primitives, called, inputs)
            phases.extend(inner_phases)
            return results
        if name == "cond":
            for branch in eqn.params["branches"]:
                phases.extend(_collect_phases(primitives, branch, inputs[1:])[1])
        elif name in LOOP_PRIMITIVES:
            run_body = functools.partial(_collect_phases, primitives, get_loop_body(eqn))
            phases.extend(collect_from_loop(eqn, inputs, run_body))
        elif name in primitives and (phase := _get_phase(name, inputs)) is not None:
            phases.append(phase)
        return apply_primitive(eqn, inputs)

    constants = get_constants(jaxpr) if constants is None else constants
    return interpret_jaxpr(jaxpr, constants, arguments, apply_and_collect, {}), phases


def _get_phase(primitive_name: str, inputs: list[jax.Array]) -> jax.Array | None:
    if primitive_name in _PERIODS:
        return jnp.real(inputs[0]) / _PERIODS[primitive_name]
    if primitive_name == "rem":
        return jnp.true_divide(*inputs)
    if primitive_name == "exp" and jnp.iscomplexobj(inputs[0]):
        return jnp.imag(inputs[0]) / (2 * math.pi)
    return None
