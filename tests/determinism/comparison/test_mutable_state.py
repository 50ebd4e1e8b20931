"""`compare` on functions that modify their `params`."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lyapjax as lj
from lyapjax.determinism.comparison.mutable_state import compare_with_carried_state
from lyapjax.determinism.comparison.repeats import CARRIED_STATE
from lyapjax.determinism.model import FLOAT32, Model

X0 = np.ones(4, "float32")


def apply_module(t, x, module):
    return jnp.tanh(module(x) + 0.5)


@pytest.mark.slow
def test_dropout_is_nondeterministic_only_in_training_mode():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    report = lj.determinism.compare(lj.Map(apply_module, dropout, X0), steps=20, processes=0)
    assert (report.verdict, report.repeatable) == ("nondeterministic", False)
    assert "dropout" in report.explanation
    assert dropout.rngs.count[...] == 0
    dropout.eval()
    model = Model.from_system(lj.Map(apply_module, dropout, X0), None, FLOAT32)
    assert compare_with_carried_state(model, 20) == {}


@pytest.mark.parametrize(("threshold", "expected_step"), [(5, 6), (100, None)])
def test_carried_state_is_reported_only_if_rollout_changes(threshold, expected_step):
    def step(t, x, params):
        params["count"] += 1
        return jnp.where(params["count"] > threshold, -x, x)

    system = lj.Map(step, {"count": np.zeros(())}, X0)
    difference = compare_with_carried_state(Model.from_system(system, None, FLOAT32), 10)[
        CARRIED_STATE
    ]
    assert (difference and difference.step) == expected_step
    assert system.params["count"] == 0
