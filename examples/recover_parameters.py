"""Recover two parameters of the Lorenz system from its spectrum, with `response` and Optax.

python examples/recover_parameters.py
"""

import numpy as np
import optax

import lyapjax as lj

PARAMETER_NAMES = ["rho", "sigma"]
TARGET = np.array([0.9057, -14.5724])  # λ₁ and λ₃ at rho = 28 and sigma = 10.


def build_lorenz(log_params):
    params = dict(zip(PARAMETER_NAMES, np.exp(log_params).tolist(), strict=True))
    return lj.systems.lorenz63().replace(dt=0.01, **params)


def recover(guess=(40.0, 14.0), steps=12):
    """Minimize the squared relative errors of λ₁ and λ₃ by gradient descent in log parameters."""
    log_params, optimizer = np.log(guess), optax.sgd(1.2)
    optimizer_state = optimizer.init(log_params)
    for step in range(steps):
        response = lj.response(build_lorenz(log_params), PARAMETER_NAMES, duration=500, seed=step)
        residual = response.exponents[[0, 2]] / TARGET - 1
        gradient = (residual / TARGET) @ response.value[[0, 2]] * np.exp(log_params)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        log_params = optax.apply_updates(log_params, updates)
        print(f"step {step}: residual {np.linalg.norm(residual):.4f}, params", np.exp(log_params))
    return np.exp(log_params)


if __name__ == "__main__":
    recover()
