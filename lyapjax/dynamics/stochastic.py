"""Stochastic differential equations."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.compiler.layout import ArrayLayout
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.core.validation import (
    check_choice,
)
from lyapjax.dynamics.flow import AbstractFlow
from lyapjax.dynamics.seeded import AbstractSeededSystem
from lyapjax.dynamics.system import System, UserFunction
from lyapjax.equations.discontinuities.frozen_field import (
    find_discontinuities,
)
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import (
    Signature,
    trace_equations,
)
from lyapjax.steppers.base import Accuracy, Forcing
from lyapjax.steppers.jump_check import CheckedStochasticStepper
from lyapjax.steppers.step_selection import choose_stochastic_step
from lyapjax.steppers.stochastic import StochasticStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree

_CALCULI = "ito", "stratonovich"
_MIN_SOLVER_ORDER = 2


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StochasticFlow(AbstractSeededSystem, AbstractFlow):
    """The stochastic differential equation (SDE) dx = f dt + g dW, where W is a Wiener process.

    The drift f is `function(t, x, params)`, and g is `diffusion(t, x, params)`. The exponents are
    conditional on the noise: they describe nearby orbits that are driven by the same path of W.

    Args:
        function: The drift: a JAX function whose result has the same structure as `x`.
        diffusion: A JAX function that returns the noise amplitude. With the structure of `x`, or
            as one number, it gives each variable an independent noise (diagonal noise). With an
            extra last axis of length m, it is a matrix that couples m shared noises to the state.
        calculus: "ito" or "stratonovich". It is required, because the two interpretations have
            different exponents unless the noise is additive.
        dt: The fixed step size, which together with the seed determines the noise path. By default
            a trial run chooses it.
        seed: Selects the noise realization. The `seed` of the analysis function is added to it.
        solver: A Diffrax Runge-Kutta solver of order 2 or more, which integrates each half of a
            step. The default is the classical Runge-Kutta method (RK4).

    The arguments `params`, `x0` and `t0` are as for `Flow`. `rtol` and `atol` are not supported.

    Example:
        >>> import lyapjax as lj
        >>> system = lj.StochasticFlow(
        ...     lambda t, x, p: 0.25 * x, x0=1.0, diffusion=lambda t, x, p: x, calculus="ito"
        ... )
        >>> lj.spectrum(system).verdict
        'stable'
    """

    _: dataclasses.KW_ONLY
    diffusion: UserFunction
    calculus: str | None = None

    _static_fields: ClassVar[tuple[str, ...]] = ("function", "solver", "diffusion", "calculus")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_callable("diffusion", "g(t, x, params)")
        if self.calculus is None:
            raise TypeError('Pass calculus="ito" or "stratonovich": their exponents differ.')
        calculus = str(self.calculus).lower().replace("ô", "o").replace("ō", "o")
        self._set_fields(calculus=check_choice("calculus", calculus, _CALCULI))
        if self.rtol is not None or self.atol is not None:
            raise ValueError(
                "The noise is defined on fixed steps, so `rtol` and `atol` do not apply. Pass a "
                "smaller `dt` instead."
            )

    def stepping(self) -> dict[str, object]:
        return super().stepping() | {"calculus": self.calculus}

    def prepared(
        self, x0: PyTree, seed: IntScalar, accuracy: Accuracy, interval: FloatScalar | None
    ) -> System:
        system = self if self.dt is not None else self.replace(dt=self._choose_step(x0))
        return AbstractSeededSystem.prepared(system, x0, seed, accuracy, interval)

    def covering(self, others: Iterable[Any]) -> System:
        if self.dt is not None:
            return self
        systems = self, *others
        return self.replace(dt=min(system._choose_step(system.start()) for system in systems))

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> StochasticStepper:
        dtype = start.dtype
        drift = trace_equations(self.function, self.params, form, dtype, float)
        diffusion = trace_equations(
            AdaptedFunction.wrap(self.diffusion, "diffusion(t, x, params)"),
            self.params,
            Signature(form, form, _flatten_diffusion),
            dtype,
            float,
        )
        # As a part of the equations, the seed can vary in a sweep like any parameter.
        seed_signature = Signature(form, form, _keep_result)
        seed = trace_equations(_get_seed, None, seed_signature, dtype, float, seed=self.seed)
        has_jumps = k and any(find_discontinuities(term.program) for term in (drift, diffusion))
        stepper_class = CheckedStochasticStepper if has_jumps else StochasticStepper
        equations = drift.with_parts(diffusion=diffusion, seed=seed)
        return stepper_class(
            **self._make_fixed_arguments(equations, start, k),
            forcing=Forcing(is_random=True),
            is_ito=self.calculus == "ito",
        )

    def _check_solver(self) -> None:
        solver = self.solver
        is_runge_kutta = isinstance(solver, diffrax.AbstractRungeKutta)
        if not (is_runge_kutta and solver and (solver.order(None) or 0) >= _MIN_SOLVER_ORDER):
            raise ValueError(
                f"`solver`={type(solver).__name__} cannot integrate the halves of a stochastic "
                f"step. Pass a Runge-Kutta solver of order {_MIN_SOLVER_ORDER} or more, such as "
                "diffrax.Heun(), or omit `solver`."
            )

    def _choose_step(self, x0: PyTree) -> FloatScalar:
        """Return the default `dt`, from trial runs.

        It depends on neither the analysis nor the seed, so all analyses follow the same noise path.
        """
        structure, dtype = StateStructure.from_state(x0), jnp.result_type(float)
        start, t0 = structure.flatten(x0, dtype), get_namespace(self.t0).asarray(self.t0, dtype)
        stepper = self.replace(seed=0).stepper(structure, start, 0, Accuracy(0, 0))
        stepper = dataclasses.replace(stepper, layout=ArrayLayout(structure.size, 0))
        if is_traced((stepper, start, t0)):
            return choose_stochastic_step(stepper, start, t0)
        with jax.ensure_compile_time_eval():
            # The step has one significant digit. Formatting it removes the rounding error.
            return float(f"{choose_stochastic_step(stepper, start, t0):.0e}")


def _get_seed(t: Array, x: PyTree, params: None, seed: Array) -> Array:
    return seed


def _keep_result(structure: StateStructure, result: Array, dtype: np.dtype) -> Array:
    return result


def _flatten_diffusion(structure: StateStructure, result: PyTree, dtype: np.dtype) -> AnyArray:
    """Return shape (n,) for diagonal noise, and (m, n) for m shared noises."""
    if jax.tree_util.all_leaves([result]) and not (jnp.ndim(result) or jnp.iscomplexobj(result)):
        return jnp.full(structure.size, result, dtype)
    try:
        leaves = [jnp.asarray(leaf) for leaf in structure.tree.flatten_up_to(result)]
    except (TypeError, ValueError):
        leaves = []
    if tuple(leaf.shape for leaf in leaves) == structure.shapes:
        return structure.flatten(result, dtype)
    noise_shapes = {leaf.shape[-1:] for leaf in leaves}
    if tuple(leaf.shape[:-1] for leaf in leaves) != structure.shapes or len(noise_shapes) > 1:
        raise ValueError(
            f"`diffusion` returned the shapes {jax.tree.map(np.shape, result)}. Return the "
            "structure of `x0`, optionally with an extra last axis over the noises."
        )
    rows = structure.tree.unflatten(jnp.moveaxis(leaf, -1, 0) for leaf in leaves)
    return structure.flatten(rows, dtype, noise_shapes.pop())
