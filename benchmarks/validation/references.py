"""Compute the catalog's reference exponents without lyapjax, and store them in the package.

    python -m benchmarks.validation.references [NAME ...]

The equations are independent copies, so an error in either copy appears as a disagreement.
"""

import json
import math
import sys
import time
from pathlib import Path

import heyoka as hy
import numpy as np
from scipy.integrate import quad

from benchmarks.validation import reference_methods as methods

OUTPUT_PATH = Path(__file__).resolve().parents[2] / "lyapjax/systems/computed.json"
PI = math.pi


def set_zero_exponents(zero_count, estimate):
    """Zero the `zero_count` exponents that vanish by symmetry, after checking their estimates."""
    exponents, error, origin = estimate
    nearest = np.argsort(np.abs(exponents))[:zero_count]
    assert np.all(np.abs(exponents[nearest]) < 4 * error[nearest] + 1e-4), estimate
    exponents[nearest] = error[nearest] = 0
    return exponents, error, origin


def define_flow(field, x0, duration, interval, zero_count=1):
    return lambda: set_zero_exponents(
        zero_count, methods.estimate_with_taylor(field, x0, duration, interval)
    )


def define_hamiltonian(energy, x0, duration, interval):
    def field(t, *x):
        gradient, half = [hy.diff(energy(*x), variable) for variable in x], len(x) // 2
        return gradient[half:] + [-derivative for derivative in gradient[:half]]

    return define_flow(field, x0, duration, interval, zero_count=2)


def evaluate_double_gyre(t, x, y):
    a = 0.25 * hy.sin(PI / 5 * t)
    stream = 0.1 * hy.sin(PI * (a * x * x + (1 - 2 * a) * x)) * hy.sin(PI * y)
    return [-hy.diff(stream, y), hy.diff(stream, x)]


def compute_pendulum_energy(a, b, p, q):
    kinetic = (p * p + 2 * q * q - 2 * p * q * hy.cos(a - b)) / (2 + 2 * hy.sin(a - b) ** 2)
    return kinetic - 2 * hy.cos(a) - hy.cos(b)


def compute_chain_energy(*x):
    """Return the Fermi-Pasta-Ulam energy. The run uses the catalog's energy but another `x0`."""
    extensions = [right - left for left, right in zip([0, *x[:4]], [*x[:4], 0], strict=True)]
    return sum(p * p / 2 for p in x[4:]) + sum(r**2 / 2 + r**4 / 4 for r in extensions)


def evaluate_chua(t, state):
    x, y, z = state
    diode = -5 / 7 * x - 3 / 14 * (abs(x + 1) - abs(x - 1))
    return [15.6 * (y - x - diode), x - y + z, -28 * y]


def evaluate_lorenz(t, x, y, z):
    return [10 * (y - x), 28 * x - y - x * z, x * y - 8 / 3 * z]


def evaluate_duffing(t, x, v):
    return [v, 0.3 * hy.cos(t) - 0.2 * v + x - x**3]


def evaluate_lorenz96(t, x):
    ring = np.concatenate([x[-2:], x, x[:1]])
    return (ring[3:] - ring[:-3]) * ring[1:-2] - x + 8


def estimate_kuramoto_sivashinsky(modes=14):
    """Integrate in Fourier space with Cox and Matthews's ETDRK4, exact in the linear part."""
    h, q = 0.125, 2 * PI / 22 * np.arange(1, modes + 1)[:, None, None]
    linear = h * (q**2 - q**4)
    z = linear + np.exp(1j * PI * (np.arange(32) + 0.5) / 16).reshape(-1, 1, 1, 1)
    e, full_propagator, half = np.exp(z), np.exp(linear), np.exp(linear / 2)
    weights = [
        (np.exp(z / 2) - 1) / z,
        (e * (4 - 3 * z + z**2) - 4 - z) / z**3,
        2 * (e * (z - 2) + 2 + z) / z**3,
        (e * (4 - z) - 4 - 3 * z - z**2) / z**3,
    ]
    midway, first, middle, last = (h * weight.mean(0).real for weight in weights)

    def evaluate_advection(v):
        u = np.fft.irfft(np.concatenate([0 * v[:1], v]), 48, axis=0, norm="forward")
        return -0.5j * q * np.fft.rfft(u * u, axis=0, norm="forward")[1 : modes + 1]

    def step(t, x, h, rng):
        v = x[:modes] + 1j * x[modes:]
        nv = evaluate_advection(v)
        na = evaluate_advection(a := half * v + midway * nv)
        nb = evaluate_advection(half * v + midway * na)
        nc = evaluate_advection(half * a + midway * (2 * nb - nv))
        v = full_propagator * v + first * nv + middle * (na + nb) + last * nc
        return np.concatenate([v.real, v.imag])

    x0 = np.random.default_rng(1).normal(0, 0.05, 2 * modes)
    lengths = {"orbit_count": 32, "interval_count": 600, "transient_count": 100}
    exponents, error, origin = methods.estimate_with_stepper(
        step, x0, k=6, h=h, step_count=40, origin="ETDRK4", **lengths
    )
    # Translations in time and in space give two zero exponents. A finite run mixes them with the
    # fourth, which is close to zero, but the sum of the three is accurate.
    exponents[1:4], error[1:4] = [0, 0, exponents[1:4].sum()], [0, 0, np.linalg.norm(error[1:4])]
    return exponents, error, origin


def apply_matrix(matrix, x):
    return np.tensordot(matrix, np.asarray(x), 1)


def estimate_tanh_network():
    draw = np.random.default_rng(0).uniform
    weights, bias, x0 = draw(-1, 1, (50, 50)), draw(-1, 1, (50, 1, 1)), draw(-1, 1, 50)
    return methods.estimate_map(
        lambda r, *x: np.tanh(apply_matrix(weights, x) + bias), x0, k=4, orbit_count=32
    )


def draw_reservoir(size):
    rng = np.random.default_rng(0)
    return rng.normal(size=(size, size)) / np.sqrt(size), rng.uniform(-1, 1, (size, 1, 1))


def estimate_echo_state_network():
    """Use inputs with the same distribution as the catalog's, but other values."""
    weights, input_weights = draw_reservoir(20)
    weights *= 0.9 / np.abs(np.linalg.eigvals(weights)).max()

    def apply_map(rng, *x):
        return np.tanh(
            apply_matrix(weights, x) + input_weights * rng.uniform(-1, 1, x[0].shape[-1])
        )

    return methods.estimate_map(apply_map, np.zeros(20), k=4, orbit_count=32)


def estimate_rate_network():
    """Use inputs with the same distribution as the catalog's, but other values."""
    (weights, input_weights), orbit_count = draw_reservoir(10), 128
    inputs = [np.zeros(orbit_count)]

    def advance(t, x, rng):
        before, after = inputs.pop(), rng.uniform(-1, 1, orbit_count)
        inputs.append(after)

        def field(s, x):
            return (
                1.5 * apply_matrix(weights, np.tanh(x))
                - x
                + 2 * input_weights * (before + s * (after - before))
            )

        for i in range(8):
            x = methods.take_rk4_step(field, i / 8, x, 1 / 8)
        return x

    lengths = {"orbit_count": orbit_count, "interval_count": 2000, "transient_count": 200}
    return methods.estimate_from_neighbors(
        advance, np.zeros(10), k=4, origin="RK4 at 0.125", **lengths
    )


def apply_standard_map(rng, angle, momentum):
    momentum = momentum + 6 * np.sin(angle)
    return [x - x[0] // (2 * PI) * 2 * PI for x in (angle + momentum, momentum)]


def apply_ikeda(rng, x, y):
    z = 1 + 0.9 * (x + 1j * y) * np.exp(0.4j - 6j / (1 + x * x + y * y))
    return [z.real, z.imag]


def apply_folded_towel(rng, x, y, z):
    return [
        3.8 * x * (1 - x) - 0.05 * (y + 0.35) * (1 - 2 * z),
        0.1 * ((y + 0.35) * (1 - 2 * z) - 1) * (1 - 1.9 * x),
        3.78 * z * (1 - z) + 0.2 * y,
    ]


def estimate_noisy_double_well():
    def integrate_density(f):
        return quad(lambda x: f(x) * np.exp((x**2 - x**4 / 2) / 0.7**2), -6, 6, epsrel=1e-12)[0]

    exponent = integrate_density(lambda x: 1 - 3 * x**2) / integrate_density(lambda x: 1)
    return [exponent], [1e-7], "SciPy, quadrature of 1 − 3x² over the exact stationary density"


def evaluate_noisy_hopf(t, state):
    x, y = state
    square = x * x + y * y
    growth, frequency = 1 - square, 1 - 8 * square
    return [growth * x - frequency * y, growth * y + frequency * x]


def evaluate_production(past):
    square = past * past
    return past / (1 + square * (square * square) ** 2)


def estimate_lorenz_section():
    """Multiply the flow's exponents in Sprott's table by the mean return time."""
    x = hy.make_vars("x", "y", "z")
    crossings = []
    event = hy.nt_event(
        x[2] - 27,
        lambda solver, t, sign: crossings.append(t),
        direction=hy.event_direction.negative,
    )
    equations = list(zip(x, evaluate_lorenz(0, *x), strict=True))
    hy.taylor_adaptive(equations, [1.0, 1.0, 20.0], tol=1e-12, nt_events=[event]).propagate_for(5e5)
    period, error, _ = methods.summarize_samples(np.diff(crossings[100::10_000]) / 10_000, "")
    flow = np.array([0.9056, -14.5723])
    origin = f"Sprott's values for the flow, times a mean return time of {period:.4f} by heyoka"
    return flow * period, np.hypot(2e-4 * period, flow * error), origin


def estimate_duffing_stroboscopic():
    exponents, error, origin = methods.estimate_with_taylor(
        evaluate_duffing, [0.1, 0.25], 2e6, 2 * PI
    )
    return 2 * PI * exponents, 2 * PI * error, origin


CASES = {
    "chen": define_flow(
        lambda t, x, y, z: [35 * (y - x), 28 * y - 7 * x - x * z, x * y - 3 * z],
        [-10, 0, 37],
        1e6,
        1,
    ),
    "chua": lambda: set_zero_exponents(
        1,
        methods.estimate_with_rk4(
            evaluate_chua,
            [0.7, 0, 0],
            orbit_count=1024,
            h=0.002,
            step_count=200,
            interval_count=1500,
            transient_count=150,
        ),
    ),
    "thomas": define_flow(
        lambda t, x, y, z: [hy.sin(y) - 0.18 * x, hy.sin(z) - 0.18 * y, hy.sin(x) - 0.18 * z],
        [0.1, 0, 0],
        2e7,
        20,
    ),
    "lorenz84": define_flow(
        lambda t, x, y, z: [
            2 - x / 4 - y * y - z * z,
            x * y - 4 * x * z - y + 1,
            4 * x * y + x * z - z,
        ],
        [1, 1, 1],
        1e6,
        10,
    ),
    "sprott_jerk": define_flow(
        lambda t, x, y, z: [y, z, y * y - x - 2.017 * z], [-0.9, 0, 0.5], 2e6, 5
    ),
    "hindmarsh_rose": define_flow(
        lambda t, x, y, z: [
            y - x**3 + 3 * x * x - z + 3.25,
            1 - 5 * x * x - y,
            0.006 * (4 * x + 6.4 - z),
        ],
        [-1, -5, 3],
        2e6,
        1,
    ),
    "hyperchaotic_rossler": define_flow(
        lambda t, x, y, z, w: [-y - z, x + y / 4 + w, 3 + x * z, w / 20 - z / 2],
        [-10, -6, 0, 10],
        3e5,
        0.2,
    ),
    "hyperchaotic_lorenz": define_flow(
        lambda t, x, y, z, w: [10 * (y - x) + w, *evaluate_lorenz(t, x, y, z)[1:], -y * z - w],
        [1, 1, 20, 0],
        2e5,
        1,
    ),
    "duffing": define_flow(evaluate_duffing, [0.1, 0.25], 2e6, 20, zero_count=0),
    "forced_pendulum": define_flow(
        lambda t, x, v: [v, 1.5 * hy.cos(2 * t / 3) - v / 2 - hy.sin(x)],
        [0.2, 0],
        2e6,
        20,
        zero_count=0,
    ),
    "van_der_pol": lambda: methods.estimate_limit_cycle(
        lambda x, v: [v, (1 - x * x) * v - x], [2, 0], 0, 60
    ),
    "stiff_van_der_pol": lambda: methods.estimate_limit_cycle(
        lambda x, v: [v, 100 * (1 - x * x) * v - x], [2, 0], 0, 600
    ),
    "brusselator": lambda: methods.estimate_limit_cycle(
        lambda x, y: [1 - 4 * x + x * x * y, 3 * x - x * x * y], [1, 1], 2, 60
    ),
    "fitzhugh_nagumo": lambda: methods.estimate_limit_cycle(
        lambda v, w: [v - v**3 / 3 - w + 0.5, 0.08 * (v + 0.7 - 0.8 * w)], [-1, 1], 0, 200
    ),
    "oregonator": lambda: methods.estimate_limit_cycle(
        lambda x, y, z: [
            77.27 * (x + y - x * y - 8.375e-6 * x * x),
            (z - y - x * y) / 77.27,
            0.161 * (x - z),
        ],
        [1, 2, 3],
        1000,
        1000,
    ),
    "standard_map": lambda: methods.estimate_map(apply_standard_map, [0.1, 0.2]),
    "lozi": lambda: methods.estimate_map(lambda r, x, y: [1 - 1.7 * abs(x) + y, x / 2], [0.1, 0.1]),
    "ikeda": lambda: methods.estimate_map(apply_ikeda, [0.1, 0.1]),
    "folded_towel": lambda: methods.estimate_map(apply_folded_towel, [0.085, -0.121, 0.075]),
    "lorenz96": lambda: methods.estimate_with_rk4(
        evaluate_lorenz96,
        np.random.default_rng(1).normal(2, 3, 40),
        k=4,
        orbit_count=32,
        h=0.02,
        step_count=50,
        interval_count=1000,
        transient_count=100,
    ),
    "kuramoto_sivashinsky": estimate_kuramoto_sivashinsky,
    "tanh_network": estimate_tanh_network,
    "henon_heiles": define_hamiltonian(
        lambda x, y, u, v: (u * u + v * v + x * x + y * y) / 2 + x * x * y - y**3 / 3,
        [0, -(12**-0.5), (1 / 4 - 2 / 3 * 12**-1.5) ** 0.5, 0],
        2e7,
        20,
    ),
    "double_pendulum": define_hamiltonian(compute_pendulum_energy, [2, 2, 0, 0], 5e5, 10),
    "fermi_pasta_ulam": define_hamiltonian(
        compute_chain_energy, [0, 0, 0, 0, 7, -5, 2, 2**0.5], 1e6, 10
    ),
    "double_gyre": define_flow(evaluate_double_gyre, [1, 0.5], 3e6, 20, zero_count=0),
    "abc_flow": define_flow(
        lambda t, x, y, z: [
            3**0.5 * hy.sin(z) + hy.cos(y),
            2**0.5 * hy.sin(x) + 3**0.5 * hy.cos(z),
            hy.sin(y) + 2**0.5 * hy.cos(x),
        ],
        [0, 0, 0],
        1e7,
        10,
    ),
    "mackey_glass": lambda: set_zero_exponents(
        1,
        methods.estimate_with_delays(
            lambda x, past: 0.2 * evaluate_production(past) - 0.1 * x,
            [17],
            1.2,
            h=0.25,
            step_count=200,
            interval_count=400,
            transient_count=60,
        ),
    ),
    "two_delay_mackey_glass": lambda: set_zero_exponents(
        1,
        methods.estimate_with_delays(
            lambda x, a, b: 0.1 * (evaluate_production(a) + evaluate_production(b) - x),
            [23.4, 31],
            1.2,
            h=0.2,
            step_count=250,
            interval_count=400,
            transient_count=60,
        ),
    ),
    "ikeda_delay": lambda: set_zero_exponents(
        1,
        methods.estimate_with_delays(
            lambda x, past: 6 * np.sin(past) - x,
            [2],
            1,
            h=0.0125,
            step_count=320,
            interval_count=1200,
            transient_count=50,
        ),
    ),
    "noisy_double_well": estimate_noisy_double_well,
    "noisy_hopf": lambda: methods.estimate_with_noise(
        evaluate_noisy_hopf,
        1,
        [1, 0],
        orbit_count=1024,
        h=0.0025,
        step_count=100,
        interval_count=3000,
        transient_count=60,
    ),
    "random_logistic": lambda: methods.estimate_map(
        lambda r, x: [r.uniform(3.5, 4, x.shape[1]) * x * (1 - x)], [0.3]
    ),
    "echo_state_network": estimate_echo_state_network,
    "rate_network": estimate_rate_network,
    "izhikevich": lambda: set_zero_exponents(
        1,
        methods.estimate_with_events(
            lambda t, x: [0.04 * x[0] ** 2 + 5 * x[0] + 41 - x[1], 0.2 * (2 * x[0] - x[1])],
            lambda x: x[0] - 30,
            lambda x: np.array([0 * x[0] - 56, x[1] - 16]),
            [-60, -110],
            orbit_count=1024,
            h=0.025,
            step_count=80,
            interval_count=600,
            transient_count=100,
        ),
    ),
    "impact_oscillator": lambda: methods.estimate_with_events(
        lambda t, x: [x[1], np.cos(2.8 * t) - x[0]],
        lambda x: x[0],
        lambda x: np.array([0 * x[0], -0.8 * x[1]]),
        [-0.1, 0],
        orbit_count=1024,
        h=0.02,
        step_count=100,
        interval_count=150,
        transient_count=100,
    ),
    "switched_scroll": lambda: set_zero_exponents(
        1,
        methods.estimate_with_events(
            lambda t, x: [x[1], x[2], -0.8 * (x[0] + x[1] + x[2] - x[3]), 0 * x[3]],
            lambda x: -x[0] * x[3],
            lambda x: np.array([*x[:3], -x[3]]),
            [0.1, 0, 0],
            mode=lambda x: np.sign(x[0]),
            orbit_count=1024,
            h=0.05,
            step_count=80,
            interval_count=100,
            transient_count=60,
        ),
    ),
    "duffing_stroboscopic": estimate_duffing_stroboscopic,
    "lorenz_section": estimate_lorenz_section,
}


def round_to_error(value, error):
    """Round `value` and `error` to the second significant digit of `error`."""
    digits = 1 - math.floor(math.log10(error)) if error else 0
    return round(float(value), digits), round(float(error), digits)


def main(names):
    stored = json.loads(OUTPUT_PATH.read_text(encoding="utf-8")) if OUTPUT_PATH.exists() else {}
    for name in names or CASES:
        start_time = time.perf_counter()
        exponents, error, origin = CASES[name]()
        exponents, error = zip(*map(round_to_error, exponents, error), strict=True)
        stored[name] = {"exponents": exponents, "uncertainty": error, "origin": origin}
        print(name, exponents, error, f"{time.perf_counter() - start_time:.0f} s", flush=True)
        lines = [
            f'"{key}": {json.dumps(stored[key], ensure_ascii=False)}'
            for key in CASES
            if key in stored
        ]
        OUTPUT_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
