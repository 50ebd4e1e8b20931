"""Sweeps over settings of specific system types: `delay`, `seed`, `period`, `dt` and `t0`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import lambertw

import lyapjax as lj

DELAYS = np.array([0.2, 1.0, 1.37, 3.0])
DELAYED_DECAY = lj.DelayFlow(lambda t, x, past, p: -past, x0=1.0, delay=1.0)
RANDOM_SCALING = lj.RandomMap(lambda t, x, key, p: x * jax.random.uniform(key), x0=1.0)
STROBOSCOPIC_DECAY = lj.stroboscopic_map(lj.Flow(lambda t, x, p: -x, x0=1.0), 1.0)


def compute_separate_spectra(system, name, values, **settings):
    return [lj.spectrum(system.replace(**{name: x}), **settings).exponents for x in values]


@pytest.mark.slow
def test_delay_sweep_matches_characteristic_roots():
    result = lj.sweep(DELAYED_DECAY, {"delay": DELAYS}, duration=2000, transient=20, k=1)
    np.testing.assert_allclose(result.exponents[:, 0], lambertw(-DELAYS).real / DELAYS, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"history_steps": 32}, {"dt": 0.07}], ids=str)
def test_delay_sweep_matches_separate_runs(settings):
    def compute_logistic_rate(t, x, past, p):
        return x * (1 - past)

    system = lj.DelayFlow(compute_logistic_rate, x0=0.5, delay=1.0, **settings)
    delays, lengths = [1.75, 2.03], {"duration": 200, "transient": 300, "k": 2}
    result = lj.sweep(system, {"delay": delays}, **lengths)
    expected = compute_separate_spectra(system, "delay", delays, **lengths)
    np.testing.assert_allclose(result.exponents, expected, atol=1e-8)


@pytest.mark.slow
def test_parameter_dependent_delay_can_be_swept_under_jit(x64):
    system = DELAYED_DECAY.replace(params={"lag": 1.0}, delay=lambda p: p["lag"] / 2, dt=0.02)
    grid, lengths = {"lag": 2 * DELAYS}, {"duration": 2000, "transient": 20, "k": 1}
    exponents = jax.jit(lambda x0: lj.sweep(system, grid, x0, **lengths).exponents)(1.0)
    np.testing.assert_allclose(exponents[:, 0], lambertw(-DELAYS).real / DELAYS, atol=1e-3)


@pytest.mark.slow
def test_seed_sweep_combines_with_call_seed_as_in_separate_runs():
    seeds, settings = [0, 1, 2**32 - 1], {"duration": 100, "transient": 0, "seed": 3}
    result = lj.sweep(RANDOM_SCALING, {"seed": seeds}, **settings)
    np.testing.assert_allclose(
        result.exponents, compute_separate_spectra(RANDOM_SCALING, "seed", seeds, **settings)
    )
    assert len(np.unique(result.exponents)) == 3


@pytest.mark.slow
def test_period_sweep_scales_stroboscopic_exponent():
    result = lj.sweep(STROBOSCOPIC_DECAY, {"period": [0.5, 2.0]}, duration=20)
    np.testing.assert_allclose(result.exponents[:, 0], [-0.5, -2], rtol=1e-3)


@pytest.mark.slow
def test_dt_sweep_of_reset_flow_does_not_rescale_time():
    system = lj.ResetFlow(
        lambda t, x, p: jnp.array([1.0, -x[1]]),
        x0=[0.0, 1.0],
        guard=lambda t, x, p: x[0] - 1,
        reset=lambda t, x, fired, p: x * jnp.array([0, 0.5]),
    )
    result = lj.sweep(system, {"dt": [0.03, 0.07]}, duration=200, transient=20.5)
    np.testing.assert_allclose(result.exponents, 2 * [[0, -1 - np.log(2)]], atol=1e-3)


@pytest.mark.slow
def test_largest_t0_limits_duration_of_driven_sweep():
    system = lj.DrivenMap(lambda t, x, u, p: u * x, x0=1.0, inputs=np.repeat([2.0, 0.5], 100))
    result = lj.sweep(system, {"t0": [0, 100]})
    np.testing.assert_allclose(result.exponents[:, 0], np.log([2, 0.5]))
    with pytest.raises(ValueError, match="inputs last for 100"):
        lj.sweep(system, {"t0": [0, 100]}, duration=150)


@pytest.mark.parametrize(
    ("system", "grid", "message"),
    [
        (RANDOM_SCALING, {"seed": [1, 2.5]}, "integer"),
        (RANDOM_SCALING, {"seed": [1, -2]}, "at least 0"),
        (STROBOSCOPIC_DECAY, {"period": [1, 0]}, "positive"),
        (DELAYED_DECAY.replace(dt=0.1), {"delay": [1, -1]}, "negative"),
    ],
)
def test_invalid_setting_values_are_rejected(system, grid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lj.sweep(system, grid)
