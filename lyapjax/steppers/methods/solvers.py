"""Lookup and validation of Diffrax solvers, and the classical Runge-Kutta method."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import diffrax
import jax
import numpy as np

from lyapjax.compiler.jaxprs import find_used_inputs
from lyapjax.core.formatting import format_unknown_name, format_value

if TYPE_CHECKING:
    from jaxtyping import PyTree


class RK4(diffrax.AbstractERK):
    """The classical Runge-Kutta method, which Diffrax lacks. It has no error estimate."""

    tableau: ClassVar[diffrax.ButcherTableau] = diffrax.ButcherTableau(
        c=np.array([0.5, 0.5, 1.0]),
        b_sol=np.array([1, 2, 2, 1]) / 6,
        b_error=np.zeros(4),
        a_lower=(np.array([0.5]), np.array([0.0, 0.5]), np.array([0.0, 0.0, 1.0])),
    )
    interpolation_cls: ClassVar[Callable[..., diffrax.AbstractLocalInterpolation]] = (
        diffrax.ThirdOrderHermitePolynomialInterpolation.from_k
    )

    def order(self, terms: PyTree[diffrax.AbstractTerm]) -> int:
        return 4


def get_solver_by_name(name: str) -> diffrax.AbstractSolver:
    """Return the solver with the case-insensitive class `name`, at its default settings."""
    runge_kutta_classes = {
        class_name: value
        for class_name, value in vars(diffrax).items()
        if isinstance(value, type)
        and issubclass(value, diffrax.AbstractRungeKutta)
        and not class_name.startswith("Abstract")
    }
    solver_classes: dict[str, Callable[[], diffrax.AbstractSolver]] = {
        "RK4": RK4,
        **runge_kutta_classes,
        "Euler": diffrax.Euler,
        "ImplicitEuler": diffrax.ImplicitEuler,
    }
    for class_name, solver_class in solver_classes.items():
        if class_name.lower() == name.lower():
            return solver_class()
    raise ValueError(format_unknown_name("solver", name, sorted(solver_classes)))


def check_solver(solver: object, *, is_adaptive: bool) -> None:
    """Raise an error unless `solver` is a one-step ODE solver that suits the step control."""
    if not isinstance(solver, diffrax.AbstractSolver):
        raise TypeError(
            "`solver` must be a Diffrax solver, such as diffrax.Dopri8(), not "
            f"{format_value(solver)}."
        )
    name = type(solver).__name__
    takes_one_term = solver.term_structure in (diffrax.AbstractTerm, diffrax.ODETerm)
    if not (takes_one_term or is_imex(solver)):
        raise ValueError(
            f"`solver`={name} needs an equation with several terms. Pass a solver for a single "
            "ODE term, such as diffrax.Tsit5()."
        )
    if _stores_time(solver):
        raise ValueError(
            f"`solver`={name} is a multistep method: it stores the time of an earlier step, and "
            "its history is invalid after each QR factorization. Pass a one-step method, such as "
            "diffrax.Tsit5() or diffrax.Midpoint()."
        )
    if is_adaptive and not _has_error_estimate(solver):
        raise ValueError(
            f"`solver`={name} has no error estimate for step-size control. Pass `dt` as well, or "
            "an adaptive solver such as diffrax.Tsit5()."
        )


def is_imex(solver: diffrax.AbstractSolver) -> bool:
    """Return whether `solver` splits the vector field into an explicit and an implicit term."""
    return isinstance(getattr(solver, "tableau", None), diffrax.MultiButcherTableau)


def _has_error_estimate(solver: diffrax.AbstractSolver) -> bool:
    # Diffrax declares every Runge-Kutta method adaptive, even if its error weights are all zero.
    tableau = getattr(solver, "tableau", None)
    if isinstance(tableau, diffrax.ButcherTableau):
        return bool(np.any(tableau.b_error))
    return isinstance(solver, diffrax.AbstractAdaptiveSolver)


def _stores_time(solver: diffrax.AbstractSolver) -> bool:
    """Return whether the solver state depends on the time, which is reset to 0 at every step."""
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        return _stores_time(solver.solver)
    if isinstance(solver, diffrax.AbstractRungeKutta | diffrax.AbstractImplicitSolver):
        return False
    term = diffrax.ODETerm(lambda t, y, args: y)
    jaxpr = jax.make_jaxpr(lambda t, y: solver.init(term, t, t + 1, y, None))(0.0, 0.0)
    *_, uses_time, _ = find_used_inputs(jaxpr)
    return uses_time
