"""Detection of functions with hidden random state."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lyapjax as lj


@pytest.mark.parametrize("shape", [(), (2,)])
def test_function_that_draws_from_numpy_is_rejected(shape):
    rng = np.random.default_rng(0)
    system = lj.Map(lambda t, x, p: rng.uniform(0.1, 3, shape) * jnp.sin(x), x0=[1.0, 2.0])
    with pytest.raises(ValueError, match="different constants"):
        lj.spectrum(system, duration=100)


def test_function_that_seeds_its_own_generator_is_accepted():
    def contract(t, x, params):
        return np.random.default_rng(0).uniform() * x

    expected = np.log(np.random.default_rng(0).uniform())
    np.testing.assert_allclose(
        lj.spectrum(lj.Map(contract, x0=1.0), duration=100).exponents, expected
    )


def test_dropout_is_rejected_only_in_training_mode():
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def contract(t, x, model):
        return model(x) / 4

    with pytest.raises(ValueError, match=r"modifies `params.rngs.count"):
        lj.spectrum(lj.Map(contract, model, x0=1.0), duration=100)
    model.eval()
    result = lj.spectrum(lj.Map(contract, model, x0=1.0), duration=100)
    np.testing.assert_allclose(result.exponents, -np.log(4))
