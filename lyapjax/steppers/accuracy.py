"""The rules by which the engine may change the `solver_settings` of a stepper."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from lyapjax.compiler.layout import AbstractLayout
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar
from lyapjax.steppers.controller import compute_max_tolerance, get_min_tolerance

DITHER_ULPS = {"float32": 4, "float64": 1024}
"""The dither amplitude. It refills the low bits that a steep map shifts out, if the type allows."""
_CONSERVATIVE_RTOL = 1e-9
"""The tolerance for an orbit that no attractor protects from the accumulated step errors."""
_SHORT_RUN_WORK = 40_000
"""Steps times variables times vectors. Up to this work, extra accuracy takes no noticeable time."""


@dataclasses.dataclass(frozen=True, eq=False)
class AbstractAccuracyControl(abc.ABC):
    """Proposes other `solver_settings` for a stepper, and bounds the errors of the current ones."""

    settings: Float[AnyArray, "*settings"]
    compute_max_gap: Callable[[], FloatScalar] = dataclasses.field(
        default=lambda: np.inf, kw_only=True
    )
    """Computes `max_exponent_gap` on demand, because that may evaluate the user's functions."""

    @abc.abstractmethod
    def scale_tolerance(self, factor: FloatScalar) -> Float[AnyArray, "*settings"]:
        """Return the settings with an automatic tolerance multiplied by `factor`, if below 1."""

    @abc.abstractmethod
    def get_tolerance(self, step_count: FloatScalar) -> FloatScalar:
        """Return the tolerance after `step_count` steps. Only ratios of results are meaningful."""

    @abc.abstractmethod
    def correct_settings(
        self, *, has_spurious_cycle: BoolScalar, can_drift: BoolScalar
    ) -> Float[AnyArray, "*settings"]:
        """Return the settings for another attempt at a run.

        Args:
            has_spurious_cycle: Whether rounding has made the orbit periodic.
            can_drift: Whether step errors can accumulate and move the state to another orbit.
        """

    @property
    def known_bias(self) -> FloatScalar:
        """An error in every exponent that follows from the settings, without being measured."""
        return 0.0

    @property
    def max_exponent_gap(self) -> FloatScalar:
        """An exponent this far below the largest is rounding error, and so minus infinity."""
        return self.compute_max_gap()


@dataclasses.dataclass(frozen=True, eq=False)
class FixedSettings(AbstractAccuracyControl):
    """For a stepper with nothing to adjust, such as a flow with a fixed step size."""

    def scale_tolerance(self, factor: FloatScalar) -> Float[AnyArray, "*settings"]:
        return self.settings

    def get_tolerance(self, step_count: FloatScalar) -> FloatScalar:
        return 1.0

    def correct_settings(
        self, *, has_spurious_cycle: BoolScalar, can_drift: BoolScalar
    ) -> Float[AnyArray, "*settings"]:
        return self.settings


@dataclasses.dataclass(frozen=True, eq=False)
class DitherControl(FixedSettings):
    """For a map. `settings` is the dither amplitude, which is zero until a cycle occurs."""

    def correct_settings(
        self, *, has_spurious_cycle: BoolScalar, can_drift: BoolScalar
    ) -> Float[AnyArray, ""]:
        xp = get_namespace(has_spurious_cycle, self.settings)
        dtype = self.settings.dtype
        amplitude = np.finfo(dtype).eps * DITHER_ULPS[dtype.name]
        return xp.where(has_spurious_cycle, amplitude, self.settings).astype(dtype)

    @property
    def known_bias(self) -> FloatScalar:
        # Noise of amplitude a smooths a fold of the map over a width of about sqrt(a).
        return self.settings**0.5 / 2


@dataclasses.dataclass(frozen=True, eq=False)
class ToleranceControl(AbstractAccuracyControl):
    """For adaptive steps. `settings` holds the relative tolerances of a short and a long run."""

    is_automatic: BoolScalar
    """False if the user has chosen the tolerance, which is then never changed."""
    bias_factor: int = 0
    """The ratio of `known_bias` to the tolerance of a long run."""

    @property
    def short_run_rtol(self) -> Float[AnyArray, ""]:
        return self.settings[0]

    @property
    def long_run_rtol(self) -> Float[AnyArray, ""]:
        return self.settings[1]

    @property
    def known_bias(self) -> FloatScalar:
        return self.bias_factor * self.long_run_rtol if self.bias_factor else 0.0

    def scale_tolerance(self, factor: FloatScalar) -> Float[AnyArray, " 2"]:
        return self._cap(self.settings, self.long_run_rtol * factor, factor < 1)

    def get_tolerance(self, step_count: FloatScalar) -> FloatScalar:
        return self._cap(self.long_run_rtol, compute_max_tolerance(step_count))

    def correct_settings(
        self, *, has_spurious_cycle: BoolScalar, can_drift: BoolScalar
    ) -> Float[AnyArray, " 2"]:
        return self._cap(self.settings, _CONSERVATIVE_RTOL, can_drift)

    def compute_step_tolerance(
        self, step_count: Real[Array, ""], layout: AbstractLayout
    ) -> Float[AnyArray, ""]:
        """Return the tolerance for the step after `step_count` others.

        It rises from `short_run_rtol` to `long_run_rtol` with the fourth power of the work done,
        and in a very long run falls again with `compute_max_tolerance`.
        """
        element_count = layout.state_size * (layout.tangent_count + 1)
        progress = step_count * (element_count / _SHORT_RUN_WORK)
        rtol = jnp.maximum(self.short_run_rtol, self.long_run_rtol * jnp.minimum(progress, 1) ** 4)
        return self._cap(rtol, compute_max_tolerance(step_count))

    def _cap(
        self, rtol: Float[AnyArray, "*shape"], max_rtol: ArrayLike, condition: BoolScalar = True
    ) -> Float[AnyArray, "*shape"]:
        """Return `rtol`, reduced to `max_rtol` if `condition` holds and it is automatic."""
        xp = get_namespace(rtol, self.is_automatic, max_rtol, condition)
        dtype = self.settings.dtype
        capped = xp.minimum(rtol, xp.maximum(max_rtol, get_min_tolerance(dtype)))
        return xp.where(self.is_automatic & condition, capped, rtol).astype(dtype)
