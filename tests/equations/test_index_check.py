"""Detection of constant indices that are out of range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import trace_equations

SHIFTED_INDICES = np.array([1, 2, 3])
OUT_OF_RANGE = {
    "set": (lambda x: x.at[3].set(1.0), "writes index 3"),
    "add": (lambda x: x.at[-4].add(1.0), "writes index -4"),
    "multiply": (lambda x: x.at[SHIFTED_INDICES].multiply(2.0), "writes index 3"),
    "apply": (lambda x: x.at[5].apply(jnp.sin), "writes index 5"),
    "scalar read": (lambda x: x * x[-5], "reads index -5"),
    "array read": (lambda x: x[SHIFTED_INDICES], "reads index 3"),
    "computed": (lambda x: x[(jnp.arange(3) + 1) % 4], "reads index 3"),
    "take": (lambda x: jnp.take(x, SHIFTED_INDICES), "reads index 3"),
    "second axis": (lambda x: jnp.outer(x, x).at[0, 3].set(0.0)[0], "writes index 3"),
    "nested jit": (lambda x: jax.jit(lambda i: x.at[i + 1].set(0.0))(2), "writes index 3"),
    "vmap": (lambda x: jax.vmap(lambda i: x[i + 1])(jnp.arange(3)), "reads index 3"),
    "grad": (jax.grad(lambda x: jnp.sum(x[SHIFTED_INDICES] ** 2)), "reads index 3"),
    "loop": (lambda x: lax.fori_loop(0, 2, lambda _, y: y[SHIFTED_INDICES], x), "reads index 3"),
    "branch": (
        lambda x: lax.cond(x[0] > 0, lambda: x[SHIFTED_INDICES], lambda: x),
        "reads index 3",
    ),
    "window": (lambda x: lax.dynamic_update_slice(x, x[:2], (2,)), "writes index 3"),
}
IN_RANGE_OR_INTENTIONAL = {
    "drop": lambda x: x.at[3].set(1.0, mode="drop"),
    "drop in jit": jax.jit(lambda x: x.at[SHIFTED_INDICES].add(1.0, mode="drop")),
    "options": lambda x: x.at[3].set(1.0, **{"mode": "drop"}),
    "clip": lambda x: x.at[SHIFTED_INDICES].get(mode="clip"),
    "fill": lambda x: jnp.take(x, SHIFTED_INDICES, fill_value=0),
    "wrap": lambda x: jnp.take(x, SHIFTED_INDICES, mode="wrap"),
    "periodic": lambda x: x[(jnp.arange(3) + 1) % 3] + x[np.arange(3) - 3],
    "long slice": lambda x: x.at[1:9].set(0.0),
    "bincount": lambda x: jnp.bincount(SHIFTED_INDICES, x, length=3),
    "segment_sum": lambda x: jax.ops.segment_sum(x, SHIFTED_INDICES, 3),
    "repeat": lambda x: jnp.repeat(x, np.array([2, 1, 0])),
    "state-dependent": lambda x: x.at[jnp.argmax(x) + 1].set(0.0),
}


def trace_map(function, params=None):
    return trace_equations(
        function, params, StateStructure.from_state(np.ones(3)), np.dtype(np.float32), int
    )


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_constant_index_out_of_range_is_rejected(name):
    function, message = OUT_OF_RANGE[name]
    with pytest.raises(ValueError, match=f"{message} of an axis of size 3"):
        trace_map(lambda t, x, p: function(x))


@pytest.mark.parametrize("name", IN_RANGE_OR_INTENTIONAL)
def test_valid_or_intentional_index_is_accepted(name):
    trace_map(lambda t, x, p: IN_RANGE_OR_INTENTIONAL[name](x))


def test_indices_in_params_are_checked_in_every_call():
    def permute(t, x, indices):
        return x[indices]

    trace_map(permute, SHIFTED_INDICES - 1)
    with pytest.raises(ValueError, match="reads index 3"):
        trace_map(permute, SHIFTED_INDICES)
