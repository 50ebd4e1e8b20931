"""Equations that are given by a jaxpr."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.constant_cache import iterate_constants
from lyapjax.compiler.derivative_overrides import iterate_user_rules
from lyapjax.compiler.interpreter import evaluate_jaxpr
from lyapjax.compiler.jaxprs import get_open_jaxpr
from lyapjax.compiler.program import FunctionProperties, Program
from lyapjax.core.pytree import pytree, static
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.equations.base import AbstractEquations, EquationsFingerprint

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree, Shaped


class ParameterSource(NamedTuple):
    """The leaf of a system from which one parameter of a program is taken."""

    field_name: str
    leaf_index: int
    """The index in `jax.tree.leaves` of that field."""


@pytree
class TracedEquations(AbstractEquations):
    """A static program and the arrays that it reads, which can change without a recompilation."""

    program: Program = static()
    constants: list[AnyArray]
    """The arrays that the function closes over."""
    parameters: list[AnyArray]
    """The arguments of the program after the time and the state."""
    parameter_sources: tuple[ParameterSource, ...] = static()
    parts: dict[str, TracedEquations]

    def evaluate(
        self, t: ArrayLike, x: Float[AnyArray, " n"], *, scalarize: bool = False
    ) -> Shaped[Array, "*output"]:
        jaxpr = self.program.jaxpr
        t = jnp.asarray(t, jaxpr.in_avals[0].dtype)
        # A map keeps JAX's own `sin` and `cos`, so that its orbit is the one that the user gets.
        replacements = get_backend().flow_replacements if t.dtype.kind == "f" else {}
        arguments = t, x, *self.parameters
        return evaluate_jaxpr(jaxpr, self.constants, arguments, replacements, scalarize=scalarize)

    @property
    def properties(self) -> FunctionProperties:
        return self.program.properties

    @property
    def cost(self) -> float:
        return self.program.cost

    @property
    def is_linear(self) -> bool:
        return self.program.is_linear

    def fingerprint(self) -> EquationsFingerprint:
        parts = list(self.iterate_parts())
        jaxprs = [part.program.jaxpr for part in parts]
        rules = [rule for jaxpr in jaxprs for rule in iterate_user_rules(jaxpr)]
        return EquationsFingerprint(
            definition=" ".join(map(str, jaxprs)),
            constants=[part.constants for part in parts],
            parameters=[part.parameters for part in parts],
            derivative_rules=list(map(str, rules)),
            nested_constants=[list(iterate_constants(jaxpr)) for jaxpr in [*jaxprs, *rules]],
        )

    def evaluate_constant(self) -> Shaped[AnyArray, "*output"]:
        """Return the value of a function that reads neither the time nor the state.

        The result is a NumPy array, even under `jit`, unless a parameter or a constant is traced.
        """
        jaxpr, state_type = get_open_jaxpr(self.program.jaxpr), self.program.jaxpr.in_avals[1]
        if is_traced(self):
            return self.evaluate(0, jnp.zeros(state_type.shape, state_type.dtype))
        if jaxpr.outvars == jaxpr.invars[2:]:  # It returns its only parameter: skip compilation.
            return np.asarray(self.parameters[0])
        with jax.ensure_compile_time_eval():
            x = np.zeros(state_type.shape, state_type.dtype)
            return np.asarray(_evaluate_at_time_zero(self, x))

    def with_parts(self, **parts: TracedEquations) -> TracedEquations:
        """Return a copy in which `parts` are added or replaced."""
        return dataclasses.replace(self, parts=self.parts | parts)

    def with_parameters(
        self, fields: Mapping[str, Mapping[int, AnyArray]], wrap: Callable[[PyTree], PyTree]
    ) -> TracedEquations:
        """Return a copy in which some parameters are replaced, also in the `parts`.

        Args:
            fields: The new values, by field name and then by leaf index.
            wrap: Applied to each new value, after it is cast to the dtype of the old one.
        """
        parameters = list(self.parameters)
        for index, source in enumerate(self.parameter_sources):
            new_leaves = fields.get(source.field_name, {})
            if source.leaf_index in new_leaves:
                value = new_leaves[source.leaf_index]
                parameters[index] = wrap(value.astype(parameters[index].dtype))
        parts = {name: part.with_parameters(fields, wrap) for name, part in self.parts.items()}
        return dataclasses.replace(self, parameters=parameters, parts=parts)


@jax.jit
def _evaluate_at_time_zero(equations: TracedEquations, x: Float[AnyArray, " n"]) -> Array:
    return equations.evaluate(0, x)
