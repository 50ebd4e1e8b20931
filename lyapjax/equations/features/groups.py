"""The operations of a traced vector field that can vary faster than a step samples them.

A *feature* is a function u(t, x) whose value locates such a variation: the argument of `tanh`, a
denominator, the difference of the operands of a comparison. Polynomial fields and sinusoidal
forcing have none.
"""

import dataclasses
import enum
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.interpreter import evaluate_jaxpr
from lyapjax.compiler.jaxprs import (
    ClosedJaxpr,
)
from lyapjax.equations.traced import TracedEquations

_MAX_SCALAR_FEATURES = 36
"""The size of the largest group that is evaluated as scalars."""
_MAX_RESOLVED_CHANGE = 8
"""The largest change of a dimensionless feature in one step that the step still resolves."""


class FeatureKind(enum.Enum):
    """How the field depends on a feature u."""

    SWITCH = enum.auto()
    """It changes between two levels where |u| is of order 1, like tanh(u)."""
    PEAK = enum.auto()
    """It has a term like exp(u)."""
    POLE = enum.auto()
    """It has a term like 1 / u."""
    KINK = enum.auto()
    """Its derivative is discontinuous at u = 0."""
    JUMP = enum.auto()
    """It may be discontinuous at u = 0."""
    WRAP = enum.auto()
    """It may be discontinuous wherever u is an integer."""
    PHASE = enum.auto()
    """Another feature depends on sin(u) or cos(u)."""

    @property
    def is_piecewise(self) -> bool:
        return self in (FeatureKind.KINK, FeatureKind.JUMP, FeatureKind.WRAP)


_DIMENSIONLESS_KINDS = FeatureKind.SWITCH, FeatureKind.PEAK, FeatureKind.PHASE


class FeatureGroup(NamedTuple):
    """The static properties that the features in one vector share."""

    kind: FeatureKind
    reads_state: bool
    is_linear: bool
    """Whether they are piecewise linear in the time and the state."""
    is_costly: bool
    """Whether they repeat a large matrix product, so that they are too expensive for every step."""


@dataclasses.dataclass(frozen=True)
class Features:
    """The features of one program, as a jaxpr for each group."""

    jaxprs: dict[FeatureGroup, ClosedJaxpr]
    has_unlocated_switch: bool
    """Whether the program may also jump in the state at points that no feature locates."""

    def __bool__(self) -> bool:
        return bool(self.jaxprs)

    @property
    def reads_state(self) -> bool:
        return any(group.reads_state for group in self.jaxprs)

    @property
    def is_scalarizable(self) -> bool:
        sizes = (jaxpr.out_avals[0].size for jaxpr in self.jaxprs.values())
        return max(sizes, default=0) <= _MAX_SCALAR_FEATURES

    def select_groups(self, groups: Iterable[FeatureGroup]) -> "Features":
        return dataclasses.replace(self, jaxprs={group: self.jaxprs[group] for group in groups})

    def select_by_cost(self, *, is_costly: bool) -> "Features":
        return self.select_groups(group for group in self.jaxprs if group.is_costly == is_costly)

    def evaluate_groups(
        self, equations: TracedEquations, t: jax.Array, x: jax.Array, *, scalarize: bool
    ) -> list[list[jax.Array]]:
        """Return each group's values: scalars if `scalarize`, and otherwise one vector."""
        arguments = *equations.constants, t, x, *equations.parameters
        replacements = get_backend().flow_replacements
        scalarize = scalarize and self.is_scalarizable
        vectors = [
            evaluate_jaxpr(jaxpr, jaxpr.consts, arguments, replacements, scalarize=scalarize)
            for jaxpr in self.jaxprs.values()
        ]
        return [list(vector) if scalarize else [vector] for vector in vectors]

    def may_be_sharp(
        self, equations: TracedEquations, t: jax.Array, x: jax.Array, h: jax.Array
    ) -> jax.Array:
        """Return False if all features vary so slowly that steps of size `h` resolve them.

        Only switches, peaks and phases are dimensionless, so that a threshold applies to them.
        """
        if any(group.kind not in _DIMENSIONLESS_KINDS for group in self.jaxprs):
            return jnp.bool_(True)

        def evaluate_all(t: jax.Array, x: jax.Array) -> jax.Array:
            groups = self.evaluate_groups(equations, t, x, scalarize=False)
            return jnp.concatenate(jax.tree.leaves(groups))

        next_t, next_x = t + h, x + h * equations(t, x)
        first, last = evaluate_all(t, x), evaluate_all(next_t, next_x)
        return jnp.any(jnp.abs(last - first) > _MAX_RESOLVED_CHANGE)
