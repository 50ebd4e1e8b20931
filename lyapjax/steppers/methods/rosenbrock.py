"""RODAS (Hairer and Wanner): an L-stable Rosenbrock method of order 4, with no Newton iteration.

Stage i solves (I / (γ h) − J) uᵢ = f(y + Σⱼ aᵢⱼ uⱼ) + Σⱼ cᵢⱼ uⱼ / h for j < i.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

    from lyapjax.core.typing import FloatScalar

_STAGE_COUNT = 6
_GAMMA = 0.25
# `_A` and `_C` omit the row of the first stage, which is zero.
_A5 = 1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950
_A = (
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _A5,
    (*_A5, 1),
)
_C = (
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834),
)


def take_rosenbrock_step(
    field: Callable[[Array], Array], y: Float[Array, " n"], h: FloatScalar
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Return the solution of dy/dt = `field`(y) after one step, and its estimated local error."""
    initial_slope, jvp = jax.linearize(field, y)
    identity = jnp.eye(len(y), dtype=y.dtype)
    inverse = jnp.linalg.inv(identity / (_GAMMA * h) - jax.vmap(jvp, out_axes=1)(identity))
    a, c = (
        jnp.array([np.pad(row, (0, _STAGE_COUNT - len(row))) for row in table], y.dtype)
        for table in (_A, _C)
    )

    def compute_stage(i: Int[Array, ""], stages: Float[Array, "stages n"]) -> Array:
        right_side = field(y + _combine_rows(a[i], stages)) + _combine_rows(c[i], stages) / h
        return stages.at[i + 1].set(_combine_rows(right_side, inverse.T))

    stages = jnp.zeros((_STAGE_COUNT, len(y)), y.dtype)
    stages = stages.at[0].set(_combine_rows(initial_slope, inverse.T))
    stages = jax.lax.fori_loop(0, _STAGE_COUNT - 1, compute_stage, stages)
    # The last stage is evaluated at the embedded solution, so it is also the error estimate.
    last = _STAGE_COUNT - 1
    return y + _combine_rows(a[last - 1], stages) + stages[last], stages[last]


def _combine_rows(weights: Float[Array, " m"], rows: Float[Array, "m n"]) -> Float[Array, " n"]:
    return jnp.sum(weights[:, None] * rows, axis=0)
