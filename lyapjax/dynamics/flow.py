"""Ordinary differential equations."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, ClassVar, TypedDict

import diffrax
import numpy as np

from lyapjax.compiler.layout import AbstractLayout, choose_layout
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar
from lyapjax.core.validation import (
    check_positive,
)
from lyapjax.dynamics.system import System
from lyapjax.equations.discontinuities.frozen_field import (
    find_discontinuities,
)
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.traced import TracedEquations
from lyapjax.equations.tracing import (
    trace_equations,
)
from lyapjax.steppers.adaptive_step import AdaptiveStepper
from lyapjax.steppers.base import AbstractStepper, Accuracy, Forcing
from lyapjax.steppers.controller import get_min_tolerance
from lyapjax.steppers.events.hybrid import HybridStepper
from lyapjax.steppers.fixed_step import FixedStepStepper
from lyapjax.steppers.methods.solvers import RK4, check_solver

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree


class FlowStepperArguments(TypedDict):
    """The required constructor arguments of `AbstractFlowStepper`."""

    equations: TracedEquations
    layout: AbstractLayout
    weights: Float[AnyArray, " n"]
    time_unit: Float[AnyArray, ""]
    solver_settings: PyTree[AnyArray]
    solver: diffrax.AbstractSolver


class AdaptiveStepperArguments(FlowStepperArguments):
    atol: Float[AnyArray, ""]
    is_automatic: BoolScalar


class EventStepperArguments(AdaptiveStepperArguments):
    dt: Float[AnyArray, ""] | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AbstractFlow(System):
    """A continuous-time system with integration settings, which `Flow` documents."""

    _: dataclasses.KW_ONLY
    dt: float | None = None
    solver: diffrax.AbstractSolver | None = None
    rtol: FloatScalar | None = None
    atol: FloatScalar | None = None

    _static_fields: ClassVar[tuple[str, ...]] = ("function", "solver")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(
            dt=check_positive("dt", self.dt),
            rtol=check_positive("rtol", self.rtol),
            atol=check_positive("atol", self.atol, allow_zero=True),
        )
        if self.rtol is not None and not is_traced(self.rtol) and self.rtol >= 1:
            raise ValueError(
                f"`rtol` is a relative error, so it must be below 1, not {self.rtol:g}."
            )
        if self.solver is not None:
            self._check_solver()

    @property
    def step(self) -> float | None:
        return self.dt

    def _check_solver(self) -> None:
        check_solver(self.solver, is_adaptive=self.dt is None)

    def _make_ode_stepper(
        self,
        equations: TracedEquations,
        start: Float[AnyArray, " n"],
        k: int,
        accuracy: Accuracy,
        forcing: Forcing,
    ) -> AbstractStepper:
        """Return the stepper that suits `dt` and locates any jumps of the vector field."""
        if discontinuities := find_discontinuities(equations.program):
            arguments = self._make_event_arguments(equations, start, k, accuracy)
            return HybridStepper(**arguments, forcing=forcing, discontinuities=discontinuities)
        if self.dt is None:
            return AdaptiveStepper(
                **self._make_adaptive_arguments(equations, start, k, accuracy), forcing=forcing
            )
        return FixedStepStepper(**self._make_fixed_arguments(equations, start, k), forcing=forcing)

    def _make_fixed_arguments(
        self, equations: TracedEquations, start: Float[AnyArray, " n"], k: int
    ) -> FlowStepperArguments:
        """Return the arguments of a stepper whose time unit is `dt`, or 1 if that is None."""
        dtype = start.dtype
        return {
            "equations": equations,
            "layout": choose_layout(len(start), k),
            "weights": np.ones(len(start), dtype),
            "time_unit": get_namespace(self.dt).asarray(1 if self.dt is None else self.dt, dtype),
            "solver_settings": dtype.type(0),
            "solver": self.solver or RK4(),
        }

    def _make_adaptive_arguments(
        self, equations: TracedEquations, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AdaptiveStepperArguments:
        dtype, xp = start.dtype, get_namespace(self.rtol, self.atol)
        tolerances = xp.asarray(accuracy if self.rtol is None else [self.rtol] * 2, dtype)
        return {
            **self._make_fixed_arguments(equations, start, k),
            "time_unit": dtype.type(1),
            "solver": self.solver or (diffrax.Tsit5() if self.dt is None else RK4()),
            "solver_settings": xp.maximum(tolerances, get_min_tolerance(dtype)),
            "atol": xp.asarray(0 if self.atol is None else self.atol, dtype),
            "is_automatic": np.bool_(self.rtol is None),
        }

    def _make_event_arguments(
        self, equations: TracedEquations, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> EventStepperArguments:
        arguments = self._make_adaptive_arguments(equations, start, k, accuracy)
        if self.dt is None:
            return {**arguments, "dt": None}
        dt = get_namespace(self.dt).asarray(self.dt, start.dtype)
        return {**arguments, "dt": dt, "is_automatic": np.False_}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Flow(AbstractFlow):
    """The ordinary differential equation (ODE) dx/dt = function(t, x, params).

    Args:
        function: The vector field: a JAX function that returns dx/dt with the same structure as
            `x`. If it is discontinuous in the state, as `jnp.sign` is, each crossing is located
            and the saltation matrix is applied to the tangent vectors.
        params: Any pytree, passed to `function` as its third argument.
        x0: The default initial state: a scalar, an array or a pytree of arrays, real or complex.
        t0: The initial time.
        dt: A fixed step size. By default the step size is adaptive, and controls the error of both
            the state and the tangent vectors.
        solver: An instance of a Diffrax solver. The default is the classical Runge-Kutta method
            (RK4) with `dt`, and `diffrax.Tsit5()` without it.
        rtol: The relative tolerance of an adaptive step, for the state and for each tangent
            vector. By default each analysis function chooses it.
        atol: An absolute tolerance for the state, which is added to the relative one. The default
            is none, so that results do not depend on the units of the variables.

    Example:
        >>> import jax.numpy as jnp, lyapjax as lj
        >>> def pendulum(t, x, p):
        ...     return jnp.array([x[1], -jnp.sin(x[0]) - p["damping"] * x[1]])
        >>> system = lj.Flow(pendulum, params={"damping": 0.1}, x0=[1.0, 0.0])
    """

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        equations = trace_equations(self.function, self.params, form, start.dtype, time_type=float)
        return self._make_ode_stepper(equations, start, k, accuracy, Forcing())

    def to_flow(self) -> Flow:
        """Return this flow, so that callers can treat it like a `HamiltonianFlow`."""
        return self
