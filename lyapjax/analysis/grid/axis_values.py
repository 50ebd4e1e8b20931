"""Validation of the values along one axis of a grid."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree, Shaped

from lyapjax.analysis.grid.parameter_names import ParameterLocation
from lyapjax.core.formatting import format_value
from lyapjax.core.memory import require_memory
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import as_array
from lyapjax.dynamics.system import System
from lyapjax.equations.state_structure import as_state

_RANGE_COPY_COUNT = 6
"""The number of integers that converting one element of a `range` allocates."""

type AxisValues = Shaped[AnyArray, "length ..."]


def convert_axis_values(name: str, values: object) -> AxisValues:
    """Return a copy of `values` as a non-empty array of finite numbers."""
    if isinstance(values, range):
        count = (values.stop - values.start) // values.step
        require_memory(
            _RANGE_COPY_COUNT * count, np.dtype(int), f"The values of {name}", "Pass fewer"
        )
    array: AnyArray
    try:
        array = jnp.array(values) if is_traced(values) else as_array(values).copy()
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biufc" or not array.ndim:
        raise TypeError(
            f"The values of {name} must be a list or an array of numbers, not "
            f"{format_value(values)}. To set it to one value, use `system.replace`."
        )
    if not len(array):
        raise ValueError(f"{name} has no values in `grid`. Pass at least one.")
    if not is_traced(array) and not np.isfinite(np.asarray(array)).all():
        raise ValueError(f"The values of {name} hold NaN or infinity. Pass finite values.")
    return array


def convert_initial_states(system: System, values: PyTree) -> tuple[System, PyTree]:
    """Return `system` with an `x0`, and the states `values` as one pytree with a leading axis."""
    states = as_state(values)
    if type(states) in (list, tuple) and not _have_same_structure(states, system.x0):
        try:
            states = jax.tree.map(lambda *leaves: get_namespace(leaves).stack(leaves), *states)
        except ValueError:
            raise ValueError(
                'The states in `grid["x0"]` differ in structure. Pass states of one structure.'
            ) from None
    if len({leaf.shape[:1] for leaf in jax.tree.leaves(states)} - {()}) != 1:
        raise ValueError(
            f'`grid["x0"]` has shape {jax.tree.map(np.shape, states)}, but must hold many initial '
            "states. Pass them along a leading axis."
        )
    if system.x0 is None:
        system = system.replace(x0=jax.tree.map(lambda leaf: leaf[0], states))
    if not _have_same_structure(states, system.x0):
        raise ValueError(
            'The states in `grid["x0"]` differ in structure from the system\'s `x0`, which is '
            f"{jax.tree.structure(system.x0)}. Pass states of that structure."
        )
    return system, jax.tree.map(lambda new, old: _reshape("x0", new, old.shape), states, system.x0)


def check_axis_values(
    system: System, name: str, location: ParameterLocation, values: AxisValues
) -> AxisValues:
    """Return `values` in the shape and type that `location` of `system` takes."""
    field, leaf = location.field, location.leaf
    values = _reshape(name, values, np.shape(leaf)[len(location.entry) :])
    # An array of integers may hold indices, whereas a plain 28 stands for 28.0.
    is_integer_array = isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.kind in "biu"
    if values.dtype.kind != "c" and not (is_integer_array and values.dtype.kind in "biu"):
        values = values.astype(float)
    if values.dtype.kind == "c" and field != "params" and not np.iscomplexobj(leaf):
        raise TypeError(f"{name} is real, but its values are {values.dtype}. Pass real values.")
    if field in ("t0", "seed", "period") and not is_traced(values):
        # The system validates the values that are most likely to be invalid.
        least_integral = values[np.argmax(values % 1)]
        if field == "t0":
            system.length("t0", least_integral)
        else:
            for value in (least_integral, values.min(), values.max()):
                system.replace(**{field: value})
    return values


def _have_same_structure(*trees: PyTree) -> bool:
    return len(set(map(jax.tree.structure, trees))) == 1


def _reshape(name: str, values: AxisValues, shape: tuple[int, ...]) -> AxisValues:
    if values.shape[1:] != shape and not math.prod(shape) == math.prod(values.shape[1:]) == 1:
        hint = f", or vary one entry as {name}[{','.join('0' * len(shape))}]" if shape else ""
        raise ValueError(
            f"The values of {name} have shape {values.shape}, but each must have shape {shape}. "
            f"Pass them along a leading axis{hint}."
        )
    return values.reshape(len(values), *shape)
