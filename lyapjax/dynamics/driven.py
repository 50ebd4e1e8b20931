"""Systems that are driven by a time series of inputs, such as reservoirs and recurrent networks."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.core.formatting import format_value
from lyapjax.core.immutable import copy_as_immutable
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.core.validation import (
    check_finite_numbers,
    check_positive,
)
from lyapjax.dynamics.flow import AbstractFlow
from lyapjax.dynamics.system import System, UserFunction
from lyapjax.equations.state_structure import StateStructure, is_array_literal
from lyapjax.equations.tracing import (
    trace_equations,
)
from lyapjax.steppers.base import AbstractStepper, Accuracy, Forcing, InputSamples
from lyapjax.steppers.map import make_map_stepper

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, PyTree

_USAGE = "f(t, x, u, params)"
_SPACING_RTOL = 1e-9
"""The relative amount by which `dt` may exceed `spacing`, to allow for rounding."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DrivenMap(System):
    """A map with an input sequence: the iteration x ← function(t, x, inputs[t], params).

    Its exponents are conditional on the input. If all are negative, the state becomes independent
    of its initial value, which for a reservoir is the echo state property.

    Args:
        function: A JAX function that returns the next state, or a Flax recurrent cell, whose carry
            is then the state.
        params: Any pytree, passed to `function` as its fourth argument. For a Flax Linen cell,
            the variables from its `init`. A Flax NNX cell needs none.
        x0: The default initial state. For a Flax Linen cell it defaults to the cell's own
            `initialize_carry`.
        inputs: An array or a pytree of arrays, with time as the leading axis. Its length limits
            the length of a run.
        t0: The index of the first input to use.

    Example:
        >>> import jax.numpy as jnp, numpy as np, lyapjax as lj
        >>> gains = np.tile([2.0, 0.125], 500)
        >>> system = lj.DrivenMap(lambda t, x, u, p: u * x, x0=1.0, inputs=gains)
        >>> lj.spectrum(system).exponents.round(3)  # ln(1 / 2)
        array([-0.693])
    """

    _: dataclasses.KW_ONLY
    inputs: PyTree

    counts_iterations: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._set_fields(inputs=_check_inputs(self.inputs, min_sample_count=1))
        if self.x0 is None and _is_flax_cell(self.function):
            input_shape = jax.tree.leaves(self.inputs)[0].shape[1:] or (1,)
            self._set_fields(x0=_initialize_carry(self.function, input_shape))
        super().__post_init__()
        _check_initial_time(self.t0)

    @property
    def time_left(self) -> float:
        return _count_samples(self.inputs) - self.t0

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        adapter = _call_flax_cell if _is_flax_cell(self.function) else _call_with_input
        function = AdaptedFunction(adapter, self.function, _USAGE)
        equations = trace_equations(
            function, self.params, form, start.dtype, int, inputs=self.inputs
        )
        samples = InputSamples(spacing=1, end=_count_samples(self.inputs))
        return make_map_stepper(equations, start, k, Forcing(samples))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DrivenFlow(AbstractFlow):
    """A flow with a sampled input signal: dx/dt = function(t, x, u(t), params).

    Its exponents are conditional on the input.

    Args:
        function: A JAX function that returns dx/dt. Its third argument is the input at time `t`.
        inputs: The samples of u, which is interpolated linearly between them: an array or a pytree
            of arrays, with time as the leading axis. Its length limits the length of a run.
        spacing: The time between two samples, of which the first is at t = 0. A fixed step `dt`
            must not be longer.

    The other arguments are those of `Flow`.
    """

    _: dataclasses.KW_ONLY
    inputs: PyTree
    spacing: float

    _static_fields: ClassVar[tuple[str, ...]] = (*AbstractFlow._static_fields, "spacing")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spacing is None or is_traced(self.spacing):
            raise TypeError(
                "`spacing`, the time between two inputs, must be a plain number, not "
                f"{format_value(self.spacing)}."
            )
        self._set_fields(
            inputs=_check_inputs(self.inputs, min_sample_count=2),
            spacing=check_positive("spacing", self.spacing),
        )
        _check_initial_time(self.t0)
        if not is_traced(self.dt) and (self.dt or 0) > self.spacing * (1 + _SPACING_RTOL):
            raise ValueError(
                f"Steps of `dt` = {self.dt:g} would skip inputs that are {self.spacing:g} apart. "
                "Reduce `dt`, or omit it."
            )

    @property
    def time_left(self) -> float:
        return self._samples.end - self.t0

    @property
    def _samples(self) -> InputSamples:
        return InputSamples(self.spacing, end=(_count_samples(self.inputs) - 1) * self.spacing)

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        function = AdaptedFunction(_call_with_interpolated_input, self.function, _USAGE)
        equations = trace_equations(
            function,
            self.params,
            form,
            start.dtype,
            float,
            inputs=self.inputs,
            spacing=self.spacing,
        )
        return self._make_ode_stepper(equations, start, k, accuracy, Forcing(self._samples))


def _check_inputs(inputs: object, min_sample_count: int) -> PyTree[AnyArray]:
    """Return `inputs` as immutable finite arrays that have the same leading length."""
    arrays = jax.tree.map(
        lambda leaf: copy_as_immutable(check_finite_numbers("inputs", leaf)),
        inputs,
        is_leaf=is_array_literal,
    )
    shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
    leading_shapes = {shape[:1] for shape in shapes}
    if len(leading_shapes) != 1 or max(leading_shapes) < (min_sample_count,):
        raise ValueError(
            "`inputs` must have time as its leading axis, of one length of at least "
            f"{min_sample_count}, but its arrays have the shapes {shapes}."
        )
    return arrays


def _check_initial_time(t0: FloatScalar) -> None:
    if not is_traced(t0) and t0 < 0:
        raise ValueError(f"The inputs begin at t = 0, so `t0` cannot be {t0:g}. Pass `t0` ≥ 0.")


def _count_samples(inputs: PyTree[AnyArray]) -> int:
    return len(jax.tree.leaves(inputs)[0])


def _get_sample(inputs: PyTree[Array], index: Int[Array, ""]) -> PyTree[Array]:
    return jax.tree.map(
        lambda leaf: jax.lax.dynamic_index_in_dim(
            leaf, index, keepdims=False, allow_negative_indices=False
        ),
        inputs,
    )


def _call_with_input(
    function: UserFunction, t: Array, x: PyTree, params: PyTree, inputs: PyTree[Array]
) -> PyTree:
    return function(t, x, _get_sample(inputs, t), params)


def _call_with_interpolated_input(
    function: UserFunction, t: Array, x: PyTree, params: PyTree, inputs: PyTree, spacing: Array
) -> PyTree:
    index = jnp.clip(jnp.floor(t / spacing), 0, _count_samples(inputs) - 2)
    before, after = (_get_sample(inputs, index.astype(np.int32) + offset) for offset in (0, 1))
    fraction = t / spacing - index
    u = jax.tree.map(lambda a, b: (1 - fraction) * a + fraction * b, before, after)
    return function(t, x, u, params)


def _is_flax_cell(function: object) -> bool:
    return hasattr(function, "initialize_carry")


def _is_linen_module(cell: object) -> bool:
    """Return whether `cell` takes its variables as an argument. An NNX module holds its own."""
    return hasattr(cell, "apply")


def _initialize_carry(cell: PyTree, input_shape: tuple[int, ...]) -> PyTree:
    if not _is_linen_module(cell):
        raise ValueError("A Flax NNX cell has no default state. Pass `x0`, the initial carry.")
    return cell.initialize_carry(jax.random.key(0), input_shape)


def _call_flax_cell(
    cell: PyTree, t: Array, carry: PyTree, params: PyTree, inputs: PyTree[Array]
) -> PyTree:
    u = jax.tree.map(jnp.atleast_1d, _get_sample(inputs, t))
    if not _is_linen_module(cell):
        return cell(carry, u)[0]
    if params is None:
        raise TypeError("`params` must be the variables from the cell's init")
    variables = params if "params" in params else {"params": params}
    return cell.apply(variables, carry, u)[0]
