"""Stochastic differential equations and random maps."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from lyapjax.dynamics.random_map import RandomMap
from lyapjax.dynamics.stochastic import StochasticFlow

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray

    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State


def geometric_brownian(mu: FloatScalar = 0.25, sigma: FloatScalar = 1.0) -> StochasticFlow:
    """Geometric Brownian motion, whose mean grows while almost every path decays.

    dx = μx dt + σx dW, in Itô's sense
    """
    params = {"mu": mu, "sigma": sigma}
    return StochasticFlow(
        _compute_linear_drift,
        params,
        x0=[1.0],
        diffusion=_compute_multiplicative_diffusion,
        calculus="ito",
    )


def _compute_linear_drift(t: FloatScalar, x: State, p: Params) -> State:
    return p["mu"] * x


def _compute_multiplicative_diffusion(t: FloatScalar, x: State, p: Params) -> State:
    return p["sigma"] * x


def noisy_double_well(a: FloatScalar = 1.0, sigma: FloatScalar = 0.7) -> StochasticFlow:
    """Kramers's overdamped particle, which hops between two wells.

    dx = (ax − x³) dt + σ dW
    """
    params = {"a": a, "sigma": sigma}
    return StochasticFlow(
        _compute_double_well_drift,
        params,
        x0=[1.0],
        diffusion=_get_additive_diffusion,
        calculus="ito",
    )


def _compute_double_well_drift(t: FloatScalar, x: State, p: Params) -> State:
    return p["a"] * x - x**3


def _get_additive_diffusion(t: FloatScalar, x: State, p: Params) -> Float[Array, ""]:
    return p["sigma"]


def noisy_hopf(
    a: FloatScalar = 1.0,
    omega: FloatScalar = 1.0,
    shear: FloatScalar = 8.0,
    sigma: FloatScalar = 1.0,
) -> StochasticFlow:
    """Hopf's limit cycle, which noise and shear together make chaotic.

    dz = (a + iω − (1 + i shear)|z|²)z dt + σ(dW₁ + i dW₂), with the state (Re z, Im z)
    """
    params = {"a": a, "omega": omega, "shear": shear, "sigma": sigma}
    return StochasticFlow(
        _compute_hopf_drift,
        params,
        x0=[1.0, 0.0],
        diffusion=_get_additive_diffusion,
        calculus="ito",
    )


def _compute_hopf_drift(t: FloatScalar, state: State, p: Params) -> State:
    x, y = state
    radius_squared = x**2 + y**2
    radial_rate, angular_rate = p["a"] - radius_squared, p["omega"] - p["shear"] * radius_squared
    return jnp.array([radial_rate * x - angular_rate * y, radial_rate * y + angular_rate * x])


def random_fibonacci(beta: FloatScalar = 1.0) -> RandomMap:
    """Fibonacci's recurrence with a random sign.

    (x, y) ← (y, y ± βx), each sign with probability 1/2

    The map is linear, so every orbit has the same exponents. The initial state is zero, so that
    the orbit does not overflow.
    """
    return RandomMap(_iterate_random_fibonacci, {"beta": beta}, x0=[0.0, 0.0])


def _iterate_random_fibonacci(t: FloatScalar, state: State, key: PRNGKeyArray, p: Params) -> State:
    x, y = state
    return jnp.array([y, y + jax.random.rademacher(key, (), state.dtype) * p["beta"] * x])


def random_logistic(low: FloatScalar = 3.5, high: FloatScalar = 4.0) -> RandomMap:
    """The logistic map in a random environment.

    x ← rx(1 − x), with a new r each time, uniform between low and high
    """
    return RandomMap(_iterate_random_logistic, {"low": low, "high": high}, x0=[0.3])


def _iterate_random_logistic(t: FloatScalar, x: State, key: PRNGKeyArray, p: Params) -> State:
    return jax.random.uniform(key, (), x.dtype, p["low"], p["high"]) * x * (1 - x)
