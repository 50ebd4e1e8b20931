"""Stopping by `tolerance` and by the default budget."""

import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.engine.execution.eager import EagerRunner
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import LORENZ, make_flow


def test_tolerance_reduces_automatic_step_size():
    result = lj.spectrum(make_flow(lambda x: -5 * x, 1.0), tolerance=1e-9)
    assert_exponents_agree(result, [-5], max_error=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "settings"),
    [
        (LORENZ, {"tolerance": 1e-4, "duration": 3000}),
        (LORENZ.replace(dt=0.02), {"tolerance": 1e-3}),
        (lj.systems.henon(), {"tolerance": 1e-12}),
    ],
    ids=["short budget", "biased step", "over budget"],
)
def test_unreached_tolerance_warns_and_sets_status(system, settings):
    with pytest.warns(UserWarning, match="tolerance not reached"):
        result = lj.spectrum(system, **settings)
    assert result.status == "tolerance not reached"
    assert result.error.max() > settings["tolerance"]
    assert result.duration * result.members <= settings.get("duration", np.inf) * 1.001


@pytest.mark.slow
def test_expensive_system_spends_default_budget_mostly_after_transient(monkeypatch):
    def compute_two_scale_rate(state):
        slow, fast = state[:8], state[8:]
        slow_rate = jnp.roll(slow, 1) * (jnp.roll(slow, -1) - jnp.roll(slow, 2)) - slow + 10
        fast_rate = 100 * jnp.roll(fast, -1) * (jnp.roll(fast, 1) - jnp.roll(fast, -2)) - 10 * fast
        coupling = -fast.reshape(8, 32).sum(axis=1), jnp.repeat(slow, 32)
        return jnp.concatenate([slow_rate, fast_rate]) + jnp.concatenate(coupling)

    modeled_seconds, advance = {"transient": 0, "spectrum": 0}, EagerRunner.advance

    def record_cost(runner, stepper, *arguments, label):
        orbit, windows = advance(runner, stepper, *arguments, label=label)
        modeled_seconds[label] += 1e-9 * stepper.hints.cost * windows.step_count.sum()
        return orbit, windows

    monkeypatch.setattr(EagerRunner, "advance", record_cost)
    x0 = np.random.default_rng(0).normal(0, np.repeat([3, 0.1], [8, 256]))
    result = lj.spectrum(make_flow(compute_two_scale_rate, x0))
    assert 2 * modeled_seconds["transient"] < modeled_seconds["spectrum"] < 1.5
    assert result.transient > 10
    assert result.exponents.sum() == pytest.approx(-2568, rel=1e-3)
