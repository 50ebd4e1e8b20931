"""Delay differential equations."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from lyapjax.dynamics.delay import DelayFlow

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State


def mackey_glass(
    delay: FloatScalar = 17.0,
    beta: FloatScalar = 0.2,
    gamma: FloatScalar = 0.1,
    power: FloatScalar = 10.0,
) -> DelayFlow:
    """Mackey and Glass's model of blood cell production.

    x' = βy/(1 + y^power) − γx, with y = x(t − delay)
    """
    params = {"beta": beta, "gamma": gamma, "power": power}
    return DelayFlow(_compute_mackey_glass_rate, params, x0=[1.2], delay=delay)


def _compute_mackey_glass_rate(t: FloatScalar, x: State, delayed_state: State, p: Params) -> State:
    return _compute_production_rate(delayed_state, p) - p["gamma"] * x


def _compute_production_rate(delayed_state: State, p: Params) -> State:
    return p["beta"] * delayed_state / (1 + delayed_state ** p["power"])


def two_delay_mackey_glass(
    first: FloatScalar = 23.4,
    second: FloatScalar = 31.0,
    beta: FloatScalar = 0.1,
    gamma: FloatScalar = 0.1,
    power: FloatScalar = 10.0,
) -> DelayFlow:
    """Mackey and Glass's equation with two delayed feedback terms.

    x' = f(x(t − first)) + f(x(t − second)) − γx, with f(y) = βy/(1 + y^power)
    """
    params = {"first": first, "second": second, "beta": beta, "gamma": gamma, "power": power}
    return DelayFlow(_compute_two_delay_mackey_glass_rate, params, x0=[1.2], delay=_get_two_delays)


def _compute_two_delay_mackey_glass_rate(
    t: FloatScalar, x: State, delayed_state: Float[Array, "2 n"], p: Params
) -> State:
    return (
        _compute_production_rate(delayed_state[0], p)
        + _compute_production_rate(delayed_state[1], p)
        - p["gamma"] * x
    )


def _get_two_delays(p: Params) -> list[Float[Array, ""]]:
    return [p["first"], p["second"]]


def ikeda_delay(delay: FloatScalar = 2.0, mu: FloatScalar = 6.0) -> DelayFlow:
    """Ikeda's model of the optical phase in a ring cavity.

    x' = μ sin x(t − delay) − x
    """
    return DelayFlow(_compute_ikeda_delay_rate, {"mu": mu}, x0=[1.0], delay=delay)


def _compute_ikeda_delay_rate(t: FloatScalar, x: State, delayed_state: State, p: Params) -> State:
    return p["mu"] * jnp.sin(delayed_state) - x


def linear_delay(delay: FloatScalar = 1.0, gain: FloatScalar = 1.0) -> DelayFlow:
    """Delayed negative feedback, which is stable while gain × delay is below π/2.

    x' = −gain x(t − delay)
    """
    return DelayFlow(_compute_linear_delay_rate, {"gain": gain}, x0=[1.0], delay=delay)


def _compute_linear_delay_rate(t: FloatScalar, x: State, delayed_state: State, p: Params) -> State:
    return -p["gain"] * delayed_state
