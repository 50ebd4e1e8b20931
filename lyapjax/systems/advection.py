"""Passive tracers that are advected by incompressible flows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp

from lyapjax.dynamics.flow import Flow

if TYPE_CHECKING:
    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State


def double_gyre(
    amplitude: FloatScalar = 0.1, epsilon: FloatScalar = 0.25, omega: FloatScalar = 2 * math.pi / 10
) -> Flow:
    """A tracer in two oscillating vortices, on the rectangle [0, 2] × [0, 1].

    x' = −∂ψ/∂y, y' = ∂ψ/∂x, with ψ = A sin(πf) sin(πy) and f = x + ε x(x − 2) sin ωt
    """
    params = {"amplitude": amplitude, "epsilon": epsilon, "omega": omega}
    return Flow(_compute_double_gyre_velocity, params, x0=[1.0, 0.5])


def _compute_double_gyre_velocity(t: FloatScalar, state: State, p: Params) -> State:
    x, y = state
    oscillation = p["epsilon"] * jnp.sin(p["omega"] * t)
    x_phase, y_phase = jnp.pi * (x + oscillation * x * (x - 2)), jnp.pi * y
    df_dx = 1 + 2 * oscillation * (x - 1)
    velocity = [-jnp.sin(x_phase) * jnp.cos(y_phase), df_dx * jnp.cos(x_phase) * jnp.sin(y_phase)]
    return jnp.pi * p["amplitude"] * jnp.array(velocity)


def abc_flow(a: FloatScalar = 3**0.5, b: FloatScalar = 2**0.5, c: FloatScalar = 1.0) -> Flow:
    """A tracer in the steady Arnold-Beltrami-Childress flow.

    x' = a sin z + c cos y, y' = b sin x + a cos z, z' = c sin y + b cos x
    """
    return Flow(_compute_abc_velocity, {"a": a, "b": b, "c": c}, x0=[0.0, 0.0, 0.0])


def _compute_abc_velocity(t: FloatScalar, state: State, p: Params) -> State:
    (sx, sy, sz), (cx, cy, cz) = jnp.sin(state), jnp.cos(state)
    a, b, c = p["a"], p["b"], p["c"]
    return jnp.array([a * sz + c * cy, b * sx + a * cz, c * sy + b * cx])
