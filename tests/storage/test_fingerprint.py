"""The fingerprint that ties a checkpoint to its problem."""

import functools
import json

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.engine.drivers.fingerprint import compute_fingerprint
from lyapjax.storage.fingerprint import describe_differences
from tests.support.paths import STORED_DIRECTORY
from tests.support.problems import prepare_test_problem
from tests.support.system_types import SYSTEMS

STORED_FINGERPRINTS = json.loads((STORED_DIRECTORY / "fingerprints.json").read_text())


def compute_system_fingerprint(system):
    with prepare_test_problem(system) as problem:
        record = compute_fingerprint(system, problem, "spectrum", {"transient": 2.0})
    return json.loads(json.dumps(record))


def simulate_upgrade(record):
    return record | {"function": record["function"] | {"traced by": "lyapjax 9, JAX 9, cpu"}}


CHANGES = {
    "stochastic": {"diffusion": lambda t, x, p: 0.2 * x},
    "delay": {"history": lambda t, p: jnp.array([0.1, 0.2]) + t / 8},
    "reset": {"reset": lambda t, x, fired, p: x - 0.2},
    "switched": {"guard": lambda t, x, p: x[0] - 0.0501},
    "poincare": {"surface": lambda t, x, p: x[2] - 26},
}


@pytest.mark.slow
@pytest.mark.parametrize("system_name", SYSTEMS)
def test_fingerprint_matches_release_0_1_0(system_name):
    old, new = STORED_FINGERPRINTS[system_name], compute_system_fingerprint(SYSTEMS[system_name])
    assert not describe_differences(old, new)
    assert not describe_differences(simulate_upgrade(new), new)
    if system_name in CHANGES:
        changed = compute_system_fingerprint(SYSTEMS[system_name].replace(**CHANGES[system_name]))
        assert describe_differences(new, changed) == ["the function differs"]
        assert describe_differences(simulate_upgrade(new), changed) == ["the function differs"]
        if f"JAX {jax.__version__}, cpu" in old["function"]["traced by"]:
            assert describe_differences(old, changed) == ["the function differs"]


def test_fingerprint_covers_arrays_inside_a_jit():
    def make_system(last_rate):
        rates = np.array([3.2] * 5000 + [last_rate])
        return lj.Map(jax.jit(lambda t, x, p: jnp.asarray(rates)[t] * x * (1 - x)), x0=0.3)

    stored = compute_system_fingerprint(make_system(3.2))
    assert not describe_differences(stored, compute_system_fingerprint(make_system(3.2)))
    assert describe_differences(stored, compute_system_fingerprint(make_system(3.9))) == [
        "the function differs"
    ]


@pytest.mark.slow
def test_fingerprint_covers_custom_rules_solver_options_and_noise_settings():
    def make_system(threshold):
        halve = jax.custom_jvp(lambda x: x / 2)
        halve.defjvp(lambda x, v: (x[0] / 2, jnp.where(x[0] < threshold, 0.5, 0.0) * v[0]))
        return lj.Map(lambda t, x, p: halve(x), x0=0.3)

    assert not describe_differences(*map(compute_system_fingerprint, map(make_system, [100, 100])))
    assert describe_differences(*map(compute_system_fingerprint, map(make_system, [100, 200])))

    solvers = [diffrax.Kvaerno3(root_find_max_steps=count) for count in (10, 20)]
    systems = [SYSTEMS["stroboscopic"].replace(solver=solver) for solver in solvers]
    assert describe_differences(*map(compute_system_fingerprint, systems))

    stored = compute_system_fingerprint(SYSTEMS["stochastic"])
    with jax.threefry_partitionable(False):
        assert describe_differences(stored, compute_system_fingerprint(SYSTEMS["stochastic"]))


@pytest.mark.slow
@pytest.mark.parametrize("is_closure", [False, True])
def test_checkpoint_distinguishes_typed_prng_keys(is_closure, tmp_path):
    def advance_state(t, x, key):
        return 0.5 * jnp.tanh(x) + jax.random.normal(jax.random.fold_in(key, t), x.shape)

    def make_system(seed):
        key = jax.random.key(seed)
        if is_closure:
            return lj.Map(jax.jit(lambda t, x, p: advance_state(t, x, key)), x0=0.1)
        return lj.Map(advance_state, key, 0.1)

    run_spectrum = functools.partial(lj.spectrum, duration=100, checkpoint=tmp_path)
    assert run_spectrum(make_system(0)).exponents == run_spectrum(make_system(0)).exponents
    with pytest.raises(ValueError, match="different problem"):
        run_spectrum(make_system(1))
