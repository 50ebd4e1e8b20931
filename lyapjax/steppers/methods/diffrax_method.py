"""A Diffrax solver as a step method for a state and its tangents.

The tangents are part of the solved state, so step-size control accounts for their error.
Differentiating a whole solve instead excludes them from it, and can even give the wrong sign.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.layout import AbstractLayout
from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.steppers.methods.base import AbstractStepMethod, StepResult, VectorField
from lyapjax.steppers.methods.implicit import take_implicit_step
from lyapjax.steppers.methods.unrolled import UnrolledSolver, is_unrolled

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree, UInt32


@dataclasses.dataclass(frozen=True)
class DiffraxMethod(AbstractStepMethod):
    """Steps of `solver`. Its time runs from 0 to `h`, so a large `t` does not round the step."""

    solver: diffrax.AbstractSolver
    layout: AbstractLayout
    field: VectorField
    is_adaptive: bool
    """Whether the caller needs the error estimate."""
    has_barriers: bool
    """Whether to put optimization barriers around each stage.

    Without them, XLA on a CPU recomputes each stage inside every later one.
    """

    def init(self, t: Float[Array, ""], y: PyTree[Array]) -> PyTree[Array]:
        if self._is_implicit:
            return None
        return self._make_explicit_solver().init(self._variational_term, 0 * t, 0 * t + 1, y, t)

    def step(
        self,
        t: Float[Array, ""],
        h: Float[Array, ""],
        y: PyTree[Array],
        solver_state: PyTree[Array],
        step_index: UInt32[Array, ""] | None = None,
    ) -> StepResult:
        if self._is_implicit:
            return self._take_implicit_step(t, h, y)
        solver = self._make_explicit_solver(step_index if h.dtype == np.float32 else None)
        y, error, _, solver_state, result = solver.step(
            self._variational_term, jnp.zeros_like(h), h, y, t, solver_state, False
        )
        return StepResult(y, error, solver_state, jnp.asarray(result != diffrax.RESULTS.successful))

    @property
    def _is_implicit(self) -> bool:
        return isinstance(self.solver, diffrax.AbstractImplicitSolver)

    @functools.cached_property
    def _variational_term(self) -> diffrax.ODETerm:
        """The term (x, v) ↦ (f, J v). Its `args` is the time at which the step starts."""

        @jax.jit  # All stages share one trace.
        def compute_slope(t: Float[Array, ""], y: PyTree[Array]) -> PyTree[Array]:
            return self.layout.apply_jvp(lambda x: self.field(t, x), *y)

        def add_barrier(y: PyTree[Array]) -> PyTree[Array]:
            return jax.tree.map(jax.lax.optimization_barrier, y) if self.has_barriers else y

        return diffrax.ODETerm(
            lambda offset, y, t: add_barrier(compute_slope(t + offset, add_barrier(y)))
        )

    def _make_explicit_solver(self, rounding_seed: Array | None = None) -> diffrax.AbstractSolver:
        if not is_unrolled(self.solver):
            return _use_bounded_scan(self.solver)
        if rounding_seed is None:
            return UnrolledSolver(self.solver, self.is_adaptive)
        rounding_fraction = hash_to_uniform(rounding_seed, np.dtype(np.float32))
        return UnrolledSolver(self.solver, self.is_adaptive, rounding_fraction)

    def _take_implicit_step(
        self, t: Float[Array, ""], h: Float[Array, ""], y: PyTree[Array]
    ) -> StepResult:
        layout = self.layout
        state, tangents = map(layout.join, y)
        tangents = tangents.reshape(layout.tangent_count, layout.state_size)
        solver = _use_bounded_scan(self.solver)
        result = take_implicit_step(solver, self.field, t, h, state, tangents)
        y, error = jax.tree.map(layout.split, (result.y, result.error))
        return result._replace(y=y, error=error)


def _use_bounded_scan(solver: diffrax.AbstractSolver) -> diffrax.AbstractSolver:
    """Return `solver` with stage loops that support forward- and reverse-mode differentiation."""
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        return eqx.tree_at(lambda wrapper: wrapper.solver, solver, _use_bounded_scan(solver.solver))
    if isinstance(solver, diffrax.AbstractRungeKutta):
        return dataclasses.replace(solver, scan_kind="bounded")
    return solver
