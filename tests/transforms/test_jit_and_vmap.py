"""The analysis functions under the caller's `jit` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import LORENZ, LORENZ_EXPONENTS, LORENZ_UNCERTAINTY, make_flow

ANALYSES = {
    "spectrum": lambda s: lj.spectrum(s, duration=5, transient=1).exponents,
    "local": lambda s: lj.local_exponents(s, duration=2, interval=0.2, transient=1).exponents,
    "trajectory": lambda s: lj.trajectory(s, duration=2, interval=0.2).states,
    "fundamental": lambda s: lj.fundamental_matrix(s, duration=2),
}


@pytest.mark.parametrize("analysis_name", ANALYSES)
@pytest.mark.parametrize(
    "system",
    [LORENZ.replace(rtol=1e-10), lj.systems.lorenz96(5).replace(dt=0.01)],
    ids=["adaptive", "fixed"],
)
@pytest.mark.slow
def test_jit_of_vmap_matches_eager_calls(x64, analysis_name, system):
    initial_states = system.x0 + np.arange(3.0)[:, None]
    batched = jax.jit(jax.vmap(lambda s, x0: ANALYSES[analysis_name](s.replace(x0=x0)), (None, 0)))
    expected = [ANALYSES[analysis_name](system.replace(x0=x0)) for x0 in initial_states]
    np.testing.assert_allclose(batched(system, initial_states), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_batch_large_enough_for_xla_library_calls_matches_eager_call(x64):
    def compute_exponents(x0):
        return lj.local_exponents(
            lj.systems.duffing(), x0, duration=0.2, interval=0.1, transient=0
        ).exponents

    initial_states = np.random.default_rng(0).normal(size=(100_000, 2))
    np.testing.assert_allclose(
        jax.jit(jax.vmap(compute_exponents))(initial_states)[-1],
        compute_exponents(initial_states[-1]),
        atol=1e-6,
    )


@pytest.mark.slow
def test_default_spectrum_under_jit_uses_precision_of_caller():
    result = jax.jit(lambda: lj.spectrum(LORENZ))()
    assert result.exponents.dtype == np.float32
    assert_exponents_agree(result, LORENZ_EXPONENTS, LORENZ_UNCERTAINTY, max_error=0.02)
    assert (result.verdict, result.status) == ("chaotic", "ok")
    assert "Kaplan-Yorke dimension  2.06" in str(result)


@pytest.mark.slow
def test_failed_member_does_not_affect_other_members(x64):
    result = jax.vmap(lambda a: lj.spectrum(lj.systems.henon(a=a), tolerance=2e-3))(
        jnp.array([1.4, 3, 0.2, np.nan])
    )
    assert result.status.tolist() == ["ok", "diverged", "ok", "diverged"]
    assert result.verdict.tolist() == ["chaotic", "undecided", "fixed point", "undecided"]
    assert result.ok.tolist() == [True, False, True, False]
    assert np.isnan(result.exponents[1]).all()
    assert np.isnan(result.kaplan_yorke[1])
    assert result.exponents[0, 0] == pytest.approx(0.41922, abs=8e-3)
    assert "diverged  2" in str(result)


@pytest.mark.slow
def test_dt_duration_and_seed_may_be_traced(x64):
    def run_spectrum(dt, duration, seed):
        result = lj.spectrum(LORENZ.replace(dt=dt), duration=duration, transient=20, seed=seed)
        return result, result.kaplan_yorke, result.ok

    step_sizes, durations = jnp.array([0.01, 0.1, 0.01, -0.01]), jnp.array([300, 300, -1, 300])
    result, dimension, ok = jax.vmap(run_spectrum)(step_sizes, durations, jnp.arange(4))
    assert result.status.tolist() == ["ok", "dt too coarse", "invalid input", "invalid input"]
    assert ok.tolist() == [True, False, False, False]
    assert dimension[0] == pytest.approx(2.062, abs=0.005)


@pytest.mark.slow
def test_closure_may_capture_traced_parameter():
    compute_exponents = jax.vmap(
        lambda a: lj.spectrum(make_flow(lambda x: a * x, 1.0), duration=5).exponents[0]
    )
    np.testing.assert_allclose(compute_exponents(jnp.array([-1.0, -3.0])), [-1, -3], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])
def test_jacobian_of_trajectory_equals_fundamental_matrix(x64, jacobian):
    cycle = lj.systems.van_der_pol()
    actual = jacobian(lambda x: lj.trajectory(cycle, x, duration=1, interval=1).states[-1])(
        cycle.x0
    )
    np.testing.assert_allclose(actual, lj.fundamental_matrix(cycle, duration=1), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("dt", [0.01, None])
def test_nested_vmap_matches_eager_calls(x64, dt):
    def run_local_exponents(rho, x0):
        system = LORENZ.replace(rho=rho, dt=dt, rtol=1e-9)
        return lj.local_exponents(system, x0, duration=1, interval=0.25, transient=0.1)

    # The 68 members fill two groups of lanes with padding, and some members fail.
    values, initial_states = np.array([28, np.nan, 10, 99]), LORENZ.x0 + np.arange(17.0)[:, None]
    result = jax.jit(jax.vmap(jax.vmap(run_local_exponents, (None, 0)), (0, None)))(
        values, initial_states
    )
    assert result.ok.tolist() == [17 * [ok] for ok in (True, False, True, True)]
    for i, j in (0, 0), (2, 5), (3, 16):
        expected = run_local_exponents(values[i], initial_states[j])
        np.testing.assert_allclose(result.exponents[i, j], expected.exponents, atol=1e-5)
        np.testing.assert_allclose(result.states[i, j], expected.states, atol=1e-5)


def compute_local_exponents(system, x0):
    return lj.local_exponents(system, x0, duration=4, interval=2, transient=0, k=1).exponents


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "analysis"),
    [
        ("standard_map", lambda s, x0: lj.gali(s, x0, duration=8).values),
        ("duffing", lambda s, x0: lj.ftle(s, x0, duration=2).exponents),
        (
            "lorenz63",
            lambda s, x0: lj.section(s, x0, duration=2, surface=lambda t, x, p: x[2] - 27).states,
        ),
        ("henon_heiles", compute_local_exponents),
        ("izhikevich", compute_local_exponents),
        ("mackey_glass", compute_local_exponents),
        ("noisy_hopf", compute_local_exponents),
        ("random_logistic", compute_local_exponents),
    ],
)
def test_vmap_of_every_system_type_matches_eager_calls(x64, name, analysis):
    system = getattr(lj.systems, name)()
    # A traced call cannot calibrate dt.
    system = system.replace(dt=1.0) if name == "mackey_glass" else system
    initial_states = np.multiply.outer(np.linspace(0.9, 1, 40), system.x0)
    batched = jax.jit(jax.vmap(lambda x0: analysis(system, x0)))(initial_states)
    np.testing.assert_allclose(
        batched[-3], analysis(system, initial_states[-3]), rtol=2e-3, atol=1e-4
    )
