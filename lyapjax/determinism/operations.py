"""Flattening of a traced map into a list of operations, with constant folding."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lyapjax.compiler.interpreter import interpret_jaxpr
from lyapjax.compiler.jaxprs import JaxprEqn
from lyapjax.core.typing import AnyArray
from lyapjax.equations.traced import TracedEquations

_JAXPR_PARAMETER_BY_CALL = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
"""The call primitives that are inlined, and the parameter that holds the body of each."""


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """A symbolic value that depends on the time or the state."""


TIME, STATE = Variable(), Variable()

type Operand = Variable | AnyArray


class Operation(NamedTuple):
    eqn: JaxprEqn
    inputs: Sequence[Operand]
    outputs: list[Variable]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


def list_operations(
    equations: TracedEquations,
    fold_constants: Callable[[JaxprEqn, Sequence[Operand]], list[AnyArray]],
) -> tuple[list[Operation], Operand]:
    """Return the operations of one step that depend on `TIME` or `STATE`, and the step's result.

    `fold_constants(eqn, inputs)` evaluates each of the other operations once.
    """
    operations = []

    def record_operation(eqn: JaxprEqn, inputs: list[Operand]) -> Sequence[Operand]:
        if not any(isinstance(value, Variable) for value in inputs):
            return fold_constants(eqn, inputs)
        operations.append(Operation(eqn, inputs, [Variable() for _ in eqn.outvars]))
        return operations[-1].outputs

    jaxpr, arguments = equations.program.jaxpr, (TIME, STATE, *equations.parameters)
    (result,) = interpret_jaxpr(
        jaxpr, equations.constants, arguments, record_operation, _JAXPR_PARAMETER_BY_CALL
    )
    return operations, result
