"""Explicit Runge-Kutta methods as straight-line code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import diffrax
import jax
import numpy as np

from lyapjax.core.hash_random import add_stochastically

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree

type DiffraxStep = tuple[PyTree, PyTree, dict[str, PyTree], PyTree, PyTree]
"""What a Diffrax solver's `step` returns: y1, error, dense output, solver state and `RESULTS`."""


def is_unrolled(solver: diffrax.AbstractSolver) -> bool:
    """Return whether an explicit Butcher tableau fully describes the step of `solver`."""
    return isinstance(solver, diffrax.AbstractERK) and type(solver).step is diffrax.AbstractERK.step


class UnrolledSolver(diffrax.AbstractSolver):
    """An explicit Butcher tableau with unrolled stages, for `y` = (state, tangents).

    Diffrax loops over a buffer of stages, which takes several times as long on a small system.
    The solver state is the first stage of an adaptive FSAL method, and otherwise None.
    """

    solver: diffrax.AbstractSolver
    """A solver for which `is_unrolled` is true."""
    is_adaptive: bool
    rounding_fraction: jax.Array | None = None
    """A uniform random number in (0, 1), if the new state is to be rounded stochastically."""

    term_structure: ClassVar[type] = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., diffrax.AbstractLocalInterpolation]] = (
        diffrax.LocalLinearInterpolation
    )

    @property
    def _tableau(self) -> diffrax.ButcherTableau:
        return self.solver.tableau  # type: ignore[attr-defined]

    def func(self, terms: PyTree, t0: PyTree, y0: PyTree, args: PyTree) -> PyTree:
        return terms.vf(t0, y0, args)

    def init(self, terms: PyTree, t0: PyTree, t1: PyTree, y0: PyTree, args: PyTree) -> PyTree:
        return terms.vf(t0, y0, args) if self._tableau.fsal and self.is_adaptive else None

    def step(
        self,
        terms: PyTree,
        t0: PyTree,
        t1: PyTree,
        y0: PyTree,
        args: PyTree,
        solver_state: PyTree,
        made_jump: object,
    ) -> DiffraxStep:
        tableau = self._tableau
        h = t1 - t0
        slopes = [terms.vf(t0, y0, args) if solver_state is None else solver_state]

        def add_slopes(weights: Float[np.ndarray, " stages"]) -> PyTree[Array]:
            if self.rounding_fraction is None or not np.any(weights):
                return _sum_slopes(h, weights, slopes, y0)
            # The increment is summed first, so that `y0` is rounded only once.
            return jax.tree.map(jax.lax.add, y0, _sum_slopes(h, weights, slopes))

        for node, weights in zip(tableau.c, tableau.a_lower, strict=True):
            y1 = add_slopes(weights)
            slopes.append(terms.vf(t0 + float(node) * h, y1, args))
        if not tableau.ssal:  # Otherwise the last stage was evaluated at the solution.
            y1 = add_slopes(tableau.b_sol)
        if self.rounding_fraction is not None:
            # No stage uses this state, since error control would reject one direction of rounding.
            add = functools.partial(add_stochastically, fraction=self.rounding_fraction)
            (state, _), (_, tangents) = y0, y1
            increment, _ = _sum_slopes(h, tableau.b_sol, slopes)
            y1 = jax.tree.map(add, state, increment), tangents
        error = _sum_slopes(h, tableau.b_error, slopes) if self.is_adaptive else None
        solver_state = None if solver_state is None else slopes[-1]
        return y1, error, {"y0": y0, "y1": y1}, solver_state, diffrax.RESULTS.successful


def _sum_slopes(
    h: Float[Array, ""],
    weights: Float[np.ndarray, " stages"],
    slopes: list[PyTree[Array]],
    initial: PyTree[Array] = None,
) -> PyTree[Array]:
    """Return `initial` + Σᵢ (`h` `weights`[i]) `slopes`[i], in order and without zero terms."""
    factors = [h * float(weight) for weight in weights if weight]
    used_slopes = [slope for weight, slope in zip(weights, slopes, strict=True) if weight]
    initials = [] if initial is None else [initial]

    def sum_leaves(*leaves: Array) -> Array:
        initial_leaves, slope_leaves = leaves[: len(initials)], leaves[len(initials) :]
        products = [factor * leaf for factor, leaf in zip(factors, slope_leaves, strict=True)]
        return functools.reduce(jax.lax.add, [*initial_leaves, *products])

    return jax.tree.map(sum_leaves, *initials, *used_slopes)
