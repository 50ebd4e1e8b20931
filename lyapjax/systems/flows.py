"""Low-dimensional autonomous flows with strange attractors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from lyapjax.dynamics.flow import Flow

if TYPE_CHECKING:
    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State


def lorenz63(sigma: FloatScalar = 10.0, rho: FloatScalar = 28.0, beta: FloatScalar = 8 / 3) -> Flow:
    """Lorenz's convection model.

    x' = σ(y − x), y' = x(ρ − z) − y, z' = xy − βz
    """
    return Flow(
        _compute_lorenz63_rate, {"sigma": sigma, "rho": rho, "beta": beta}, x0=[1.0, 1.0, 20.0]
    )


def _compute_lorenz63_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z = state
    return jnp.array([p["sigma"] * (y - x), x * (p["rho"] - z) - y, x * y - p["beta"] * z])


def rossler(a: FloatScalar = 0.2, b: FloatScalar = 0.2, c: FloatScalar = 5.7) -> Flow:
    """Rössler's spiral attractor.

    x' = −y − z, y' = x + ay, z' = b + z(x − c)
    """
    return Flow(_compute_rossler_rate, {"a": a, "b": b, "c": c}, x0=[1.0, 1.0, 0.1])


def _compute_rossler_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z = state
    return jnp.array([-y - z, x + p["a"] * y, p["b"] + z * (x - p["c"])])


def chen(a: FloatScalar = 35.0, b: FloatScalar = 3.0, c: FloatScalar = 28.0) -> Flow:
    """Chen and Ueta's variant of the Lorenz system.

    x' = a(y − x), y' = (c − a)x − xz + cy, z' = xy − bz
    """
    return Flow(_compute_chen_rate, {"a": a, "b": b, "c": c}, x0=[-10.0, 0.0, 37.0])


def _compute_chen_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z = state
    a, c = p["a"], p["c"]
    return jnp.array([a * (y - x), (c - a - z) * x + c * y, x * y - p["b"] * z])


def chua(
    alpha: FloatScalar = 15.6,
    beta: FloatScalar = 28.0,
    inner: FloatScalar = -8 / 7,
    outer: FloatScalar = -5 / 7,
) -> Flow:
    """Chua's circuit, which has a double-scroll attractor.

    x' = α(y − x − h(x)), y' = x − y + z, z' = −βy, where the diode characteristic h is continuous
    and odd, with the inner slope for x between −1 and 1 and the outer slope elsewhere
    """
    params = {"alpha": alpha, "beta": beta, "inner": inner, "outer": outer}
    return Flow(_compute_chua_rate, params, x0=[0.7, 0.0, 0.0])


def _compute_chua_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z = state
    diode = p["outer"] * x + (p["inner"] - p["outer"]) * jnp.clip(x, -1, 1)
    return jnp.array([p["alpha"] * (y - x - diode), x - y + z, -p["beta"] * y])


def thomas(b: FloatScalar = 0.18) -> Flow:
    """Thomas's cyclically symmetric attractor.

    x' = sin y − bx, y' = sin z − by, z' = sin x − bz
    """
    return Flow(_compute_thomas_rate, {"b": b}, x0=[0.1, 0.0, 0.0])


def _compute_thomas_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z = state
    return jnp.array([jnp.sin(y), jnp.sin(z), jnp.sin(x)]) - p["b"] * state


def lorenz84(
    a: FloatScalar = 0.25, b: FloatScalar = 4.0, f: FloatScalar = 8.0, g: FloatScalar = 1.0
) -> Flow:
    """Lorenz's model of the westerly wind and its eddies.

    x' = a(f − x) − y² − z², y' = xy − bxz − y + g, z' = bxy + xz − z
    """
    return Flow(_compute_lorenz84_rate, {"a": a, "b": b, "f": f, "g": g}, x0=[1.0, 1.0, 1.0])


def _compute_lorenz84_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z = state
    dx, rotation_rate = p["a"] * (p["f"] - x) - y**2 - z**2, p["b"] * x
    return jnp.array(
        [dx, (x - 1) * y - rotation_rate * z + p["g"], (x - 1) * z + rotation_rate * y]
    )


def sprott_jerk(a: FloatScalar = 2.017) -> Flow:
    """Sprott's simplest dissipative chaotic flow.

    x''' + ax'' − (x')² + x = 0, with the state (x, x', x'')
    """
    return Flow(_compute_sprott_jerk_rate, {"a": a}, x0=[-0.9, 0.0, 0.5])


def _compute_sprott_jerk_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, v, acceleration = state
    return jnp.array([v, acceleration, v**2 - x - p["a"] * acceleration])


def hindmarsh_rose(
    current: FloatScalar = 3.25,
    r: FloatScalar = 0.006,
    s: FloatScalar = 4.0,
    rest: FloatScalar = -1.6,
) -> Flow:
    """Hindmarsh and Rose's bursting neuron.

    x' = y − x³ + 3x² − z + current, y' = 1 − 5x² − y, z' = r(s(x − rest) − z)
    """
    params = {"current": current, "r": r, "s": s, "rest": rest}
    return Flow(_compute_hindmarsh_rose_rate, params, x0=[-1.0, -5.0, 3.0])


def _compute_hindmarsh_rose_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z = state
    adaptation = p["r"] * (p["s"] * (x - p["rest"]) - z)
    return jnp.array([y + x**2 * (3 - x) - z + p["current"], 1 - 5 * x**2 - y, adaptation])


def hyperchaotic_rossler(
    a: FloatScalar = 0.25, b: FloatScalar = 3.0, c: FloatScalar = 0.5, d: FloatScalar = 0.05
) -> Flow:
    """Rössler's flow with two positive exponents.

    x' = −y − z, y' = x + ay + w, z' = b + xz, w' = dw − cz
    """
    params = {"a": a, "b": b, "c": c, "d": d}
    return Flow(_compute_hyperchaotic_rossler_rate, params, x0=[-10.0, -6.0, 0.0, 10.0])


def _compute_hyperchaotic_rossler_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z, w = state
    return jnp.array([-y - z, x + p["a"] * y + w, p["b"] + x * z, p["d"] * w - p["c"] * z])


def hyperchaotic_lorenz(
    sigma: FloatScalar = 10.0,
    rho: FloatScalar = 28.0,
    beta: FloatScalar = 8 / 3,
    r: FloatScalar = -1.0,
) -> Flow:
    """Lorenz's model with a feedback that adds a second positive exponent.

    x' = σ(y − x) + w, y' = x(ρ − z) − y, z' = xy − βz, w' = rw − yz
    """
    params = {"sigma": sigma, "rho": rho, "beta": beta, "r": r}
    return Flow(_compute_hyperchaotic_lorenz_rate, params, x0=[1.0, 1.0, 20.0, 0.0])


def _compute_hyperchaotic_lorenz_rate(t: FloatScalar, state: State, p: Params) -> State:
    x, y, z, w = state
    dx, dy = p["sigma"] * (y - x) + w, x * (p["rho"] - z) - y
    return jnp.array([dx, dy, x * y - p["beta"] * z, p["r"] * w - y * z])
