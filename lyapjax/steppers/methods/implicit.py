"""One step of an implicit Diffrax solver, for a state and its tangents."""

from __future__ import annotations

from typing import TYPE_CHECKING

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix

from lyapjax.steppers.methods.base import StepResult, VectorField
from lyapjax.steppers.methods.solvers import is_imex

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, PyTree


_MAX_NEWTON_ITERATIONS = 20
_NEWTON_TOLERANCE_EXPONENT = 0.7
"""The root finder's relative tolerance is the machine epsilon to this power."""


def take_implicit_step(
    solver: diffrax.AbstractSolver,
    field: VectorField,
    t: Float[Array, ""],
    h: Float[Array, ""],
    state: Float[Array, " n"],
    tangents: Float[Array, "k n"],
) -> StepResult:
    """Advance `state` by one step, and `tangents` by the derivative of that step.

    The derivative of a Runge-Kutta step equals the same method applied to dv/dt = J v. It keeps
    the Newton matrix at n × n, whereas solving for the tangents too would need n(k + 1) rows.
    """
    # In the scaled time s the step has length 1, so Newton's tolerances have no time unit.
    terms: diffrax.AbstractTerm = diffrax.ODETerm(lambda s, x, _: h * field(t + s * h, x))
    if is_imex(solver):
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda s, x, _: jnp.zeros_like(x)), terms)
    solver = _set_default_root_finder(solver, jnp.abs(state) + jnp.abs(h * field(t, state)))
    zero, one = jnp.zeros_like(h), jnp.ones_like(h)

    def step_state(x: Array) -> tuple[tuple[Array, Array | None], PyTree]:
        solver_state = solver.init(terms, zero, one, x, None)
        x, error, _, _, result = solver.step(terms, zero, one, x, None, solver_state, False)
        return (x, error), result != diffrax.RESULTS.successful

    def step_tangent(tangent: Array) -> PyTree[Array]:
        return jax.jvp(step_state, (state,), (tangent,), has_aux=True)

    if not len(tangents):
        (new_state, state_error), has_failed = step_state(state)
        return StepResult((new_state, tangents), (state_error, tangents), None, has_failed)
    step_tangents = jax.vmap(step_tangent, out_axes=(None, 0, None))
    (new_state, state_error), (new_tangents, tangent_error), has_failed = step_tangents(tangents)
    return StepResult((new_state, new_tangents), (state_error, tangent_error), None, has_failed)


def _set_default_root_finder(solver: PyTree, magnitudes: Float[Array, " n"]) -> PyTree:
    """Return `solver` with `_Chord` as its root finder, unless the user has set the tolerances."""
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        inner = _set_default_root_finder(solver.solver, magnitudes)
        return eqx.tree_at(lambda wrapper: wrapper.solver, solver, inner)
    unset = diffrax.with_stepsize_controller_tols(diffrax.VeryChord)().rtol
    if all(getattr(solver.root_finder, name) is not unset for name in ("rtol", "atol", "norm")):
        return solver
    float_info = jnp.finfo(magnitudes.dtype)
    rtol = float(float_info.eps) ** _NEWTON_TOLERANCE_EXPONENT
    atol = rtol * jax.lax.stop_gradient(jnp.max(magnitudes)) + float_info.tiny
    return eqx.tree_at(
        lambda solver: (solver.root_finder, solver.root_find_max_steps),
        solver,
        (_Chord(rtol, atol), _MAX_NEWTON_ITERATIONS),
    )


class _Chord(diffrax.VeryChord):
    """The chord method, which terminates as soon as an update is within the tolerance.

    Diffrax tests the ratio of two successive updates instead. That test reports divergence when
    the initial guess is already correct to rounding error.
    """

    def terminate(
        self, fn: object, y: PyTree, args: PyTree, options: object, state: PyTree, tags: object
    ) -> tuple[Bool[Array, ""], optimistix.RESULTS]:
        has_diverged = jnp.isnan(state.diffsize)
        results = optimistix.RESULTS
        result = results.where(has_diverged, results.nonlinear_divergence, results.successful)
        return (state.diffsize < 1) | has_diverged, result
