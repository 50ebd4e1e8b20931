"""Forced, self-sustained and stiff oscillators."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from lyapjax.dynamics.flow import Flow

if TYPE_CHECKING:
    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State


def duffing(
    delta: FloatScalar = 0.2,
    alpha: FloatScalar = -1.0,
    beta: FloatScalar = 1.0,
    gamma: FloatScalar = 0.3,
    omega: FloatScalar = 1.0,
) -> Flow:
    """Duffing's forced double-well oscillator.

    x'' + δx' + αx + βx³ = γ cos ωt, with the state (x, x')
    """
    params = {"delta": delta, "alpha": alpha, "beta": beta, "gamma": gamma, "omega": omega}
    return Flow(_compute_duffing_rate, params, x0=[0.1, 0.25])


def _compute_duffing_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, v = state
    force = p["gamma"] * jnp.cos(p["omega"] * t) - p["alpha"] * x - p["beta"] * x**3
    return jnp.array([v, force - p["delta"] * v])


def van_der_pol(mu: FloatScalar = 1.0) -> Flow:
    """Van der Pol's self-sustained oscillator, stiff for large mu.

    x'' − μ(1 − x²)x' + x = 0, with the state (x, x')
    """
    return Flow(_compute_van_der_pol_rate, {"mu": mu}, x0=[2.0, 0.0])


def _compute_van_der_pol_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, v = state
    return jnp.array([v, p["mu"] * (1 - x**2) * v - x])


def stiff_van_der_pol(mu: FloatScalar = 100.0) -> Flow:
    """Van der Pol's oscillator in the stiff regime of relaxation oscillations.

    x'' − μ(1 − x²)x' + x = 0, with the state (x, x')
    """
    return van_der_pol(mu)


def forced_pendulum(
    damping: FloatScalar = 0.5, torque: FloatScalar = 1.5, omega: FloatScalar = 2 / 3
) -> Flow:
    """A damped pendulum under a periodic torque.

    θ'' + damping θ' + sin θ = torque cos ωt, with the state (θ, θ')
    """
    params = {"damping": damping, "torque": torque, "omega": omega}
    return Flow(_compute_forced_pendulum_rate, params, x0=[0.2, 0.0])


def _compute_forced_pendulum_rate(t: FloatScalar, state: State, p: Params) -> State:
    angle, v = state
    return jnp.array([v, p["torque"] * jnp.cos(p["omega"] * t) - jnp.sin(angle) - p["damping"] * v])


def brusselator(a: FloatScalar = 1.0, b: FloatScalar = 3.0) -> Flow:
    """Prigogine and Lefever's autocatalytic reaction.

    x' = a − (b + 1)x + x²y, y' = bx − x²y
    """
    return Flow(_compute_brusselator_rate, {"a": a, "b": b}, x0=[1.0, 1.0])


def _compute_brusselator_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y = state
    conversion = x * (x * y - p["b"])
    return jnp.array([p["a"] - x + conversion, -conversion])


def fitzhugh_nagumo(
    current: FloatScalar = 0.5,
    a: FloatScalar = 0.7,
    b: FloatScalar = 0.8,
    epsilon: FloatScalar = 0.08,
) -> Flow:
    """FitzHugh and Nagumo's spiking neuron, stiff for small epsilon.

    v' = v − v³/3 − w + current, w' = ε(v + a − bw)
    """
    params = {"current": current, "a": a, "b": b, "epsilon": epsilon}
    return Flow(_compute_fitzhugh_nagumo_rate, params, x0=[-1.0, 1.0])


def _compute_fitzhugh_nagumo_rate(t: FloatScalar, state: State, p: Params) -> State:
    v, w = state
    return jnp.array([v - v**3 / 3 - w + p["current"], p["epsilon"] * (v + p["a"] - p["b"] * w)])


def oregonator(
    s: FloatScalar = 77.27, q: FloatScalar = 8.375e-6, w: FloatScalar = 0.161, f: FloatScalar = 1.0
) -> Flow:
    """Field and Noyes's very stiff model of the Belousov-Zhabotinsky reaction.

    x' = s(x + y − xy − qx²), y' = (fz − y − xy)/s, z' = w(x − z)
    """
    return Flow(_compute_oregonator_rate, {"s": s, "q": q, "w": w, "f": f}, x0=[1.0, 2.0, 3.0])


def _compute_oregonator_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z = state
    dx, dy = p["s"] * (y + x * (1 - y - p["q"] * x)), (p["f"] * z - y * (1 + x)) / p["s"]
    return jnp.array([dx, dy, p["w"] * (x - z)])
