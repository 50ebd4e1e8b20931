"""Detection of orbits that lie exactly in an invariant subspace.

Rounding would eject an orbit from a transversely unstable subspace, unless floating-point
arithmetic preserves it exactly. That leaves subspaces of the form x[i] = constant and x[i] = ±x[j].
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.statistics.growth_series import MAX_NEUTRAL_GROWTH
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_MIN_TRANSVERSE_FRACTION = 1e-3
"""Of a tangent's largest component. A tangent within the subspace stays far below it."""


class Subspace(NamedTuple):
    is_transverse: Bool[AnyArray, " k"]
    """Which tangents point out of an invariant subspace that contains the orbit."""
    is_repelling: Bool[AnyArray, ""]
    """Whether such a tangent has grown exponentially."""
    contains_start: Bool[AnyArray, ""]
    """Whether the orbit started in that subspace. Otherwise it entered it by rounding."""


def assess_subspace(
    stepper: AbstractStepper,
    start: Float[AnyArray, " n"],
    states: Float[AnyArray, "samples n"],
    tangents: Float[AnyArray, "k state_size"],
    growth: Float[AnyArray, " k"],
) -> Subspace:
    """Compare `tangents`, at the last of `states`, with the subspace that contains all `states`.

    `growth` is that of each tangent over the samples, in e-folds.
    """
    xp = get_namespace(states, start, tangents)
    tangents = tangents[:, : stepper.traits.variable_count]
    is_constant = xp.all(states == states[-1], axis=0)
    # Variables that are equal up to sign are adjacent when sorted by this key.
    sort_key = states[-1] + states[len(states) // 2] / 2 + states[0] / 4
    order, signs = xp.argsort(xp.abs(sort_key)), xp.sign(sort_key)

    def subtract_adjacent(vectors: Float[AnyArray, "*batch n"]) -> Float[AnyArray, "*batch n-1"]:
        return xp.diff((vectors * signs)[..., order], axis=-1)

    is_equal = xp.all(subtract_adjacent(states) == 0, axis=0)
    transverse_components = xp.concatenate(
        [tangents * is_constant, subtract_adjacent(tangents) * is_equal], axis=1
    )
    norms = xp.max(xp.abs(tangents), axis=1)
    is_transverse = xp.max(xp.abs(transverse_components), axis=1) > _MIN_TRANSVERSE_FRACTION * norms
    # All states of a Poincaré map lie on its surface, but its tangents do not.
    is_transverse &= stepper.traits.dimension == stepper.layout.state_size

    contains_start = xp.all((subtract_adjacent(start) == 0) | ~is_equal)
    # A variable may converge to its constant value, as on the stable manifold of a saddle.
    contains_start &= xp.any(is_constant & (start == states[-1])) | ~xp.any(is_constant)
    return Subspace(
        is_transverse=is_transverse,
        is_repelling=xp.any(is_transverse & (growth > MAX_NEUTRAL_GROWTH)),
        contains_start=contains_start,
    )
