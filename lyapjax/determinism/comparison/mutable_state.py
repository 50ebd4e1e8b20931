"""Detection of functions that modify their `params`, as a Flax NNX module with dropout does.

Tracing discards such a modification, so every step of a compiled rollout receives the initial
`params`. That rollout is then reproducible, although the caller's own Python loop is not.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from lyapjax.core.typing import AnyArray
from lyapjax.determinism.comparison.ablations import MAX_EAGER_STEPS
from lyapjax.determinism.comparison.repeats import CARRIED_STATE
from lyapjax.determinism.divergence import Difference, find_first_difference
from lyapjax.determinism.model import FLOAT64, Model
from lyapjax.determinism.rollout import make_python_rollout


def compare_with_carried_state(model: Model, steps: int) -> dict[str, Difference | None]:
    """Return the entry for `Report.repeats`, or none if the function leaves `params` unchanged."""
    if not _modifies_params(model):
        return {}
    # Both rollouts run the same eager operations, so only `params` can make them differ.
    steps = min(steps, MAX_EAGER_STEPS)
    frozen, carried = (_roll_out(model, steps, carries_state=value) for value in (False, True))
    return {CARRIED_STATE: find_first_difference(frozen, carried, model.dtype)}


def _modifies_params(model: Model) -> bool:
    is_modified = False

    def call_and_inspect(t: Array, x: PyTree, params: PyTree) -> PyTree:
        nonlocal is_modified
        old_leaves = jax.tree.leaves(params)
        result = model.system.function(t, x, params)
        is_modified = list(map(id, old_leaves)) != list(map(id, jax.tree.leaves(params)))
        return result

    system = dataclasses.replace(model.system, function=call_and_inspect)
    dataclasses.replace(model, system=system).trace_equations(model.dtype, use_caller_settings=True)
    return is_modified


def _roll_out(model: Model, steps: int, *, carries_state: bool) -> Float[np.ndarray, "steps+1 n"]:
    def copy_params() -> PyTree:
        return jax.tree.map(
            lambda leaf: jnp.array(leaf) if isinstance(leaf, np.ndarray) else leaf,
            model.system.params,
        )

    def step(t: int, x: Float[AnyArray, " n"]) -> Float[AnyArray, " n"]:
        params = carried_params if carries_state else copy_params()
        state = model.structure.unflatten(jnp.asarray(x))
        next_state = model.system.function(jnp.asarray(t), state, params)
        return model.structure.flatten(next_state, model.dtype)

    with jax.enable_x64(model.dtype == FLOAT64):
        carried_params = copy_params()
        return model.roll_out(make_python_rollout(step, model.dtype), steps)
