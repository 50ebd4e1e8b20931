"""A search for pulses that the steps may have skipped, if a host callback computes the forcing.

The step limit is derived from the traced operations, and a callback has none. So the field is
sampled after the run, and only at times within it, since the callback may be undefined elsewhere.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.core.hash_random import hash_to_uniform
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.engine.qr.state import OrbitState
from lyapjax.equations.base import AbstractEquations
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

_SAMPLE_COUNT = 2048
"""The number of pseudo-random times at which the field is tested."""
_STENCIL = np.array([-1, -0.5, 0, 0.5, 1])
"""In steps: the offsets of the points around each sample."""
_MIN_STEP_COUNT = 4
"""The run is divided into at least this many steps, so that the stencil fits within it."""
_MAX_STEP_RATIO = 8
"""Adaptive steps between pulses are about this many times as long as the mean step."""
_MIN_CONTRAST = 30
"""The height of a pulse, as a multiple of the range of the points on both sides of it."""
_MIN_RELATIVE_HEIGHT = 1e-3
"""The height of a pulse, as a fraction of the field beside it."""


def has_unresolved_pulse(stepper: AbstractStepper, orbit: OrbitState) -> Bool[AnyArray, ""]:
    """Return whether the field has a pulse in time that is narrower than the steps."""
    xp = get_namespace(stepper, orbit)
    traits, properties = stepper.traits, stepper.equations.properties
    has_opaque_forcing = properties.has_callback and properties.reads_time
    if not has_opaque_forcing or traits.is_discrete or traits.is_sampled:
        return xp.asarray(False)
    duration = orbit.get_time(stepper) - orbit.t0
    state = orbit.point.state[: traits.variable_count]
    step_count = orbit.total_step_count / (_MAX_STEP_RATIO if traits.is_adaptive else 1)
    step_size = duration / xp.maximum(step_count, _MIN_STEP_COUNT)
    return xp.asarray(_search_for_pulse(stepper.equations, state, orbit.t0, duration, step_size))


@jax.jit
def _search_for_pulse(
    equations: AbstractEquations,
    x: Float[Array, " n"],
    t0: Float[Array, ""],
    duration: Float[Array, ""],
    step_size: Float[Array, ""],
) -> Bool[Array, ""]:
    """Return whether f(t, `x`) at any sampled t is an outlier among the points around it."""
    equations, x, t0, duration, step_size = jax.lax.stop_gradient(
        (equations, x, t0, duration, step_size)
    )
    fractions = hash_to_uniform(jnp.arange(1, _SAMPLE_COUNT + 1, dtype=np.uint32), x.dtype)
    centers = t0 + step_size + fractions * (duration - 2 * step_size)

    def is_pulse(center: Float[Array, ""]) -> Bool[Array, ""]:
        times = center + step_size * _STENCIL.astype(x.dtype)
        values = jax.lax.map(lambda t: equations.evaluate(t, x), times)
        neighbors = values[_STENCIL != 0]
        height = jnp.abs(values[_STENCIL == 0][0] - jnp.mean(neighbors, axis=0))
        min_height = _MIN_CONTRAST * jnp.ptp(neighbors, axis=0)
        return jnp.any(height > min_height + _MIN_RELATIVE_HEIGHT * jnp.abs(neighbors[0]))

    return jnp.any(jax.lax.map(is_pulse, centers))
