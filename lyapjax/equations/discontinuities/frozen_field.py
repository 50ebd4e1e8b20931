"""The discontinuities of a vector field: its guards, and the field with its branches frozen."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.program import Program
from lyapjax.equations.discontinuities.branches import Operands
from lyapjax.equations.discontinuities.continuity import find_jumping_switches
from lyapjax.equations.discontinuities.inlining import has_piecewise_operation
from lyapjax.equations.discontinuities.switch_search import (
    PARTIAL_PRIMITIVES,
    PiecewiseFunction,
    Switch,
    add_upstream,
    find_switches,
)
from lyapjax.equations.traced import TracedEquations

_MAX_CACHED_PROGRAMS = 256


class Discontinuities:
    """Programs derived from the program of a field, which read the same parameters and constants.

    The modes of all `switches` are one array of `shape`, as are their guards. That is a scalar if
    there is only one, so that a small system remains scalarizable.
    """

    def __init__(
        self, program: Program, function: PiecewiseFunction, switches: Sequence[Switch]
    ) -> None:
        self._function, self.switches = function, switches
        sizes = [switch.size for switch in switches]
        self.shape = () if sum(sizes) == 1 else (sum(sizes),)
        self._ends = dict(zip(switches, np.cumsum(sizes), strict=True))
        self._is_signed = np.repeat([x.branches.is_signed for x in switches], sizes)
        self._extends_domain = bool(program.primitives & PARTIAL_PRIMITIVES)

        types = function.jaxpr.in_avals
        modes = jax.ShapeDtypeStruct(self.shape, types[1].dtype)
        mask = jax.ShapeDtypeStruct(self.shape, bool)

        def derive_program(
            method: Callable[..., jax.Array], *extra: jax.ShapeDtypeStruct
        ) -> Program:
            def call_method(*inputs: jax.Array) -> jax.Array:
                return method(inputs[: len(types)], *inputs[len(types) :])

            return Program(jax.make_jaxpr(call_method)(*types, *extra), program)

        self._field_program = derive_program(self._trace_field, modes)
        self.guard_program = derive_program(self._trace_guards, modes)
        self._update_program = derive_program(self._trace_update, modes, mask)

    def compute_field(
        self,
        equations: TracedEquations,
        t: jax.Array,
        x: jax.Array,
        modes: jax.Array,
        *,
        scalarize: bool,
    ) -> jax.Array:
        """Return the field on the branches `modes`, which is smooth across the guards."""
        field = _bind_arrays(self._field_program, equations, modes)(t, x, scalarize=scalarize)
        if not self._extends_domain:
            return field
        # The extension must not hide that the user's function is undefined at this state.
        original = equations(t, jax.lax.stop_gradient(x), scalarize=scalarize)
        return jnp.where(jnp.isnan(original), jnp.nan, field)

    def compute_guards(
        self,
        equations: TracedEquations,
        t: jax.Array,
        x: jax.Array,
        modes: jax.Array,
        *,
        scalarize: bool,
    ) -> jax.Array:
        """Return values that are positive for the elements that have left their `modes`."""
        guards = _bind_arrays(self.guard_program, equations, modes)(t, x, scalarize=scalarize)
        guards = jnp.where(self.is_on_surface(modes), jnp.sign(guards) * guards, guards)
        # In a branch that `where` discards, an operand may be undefined.
        return jnp.where(jnp.isfinite(guards), guards, jnp.where(guards > 0, 1, -1))

    def update_modes(
        self,
        equations: TracedEquations,
        t: jax.Array,
        x: jax.Array,
        modes: jax.Array,
        is_released: jax.Array,
        *,
        scalarize: bool,
    ) -> jax.Array:
        """Return `modes`, with the modes that the function selects at `x` where `is_released`.

        An element whose guard jumps because of that is released too.
        """
        update = _bind_arrays(self._update_program, equations, modes, is_released)
        return jax.lax.stop_gradient(update(t, x, scalarize=scalarize))

    def is_on_surface(self, modes: jax.Array) -> jax.Array:
        """Return which elements have been exactly zero so far, and so are on neither side."""
        return (modes == 0) & self._is_signed.reshape(self.shape)

    def _trace_field(self, arguments: Sequence[jax.Array], modes: jax.Array) -> jax.Array:
        return self._evaluate(arguments, lambda switch, _: self._select_elements(modes, switch))

    def _trace_guards(self, arguments: Sequence[jax.Array], modes: jax.Array) -> jax.Array:
        guards = []

        def choose_mode(switch: Switch, operands: Operands) -> jax.Array:
            mode = self._select_elements(modes, switch)
            guards.append(switch.branches.compute_guard(operands, mode))
            return mode

        self._evaluate(arguments, choose_mode)
        return self._concatenate(guards, modes.dtype)

    def _trace_update(
        self, arguments: Sequence[jax.Array], modes: jax.Array, is_released: jax.Array
    ) -> jax.Array:
        old_guards, new_modes = self._trace_guards(arguments, modes), []

        def choose_mode(switch: Switch, operands: Operands) -> jax.Array:
            mode, is_updated, old_guard = (
                self._select_elements(x, switch) for x in (modes, is_released, old_guards)
            )
            if switch.upstream:
                change = switch.branches.compute_guard(operands, mode) - old_guard
                is_updated |= ~(jnp.abs(change) <= jnp.abs(old_guard) / 2)
            new_modes.append(jnp.where(is_updated, switch.branches.select_mode(operands), mode))
            return new_modes[-1]

        self._evaluate(arguments, choose_mode)
        return self._concatenate(new_modes, modes.dtype)

    def _evaluate(
        self, arguments: Sequence[jax.Array], choose_mode: Callable[[Switch, Operands], jax.Array]
    ) -> jax.Array:
        return self._function.evaluate(
            arguments, self.switches, choose_mode, extends_domain=self._extends_domain
        )

    def _select_elements(self, values: jax.Array, switch: Switch) -> jax.Array:
        end = self._ends[switch]
        return (values[end - switch.size : end] if self.shape else values).reshape(switch.shape)

    def _concatenate(self, arrays: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
        joined = jnp.concatenate([x.reshape(-1) for x in arrays]) if self.shape else arrays[0]
        return joined.reshape(self.shape).astype(dtype)


def _bind_arrays(
    program: Program, equations: TracedEquations, *extra: jax.Array
) -> TracedEquations:
    """Return a derived `program` bound to the arrays of `equations`, followed by `extra`."""
    parameters = [*equations.parameters, *equations.constants, *extra]
    constants = list(program.jaxpr.consts)
    return dataclasses.replace(
        equations, program=program, constants=constants, parameters=parameters, parts={}
    )


@functools.lru_cache(_MAX_CACHED_PROGRAMS)
def count_jumping_switches(program: Program) -> int:
    """Return the number of operations at which `program` jumps, given that it has one."""
    function = find_switches(program.jaxpr)
    if len(function.jump_candidates) <= 1:
        return len(function.jump_candidates)
    return len(find_jumping_switches(function, program))


@functools.lru_cache(_MAX_CACHED_PROGRAMS)
def find_discontinuities(program: Program) -> Discontinuities | None:
    """Return the switches at which the field `program` jumps, or None if it is continuous."""
    if not (has_piecewise_operation(program.jaxpr) or "sqrt" in program.primitives):
        return None
    function = find_switches(program.jaxpr)
    jumping = function.jump_candidates and find_jumping_switches(function, program)
    # A guard has to be smooth, so the switches that it reads are frozen as well.
    return Discontinuities(program, function, add_upstream(jumping)) if jumping else None
