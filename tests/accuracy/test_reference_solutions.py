"""The Lorenz variational equations, compared with integrations in SciPy and NumPy."""

import numpy as np
from scipy.integrate import solve_ivp

import lyapjax as lj
from tests.support.systems import LORENZ


def compute_lorenz_variational_rate(t, y):
    (a, b, c), matrix = y[:3], y[3:].reshape(3, 3)
    jacobian = np.array([[-10, 10, 0], [28 - c, -1, -a], [b, a, -8 / 3]])
    return np.r_[10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c, (jacobian @ matrix).ravel()]


def test_fundamental_matrix_and_trajectory_match_scipy():
    start, times = np.r_[LORENZ.x0, np.eye(3).ravel()], np.linspace(0, 2, 21)
    exact = solve_ivp(
        compute_lorenz_variational_rate, (0, 2), start, "DOP853", times, rtol=1e-13, atol=1e-13
    ).y
    matrix = lj.fundamental_matrix(LORENZ, duration=2)
    np.testing.assert_allclose(matrix, exact[3:, -1].reshape(3, 3), atol=1e-7)
    orbit = lj.trajectory(LORENZ, duration=2, interval=0.1)
    np.testing.assert_allclose(orbit.times, times, atol=1e-14)
    np.testing.assert_allclose(orbit.states, exact[:3].T, atol=1e-7)


def test_local_exponents_match_benettin_algorithm_in_numpy():
    # The initial tangents differ, and the transient aligns them. At rho=160 the orbit is a stable
    # cycle; chaotic orbits would diverge through rounding.
    def vector_field(y):
        rate = compute_lorenz_variational_rate(0, y)
        rate[1] += 132 * y[0]
        rate[6:9] += 132 * y[3:6]
        return rate

    y, rates, states, h = np.r_[LORENZ.x0, np.eye(3).ravel()], [], [], 0.005
    for _ in range(1100):
        for _ in range(8):
            k1 = vector_field(y)
            k2 = vector_field(y + h / 2 * k1)
            k3 = vector_field(y + h / 2 * k2)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + vector_field(y + h * k3))
        Q, R = np.linalg.qr(y[3:].reshape(3, 3))
        y[3:] = Q.ravel()
        rates.append(np.log(np.abs(np.diag(R))) / 0.04)
        states.append(y[:3].copy())
    system = lj.systems.lorenz63(rho=160).replace(dt=h)
    local_result = lj.local_exponents(system, duration=4, interval=0.04, transient=40)
    np.testing.assert_allclose(local_result.states, states[1000:], atol=1e-5)
    np.testing.assert_allclose(local_result.exponents, rates[1000:], atol=1e-5)
