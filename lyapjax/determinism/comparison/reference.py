"""The reference rollout, computed by NumPy or by the caller's function, or read from an array."""

from __future__ import annotations

import dataclasses
import decimal
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from lyapjax.core.formatting import format_value
from lyapjax.core.status import ComputationError
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import as_array, check_finite_array
from lyapjax.determinism.comparison.repeats import REFERENCE_RERUN
from lyapjax.determinism.divergence import Difference, find_first_difference
from lyapjax.determinism.model import FLOAT64, PRECISIONS, Model
from lyapjax.determinism.rollout import make_python_rollout
from lyapjax.dynamics.map import Map
from lyapjax.equations.state_structure import StateStructure
from lyapjax.results.trajectory import Trajectory

_DIGIT_SAMPLE_SIZE = 2000
"""The number of stored values whose decimal digits are counted."""
_MAX_TEXT_DIGITS = 14
"""Values with more significant digits are assumed not to have been rounded as text."""


@dataclasses.dataclass(frozen=True)
class Reference:
    name: str
    states: Float[np.ndarray, "steps+1 n"]
    """In float64, whatever the precision in which they were computed."""
    is_same_function: bool = False
    """Whether NumPy computed `states` from the function that is being compared."""
    repeats: dict[str, Difference | None] = dataclasses.field(default_factory=dict)
    decimal_error: float | Float[np.ndarray, "steps+1 n"] = 0.0
    """The bound on the rounding error from conversion to decimal text."""

    def __post_init__(self) -> None:
        is_invalid = ~np.isfinite(self.states).all(axis=1)
        if is_invalid.any():
            raise ComputationError(
                f"The orbit of {self.name} is NaN or infinite from step {is_invalid.argmax()} on. "
                "Check the function, `params` and `x0`, or reduce `steps`."
            )

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The lowest precision that represents all states but the first, which may be finer."""
        with np.errstate(over="ignore"):
            errors = (np.abs(self.states.astype(p).astype(float) - self.states) for p in PRECISIONS)
            is_sufficient = [(error <= self.decimal_error)[1:].all() for error in errors]
        return PRECISIONS[is_sufficient.index(True)]

    @property
    def rounding_bound(self) -> Float[np.ndarray, "steps+1 n"]:
        """The bound on the absolute rounding error of each element of `states`."""
        return float(jnp.finfo(self.dtype).eps) * np.abs(self.states) + self.decimal_error

    def find_first_difference(
        self, states: Float[np.ndarray, "steps+1 n"], dtype: np.dtype
    ) -> Difference | None:
        """Return the first difference from `states`, of `dtype`, in digits that both represent."""
        masked = np.where(np.abs(states - self.states) <= self.decimal_error, self.states, states)
        lower_precision = min(dtype, self.dtype, key=PRECISIONS.index)
        return find_first_difference(masked, self.states, lower_precision)


def compute_reference(
    reference: Map | Callable[..., PyTree] | None, model: Model, steps: int
) -> Reference:
    """Roll out `reference` with NumPy. None stands for the map of `model`."""
    if reference is None:
        states = model.roll_out(model.numpy_rollout, steps)
        return Reference("NumPy in float64", states, is_same_function=True)
    if isinstance(reference, Map):
        rollout = dataclasses.replace(model, system=reference).numpy_rollout
        return Reference("the other map", rollout(int(reference.t0), model.initial_state, steps))
    rollout = make_python_rollout(_make_flat_step(reference, model), FLOAT64)
    with jax.enable_x64(True):
        states, repeated_states = model.roll_out(rollout, steps), model.roll_out(rollout, steps)
    difference = find_first_difference(states, repeated_states, FLOAT64)
    return Reference("the reference function", states, repeats={REFERENCE_RERUN: difference})


def get_stored_states(reference: object) -> PyTree:
    """Return a stored rollout as arrays with a leading time axis."""
    if isinstance(reference, Trajectory):
        if reference.axes:
            raise ValueError(
                f"The trajectory is a grid of shape {reference.shape}, but one orbit is needed. "
                "Select a cell by indexing it."
            )
        return reference.states
    if isinstance(reference, str) or hasattr(reference, "__fspath__"):
        raise TypeError(
            f"Expected states, not a path ({format_value(reference)}). Read the file with "
            "np.load or np.loadtxt first."
        )
    return reference


def flatten_stored_states(
    states: PyTree, structure: StateStructure | None
) -> tuple[Float[np.ndarray, "steps+1 n"], StateStructure]:
    """Return `states` as a matrix, and their structure, by default that of the first state."""
    tree: Any  # JAX's stubs do not describe PyTreeDef.
    if structure is None:
        tree = jax.tree.structure(states if isinstance(states, dict | tuple) else 0)
    else:
        tree = structure.tree
    try:
        leaves = [as_array(leaf) for leaf in tree.flatten_up_to(states)]
        structure = structure or StateStructure.from_state(
            tree.unflatten(leaf[0] for leaf in leaves)
        )
        row_count = len(leaves[0])
        pairs = zip(leaves, structure.shapes, strict=True)
        reshaped = tree.unflatten(leaf.reshape(row_count, *shape) for leaf, shape in pairs)
        vectors = structure.flatten(reshaped, FLOAT64, batch_shape=(row_count,))
    except (TypeError, ValueError, IndexError):
        expected = f"{structure.size} variables structured like `x0`" if structure else "an array"
        actual = f"shape {states.shape}" if hasattr(states, "shape") else type(states).__name__
        raise ValueError(
            "`reference` must be a function, or states with time along the first axis, each "
            f"{expected}, not {actual}."
        ) from None
    if row_count < 2:
        raise ValueError(
            f"`reference` has a length of {row_count}. Pass the initial state and at least one "
            "state after it."
        )
    return check_finite_array("The stored states", vectors), structure


def make_stored_reference(states: Float[np.ndarray, "steps+1 n"]) -> Reference:
    """Wrap `states`, and infer from their number of digits whether they were stored as text."""
    sample = np.random.default_rng(0).choice(states[1:].ravel(), _DIGIT_SAMPLE_SIZE)
    decimals = [decimal.Decimal(repr(x)).normalize().as_tuple() for x in set(sample.tolist())]
    digit_count = max(len(value.digits) for value in decimals)
    decimal_places = max(-int(value.exponent) for value in decimals)
    reference = Reference("the stored rollout", states)
    if digit_count > _MAX_TEXT_DIGITS or reference.dtype != FLOAT64:
        return reference
    resolution = np.maximum(10.0**-decimal_places, np.abs(states) * 10.0 ** (1 - digit_count))
    return dataclasses.replace(reference, decimal_error=resolution / 2)


def _make_flat_step(
    function: Callable[..., PyTree], model: Model
) -> Callable[[int, np.ndarray], AnyArray]:
    params = jax.tree.map(_convert_to_read_only_numpy, model.system.params)
    has_full_signature = _has_full_signature(function)

    def step(t: int, x: Float[np.ndarray, " n"]) -> Float[AnyArray, " n"]:
        state = model.structure.unflatten(x.copy())  # `function` may modify its argument.
        result = function(t, state, params) if has_full_signature else function(state)
        return model.structure.flatten(result, FLOAT64)

    return step


def _convert_to_read_only_numpy(leaf: object) -> object:
    if not (isinstance(leaf, np.ndarray | jax.Array) and isinstance(leaf.dtype, np.dtype)):
        return leaf
    array = np.asarray(leaf, float if jnp.issubdtype(leaf.dtype, jnp.floating) else None).view()
    array.flags.writeable = False
    return array


def _has_full_signature(function: Callable[..., PyTree]) -> bool:
    """Return whether `function` is called as f(t, x, params) rather than as f(x)."""
    if isinstance(function, np.ufunc):
        return False
    try:
        signature = inspect.signature(function)
    except ValueError:  # A function of an extension module may have no signature.
        raise TypeError("`reference` has no inspectable signature. Wrap it in a lambda.") from None
    parameters = signature.parameters.values()
    required_count = sum(
        p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters
    )
    if not parameters or required_count > 3 or (required_count == 2 == len(parameters)):
        raise TypeError(f"`reference` must take (t, x, params) or (x), not {signature}.")
    return required_count > 1
