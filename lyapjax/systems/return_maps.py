"""Stroboscopic and Poincaré maps of the catalogue's flows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lyapjax.dynamics.poincare import poincare_map
from lyapjax.dynamics.stroboscopic import stroboscopic_map
from lyapjax.dynamics.system import System
from lyapjax.systems.flows import lorenz63
from lyapjax.systems.oscillators import duffing

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State


def duffing_stroboscopic(
    delta: FloatScalar = 0.2,
    alpha: FloatScalar = -1.0,
    beta: FloatScalar = 1.0,
    gamma: FloatScalar = 0.3,
    omega: FloatScalar = 1.0,
) -> System:
    """The stroboscopic map of Duffing's oscillator, sampled once per forcing period.

    (x, x') ← the state of `duffing` a time 2π/ω later
    """
    return stroboscopic_map(duffing(delta, alpha, beta, gamma, omega), _compute_forcing_period)


def _compute_forcing_period(p: Params) -> Float[Array, ""]:
    return 2 * math.pi / p["omega"]


def lorenz_section(
    sigma: FloatScalar = 10.0, rho: FloatScalar = 28.0, beta: FloatScalar = 8 / 3
) -> System:
    """The Poincaré map of Lorenz's model on the plane through its two nonzero equilibria.

    (x, y, z) ← the state of `lorenz63` when z next falls through ρ − 1
    """
    return poincare_map(lorenz63(sigma, rho, beta), _compute_height_above_equilibria, direction=-1)


def _compute_height_above_equilibria(t: FloatScalar, state: State, p: Params) -> Float[Array, ""]:
    return state[2] - (p["rho"] - 1)
