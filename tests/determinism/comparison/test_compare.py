"""`compare`: its verdicts, measurements and argument checks."""

import io
import json
import math
import os
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.determinism.model import PRECISIONS
from tests.support.numpy_reference import compute_numpy_rollout, iterate_map, make_numpy_step

NETWORK = lj.systems.tanh_network(size=50, seed=0)
W, B, X0 = NETWORK.params["weights"], NETWORK.params["bias"], NETWORK.x0
STEP = make_numpy_step(NETWORK)


def compare(system=NETWORK, *args, processes=0, **options):
    return lj.determinism.compare(system, *args, processes=processes, **options)


def test_chaotic_network_is_diagnosed_as_amplified_rounding():
    report = lj.determinism.compare(NETWORK, steps=100, dtype="float32")
    assert (report.verdict, report.repeatable, report.notes) == ("amplified rounding", True, [])
    assert list(report.repeats) == ["the same compiled code", "traced again", "fresh processes"]

    # Both rollouts are bit-identical to plain loops.
    def scan_rollout(p, x):
        return jax.lax.scan(lambda x, _: (NETWORK.function(0, x, p), x), x, length=101)[1]

    jax_states, numpy_states = (
        np.asarray(jax.jit(scan_rollout)(NETWORK.params, X0)),
        compute_numpy_rollout(NETWORK, 100),
    )
    assert np.array_equal(report.states, jax_states)
    assert np.array_equal(report.reference, numpy_states)
    error = np.linalg.norm(jax_states - numpy_states, axis=1) / np.linalg.norm(numpy_states, axis=1)
    np.testing.assert_allclose(report.error, error, rtol=1e-12)
    assert report.horizon == np.argmax(error > 0.1)
    assert report.first_difference.step == 1
    assert report.exponent == pytest.approx(0.354, abs=0.02)
    assert report.growth_rate == pytest.approx(report.finite_time_exponent, rel=0.25)
    assert report.predicted_horizon == pytest.approx(report.horizon, rel=0.35)
    assert report.environment["jax"] == jax.__version__
    assert json.loads(json.dumps(report.to_dict()))["horizon"] == report.horizon
    assert "Neither rollout is wrong" in " ".join(repr(report).split())
    assert "&gt; 100" in report._repr_html_()


def test_ablations_measure_each_cause_in_isolation():
    causes = compare().causes
    for dtype in PRECISIONS:
        eps = float(jnp.finfo(dtype).eps)
        assert eps / 10 < causes[f"precision {dtype}"].step_error < 5 * eps
    horizons = [causes[f"precision {dtype}"].horizon for dtype in PRECISIONS]
    assert horizons[0] < horizons[2] < horizons[3]
    ratio = causes["bfloat16 products"].step_error / causes["TF32 products"].step_error
    assert ratio == pytest.approx(2**3, rel=0.3)
    assert "tanh" in causes["maths library"].change
    assert causes["maths library"].step_error > 0
    for name in ("summation order", "maths library", "jit", "batching", "product precision"):
        assert causes[name].step_error < (1e-6 if jax.default_backend() == "cpu" else 1e-2)


def test_inapplicable_ablations_are_omitted():
    report = compare(lj.systems.logistic(), dtype="float64", reference=lambda x: 4 * x - 4 * x * x)
    assert report.verdict == "amplified rounding"
    assert report.predicted_horizon == pytest.approx(51, abs=2)  # The error doubles per step.
    assert [name for name in report.causes if "precision" not in name] == ["jit", "batching"]
    batching = report.causes["batching"]
    assert (batching.step_error, batching.horizon) == (0, math.inf)


@pytest.mark.parametrize("bias", [B, 0 * B], ids=["fixed point", "underflow"])
def test_rounding_is_harmless_in_contracting_map(bias):
    report = compare(NETWORK.replace(weights=W / 10, bias=bias), steps=300)
    assert (report.verdict, report.repeatable) == ("harmless rounding", True)
    assert report.horizon == report.predicted_horizon == math.inf
    assert report.exponent < 0
    assert report.error.max() < 1e-6


def test_error_growth_is_diagnosed_before_horizon():
    report = compare(steps=5)
    assert (report.verdict, report.horizon) == ("amplified rounding", math.inf)
    assert compare(lj.Map(lambda t, x, p: 1.2 * x, x0=1.0)).verdict == "harmless rounding"


def test_step_error_detects_rounding_between_probes():
    identity_map = lj.Map(lambda t, x, p: x, x0=1 / 3)
    report = compare(identity_map, reference=lambda t, x, p: x + 1e-16 * (t == 1), dtype="float64")
    assert report.verdict == "harmless rounding"
    assert report.step_error == report.error[2] > 0


def test_random_summation_order_is_nondeterministic():
    generator = np.random.default_rng(0)

    def sum_in_random_order(x):
        order = generator.permutation(50)
        return np.tanh(W.astype(x.dtype)[:, order] @ np.asarray(x)[order]).astype(x.dtype)

    report = compare(lj.Map(lambda t, x, p: jax.pure_callback(sum_in_random_order, x, x), x0=X0))
    assert (report.verdict, report.repeatable) == ("nondeterministic", False)
    assert report.repeats["the same compiled code"].step == 1
    assert "λ₁ is unknown" in repr(report)


def test_randomness_in_trace_or_reference_is_nondeterministic():
    generator = np.random.default_rng(0)
    noisy_map = lj.Map(lambda t, x, p: 3.9 * x * (1 - x) + 1e-5 * generator.random(), x0=0.3)
    report = compare(noisy_map)
    assert [name for name, difference in report.repeats.items() if difference] == ["traced again"]
    report = compare(reference=lambda x: STEP(x) + 1e-13 * generator.random())
    assert report.verdict == "nondeterministic"
    assert "the reference, run again" in report.explanation


def test_process_dependent_function_is_nondeterministic():
    parent_pid = os.getpid()

    def function(t, x, p):
        print("tracing")
        return (3.9 if os.getpid() == parent_pid else 3.9001) * x * (1 - x)

    report = compare(lj.Map(function, x0=0.3), processes=1)
    assert report.verdict == "nondeterministic"
    assert [name for name, difference in report.repeats.items() if difference] == [
        "fresh processes"
    ]


def test_subprocess_failure_is_reported_in_notes():
    lock, parent_pid = threading.Lock(), os.getpid()
    functions = {
        "lock": lambda t, x, p: lock and 3.9 * x * (1 - x),
        "ZeroDivisionError": lambda t, x, p: 3.9 / (os.getpid() == parent_pid) * x * (1 - x),
    }
    for reason, function in functions.items():
        report = compare(lj.Map(function, x0=0.3), processes=1)
        assert "fresh processes" not in report.repeats
        assert reason in report.notes[0]


def perturb_weights(size):
    return NETWORK.replace(weights=W * (1 + size * np.random.default_rng(1).normal(size=W.shape)))


@pytest.mark.parametrize(
    ("reference", "dtype", "step"),
    [
        (perturb_weights(1e-5), "float32", 1),
        (make_numpy_step(perturb_weights(1e-11)), "float64", 1),
        (make_numpy_step(perturb_weights(1e-4)), "bfloat16", 1),
        (compute_numpy_rollout(perturb_weights(1e-4), 100, np.float32), "float32", 1),
        (lambda t, x, p: np.tanh(p["weights"].T @ x + p["bias"]), "float32", 1),
        (lambda t, x, p: STEP(x) * (1 - 1e-3 * (t == 77)), "float32", 78),
    ],
    ids=["a map", "in float64", "under coarse rounding", "stored", "transposed", "at one step"],
)
def test_different_models_are_detected_at_first_mismatch(reference, dtype, step):
    report = compare(reference=reference, dtype=dtype)
    assert (report.verdict, report.repeatable) == ("different models", True)
    assert report.mismatch.step == step
    assert f"first occurs at step {step}." in report.explanation


def test_mismatch_is_relative_to_scale_of_each_variable():
    def make_step(rate):
        return lambda x: np.array([3.9 * x[0] * (1 - x[0] / 1e8), rate * x[1] * (1 - x[1])])

    system = lj.Map(lambda t, x, p: 3.9 * x * (1 - x / p), np.array([1e8, 1]), x0=[3e7, 0.4])
    assert compare(system, reference=make_step(3.9)).verdict == "amplified rounding"
    assert compare(system, reference=make_step(3.901)).verdict == "different models"


def test_overflow_suggests_wider_dtype():
    report = compare(lj.Map(lambda t, x, p: x * p / p, 1e5, x0=0.9), dtype="float16")
    assert (report.verdict, report.horizon) == ("different models", 1)
    assert "wider dtype" in report.explanation


def round_trip_text(states, number_format):
    file = io.StringIO()
    np.savetxt(file, states, number_format)
    return np.loadtxt(file.getvalue().splitlines())


def roll_out_with_rounded_operands(round_operand):
    weights, bias = round_operand(W.astype("f4")), B.astype("f4")
    return iterate_map(lambda x: np.tanh(weights @ round_operand(x) + bias), X0.astype("f4"), 100)


FLOAT32_STATES = compute_numpy_rollout(NETWORK, 100, np.float32)
NAIVE_SUM_STATES = iterate_map(
    lambda x: np.tanh(np.cumsum((W * x).astype("f4"), 1)[:, -1] + B.astype("f4")), X0, 99
)
STORED_ROLLOUTS = {
    "float32 held in float64": (FLOAT32_STATES, ""),
    "a naive sum": (NAIVE_SUM_STATES, ""),
    "a batch of one": (FLOAT32_STATES[:, None].tolist(), ""),
    "a single step": (FLOAT32_STATES[:2], ""),
    "without initial state": (FLOAT32_STATES[1:], "does not begin"),
    "six places": (round_trip_text(FLOAT32_STATES, "%.6f"), "as text"),
    "four digits": (round_trip_text(FLOAT32_STATES, "%.4g"), "as text"),
    "ten places": (round_trip_text(FLOAT32_STATES, "%.10f"), "as text"),
    "a TPU's products": (
        roll_out_with_rounded_operands(lambda x: x.astype(jnp.bfloat16).astype("f4")),
        "bfloat16",
    ),
    "a GPU's products": (
        roll_out_with_rounded_operands(lambda x: (x.view("u4") + 0x1000 & 0xFFFFE000).view("f4")),
        "TF32",
    ),
}


@pytest.mark.parametrize("name", STORED_ROLLOUTS)
def test_rounding_in_stored_rollout_is_not_a_mismatch(name):
    states, note = STORED_ROLLOUTS[name]
    report = compare(reference=states, dtype="float64")
    assert report.verdict == "amplified rounding"
    assert len(report.error) == len(states)
    assert note in " ".join(report.notes)


def test_stored_copy_is_identical_in_any_format():
    states = compare(dtype="float64").states
    for copy in (
        states,
        states.astype("f4"),
        round_trip_text(states, "%.6f"),
        round_trip_text(states, "%.11e"),
    ):
        report = compare(reference=copy, dtype="float64")
        assert (report.verdict, report.first_difference) == ("identical", None)
    assert (
        compare(NETWORK.replace(x0=None), reference=states, dtype="float64").verdict == "identical"
    )


@pytest.mark.slow
def test_flax_model_with_tuple_state_is_supported():
    class Recurrent(nn.Module):
        @nn.compact
        def __call__(self, carry):
            initializer = nn.initializers.normal(2.0)
            cell = nn.OptimizedLSTMCell(
                32, kernel_init=initializer, recurrent_kernel_init=initializer
            )
            return cell(carry, nn.LayerNorm()(nn.gelu(nn.Dense(8)(carry[1]))))[0]

    carry = tuple(np.random.default_rng(0).normal(size=(2, 32)))
    variables = Recurrent().init(jax.random.key(0), carry)
    system = lj.Map(lambda t, carry, p: Recurrent().apply(p, carry), variables, carry)
    report = compare(system, processes=1)
    assert (report.verdict, report.notes) == ("amplified rounding", [])
    assert report.step_error < 1e-6
    assert [part.shape for part in report.states] == [(101, 32)] * 2
    assert compare(system, reference=report.states).verdict == "identical"


def test_driven_map_exponent_uses_only_rollout_steps():
    rates = np.r_[np.full(200, 4.0), 2.5]
    report = compare(lj.Map(lambda t, x, r: r[t] * x * (1 - x), rates, x0=0.3), steps=200)
    assert report.exponent == pytest.approx(np.log(2), abs=0.03)


@pytest.mark.slow
def test_noise_from_prng_key_is_deterministic():
    def function(t, x, key):
        return jnp.tanh(W @ x + B) + 1e-3 * jax.random.normal(jax.random.fold_in(key, t), x.shape)

    report = compare(lj.Map(function, jax.random.key(1), X0), steps=20)
    assert report.verdict == "amplified rounding"
    assert report.step_error < 1e-6


INVALID_CALLS = {
    r"Expected a Map": lambda: compare(lj.systems.lorenz63()),
    r"Unknown dtype 'int32'": lambda: compare(dtype="int32"),
    r"`steps` must be at least 1": lambda: compare(steps=0),
    r"Pass fewer steps": lambda: compare(steps=10**10),
    r"`processes` must be at most": lambda: compare(processes=1000),
    r"time along the first axis.*\(50, 101\)": lambda: compare(reference=FLOAT32_STATES.T),
    r"not a path": lambda: compare(reference="rollout.npy"),
    r"NaN or infinity in 1 of": lambda: compare(reference=np.vstack([FLOAT32_STATES, np.nan * X0])),
    r"has 100 after its first row": lambda: compare(reference=FLOAT32_STATES, steps=101),
    r"does not begin at `x0`": lambda: compare(NETWORK, -X0, reference=FLOAT32_STATES),
    r"or \(x\), not": lambda: compare(reference=lambda x, p: x),
    r"returned an array of shape \(3,\)": lambda: compare(reference=lambda x: x[:3]),
    r"infinite from step 2": lambda: compare(reference=lambda x: 1e200 * x),
    r"outside jit": lambda: jax.jit(compare)(NETWORK),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_arguments_are_rejected(message):
    with pytest.raises((ValueError, TypeError, lj.ComputationError), match=message):
        INVALID_CALLS[message]()
