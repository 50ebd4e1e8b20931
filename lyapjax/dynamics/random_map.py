"""Maps that draw random numbers."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, ClassVar

from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.core.hash_random import derive_key
from lyapjax.core.typing import AnyArray
from lyapjax.dynamics.seeded import AbstractSeededSystem
from lyapjax.dynamics.system import UserFunction
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import (
    trace_equations,
)
from lyapjax.steppers.base import AbstractStepper, Accuracy, Forcing
from lyapjax.steppers.map import make_map_stepper

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RandomMap(AbstractSeededSystem):
    """A map with noise: the iteration x ← function(t, x, key, params).

    Its exponents are conditional on the noise: they describe nearby orbits that receive the same
    random numbers.

    Args:
        function: A JAX function that returns the next state. `key` is a `jax.random` key, which is
            different in each iteration.
        seed: Selects the noise realization. The `seed` of the analysis function is added to it.

    The other arguments are those of `Map`.

    Example:
        >>> import jax, lyapjax as lj
        >>> def scaled(t, x, key, p):
        ...     return x * jax.random.uniform(key)
        >>> lj.spectrum(lj.RandomMap(scaled, x0=1.0)).exponents.round(2)
        array([-1.])
    """

    counts_iterations: ClassVar[bool] = True

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        function = AdaptedFunction(_call_with_key, self.function, "f(t, x, key, params)")
        equations = trace_equations(function, self.params, form, start.dtype, int, seed=self.seed)
        return make_map_stepper(equations, start, k, Forcing(is_random=True))


def _call_with_key(
    function: UserFunction, t: Array, x: PyTree, params: PyTree, seed: Array
) -> PyTree:
    return function(t, x, derive_key(seed, t), params)
