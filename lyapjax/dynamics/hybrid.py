"""Hybrid systems: flows with resets or switches at the zeros of a guard function."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, ClassVar

import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.core.typing import AnyArray
from lyapjax.dynamics.flow import AbstractFlow
from lyapjax.dynamics.system import UserFunction
from lyapjax.equations.discontinuities.frozen_field import (
    count_jumping_switches,
    find_discontinuities,
)
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.traced import TracedEquations
from lyapjax.equations.tracing import (
    Signature,
    check_array_result,
    trace_equations,
)
from lyapjax.steppers.base import AbstractStepper, Accuracy, Forcing
from lyapjax.steppers.events.guarded import ResetStepper, SwitchStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree

_GUARD_USAGE = "guard(t, x, params)"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _AbstractGuardedFlow(AbstractFlow):
    _: dataclasses.KW_ONLY
    guard: UserFunction

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_callable("guard", "g(t, x, params)")

    def _trace_parts(
        self, function: UserFunction, usage: str, structure: StateStructure, dtype: np.dtype
    ) -> dict[str, TracedEquations]:
        """Return the parts "guard" and "flagged" of the equations.

        "flagged" is `function(t, x, flags, params)`. Its input vector is the state, followed by one
        flag for each guard.
        """

        def trace(function: AdaptedFunction, signature: Signature) -> TracedEquations:
            return trace_equations(function, self.params, signature, dtype, float)

        guard = AdaptedFunction.wrap(self.guard, _GUARD_USAGE)
        unflattened = trace(guard, Signature(structure, structure, as_guard_values))
        guard_shape = unflattened.program.jaxpr.out_avals[0].shape
        return {
            "guard": trace(guard, Signature(structure, structure, _flatten_guard_values)),
            "flagged": trace(
                AdaptedFunction(_call_with_flags, function, usage),
                Signature(structure.append_array(guard_shape), structure),
            ),
        }


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ResetFlow(_AbstractGuardedFlow):
    """The flow dx/dt = function(t, x, params), with a state reset when a guard rises through zero.

    It models impacts and integrate-and-fire neurons. Each event is located, and the saltation
    matrix is applied to the tangent vectors.

    Args:
        guard: A function of (t, x, params) that returns a real number, or an array of them. An
            event occurs when one of them crosses zero from below.
        reset: A function of (t, x, fired, params) that returns the state after the event. `fired`
            is a boolean array with the shape of the guard, true for each entry that has crossed.

    The other arguments are those of `Flow`. A fixed step `dt` is shortened to end at each event.

    Example:
        >>> import lyapjax as lj
        >>> neuron = lj.ResetFlow(
        ...     lambda t, v, p: 2 - v,
        ...     x0=0.0,
        ...     guard=lambda t, v, p: v - 1,
        ...     reset=lambda t, v, fired, p: 0.0,
        ... )
        >>> lj.spectrum(neuron).verdict
        'periodic'
    """

    _: dataclasses.KW_ONLY
    reset: UserFunction

    _static_fields: ClassVar[tuple[str, ...]] = (*AbstractFlow._static_fields, "guard", "reset")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_callable("reset", "r(t, x, fired, params)")

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        parts = self._trace_parts(self.reset, "reset(t, x, fired, params)", form, start.dtype)
        field = trace_equations(self.function, self.params, form, start.dtype, float)
        equations = field.with_parts(**parts)
        arguments = self._make_event_arguments(equations, start, k, accuracy)
        return ResetStepper(**arguments, discontinuities=find_discontinuities(equations.program))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SwitchedFlow(_AbstractGuardedFlow):
    """The piecewise-smooth flow dx/dt = function(t, x, above, params).

    The vector field switches where a guard changes sign. Each switch is located, and the saltation
    matrix is applied to the tangent vectors.

    Args:
        function: The vector field. `above` is a boolean array with the shape of the guard, true
            where the guard is positive. The field must be smooth for each value of `above`.
        guard: A function of (t, x, params) that returns a real number, or an array of them. Its
            zeros are the switching surfaces.

    The other arguments are those of `Flow`. A fixed step `dt` is shortened to end at each switch.

    Example:
        >>> import jax.numpy as jnp, lyapjax as lj
        >>> def relay(t, x, above, p):
        ...     return jnp.array([x[1], jnp.where(above, -1.0, 1.0)])
        >>> system = lj.SwitchedFlow(relay, x0=[1.0, 0.0], guard=lambda t, x, p: x[0])
    """

    _static_fields: ClassVar[tuple[str, ...]] = (*AbstractFlow._static_fields, "guard")

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        usage = "f(t, x, above, params)"
        parts = self._trace_parts(self.function, usage, form, start.dtype)
        field = AdaptedFunction(_call_with_guard_signs, (self.function, self.guard), usage)
        equations = trace_equations(field, self.params, form, start.dtype, float)
        # One comparison reads the flags from the input vector. Any other switch is a jump that
        # `guard` does not declare, and the analysis of the complete field finds both kinds.
        if count_jumping_switches(parts["flagged"].program) > 1:
            return self._make_ode_stepper(equations, start, k, accuracy, Forcing())
        equations = equations.with_parts(**parts)
        return SwitchStepper(**self._make_event_arguments(equations, start, k, accuracy))


def as_guard_values(structure: StateStructure, result: PyTree, dtype: np.dtype) -> Array:
    """Implement `Signature.flatten` for a guard: validate its `result`, and keep its shape."""
    values = check_array_result(result)
    if values.dtype.kind not in "fiu" or not values.size:
        raise TypeError(
            "A guard or surface must return real numbers that pass through zero, not "
            f"{values.size} of type {values.dtype}. For the condition x > 1, return x - 1."
        )
    return values.astype(dtype)


def _flatten_guard_values(structure: StateStructure, result: PyTree, dtype: np.dtype) -> Array:
    """Return a scalar for one guard, and a vector for several."""
    values = as_guard_values(structure, result, dtype)
    return values.reshape(() if values.size == 1 else -1)


def _call_with_flags(
    function: UserFunction, t: Array, state_and_flags: tuple[PyTree, Array], params: PyTree
) -> PyTree:
    x, flags = state_and_flags  # Each flag is the float 0 or 1.
    return function(t, x, flags > 0.5, params)


def _call_with_guard_signs(
    functions: tuple[UserFunction, UserFunction], t: Array, x: PyTree, params: PyTree
) -> PyTree:
    field, guard = functions
    return field(t, x, jnp.asarray(guard(t, x, params)) > 0, params)
