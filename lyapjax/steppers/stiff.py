"""Steps far longer than the fastest time scale of a stiff flow, for runs that need only growth.

A tangent can shrink by a million e-folds in such a step, which no implicit solver reproduces. The
tangents are therefore kept orthonormal by the continuous QR method, and their logarithmic growth
is integrated as a variable. With the tangents as the rows of Q, and A = Q Jᵀ Qᵀ:

    Q' = Q Jᵀ − (tril(A) + tril(Aᵀ, −1)) Q,    growth' = diag(A)
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, UInt32

from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.layout import AbstractLayout, ArrayLayout, Vector
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.pytree import pytree
from lyapjax.core.typing import FloatScalar
from lyapjax.steppers.adaptive_step import AdaptiveStepper
from lyapjax.steppers.base import AbstractStepper, AdvanceRequest
from lyapjax.steppers.controller import IntegralController, get_min_tolerance
from lyapjax.steppers.methods.base import AbstractStepMethod, StepResult
from lyapjax.steppers.methods.rosenbrock import take_rosenbrock_step
from lyapjax.steppers.traits import SystemTraits
from lyapjax.steppers.typing import StateAndTangents

_MAX_UNKNOWN_COUNT = 512
"""Each step factorizes a dense matrix whose order is the number of unknowns."""
_MAX_RTOL = 1e-5
_MIN_RTOL_FACTOR = 10
"""The smallest tolerance, in units of `get_min_tolerance`."""
_MIN_VARIABLE_SCALE = 1e-3
"""The error of a variable is relative to at least this fraction of the largest variable."""


def make_stiff_stepper(stepper: AbstractStepper) -> StiffStepper | None:
    """Return the stiff counterpart of a small, undriven flow with an automatic tolerance."""
    if type(stepper) is not AdaptiveStepper or stepper.traits.is_driven or not stepper.is_automatic:
        return None
    n = stepper.layout.state_size
    # One more tangent shows whether the last requested one is the direction of the flow.
    layout = ArrayLayout(n, min(stepper.layout.tangent_count + 1, n))
    if _count_unknowns(layout) > _MAX_UNKNOWN_COUNT:
        return None
    fields = {field.name: getattr(stepper, field.name) for field in dataclasses.fields(stepper)}
    fields["layout"] = layout
    fields["solver"] = _RosenbrockOrder()
    fields["solver_settings"] = np.minimum(stepper.solver_settings, stepper.dtype.type(_MAX_RTOL))
    return StiffStepper(**fields)


@pytree
class StiffStepper(AdaptiveStepper):
    """Adaptive Rosenbrock steps of the continuous QR method. They cannot be replayed."""

    @property
    def crosses_layers(self) -> bool:
        return False  # After a saltation matrix, the tangents would not be orthonormal.

    def make_controller(self, request: AdvanceRequest) -> _StiffController:
        controller = self._make_integral_controller(_StiffController, request)
        # The errors of orthonormal tangents are not comparable with that of the state.
        return dataclasses.replace(controller, controls_unit_step=False)

    def make_fixed_stepper(self, size: object) -> None:
        return None

    def _make_method(self, loops: LoopContext) -> AbstractStepMethod:
        return _ContinuousQRMethod(self)

    def _get_growth(self, solver_state: PyTree[Array]) -> Float[Array, " k"]:
        return solver_state

    def _compute_traits(self) -> SystemTraits:
        return super()._compute_traits()._replace(is_stiff=True, has_spikes=True)

    def _compute_hints(self, evaluation_count: int = 1) -> CompilationHints:
        order = _count_unknowns(self.layout)
        # The Jacobian takes one evaluation per unknown, and the six stages one each.
        work = (order + 6) * (self.layout.tangent_count + 1) * self.equations.program.cost
        cost = 6000 + work / 4 + 20 * order**2 + order**3 / 8
        return CompilationHints(is_scalarizable=False, primitives=frozenset({"lu"}), cost=cost)


@dataclasses.dataclass(frozen=True)
class _RosenbrockOrder:
    """Replaces the Diffrax solver, from which a `StiffStepper` reads only the order."""

    def error_order(self, terms: None) -> int:
        return 4


class _StiffController(IntegralController):
    """Controls the largest relative error of any single unknown."""

    def _compute_local_error_ratio(
        self,
        state: Vector,
        result: StepResult,
        rtol: Float[Array, ""],
        is_instantaneous: Bool[Array, ""],
    ) -> Float[Array, ""]:
        weights, join = self.norm.weights, self.norm.layout.join
        end_state, _ = result.y
        state_error, frame_error, growth_error = result.error
        rtol = jnp.maximum(rtol, _MIN_RTOL_FACTOR * get_min_tolerance(weights.dtype))
        magnitudes = (jnp.abs(join(state)) + jnp.abs(join(end_state))) * weights
        # A variable that is far smaller than the others may still set the fastest rate.
        tiny = jnp.finfo(weights.dtype).tiny
        scales = magnitudes + _MIN_VARIABLE_SCALE * jnp.max(magnitudes) + tiny
        errors = jnp.concatenate([state_error / scales, frame_error.ravel(), growth_error])
        return jnp.max(jnp.abs(errors)) / rtol


class _Unknowns(NamedTuple):
    """The variables of the autonomous system that a step solves. Vectors include the weights."""

    elapsed: FloatScalar
    state: Float[Array, " n"]
    frame: Float[Array, "k n"]
    growth: Float[Array, " k"]

    def flatten(self) -> Float[Array, " unknowns"]:
        return jnp.concatenate([jnp.ravel(part) for part in self])


@dataclasses.dataclass(frozen=True)
class _ContinuousQRMethod(AbstractStepMethod):
    """Its solver state is the growth since `init`. Its error has a third entry, for the growth."""

    stepper: StiffStepper

    def init(self, t: FloatScalar, y: StateAndTangents) -> Float[Array, " k"]:
        return jnp.zeros(self.stepper.layout.tangent_count, self.stepper.dtype)

    def step(
        self,
        t: FloatScalar,
        h: Float[Array, ""],
        y: StateAndTangents,
        solver_state: Float[Array, " k"],
        step_index: UInt32[Array, ""] | None = None,
    ) -> StepResult:
        weights, growth = self.stepper.weights, solver_state
        state, tangents = map(self.stepper.layout.join, y)
        start = _Unknowns(0 * t, state * weights, tangents * weights, 0 * growth)
        compute_slope = functools.partial(self._compute_slope, t)
        end, error = map(self._unflatten, take_rosenbrock_step(compute_slope, start.flatten(), h))
        end_y = end.state / weights, _refine_orthonormality(end.frame) / weights
        errors = error.state, error.frame, error.growth / (1 + jnp.abs(end.growth))
        return StepResult(end_y, errors, growth + end.growth, np.False_)  # type: ignore[arg-type]

    def _compute_slope(
        self, t: FloatScalar, vector: Float[Array, " unknowns"]
    ) -> Float[Array, " unknowns"]:
        stepper, unknowns = self.stepper, self._unflatten(vector)

        def compute_weighted_field(x: Float[Array, " n"]) -> Float[Array, " n"]:
            return stepper.evaluate(t + unknowns.elapsed, x / stepper.weights) * stepper.weights

        # A departure from orthonormality would otherwise grow at the fastest rate of the flow.
        Q = _refine_orthonormality(unknowns.frame)
        velocity, QJt = stepper.layout.apply_jvp(compute_weighted_field, unknowns.state, Q)
        A = _multiply_transposed(QJt, Q)
        triangular = jnp.tril(A) + jnp.tril(A.T, -1)
        rotation = QJt - _multiply_transposed(triangular, Q.T)
        return _Unknowns(jnp.ones_like(t), velocity, rotation, jnp.diagonal(A)).flatten()

    def _unflatten(self, vector: Float[Array, " unknowns"]) -> _Unknowns:
        n, k = self.stepper.layout.state_size, self.stepper.layout.tangent_count
        elapsed, state, frame, growth = jnp.split(vector, np.cumsum([1, n, n * k]))
        return _Unknowns(elapsed[0], state, frame.reshape(k, n), growth)


def _count_unknowns(layout: AbstractLayout) -> int:
    return (layout.state_size + 1) * (layout.tangent_count + 1)


def _multiply_transposed(a: Float[Array, "i n"], b: Float[Array, "j n"]) -> Float[Array, "i j"]:
    """Return `a @ b.T`, which at these sizes is faster without a matrix library."""
    return jnp.sum(a[:, None] * b, axis=2)


def _refine_orthonormality(Q: Float[Array, "k n"]) -> Float[Array, "k n"]:
    """Return (3 Q − Q Qᵀ Q) / 2, a Newton-Schulz step that squares the error in Q Qᵀ = I."""
    return 1.5 * Q - _multiply_transposed(_multiply_transposed(Q, Q), Q.T) / 2
