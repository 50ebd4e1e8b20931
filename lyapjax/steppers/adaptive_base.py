"""What the adaptive loop and the event loop share: tolerances, and limits on the step size."""

from __future__ import annotations

import functools
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from lyapjax.compiler.layout import Vector
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray, BoolScalar
from lyapjax.equations.features.groups import FeatureKind
from lyapjax.steppers.accuracy import ToleranceControl
from lyapjax.steppers.base import AdvanceRequest, PhasePoint, StepFault
from lyapjax.steppers.controller import AbstractStepSizeController, IntegralController
from lyapjax.steppers.flow import AbstractFlowStepper
from lyapjax.steppers.methods.base import VectorField
from lyapjax.steppers.methods.unrolled import is_unrolled
from lyapjax.steppers.norm import WeightedNorm
from lyapjax.steppers.skip_check import SkipCheck
from lyapjax.steppers.step_limit import StepLimit, compute_step_limit, sample_features
from lyapjax.steppers.thin_layers import cross_layer
from lyapjax.steppers.traits import SystemTraits
from lyapjax.steppers.typing import StateAndTangents

_DEFAULT_ERROR_ORDER = 2
"""For a solver that declares none."""
_MIN_RESOLVED_STEP_ULPS = 1000
"""In units in the last place of the time."""
_MAX_HIDDEN_ERROR_FACTOR = 100
"""The factor by which the last tangent may shrink against the others between factorizations."""
_MIN_JUMP_RATIO = 4
"""A crossing needs a saltation if the field changes this many times faster than in a usual step."""
_MAX_DIFFERENTIABLE_JUMP = 0.1
"""The largest relative change of the field that the derivative of an ordinary step may ignore."""
_MIN_OVERSHOOTING_STEP = 0.2
"""In typical steps. A shorter step follows the prediction of the step limit closely."""
_MAX_UNCHECKED_STEPS = 2
"""The number of typical steps over which the prediction of the step limit holds."""
_MIN_SAMPLE_MARGIN, _SAMPLE_MARGIN_ULPS = 1e-6, 8
"""A time this close before a sample of the input, in sample spacings, counts as on the sample."""


class LoopPosition(Protocol):
    """The part of a loop's state on which the size of the next step depends."""

    @property
    def remaining_time(self) -> Float[Array, ""]: ...
    @property
    def elapsed(self) -> Float[Array, ""]: ...
    @property
    def step_size(self) -> Float[Array, ""]: ...
    @property
    def y(self) -> StateAndTangents: ...
    @property
    def solver_state(self) -> PyTree[Array]: ...


class LayerStep(NamedTuple):
    """A step across a layer that is too thin to resolve. It is valid only if `is_jump`."""

    is_jump: Bool[Array, ""]
    size: Float[Array, ""]
    y: StateAndTangents
    relative_jump: Float[Array, ""]
    is_sliding: Bool[Array, ""]

    def update_fault(self, fault: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.where(self.is_sliding, np.int32(StepFault.CHATTERING), fault)

    def update_tape_size(self, tape_size: Float[Array, ""]) -> Float[Array, ""]:
        """Return the size for the tape, given that of the step which this one may replace.

        A replay takes an ordinary step, whose derivative omits the saltation matrix. After a large
        jump the size is therefore NaN, which makes the derivative NaN instead of wrong.
        """
        is_large = self.relative_jump > _MAX_DIFFERENTIABLE_JUMP
        return jnp.where(self.is_jump, jnp.where(is_large, np.nan, self.size), tape_size)


@pytree
class AbstractAdaptiveStepper(AbstractFlowStepper):
    """Steps of variable size. `solver_settings` holds the tolerances of a short and a long run."""

    atol: Float[AnyArray, ""]
    is_automatic: BoolScalar
    """Whether the user has left the tolerance to the engine."""

    @property
    def accuracy(self) -> ToleranceControl:
        return ToleranceControl(self.solver_settings, self.is_automatic)

    @property
    def norm(self) -> WeightedNorm:
        return WeightedNorm(self.layout, self.weights)

    @property
    def crosses_layers(self) -> bool:
        """Whether `step_across_layer` replaces the steps that cannot resolve a layer."""
        return self.features.reads_state

    def make_controller(self, request: AdvanceRequest) -> AbstractStepSizeController:
        return self._make_integral_controller(IntegralController, request)

    def limit_max_time(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceRequest:
        """Return `request`, shortened so that it skips no feature that is too costly for a step."""
        if not (features := self._costly_features):
            return request
        t, x = request.time, self.layout.join(point.state)
        typical_step = jnp.maximum(point.step_size, request.estimate_mean_step_size())

        def compute_max_time() -> Float[Array, ""]:
            compute = functools.partial(features.evaluate_groups, self.equations, scalarize=False)
            readings = sample_features(compute, list(features.jaxprs), t, x, self.evaluate(t, x))
            limit = compute_step_limit(readings, t, request.get_total_time(), typical_step)
            return jnp.minimum(limit.size, _MAX_UNCHECKED_STEPS * typical_step)

        may_be_sharp = loops.any(features.may_be_sharp(self.equations, t, x, typical_step))
        max_time = jax.lax.cond(may_be_sharp, compute_max_time, lambda: jnp.full_like(t, np.inf))
        max_time = jnp.minimum(request.max_time, jax.lax.stop_gradient(max_time))
        return request._replace(max_time=max_time)

    def find_step_limit(self, request: AdvanceRequest, position: LoopPosition) -> StepLimit | None:
        """Return the limit that the field's features set on the next step, if it has any."""
        if not self.features:
            return None
        state, _ = position.y
        t, x = request.time + position.elapsed, self.layout.join(state)
        if is_unrolled(self.solver) and position.solver_state is not None:
            last_stage, _ = position.solver_state  # The method is "first same as last".
            slope = self.layout.join(last_stage)
        else:
            slope = self.evaluate(t, x)
        readings = sample_features(self._compute_features, list(self.features.jaxprs), t, x, slope)
        # Inside a layer the proposed size is far below the mean, which is then the typical size.
        typical_step = jnp.maximum(position.step_size, request.estimate_mean_step_size())
        total_time = request.get_total_time() + position.elapsed
        return jax.lax.stop_gradient(compute_step_limit(readings, t, total_time, typical_step))

    def clip_step_size(
        self, request: AdvanceRequest, position: LoopPosition, limit: StepLimit | None
    ) -> Float[Array, ""]:
        """Return the proposed size, reduced to the remaining time, `limit` and the next sample."""
        size = jnp.minimum(position.step_size, position.remaining_time)
        if limit:
            size = jnp.minimum(size, limit.size)
        if self.forcing.samples is None:
            return size
        # A step that spanned several samples of the input could miss one.
        spacing = self.forcing.samples.spacing
        index = (request.time + position.elapsed) / spacing
        margin = _MIN_SAMPLE_MARGIN + _SAMPLE_MARGIN_ULPS * jnp.finfo(size.dtype).eps * index
        return jnp.minimum(size, (jnp.floor(index + margin) + 1 - index) * spacing)

    def step_across_layer(
        self, field: VectorField, position: LoopPosition, limit: StepLimit
    ) -> LayerStep:
        """Return the step up to `limit` that treats a thin layer of `field` as a discontinuity."""
        t, h = limit.time, jnp.minimum(limit.size, position.remaining_time)
        crossing = cross_layer(
            self.layout, field, self._compute_features, self.norm, limit, t, h, position.y
        )
        max_smooth_change = _MIN_JUMP_RATIO * h / limit.typical_step
        is_jump = limit.crosses_state & (crossing.relative_jump > max_smooth_change) & (h > 0)
        return LayerStep(is_jump, h, crossing.y, crossing.relative_jump, crossing.is_sliding)

    def _compute_traits(self) -> SystemTraits:
        return super()._compute_traits()._replace(is_adaptive=True)

    def _make_integral_controller[Controller: IntegralController](
        self, controller_type: type[Controller], request: AdvanceRequest
    ) -> Controller:
        order = self.solver.error_order(None) or _DEFAULT_ERROR_ORDER
        rtol = self.accuracy.compute_step_tolerance(request.total_step_count, self.layout)
        # The error is proportional to h ** order, so this tolerance halves the step size.
        rtol = jax.lax.stop_gradient(jnp.where(request.is_half_step, rtol / 2**order, rtol))
        eps = jnp.finfo(rtol.dtype).eps
        min_resolved_step = _MIN_RESOLVED_STEP_ULPS * eps * jnp.abs(request.time)
        safety_margin: Float[Array, ""] | int = 0
        if self.layout.tangent_count > 1:
            safety_margin = _MAX_HIDDEN_ERROR_FACTOR / request.max_steps.astype(rtol.dtype)
        return controller_type(
            norm=self.norm,
            rtol=rtol,
            atol=self.atol,
            error_order=cast(float, order),
            min_resolved_step=min_resolved_step,
            safety_margin=safety_margin,
            mean_step_size=request.estimate_mean_step_size(),
            has_overshot=self._has_overshot,
            controls_unit_step=self.layout.tangent_count > 0 and self.features.has_unlocated_switch,
        )

    def _has_overshot(
        self, limit: StepLimit, state: Vector, end_state: Vector, h: Float[Array, ""]
    ) -> Bool[Array, ""]:
        """Return whether a long step has passed a sigmoid, because the orbit curved towards it."""
        sigmoids = self.features.select_groups(
            group
            for group in self.features.jaxprs
            if group.reads_state and group.kind is FeatureKind.SWITCH
        )
        check = SkipCheck.create(self.equations, sigmoids, self.layout)
        if not check.features:
            return jnp.bool_(False)
        is_long = h > _MIN_OVERSHOOTING_STEP * limit.typical_step
        x0, x1 = self.layout.join(state), self.layout.join(end_state)
        return is_long & check.has_skipped(limit.time, h, x0, x1)
