"""Calls inside the caller's `jax.shard_map`, at the default `check_vma=True`.

The number of CPU devices is fixed when JAX starts, so the cases run in a child process.
"""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.paths import STORED_DIRECTORY

SUPPORTED_CASES = ["closure", "analyses", "sweep", "predictors"]
RATES, SCALE, WEIGHTS = np.float32([0.5, 0.25]), np.float32(1.5), np.float32([1, 3])


def shard_first_argument(function, replicated_count=0):
    mesh = jax.make_mesh((2,), ("device",), axis_types=(jax.sharding.AxisType.Auto,))
    in_specs = (jax.P("device"), *[jax.P()] * replicated_count)
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=jax.P("device"))


def check_value_and_gradient(compute_exponent):
    """`compute_exponent(rates, scale)` must be ln(rate × scale) for the one rate of its device."""

    def compute_loss(rates, scale):
        return shard_first_argument(compute_exponent, 1)(rates, scale) @ WEIGHTS

    loss, gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(RATES, SCALE)
    np.testing.assert_allclose(loss, np.log(RATES * SCALE) @ WEIGHTS, rtol=1e-4)
    np.testing.assert_allclose(gradients[0], WEIGHTS / RATES, rtol=1e-4)
    np.testing.assert_allclose(gradients[1], WEIGHTS.sum() / SCALE, rtol=1e-4)


def check_sweep():
    def compute_exponent(rates, scale):
        system = lj.Map(lambda t, x, p: p["a"] * p["b"] * x, {"a": 1.0, "b": scale}, x0=0.0)
        return lj.sweep(system, {"a": rates}, duration=100, transient=0).exponents[:, 0]

    check_value_and_gradient(compute_exponent)


def check_closure():
    def compute_exponent(rates, scale):
        system = lj.Map(lambda t, x, p: rates[0] * scale * x, x0=0.0)
        return lj.spectrum(system, duration=100, transient=0).exponents

    check_value_and_gradient(compute_exponent)


def check_analyses():
    def run_analyses(rates):
        system = lj.Map(lambda t, x, p: p * x, rates[0], x0=jnp.ones(2))
        return jnp.stack(
            [
                lj.trajectory(system, duration=4).states[1, 0],
                lj.fundamental_matrix(system, duration=1)[0, 0],
                jnp.exp(lj.local_exponents(system, duration=4, transient=0).exponents[0, 0]),
            ]
        )[None]

    values = shard_first_argument(run_analyses)(RATES)  # Without `jit`.
    np.testing.assert_allclose(values, np.tile(RATES[:, None], 3), rtol=1e-5)


def check_predictors():
    for name in ("lstm", "tree", "boosting"):
        surrogate = lj.surrogates.load(STORED_DIRECTORY / f"{name}.npz")
        inputs = np.random.default_rng(0).normal(size=(4, *surrogate.input_shape)).astype("float32")
        predictions = jax.jit(shard_first_argument(surrogate.predict))(inputs)
        np.testing.assert_allclose(predictions, surrogate.predict(inputs), rtol=1e-4, atol=1e-5)

    def roll_out(initial_states):
        return lj.determinism.exact_rollout(lj.systems.tanh_network(5), initial_states, steps=10)

    initial_states = np.random.default_rng(0).uniform(-1, 1, (2, 5))
    with jax.enable_x64(True):
        sharded = jax.jit(shard_first_argument(lambda x: roll_out(x[0])[None]))(initial_states)
    np.testing.assert_array_equal(sharded, [roll_out(start) for start in initial_states])


@pytest.mark.slow
def test_values_and_gradients_are_correct_on_two_devices():
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "PYTHONPATH": str(Path(lj.__file__).parents[1]),
    }
    subprocess.run([sys.executable, __file__, *SUPPORTED_CASES], env=environment, check=True)


if __name__ == "__main__":
    for case_name in sys.argv[1:]:
        globals()[f"check_{case_name}"]()
