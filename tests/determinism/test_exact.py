"""`exact_rollout` and its fixed-point arithmetic."""

import decimal
import hashlib
import os
import subprocess
import sys
from fractions import Fraction

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lyapjax as lj
from lyapjax.determinism import exact, exact_rollout, fixed_point
from lyapjax.determinism.layers import Layer
from tests.support.numpy_reference import get_layers, make_numpy_step

NETWORK = lj.systems.tanh_network(size=20, seed=3)
W, B = NETWORK.params["weights"], NETWORK.params["bias"]


def assert_same_bits(first, second):
    assert first.shape == second.shape
    assert np.asarray(first).tobytes() == np.asarray(second).tobytes()


def compute_max_step_error(network, states):
    return np.abs(np.array([*map(make_numpy_step(network), states[:-1])]) - states[1:]).max()


@pytest.mark.parametrize(
    ("size", "layers", "steps"), [(1, 1, 100), (50, 1, 10_000), (100, 3, 1000), (1000, 1, 200)]
)
def test_numpy_and_jax_are_bit_identical(size, layers, steps):
    network = lj.systems.tanh_network(size, layers=layers)
    states = exact_rollout(network, steps=steps)
    assert (states.shape, states.dtype) == ((steps + 1, size), np.float64)
    assert_same_bits(states, exact_rollout(network, steps=steps, backend="numpy"))
    assert np.abs(states[0] - network.x0).max() <= 2.0**-29
    assert compute_max_step_error(network, states) < 3e-7


@pytest.mark.parametrize("backend", ["jax", "numpy"])
def test_bits_match_stored_digest(backend):
    # A library's generator stream could change between versions.
    values = np.array([pow(7, i, 10_007) for i in range(1, 1681)]) / 10_007 * 2 - 1
    weights, bias, x0 = values[:1600].reshape(40, 40), values[1600:1640], values[1640:]
    network = NETWORK.replace(weights=weights, bias=bias, x0=x0)
    states = exact_rollout(network, steps=2000, backend=backend)
    assert len(np.unique(states, axis=0)) == len(states)
    assert hashlib.sha256(states.astype("<f8").tobytes()).hexdigest()[:16] == "e9845c2c5aa456a4"


def test_bits_are_independent_of_threads_and_instruction_set():
    program = """
import sys, lyapjax as lj
for backend in ("jax", "numpy"):
    states = lj.determinism.exact_rollout(lj.systems.tanh_network(700), steps=50, backend=backend)
    sys.stdout.buffer.write(states.tobytes())
"""
    flags = "--xla_cpu_multi_thread_eigen=false --xla_cpu_max_isa=AVX"  # No fused multiply-add.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "XLA_FLAGS": flags}
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert process.stdout == 2 * exact_rollout(lj.systems.tanh_network(700), steps=50).tobytes()


@given(st.integers(0, 10**6), st.floats(-8, 3), st.booleans())
def test_bits_are_invariant_under_unit_permutation(seed, power, is_aligned):
    generator = np.random.default_rng(seed)
    weights, x0 = 10**power * generator.uniform(-1, 1, (16, 16)), generator.uniform(-1, 1, 16)
    if is_aligned:  # This maximizes the partial sums.
        weights, x0 = np.abs(weights) * np.repeat([1, -1], 8), 1 - np.abs(x0) / 1000
    network = NETWORK.replace(weights=weights, bias=B[:16], x0=x0)
    order = generator.permutation(16)
    shuffled = network.replace(weights=weights[order][:, order], bias=B[order], x0=x0[order])
    states = exact_rollout(network, steps=30, backend="numpy")
    assert_same_bits(exact_rollout(shuffled, steps=30), states[:, order])
    assert compute_max_step_error(network, states) < 3e-7


@given(st.integers(0, 10**6), st.floats(-6, 1.5))
def test_slice_products_are_exact_in_float64(seed, power):
    generator = np.random.default_rng(seed)
    weights = 10**power * generator.uniform(0.9, 1, (2, 500))
    layer = fixed_point.quantize_layer(
        Layer(weights, np.zeros(2)), fixed_point.compute_row_bounds(weights)
    )
    high = 2**28 - 2**14 * generator.integers(0, 4, 500)
    for row in layer.weights:
        exact_sum = sum(Fraction(w) * int(x) for w, x in zip(row, high, strict=True))
        assert Fraction(row @ high) == Fraction(np.cumsum(row * high)[-1]) == exact_sum


def test_table_approximates_tanh():
    arguments = np.r_[np.linspace(-12, 12, 1997), 0, 2.0**-30, 11, -11, 16_000, -16_000]
    network = lj.Map(
        lambda t, x, p: jnp.tanh(p[0] @ x + p[1]),
        (np.zeros((2003, 2003)), arguments),
        0 * arguments,
    )
    powers = [(2 * decimal.Decimal(a)).exp() for a in arguments]
    expected = np.array([float((power - 1) / (power + 1)) for power in powers])
    actual = exact_rollout(network, steps=1, backend="numpy")[1]
    assert np.abs(actual - expected).max() < 1e-8
    assert actual[-6:].tolist() == [0, 0, 1, -1, 1, -1]


@pytest.mark.parametrize("backend", ["jax", "numpy"])
def test_batched_and_resumed_rollouts_are_bit_identical(backend):
    initial_states = np.random.default_rng(0).uniform(-1, 1, (2, 3, 20))
    batch = exact_rollout(NETWORK, initial_states, steps=700, backend=backend)
    assert batch.shape == (2, 3, 701, 20)
    assert_same_bits(batch[1, 2], exact_rollout(NETWORK, initial_states[1, 2], steps=700))
    assert_same_bits(batch[0, 1, 300:], exact_rollout(NETWORK, batch[0, 1, 300], steps=400))
    assert_same_bits(
        batch[:, :, :1], exact_rollout(NETWORK, initial_states, steps=0, backend=backend)
    )


def test_jit_and_vmap_are_bit_identical(x64):
    networks = [lj.systems.tanh_network(20, seed, layers=2) for seed in range(3)]
    networks[2] = networks[2].replace(x0=2 * networks[2].x0)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *networks)
    states = jax.jit(jax.vmap(lambda network: exact_rollout(network, steps=300)))(stacked)
    for network, actual in zip(networks[:2], states, strict=False):
        assert_same_bits(actual, exact_rollout(network, steps=300, backend="numpy"))
    assert np.isnan(states[2]).all()
    closed_over = jax.jit(lambda: exact_rollout(networks[0], steps=300))()
    assert_same_bits(closed_over, states[0])


def test_device_without_float64_falls_back_to_cpu(monkeypatch):
    expected = exact_rollout(NETWORK, steps=100)
    monkeypatch.setattr(exact, "has_float64_support", lambda: False)
    assert_same_bits(exact_rollout(NETWORK, steps=100), expected)


def test_equivalent_formulations_give_same_layers():
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.tanh(nn.Dense(20, use_bias=False)(nn.tanh(nn.Dense(7)(x))))

    variables = Stack().init(jax.random.key(0), NETWORK.x0)
    second, first = jax.tree.map(np.float64, variables["params"]).values()
    explicit_network = NETWORK.replace(
        weights=[first["kernel"].T, second["kernel"].T], bias=[first["bias"], np.zeros(20)]
    )
    equivalent_pairs = [
        (lj.Map(lambda t, x, p: Stack().apply(p, x), variables), explicit_network),
        (lj.Map(lambda t, x, p: Stack().apply(variables, x[None])[0]), explicit_network),
        (lj.Map(lambda t, x, p: jnp.tanh(B + x @ W.T)), NETWORK),
        (lj.Map(lambda t, x, g: jnp.tanh(g * W @ x + B), 1.5), NETWORK.replace(weights=1.5 * W)),
        (lj.Map(lambda t, x, g: jnp.tanh(g * (W @ x) + B), 3), NETWORK.replace(weights=3 * W)),
    ]
    for system, reference in equivalent_pairs:
        states = exact_rollout(system, NETWORK.x0, steps=50, backend="numpy")
        assert_same_bits(states, exact_rollout(reference, steps=50, backend="numpy"))
    assert [weights.shape for weights, _ in get_layers(explicit_network)] == [(7, 20), (20, 7)]


@pytest.mark.parametrize(
    "function",
    [
        lambda t, x, p: 0.5 * x + jnp.tanh(W @ x),
        lambda t, x, p: jnp.tanh(W @ x + t),
        lambda t, x, p: jnp.tanh(W @ x)[::-1],
        lambda t, x, p: jnp.tanh(W @ x) * 0.9,
        lambda t, x, p: W @ jnp.tanh(W @ x),
        lambda t, x, p: jnp.tanh((W @ x).astype(int)),
        lambda t, x, p: jnp.sin(W @ x),
        lambda t, x, p: x,
    ],
)
def test_other_map_structures_are_rejected(function):
    with pytest.raises(ValueError, match="needs a tanh network"):
        exact_rollout(lj.Map(function, x0=NETWORK.x0), steps=1)


FLOAT32_WEIGHTS = W.astype(np.float32)
INVALID_CALLS = {
    r"`x0` reaches 1.5.*Scale it": lambda: exact_rollout(NETWORK, np.full(20, 1.5), steps=1),
    r"sum of absolute weights reaches": lambda: exact_rollout(
        NETWORK.replace(weights=1e4 * W), steps=1
    ),
    r"weights reaches inf": lambda: exact_rollout(NETWORK.replace(weights=1e308 * W), steps=1),
    r"A bias reaches": lambda: exact_rollout(NETWORK.replace(bias=B + 2e4), steps=1),
    r"contains NaN": lambda: exact_rollout(NETWORK.replace(bias=B * np.nan), steps=1),
    r"weights with `dot_general`": lambda: exact_rollout(
        lj.Map(lambda t, x, p: jnp.tanh(p @ p @ x), W, NETWORK.x0), steps=1
    ),
    r"closes over a NumPy array": lambda: exact_rollout(
        lj.Map(lambda t, x, p: jnp.tanh(FLOAT32_WEIGHTS @ x), x0=NETWORK.x0), steps=1
    ),
    r"Did you mean numpy": lambda: exact_rollout(NETWORK, steps=1, backend="Numpy"),
    r"Pass fewer steps": lambda: exact_rollout(NETWORK, steps=10**10),
    r"Expected a Map": lambda: exact_rollout(lj.systems.lorenz63(), steps=1),
    r"must be a real array": lambda: exact_rollout(NETWORK, 0.5, steps=1),
    r"needs float64": lambda: jax.jit(lambda x: exact_rollout(NETWORK, x, steps=1))(B),
    r"NumPy cannot": lambda: jax.vmap(
        lambda x: exact_rollout(NETWORK, x, steps=1, backend="numpy")
    )(W),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_arguments_are_rejected(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()
