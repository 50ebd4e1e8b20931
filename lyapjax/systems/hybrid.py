"""Hybrid systems: flows with state resets, and flows that switch between vector fields."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from lyapjax.dynamics.hybrid import ResetFlow, SwitchedFlow

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State


def leaky_integrate_and_fire(current: FloatScalar = 2.0) -> ResetFlow:
    """Lapicque's neuron, which fires regularly at a current above 1.

    v' = current − v, and v ← 0 when v reaches 1
    """
    return ResetFlow(
        _compute_integrate_and_fire_rate,
        {"current": current},
        x0=[0.0],
        guard=_compute_threshold_guard,
        reset=_reset_voltage,
    )


def _compute_integrate_and_fire_rate(t: FloatScalar, v: State, p: Params) -> State:
    return p["current"] - v


def _compute_threshold_guard(t: FloatScalar, v: State, p: Params) -> Float[Array, ""]:
    return v[0] - 1


def _reset_voltage(t: FloatScalar, v: State, is_triggered: Bool[Array, ""], p: Params) -> State:
    return jnp.zeros_like(v)


def izhikevich(
    a: FloatScalar = 0.2,
    b: FloatScalar = 2.0,
    c: FloatScalar = -56.0,
    d: FloatScalar = -16.0,
    current: FloatScalar = -99.0,
) -> ResetFlow:
    """Izhikevich's neuron, with the parameters at which it spikes chaotically.

    v' = 0.04v² + 5v + 140 − u + current, u' = a(bv − u), and (v, u) ← (c, u + d) when v reaches 30
    """
    params = {"a": a, "b": b, "c": c, "d": d, "current": current}
    return ResetFlow(
        _compute_izhikevich_rate,
        params,
        x0=[-60.0, -110.0],
        guard=_compute_spike_guard,
        reset=_reset_izhikevich,
    )


def _compute_izhikevich_rate(t: FloatScalar, state: State, p: Params) -> State:
    v, u = state
    return jnp.array([0.04 * v**2 + 5 * v + 140 - u + p["current"], p["a"] * (p["b"] * v - u)])


def _compute_spike_guard(t: FloatScalar, state: State, p: Params) -> Float[Array, ""]:
    return state[0] - 30


def _reset_izhikevich(
    t: FloatScalar, state: State, is_triggered: Bool[Array, ""], p: Params
) -> State:
    return jnp.array([p["c"], state[1] + p["d"]])


def impact_oscillator(omega: FloatScalar = 2.8, restitution: FloatScalar = 0.8) -> ResetFlow:
    """A forced mass on a spring that bounces off a wall.

    x'' + x = cos ωt, and x' ← −restitution x' when x rises to 0, with the state (x, x')
    """
    params = {"omega": omega, "restitution": restitution}
    return ResetFlow(
        _compute_impact_oscillator_rate,
        params,
        x0=[-0.1, 0.0],
        guard=_get_position,
        reset=_reflect_velocity,
    )


def _compute_impact_oscillator_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, v = state
    return jnp.array([v, jnp.cos(p["omega"] * t) - x])


def _get_position(t: FloatScalar, state: State, p: Params) -> Float[Array, ""]:
    return state[0]


def _reflect_velocity(
    t: FloatScalar, state: State, is_triggered: Bool[Array, ""], p: Params
) -> State:
    x, v = state
    return jnp.array([x, -p["restitution"] * v])


def switched_scroll(a: FloatScalar = 0.8) -> SwitchedFlow:
    """Elwakil and Kennedy's double scroll, from a linear circuit and a comparator.

    x''' = −a(x'' + x' + x − sign x), with the state (x, x', x'')
    """
    return SwitchedFlow(
        _compute_switched_scroll_rate, {"a": a}, x0=[0.1, 0.0, 0.0], guard=_get_position
    )


def _compute_switched_scroll_rate(
    t: FloatScalar, state: State, is_above: Bool[Array, ""], p: Params
) -> State:
    x, v, acceleration = state
    jerk = -p["a"] * (acceleration + v + x - jnp.where(is_above, 1, -1))
    return jnp.array([v, acceleration, jerk])
