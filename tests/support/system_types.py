"""One system of each type. `stored/fingerprints.json` holds their fingerprints from 0.1.0."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import lyapjax as lj

MATRIX = np.array([[-0.5, 1.0], [-1.0, -0.3]])
INPUTS = np.sin(np.arange(200.0))


def compute_field(t, x, gain):
    return gain * MATRIX @ jnp.tanh(x) + 0.1


def compute_guard(t, x, gain):
    return x[0] - 0.05


COMMON = {"params": 1.5, "x0": [0.1, 0.2]}
FLOW = lj.Flow(compute_field, **COMMON, solver=diffrax.Dopri5())
SYSTEMS = {
    "map": lj.Map(jax.jit(lambda t, x, p: jax.nn.relu(compute_field(t, x, p))), **COMMON),
    "flow": FLOW,
    "driven map": lj.DrivenMap(
        lambda t, x, u, p: compute_field(t, x + u, p), **COMMON, inputs=INPUTS
    ),
    "driven flow": lj.DrivenFlow(
        lambda t, x, u, p: compute_field(t, x + u, p), **COMMON, inputs=INPUTS, spacing=0.5
    ),
    "random map": lj.RandomMap(
        lambda t, x, key, p: compute_field(t, x, p) + jax.random.normal(key), **COMMON, seed=3
    ),
    "stochastic": lj.StochasticFlow(
        compute_field, **COMMON, diffusion=lambda t, x, p: 0.1 * x, calculus="ito", dt=0.05
    ),
    "delay": lj.DelayFlow(
        lambda t, x, past, p: compute_field(t, past, p) - x,
        **COMMON,
        delay=1.0,
        history=lambda t, p: jnp.array([0.1, 0.2]) + t / 9,
        dt=0.05,
    ),
    "reset": lj.ResetFlow(
        compute_field, **COMMON, guard=compute_guard, reset=lambda t, x, fired, p: x - 0.1
    ),
    "switched": lj.SwitchedFlow(
        lambda t, x, above, p: compute_field(t, x, p) * jnp.where(above, 1.0, 2.0),
        **COMMON,
        guard=compute_guard,
    ),
    "hamiltonian": lj.HamiltonianFlow(
        lambda t, q, p, gain: jnp.sum(p**2 / 2 - gain * jnp.cos(q)), **COMMON, dt=0.1
    ),
    "stroboscopic": lj.stroboscopic_map(FLOW, 0.5),
    "poincare": lj.poincare_map(lj.systems.lorenz63(), lambda t, x, p: x[2] - 27),
}
