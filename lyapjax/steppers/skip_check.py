"""Detection of a step that has skipped a pulse or a layer of the vector field."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.layout import AbstractLayout, ScalarLayout
from lyapjax.equations.features.groups import FeatureGroup, FeatureKind, Features
from lyapjax.equations.features.search import find_features
from lyapjax.equations.traced import TracedEquations
from lyapjax.steppers.base import StepFault
from lyapjax.steppers.step_limit import find_minimum

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

_MAX_SWITCH_CHANGE = 16
"""A step that changes the argument of a sigmoid by more has at most one stage in its layer."""
_MAX_PULSE_RATE = 2.5
"""A step skips a pulse if its change in u, relative to the distance from the pulse, is larger."""
_PROBE_OFFSET = 1e-6
"""The fraction of a step by which a probe lies beyond a predicted zero of u."""
_PIECEWISE_KINDS = FeatureKind.KINK, FeatureKind.JUMP


class SkipCheck(NamedTuple):
    """A check of each completed step. It traces no operations if there are no `features`."""

    equations: TracedEquations
    features: Features
    is_scalarizable: bool

    @classmethod
    def create(cls, equations: TracedEquations, features: Features, layout: AbstractLayout) -> Self:
        """Return the check of those `features` that a step can skip without a large error."""

        def is_checked(group: FeatureGroup) -> bool:
            # Only the tangents depend on the inside of a layer.
            if group.kind is FeatureKind.SWITCH:
                return group.reads_state and layout.tangent_count > 0
            if group.kind in _PIECEWISE_KINDS:
                return not group.reads_state
            return group.kind in (FeatureKind.PEAK, FeatureKind.POLE)

        checked_features = features.select_groups(filter(is_checked, features.jaxprs))
        return cls(equations, checked_features, isinstance(layout, ScalarLayout))

    @classmethod
    def create_for_time(cls, equations: TracedEquations, layout: AbstractLayout) -> Self:
        """Return the check of the pulses that depend only on time."""
        return cls._create_filtered(equations, layout, lambda group: not group.reads_state)

    @classmethod
    def create_for_layers(cls, equations: TracedEquations, layout: AbstractLayout) -> Self:
        """Return the check of the pulses in time, and of the layers of sigmoids of the state."""
        return cls._create_filtered(
            equations,
            layout,
            lambda group: not group.reads_state or group.kind is FeatureKind.SWITCH,
        )

    @classmethod
    def _create_filtered(
        cls,
        equations: TracedEquations,
        layout: AbstractLayout,
        is_included: Callable[[FeatureGroup], bool],
    ) -> Self:
        features = find_features(equations.program)
        return cls.create(
            equations, features.select_groups(filter(is_included, features.jaxprs)), layout
        )

    def init_fault(self) -> Int[Array, ""] | None:
        """Return the initial `StepFault` of a loop, or None if there is nothing to check."""
        return jnp.int32(StepFault.NONE) if self.features else None

    def update_fault(
        self,
        fault: Int[Array, ""] | None,
        t: Float[Array, ""],
        h: Float[Array, ""],
        start: Float[Array, " n"],
        end: Float[Array, " n"],
    ) -> Int[Array, ""] | None:
        """Return `STEP_TOO_COARSE` if the step has skipped a feature, and otherwise `fault`."""
        if fault is None or not self.features:
            return fault
        has_skipped = self.has_skipped(t, h, start, end)
        return jnp.where(has_skipped, np.int32(StepFault.STEP_TOO_COARSE), fault)

    def has_skipped(
        self,
        t: Float[Array, ""],
        h: Float[Array, ""],
        start: Float[Array, " n"],
        end: Float[Array, " n"],
    ) -> Bool[Array, ""]:
        """Return whether the step from (`t`, `start`) to (`t + h`, `end`) has skipped a feature."""
        compute_features = functools.partial(
            self.features.evaluate_groups, self.equations, scalarize=self.is_scalarizable
        )
        secant = h, end - start
        at_start = jax.jvp(compute_features, (t, start), secant)
        at_end = jax.jvp(compute_features, (t + h, end), secant)
        endpoints = [
            _Endpoints(group, *arrays)
            for group, *columns in zip(self.features.jaxprs, *at_start, *at_end, strict=True)
            for arrays in zip(*columns, strict=True)
        ]
        flags = [feature.is_skipped() for feature in endpoints if not feature.is_piecewise]
        if piecewise := [feature for feature in endpoints if feature.is_piecewise]:
            # One zero within a step is a jump in time, which is harmless. Two enclose a pulse.
            fraction = find_minimum((feature.predict_pulse() for feature in piecewise), t.dtype)
            probes = jax.tree.leaves(compute_features(t + h * jnp.minimum(fraction, 1), start))
            flags += [
                feature.has_two_zeros(probe)
                for feature, probe in zip(endpoints, probes, strict=True)
                if feature.is_piecewise
            ]
        return functools.reduce(operator.or_, (jnp.any(x) if x.ndim else x for x in flags))


class _Endpoints(NamedTuple):
    """Features at both ends of a step. Each change is the rate there, times the step size."""

    group: FeatureGroup
    start: Float[Array, "*features"]
    start_change: Float[Array, "*features"]
    end: Float[Array, "*features"]
    end_change: Float[Array, "*features"]

    @property
    def is_piecewise(self) -> bool:
        return self.group.kind in _PIECEWISE_KINDS

    def has_same_sign(self) -> Bool[Array, "*features"]:
        return jnp.sign(self.start) == jnp.sign(self.end)

    def has_two_zeros(self, probe: Float[Array, "*features"]) -> Bool[Array, "*features"]:
        """Return whether `probe`, a value inside the step, differs in sign from both ends."""
        return self.has_same_sign() & (jnp.sign(probe) == -jnp.sign(self.start)) & (self.start != 0)

    def is_skipped(self) -> Bool[Array, "*features"]:
        """Return whether the step has skipped each of these smooth features."""
        if self.group.kind is FeatureKind.SWITCH:
            return ~self.has_same_sign() & (jnp.abs(self.end - self.start) > _MAX_SWITCH_CHANGE)
        width = 1 if self.group.kind is FeatureKind.PEAK else 0
        approach, departure = self._compute_relative_changes(width)
        has_extremum = self.has_same_sign() & (approach > 0) & (departure > 0)
        return has_extremum & (jnp.maximum(approach, departure) > _MAX_PULSE_RATE)

    def predict_pulse(self) -> Float[Array, "*features"]:
        """Return the fraction of the step at which each u may have the other sign, or infinity."""
        approach, departure = self._compute_relative_changes(width=0)
        if self.group.is_linear:  # Probe just beyond the zero of either tangent line.
            before_end = jnp.where(departure > 1, 1 - 1 / departure - _PROBE_OFFSET, jnp.inf)
            fraction = jnp.where(approach > 1, 1 / approach + _PROBE_OFFSET, before_end)
        else:  # Probe the extremum of the parabola that has both slopes.
            extremum = self.start_change / (self.start_change - self.end_change)
            fraction = jnp.where((approach > 0) & (departure > 0), extremum, jnp.inf)
        return jnp.where(self.has_same_sign() & (fraction > 0), fraction, jnp.inf)

    def _compute_relative_changes(self, width: int) -> tuple[Array, Array]:
        """Return the change toward 0 at the start and from 0 at the end, over |u| + `width`."""
        return (
            -jnp.sign(self.start) * self.start_change / (jnp.abs(self.start) + width),
            jnp.sign(self.end) * self.end_change / (jnp.abs(self.end) + width),
        )
