"""The Poincaré (first-return) map of a flow."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.core.typing import AnyArray
from lyapjax.dynamics.derived_map import DerivedMap
from lyapjax.dynamics.flow import Flow
from lyapjax.dynamics.hamiltonian import HamiltonianFlow
from lyapjax.dynamics.hybrid import as_guard_values
from lyapjax.dynamics.system import System, UserFunction
from lyapjax.equations.discontinuities.frozen_field import (
    find_discontinuities,
)
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import (
    Signature,
    trace_equations,
)
from lyapjax.steppers.base import AbstractStepper, Accuracy
from lyapjax.steppers.events.poincare import PoincareStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree

_MAX_TOLERANCE = 1e-6
"""The step error between crossings is not monitored, so it must be negligible."""


def poincare_map(flow: System, surface: UserFunction, direction: int = 1) -> System:
    """Return the Poincaré map, which takes a state to the orbit's next crossing of a surface.

    Its states have all n variables of the flow. It has n − 1 exponents, in nats per crossing.

    Args:
        flow: A `Flow` or a `HamiltonianFlow` that does not depend on time.
        surface: A function of (t, x, params) that returns one real number and does not depend on
            `t`. The surface of section is where it is zero.
        direction: 1 for the crossings at which `surface` increases, -1 for those at which it
            decreases, and 0 for both.

    Returns:
        A discrete-time system. Its `replace` also accepts the settings of the flow, such as `dt`.

    Example:
        >>> import lyapjax as lj
        >>> returns = lj.poincare_map(lj.systems.lorenz63(), lambda t, x, p: x[2] - 27)
        >>> lj.trajectory(returns, duration=3).states[1:, 2].round(9)
        array([27., 27., 27.])
    """
    return PoincareMap.from_flow(flow, surface=surface, direction=direction)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PoincareMap(DerivedMap):
    """The system that `poincare_map` returns."""

    _: dataclasses.KW_ONLY
    flow: Flow | HamiltonianFlow
    surface: UserFunction
    direction: int

    _static_fields: ClassVar[tuple[str, ...]] = ("function", "surface", "direction")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_callable("surface", "of (t, x, params)")
        if not (np.isscalar(self.direction) and self.direction in (1, -1, 0)):
            raise ValueError(
                f"`direction` must be 1 (rising), -1 (falling) or 0 (both), not {self.direction!r}."
            )
        if not isinstance(self.flow, Flow | HamiltonianFlow):
            raise TypeError(
                "A Poincaré map needs a Flow or a HamiltonianFlow, not a "
                f"{type(self.flow).__name__}. `stroboscopic_map` accepts every type of flow."
            )

    def count_tangents(self, variables: int, k: int | None) -> int:
        if variables < 2 or (k or 0) >= variables:
            raise ValueError(
                f"The Poincaré map of a flow in {variables} variables has {variables - 1} "
                "exponents. Reduce `k`, or use the flow itself."
            )
        return k or variables - 1

    def stepping(self) -> dict[str, object]:
        return super().stepping() | {"direction": int(self.direction)}

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        dtype, x0 = start.dtype, form.unflatten(start)
        flow = self.flow.replace(function=self.function, params=self.params, x0=x0).to_flow()
        field = trace_equations(flow.function, self.params, form, dtype, float)
        surface = AdaptedFunction.wrap(self.surface, "surface(t, x, params)")
        signature = Signature(form, form, _as_surface_value)
        equations = field.with_parts(
            guard=trace_equations(surface, self.params, signature, dtype, float)
        )
        if not equations.is_autonomous:
            raise ValueError(
                "The flow or the surface depends on t, so a crossing does not determine the next. "
                "Use `stroboscopic_map`, or make the phase of the forcing a variable."
            )
        accuracy = Accuracy(*np.minimum(accuracy, _MAX_TOLERANCE))
        return PoincareStepper(
            **flow._make_event_arguments(equations, start, k, accuracy),
            discontinuities=find_discontinuities(equations.program),
            direction=int(self.direction),
        )


def _as_surface_value(structure: StateStructure, result: PyTree, dtype: np.dtype) -> Array:
    value = as_guard_values(structure, result, dtype)
    if value.size != 1:
        raise ValueError(f"`surface` must return one number, not an array of shape {value.shape}.")
    return value.reshape(())
