"""Reference exponents for `error_bars`, from very long orbits and without lyapjax.

Each `advance_*` function advances the states and one tangent of all orbits in place, and returns
the elapsed time.
"""

import numba
import numpy as np

ORBIT_COUNT = 256
_jit = numba.njit(error_model="numpy", fastmath={"contract", "arcp"})


@_jit
def advance_logistic(state):
    """Iterate at r = 3.8284, where the map is intermittent."""
    x, u = state[0], state[1]
    for _ in range(100):
        for i in range(ORBIT_COUNT):
            x[i], u[i] = 3.8284 * x[i] * (1 - x[i]), 3.8284 * (1 - 2 * x[i]) * u[i]
    return 100.0


@_jit
def advance_henon(state):
    x, y, u, v = state[0], state[1], state[2], state[3]
    for _ in range(100):
        for i in range(ORBIT_COUNT):
            u[i], v[i] = v[i] - 2.8 * x[i] * u[i], 0.3 * u[i]
            x[i], y[i] = 1 - 1.4 * x[i] * x[i] + y[i], 0.3 * x[i]
    return 100.0


@numba.njit(inline="always")
def _evaluate_lorenz(s):
    x, y, z, u, v, w = s
    return (
        10 * (y - x),
        x * (28 - z) - y,
        x * y - 8 / 3 * z,
        10 * (v - u),
        u * (28 - z) - x * w - v,
        u * y + x * v - 8 / 3 * w,
    )


@numba.njit(inline="always")
def _add_scaled(s, h, k):
    return (
        s[0] + h * k[0],
        s[1] + h * k[1],
        s[2] + h * k[2],
        s[3] + h * k[3],
        s[4] + h * k[4],
        s[5] + h * k[5],
    )


@_jit
def advance_lorenz(state):
    h, (x, y, z, u, v, w) = 0.004, (state[0], state[1], state[2], state[3], state[4], state[5])
    for _ in range(250):
        for i in range(ORBIT_COUNT):
            s = x[i], y[i], z[i], u[i], v[i], w[i]
            a = _evaluate_lorenz(s)
            b = _evaluate_lorenz(_add_scaled(s, h / 2, a))
            c = _evaluate_lorenz(_add_scaled(s, h / 2, b))
            d = _evaluate_lorenz(_add_scaled(s, h, c))
            s = _add_scaled(
                _add_scaled(_add_scaled(_add_scaled(s, h / 6, a), h / 3, b), h / 3, c), h / 6, d
            )
            x[i], y[i], z[i], u[i], v[i], w[i] = s
    return 250 * h


def estimate_leading_exponent(advance, x0, interval_count):
    """Return λ₁ and its standard error over the orbits, after 200 intervals of transient."""
    n, rng = len(x0), np.random.default_rng(0)
    state = np.concatenate([x0, np.ones(n)])[:, None] + rng.uniform(0, 0.01, (2 * n, ORBIT_COUNT))
    growth = np.zeros(ORBIT_COUNT)
    for index in range(-200, interval_count):
        interval = advance(state)
        norm = np.linalg.norm(state[n:], axis=0)
        state[n:] /= norm
        growth += np.log(norm) * (index >= 0)
        if index % 100 == 0:  # Dither keeps rounding from closing the orbits into cycles.
            state[:n] += rng.normal(0, 1e-13, (n, ORBIT_COUNT))
    exponents = growth / (interval_count * interval)
    return exponents.mean(), exponents.std(ddof=1) / ORBIT_COUNT**0.5


if __name__ == "__main__":
    for name, arguments in {
        "henon": (advance_henon, [0, 0], 100_000),
        "logistic": (advance_logistic, [0.3], 2_400_000),
        "lorenz": (advance_lorenz, [1, 1, 20], 40_000),
    }.items():
        print(name, "{:.6f} ± {:.6f}".format(*estimate_leading_exponent(*arguments)), flush=True)
