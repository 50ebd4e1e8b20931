"""Hamiltonian flows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.validation import check_integer, check_positive
from lyapjax.dynamics.hamiltonian import HamiltonianFlow

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params

_MAX_MASS_COUNT = 10**6


def henon_heiles(energy: FloatScalar = 1 / 6) -> HamiltonianFlow:
    """Hénon and Heiles's model of a star in a galactic potential.

    H = (u² + v² + x² + y²)/2 + x²y − y³/3, with the state (x, y, u, v)

    The energy determines the initial state, whose orbit is chaotic at 1/8 and at 1/6. Above 1/6
    the orbit escapes.
    """
    energy = check_positive("energy", energy, required=True)
    if not is_traced(energy) and energy > 1:
        raise ValueError(f"`energy` must be at most 1, not {energy:g}. Orbits escape above 1/6.")
    sqrt = get_namespace(energy).sqrt
    y = -sqrt(energy / 2)
    x0 = [0.0, y, sqrt(2 * energy - y**2 + 2 * y**3 / 3), 0.0]
    return HamiltonianFlow(_compute_henon_heiles_energy, {}, x0=x0)


def _compute_henon_heiles_energy(
    t: FloatScalar, q: Float[Array, " dof"], p: Float[Array, " dof"], params: Params
) -> Float[Array, ""]:
    (x, y), (u, v) = q, p
    return (u**2 + v**2 + x**2 + y**2) / 2 + x**2 * y - y**3 / 3


def double_pendulum(gravity: FloatScalar = 1.0) -> HamiltonianFlow:
    """Two unit masses on rods of unit length, one hung from the other.

    H = (u² + 2v² − 2uv cos(α − β))/(2 + 2 sin²(α − β)) − gravity (2 cos α + cos β), with the
    state (α, β, u, v)
    """
    return HamiltonianFlow(
        _compute_double_pendulum_energy, {"gravity": gravity}, x0=[2.0, 2.0, 0.0, 0.0]
    )


def _compute_double_pendulum_energy(
    t: FloatScalar, q: Float[Array, " dof"], p: Float[Array, " dof"], params: Params
) -> Float[Array, ""]:
    (upper, lower), (u, v) = q, p
    cos = jnp.cos(upper - lower)
    kinetic = (u**2 + 2 * v**2 - 2 * u * v * cos) / (4 - 2 * cos**2)
    return kinetic - params["gravity"] * (2 * jnp.cos(upper) + jnp.cos(lower))


def fermi_pasta_ulam(
    size: int = 4, beta: FloatScalar = 1.0, energy: FloatScalar = 10.0
) -> HamiltonianFlow:
    """Fermi, Pasta, Ulam and Tsingou's chain of masses and stiffening springs, with fixed ends.

    H = Σ pᵢ²/2 + Σ (rᵢ²/2 + βrᵢ⁴/4), with rᵢ = qᵢ₊₁ − qᵢ and the state (q, p)

    The energy is per mass. Initially all of it is kinetic, with random momenta.
    """
    size = check_integer("size", size, minimum=1, maximum=_MAX_MASS_COUNT)
    energy = check_positive("energy", energy, required=True)
    momenta = np.random.default_rng(0).normal(size=size)
    direction = np.concatenate([np.zeros(size), momenta / np.sqrt(np.mean(momenta**2))])
    return HamiltonianFlow(
        _compute_fermi_pasta_ulam_energy, {"beta": beta}, x0=(2 * energy) ** 0.5 * direction
    )


def _compute_fermi_pasta_ulam_energy(
    t: FloatScalar, q: Float[Array, " dof"], p: Float[Array, " dof"], params: Params
) -> Float[Array, ""]:
    extensions = jnp.diff(jnp.pad(q, 1))
    return jnp.sum(p**2) / 2 + jnp.sum(extensions**2 / 2 + params["beta"] * extensions**4 / 4)
