"""Reference systems, and constructors for autonomous test systems."""

import jax.numpy as jnp
import numpy as np

import lyapjax as lj

HENON = lj.systems.henon()
LORENZ = lj.systems.lorenz63()
FIXED_STEP_LORENZ = LORENZ.replace(dt=0.01)
LORENZ_EXPONENTS = np.array([0.9057, 0, -14.5724])
LORENZ_UNCERTAINTY = np.array([2e-4, 0, 2e-4])


def make_flow(vector_field, x0, **settings):
    """Return the flow dx/dt = vector_field(x)."""
    return lj.Flow(lambda t, x, p: vector_field(x), x0=x0, **settings)


def make_map(update, x0):
    """Return the map x -> update(x)."""
    return lj.Map(lambda t, x, p: update(x), x0=x0)


def make_linear_system(matrix, x0=None, system_class=lj.Flow, **settings):
    """Return the system with right-hand side `matrix @ x`. `x0` defaults to the origin."""
    matrix = np.asarray(matrix, float)
    x0 = np.zeros(len(matrix)) if x0 is None else x0
    return system_class(lambda t, x, p: p @ x, matrix, x0, **settings)


def make_henon_heiles(x0):
    def vector_field(state):
        x, y, u, v = state
        return jnp.array([u, v, -x - 2 * x * y, -y - x * x + y * y])

    return make_flow(vector_field, x0)


SKEW_TENT = make_map(lambda x: jnp.where(x < 0.3, x / 0.3, (1 - x) / 0.7), 0.41)
SKEW_TENT_EXPONENT = -0.3 * np.log(0.3) - 0.7 * np.log(0.7)
