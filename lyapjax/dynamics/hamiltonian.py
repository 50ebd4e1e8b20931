"""Flows that are defined by a Hamiltonian."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import diffrax
import jax
import jax.numpy as jnp

from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.compiler.program import Program
from lyapjax.core.formatting import format_value
from lyapjax.core.typing import AnyArray
from lyapjax.dynamics.flow import AbstractFlow, Flow
from lyapjax.dynamics.system import UserFunction
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import (
    trace_equations,
)
from lyapjax.steppers.base import AbstractStepper, Accuracy
from lyapjax.steppers.methods.symplectic import GaussLegendre, Splitting, Symplectic

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree

_USAGE = "H(t, q, p, params)"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HamiltonianFlow(AbstractFlow):
    """Hamilton's equations dq/dt = ∂H/∂p and dp/dt = −∂H/∂q, for H = function(t, q, p, params).

    Args:
        function: The Hamiltonian: a JAX function that returns one real number. It is
            differentiated automatically.
        params: Any pytree, passed to `function` as its fourth argument.
        x0: The default initial state, as one real array. The first half of its leading axis holds
            the positions q, and the second half the momenta p.
        dt: The step size of a symplectic integrator of order 4, under which the energy does not
            drift. It is a splitting method if H = T(p) + V(t, q), and otherwise the implicit
            Gauss-Legendre method. By default the step size is adaptive, as for a `Flow`.
        solver: A Diffrax solver, to use instead of the default or the symplectic integrator.

    The arguments `t0`, `rtol` and `atol` are as for `Flow`.

    Example:
        >>> import jax.numpy as jnp, lyapjax as lj
        >>> def energy(t, q, p, params):
        ...     return jnp.sum(p**2 / 2 - jnp.cos(q))
        >>> pendulum = lj.HamiltonianFlow(energy, x0=[1.0, 0.0], dt=0.1)
    """

    def start(self, x0: PyTree = None) -> AnyArray:
        state = super().start(x0)
        is_real_array = jax.tree_util.all_leaves([state]) and state.dtype.kind != "c"
        if not (is_real_array and state.ndim and len(state) % 2 == 0):
            raise ValueError(
                "`x0` must be one real array whose leading axis holds the positions and then as "
                f"many momenta, not {format_value(state)}."
            )
        return state

    def to_flow(self) -> Flow:
        """Return Hamilton's equations as a `Flow` with the same integrator."""
        return self._make_flow(self.solver or self._choose_symplectic_solver(self.start()))

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        solver = self.solver or self._choose_symplectic_solver(form.unflatten(start))
        return self._make_flow(solver).stepper(form, start, k, accuracy)

    def _make_flow(self, solver: diffrax.AbstractSolver | None) -> Flow:
        return Flow(
            AdaptedFunction(_compute_field, self.function, _USAGE),
            self.params,
            self.x0,
            t0=self.t0,
            dt=self.dt,
            solver=solver,
            rtol=self.rtol,
            atol=self.atol,
        )

    def _choose_symplectic_solver(self, state: AnyArray) -> Symplectic | None:
        """Return the cheapest method that is symplectic for this H, or None if there is no `dt`."""
        if self.dt is None:
            return None
        half = state[: len(state) // 2]
        structure, dtype = StateStructure.from_state(half), jnp.result_type(float)

        def trace_derivative(derivative: UserFunction) -> Program:
            # Only one half is the traced state, so `reads_state` shows the dependence on it.
            function = AdaptedFunction(derivative, self.function, _USAGE)
            return trace_equations(
                function, self.params, structure, dtype, float, conjugate=half
            ).program

        velocity, force = trace_derivative(_compute_velocity), trace_derivative(_compute_force)
        is_separable = not (velocity.reads_time or velocity.reads_state or force.reads_state)
        return Splitting() if is_separable else GaussLegendre()


def _compute_energy(function: UserFunction, t: Array, q: Array, p: Array, params: PyTree) -> Array:
    energy = jnp.asarray(function(t, q, p, params))
    # `trace_equations` embeds these messages in a sentence about the call of `function`.
    if jnp.iscomplexobj(energy):
        raise TypeError("it must return a real number, not a complex one")
    if energy.size != 1:
        raise TypeError(f"it must return one number, not an array of shape {energy.shape}")
    return energy.astype(q.dtype).reshape(())


def _compute_velocity(
    function: UserFunction, t: Array, q: Array, params: PyTree, conjugate: Array
) -> Array:
    """Return ∂H/∂p at p = `conjugate`."""
    return jax.grad(lambda p: _compute_energy(function, t, q, p, params))(conjugate)


def _compute_force(
    function: UserFunction, t: Array, p: Array, params: PyTree, conjugate: Array
) -> Array:
    """Return −∂H/∂q at q = `conjugate`."""
    return -jax.grad(lambda q: _compute_energy(function, t, q, p, params))(conjugate)


def _compute_field(function: UserFunction, t: Array, x: Array, params: PyTree) -> Array:
    q, p = jnp.split(x, 2)
    velocity = _compute_velocity(function, t, q, params, p)
    force = _compute_force(function, t, p, params, q)
    return jnp.concatenate([velocity, force])
