"""Deterministic systems in discrete time."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, ClassVar

from lyapjax.core.typing import AnyArray
from lyapjax.dynamics.system import System
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import (
    trace_equations,
)
from lyapjax.steppers.base import AbstractStepper, Accuracy, Forcing
from lyapjax.steppers.map import make_map_stepper

if TYPE_CHECKING:
    from jaxtyping import Float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Map(System):
    """A discrete-time system: the iteration x ← function(t, x, params).

    Time counts iterations, so the exponents are in nats per iteration.

    Args:
        function: A JAX function that returns the next state, with the same structure as `x`. Its
            argument `t` is the integer number of the iteration.
        params: Any pytree, passed to `function` as its third argument.
        x0: The default initial state: a scalar, an array or a pytree of arrays, real or complex.
        t0: The value of `t` in the first iteration. It must be an integer.

    Example:
        >>> import jax.numpy as jnp, lyapjax as lj
        >>> logistic = lj.Map(lambda t, x, r: r * x * (1 - x), params=4.0, x0=0.3)
    """

    counts_iterations: ClassVar[bool] = True

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        equations = trace_equations(self.function, self.params, form, start.dtype, time_type=int)
        return make_map_stepper(equations, start, k, Forcing())
