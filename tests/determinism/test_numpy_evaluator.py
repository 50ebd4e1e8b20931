"""Evaluation of traced maps with NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.determinism.model import FLOAT32, Model

NETWORK = lj.systems.tanh_network(size=50, seed=0)
W, X0 = NETWORK.params["weights"], NETWORK.x0


FUNCTIONS = {
    "arithmetic": lambda t, x, p: jnp.where(x > 0.2, x % 0.3, -(x**3)) / (2 + jnp.sign(x)) + t // 2,
    "functions": lambda t, x, p: jax.nn.softmax(jnp.arctan2(x, 2.0)) + jax.nn.relu(x) ** 1.5,
    "products": lambda t, x, p: jnp.einsum("ab,bc,ac->a", p, p.T, p * x).ravel() / 9,
    "batched": lambda t, x, p: jnp.einsum("ab,ab->a", p, jnp.outer(x, jnp.roll(x, 1))),
    "JAX fallback": lambda t, x, p: jnp.fft.fft(jnp.cumsum(x)).real.at[t].set(jnp.sort(x)[0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_evaluator_matches_jax(name, x64):
    params, start = W[:6, :6], X0[:6]
    model = Model.from_system(lj.Map(FUNCTIONS[name], params), start, FLOAT32)
    expected = FUNCTIONS[name](jnp.asarray(3), jnp.asarray(start), jnp.asarray(params))
    np.testing.assert_allclose(model.numpy_rollout(3, start, 1)[1], expected, rtol=1e-12)
