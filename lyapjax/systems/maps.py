"""Low-dimensional maps."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp

from lyapjax.dynamics.map import Map

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State


def henon(a: FloatScalar = 1.4, b: FloatScalar = 0.3) -> Map:
    """Hénon's quadratic map of the plane.

    (x, y) ← (1 − ax² + y, bx)
    """
    return Map(_iterate_henon, {"a": a, "b": b}, x0=[0.1, 0.1])


def _iterate_henon(t: FloatScalar, state: State, p: Params) -> State:
    x, y = state
    return jnp.array([1 - p["a"] * x**2 + y, p["b"] * x])


def logistic(r: FloatScalar = 4.0) -> Map:
    """The logistic map of the unit interval.

    x ← rx(1 − x)
    """
    return Map(_iterate_logistic, {"r": r}, x0=[0.3])


def _iterate_logistic(t: FloatScalar, x: State, p: Params) -> State:
    return p["r"] * x * (1 - x)


def standard_map(kick: FloatScalar = 6.0) -> Map:
    """Chirikov's kicked rotor, which preserves area.

    p ← p + K sin θ, then θ ← θ + p, both modulo 2π, with the state (θ, p)
    """
    return Map(_iterate_standard_map, {"kick": kick}, x0=[0.1, 0.2])


def _iterate_standard_map(t: FloatScalar, state: State, p: Params) -> State:
    angle, momentum = state
    momentum = momentum + p["kick"] * jnp.sin(angle)
    return jnp.array([_wrap_angle(angle + momentum), _wrap_angle(momentum)])


def _wrap_angle(angle: Float[Array, ""]) -> Float[Array, ""]:
    return angle - 2 * jnp.pi * jnp.floor(angle / (2 * jnp.pi))


def tent(slope: FloatScalar = 2.0) -> Map:
    """The tent map of the unit interval.

    x ← slope min(x, 1 − x)
    """
    return Map(_iterate_tent, {"slope": slope}, x0=[0.3])


def _iterate_tent(t: FloatScalar, x: State, p: Params) -> State:
    # With `jnp.minimum` the derivative would be zero at x = 0.5, which floating-point orbits reach.
    return p["slope"] * jnp.where(x < 0.5, x, 1 - x)


def lozi(a: FloatScalar = 1.7, b: FloatScalar = 0.5) -> Map:
    """Lozi's piecewise linear version of Hénon's map.

    (x, y) ← (1 − a|x| + y, bx)
    """
    return Map(_iterate_lozi, {"a": a, "b": b}, x0=[0.1, 0.1])


def _iterate_lozi(t: FloatScalar, state: State, p: Params) -> State:
    x, y = state
    return jnp.array([1 - p["a"] * jnp.abs(x) + y, p["b"] * x])


def ikeda(u: FloatScalar = 0.9, phase: FloatScalar = 0.4, kerr: FloatScalar = 6.0) -> Map:
    """Ikeda's map of light in a ring cavity.

    z ← 1 + uz exp(i(phase − kerr/(1 + |z|²))), with the state (Re z, Im z)
    """
    return Map(_iterate_ikeda, {"u": u, "phase": phase, "kerr": kerr}, x0=[0.1, 0.1])


def _iterate_ikeda(t: FloatScalar, state: State, p: Params) -> State:
    x, y = state
    angle = p["phase"] - p["kerr"] / (1 + x**2 + y**2)
    cos, sin = p["u"] * jnp.cos(angle), p["u"] * jnp.sin(angle)
    return jnp.array([1 + x * cos - y * sin, x * sin + y * cos])


def arnold_cat() -> Map:
    """Arnold's cat map of the torus, which preserves area.

    (x, y) ← (2x + y, x + y), both modulo 1
    """
    return Map(_iterate_arnold_cat, {}, x0=[math.sqrt(2) - 1, math.pi - 3])


def _iterate_arnold_cat(t: FloatScalar, state: State, p: Params) -> State:
    x, y = state
    unwrapped = jnp.array([2 * x + y, x + y])
    return unwrapped - jnp.floor(unwrapped)


def folded_towel(a: FloatScalar = 3.8, b: FloatScalar = 3.78) -> Map:
    """Rössler's folded towel, with two positive exponents.

    (x, y, z) ← (ax(1 − x) − 0.05w, 0.1(w − 1)(1 − 1.9x), bz(1 − z) + 0.2y),
    with w = (y + 0.35)(1 − 2z)
    """
    return Map(_iterate_folded_towel, {"a": a, "b": b}, x0=[0.085, -0.121, 0.075])


def _iterate_folded_towel(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z = state
    w = (y + 0.35) * (1 - 2 * z)
    next_x, next_z = p["a"] * x * (1 - x) - 0.05 * w, p["b"] * z * (1 - z) + 0.2 * y
    return jnp.array([next_x, 0.1 * (w - 1) * (1 - 1.9 * x), next_z])
