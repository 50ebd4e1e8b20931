"""What the steppers of ordinary and stochastic differential equations share."""

from __future__ import annotations

import functools

import diffrax
from jaxtyping import Array, Float

from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.layout import ScalarLayout
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.pytree import pytree, static
from lyapjax.equations.features.groups import FeatureKind, Features
from lyapjax.equations.features.search import find_features
from lyapjax.steppers.base import AbstractStepper
from lyapjax.steppers.methods.base import VectorField
from lyapjax.steppers.methods.diffrax_method import DiffraxMethod
from lyapjax.steppers.methods.symplectic import Splitting, Symplectic
from lyapjax.steppers.methods.unrolled import is_unrolled
from lyapjax.steppers.traits import SystemTraits
from lyapjax.steppers.typing import StateAndTangents

_GENERAL_EVALUATION_COUNT = 100
"""The assumed evaluations per step of Diffrax's own stage loop, which may run Newton's method."""


@pytree
class AbstractFlowStepper(AbstractStepper):
    """Steps of a Diffrax solver."""

    solver: diffrax.AbstractSolver = static()

    def step(
        self,
        time: Float[Array, ""],
        size: Float[Array, ""],
        y: StateAndTangents,
        loops: LoopContext,
    ) -> StateAndTangents:
        method = self.make_diffrax_method(self.evaluate, loops, is_adaptive=False)
        return method.step(time, size, y, method.init(time, y)).y

    def make_diffrax_method(
        self, field: VectorField, loops: LoopContext, *, is_adaptive: bool
    ) -> DiffraxMethod:
        has_barriers = get_backend().needs_stage_barriers and not loops.uses_registers
        return DiffraxMethod(self.solver, self.layout, field, is_adaptive, has_barriers)

    def _compute_traits(self) -> SystemTraits:
        features = find_features(self.equations.program)
        has_layers = bool(features) or features.has_unlocated_switch
        return super()._compute_traits()._replace(has_layers=has_layers)

    def _compute_hints(self, evaluation_count: int = 1) -> CompilationHints:
        hints = super()._compute_hints(evaluation_count * _count_evaluations(self.solver))
        return hints._replace(
            is_scalarizable=hints.is_scalarizable and self.features.is_scalarizable,
            primitives=hints.primitives | (set() if self._is_straight_line else {"solver"}),
        )

    @property
    def _is_straight_line(self) -> bool:
        """Whether a step has no loops or branches, in which case it cannot fail."""
        return is_unrolled(self.solver) or isinstance(self.solver, Splitting)

    @functools.cached_property
    def features(self) -> Features:
        """The features that are evaluated at every step."""
        return self._select_features()

    @property
    def _costly_features(self) -> Features:
        """The features that are evaluated only where they may be narrow."""
        return find_features(self.equations.program).select_by_cost(is_costly=True)

    def _select_features(self) -> Features:
        features = find_features(self.equations.program)
        # Costly features limit the duration of a request, but a Poincaré map counts crossings.
        if not self.traits.is_sampled:
            features = features.select_by_cost(is_costly=False)
        if self.forcing.samples is None:
            return features
        # Steps already end at the sample times of the input.
        return features.select_groups(
            group
            for group in features.jaxprs
            if group.reads_state or group.kind is not FeatureKind.WRAP
        )

    def _compute_features(self, t: Float[Array, ""], x: Float[Array, " n"]) -> list[list[Array]]:
        scalarize = isinstance(self.layout, ScalarLayout)
        return self.features.evaluate_groups(self.equations, t, x, scalarize=scalarize)


def _count_evaluations(solver: diffrax.AbstractSolver) -> int:
    """Return the number of evaluations of the vector field in one step of `solver`."""
    if is_unrolled(solver):
        tableau: diffrax.ButcherTableau = solver.tableau  # type: ignore[attr-defined]
        return int(tableau.num_stages - tableau.fsal)
    if isinstance(solver, Symplectic):
        return solver.evaluation_count
    return _GENERAL_EVALUATION_COUNT
