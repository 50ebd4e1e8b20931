"""The two Optax examples."""

import numpy as np
import pytest
import recover_parameters
import steer_network


@pytest.mark.slow
def test_recover_parameters_finds_lorenz_parameters():
    np.testing.assert_allclose(recover_parameters.recover(), [28, 10], rtol=0.005)


@pytest.mark.slow
def test_steered_network_has_target_exponents_in_numpy():
    target = 0.2, 0.18, 0.16
    layer = steer_network.train(target)["params"]
    matrix, bias = np.array(layer["kernel"], float).T, np.array(layer["bias"], float)
    assert matrix.size >= 10_000
    rng = np.random.default_rng(7)
    x, tangents, growth = rng.normal(size=len(bias)), rng.normal(size=(len(bias), 3)), []
    for _ in range(21_000):
        x = np.tanh(matrix @ x + bias)
        tangents, R = np.linalg.qr((1 - x**2)[:, None] * (matrix @ tangents))
        growth.append(np.log(np.abs(np.diag(R))))
    np.testing.assert_allclose(np.mean(growth[1000:], axis=0), target, atol=0.015)
