"""Tracing of the user's function as a function of the time and one real vector."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.cache_key import UncacheableError, has_only_plain_containers, make_cache_key
from lyapjax.compiler.constant_cache import trace_with_current_arrays
from lyapjax.compiler.derivative_overrides import DerivativeOverride, remove_overrides
from lyapjax.compiler.index_bounds import INDEXING_PRIMITIVES, check_constant_indices
from lyapjax.compiler.jaxprs import ClosedJaxpr, get_open_jaxpr
from lyapjax.compiler.program import Program
from lyapjax.core.formatting import format_value
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import as_array, check_real, check_real_array
from lyapjax.equations.purity import check_repeatable, check_unmodified
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.traced import ParameterSource, TracedEquations

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree

_MAX_CACHED_PROGRAMS = 256
_USER_ERROR_TYPES = TypeError, ValueError, LookupError, AttributeError, NameError, ArithmeticError
"""The exceptions that a wrong signature, state or parameter causes in the user's function."""
_REMOVED_OVERRIDES = contextvars.ContextVar[frozenset[DerivativeOverride]](
    "removed_overrides", default=frozenset()
)
_program_cache: dict[Hashable, Program] = {}


class Signature(NamedTuple):
    """The types of a function whose result does not have the structure of its argument."""

    input_structure: StateStructure
    output_structure: StateStructure
    flatten: Callable[[StateStructure, PyTree, np.dtype], AnyArray] = StateStructure.flatten
    """Takes `output_structure`, the result and the dtype. Validates, and returns one array."""


class _UserFunctionError(ValueError):
    """Wraps an exception of the user's code, to distinguish it from an error in its result."""


def trace_equations(
    function: Callable[..., PyTree],
    params: PyTree,
    structure: StateStructure | Signature,
    dtype: np.dtype,
    time_type: type,
    *,
    use_caller_settings: bool = False,
    **fields: PyTree,
) -> TracedEquations:
    """Trace and validate `function(t, state, params, **fields)`.

    Args:
        structure: The structure of both the state and the result, or a `Signature` if they differ.
        time_type: The type of `t`: `float` for a flow, and `int` for a map.
        use_caller_settings: Whether to trace as the user's own `jit` would: without the program
            cache, and with the user's precision for matrix products.
        fields: Further fields of the system. Like those of `params`, their numeric leaves become
            parameters of the program.
    """
    signature = structure if isinstance(structure, Signature) else Signature(structure, structure)
    fields = {"params": params, **fields}

    def try_trace(*, traces_integers: bool) -> TracedEquations:
        flat_function = _FlatFunction(
            function, fields, signature, dtype, time_type, traces_integers=traces_integers
        )
        return _build_equations(flat_function, use_caller_settings=use_caller_settings)

    try:
        try:
            return try_trace(traces_integers=True)
        except (TypeError, ValueError, IndexError):
            # An integer parameter may be a size or an index, which must stay a Python integer.
            return try_trace(traces_integers=False)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            "The function branches on a traced value with `if`, `min` or `max`. "
            "Use `jnp.where`, `jnp.minimum` or `jnp.maximum` instead."
        ) from error
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The function passes a traced value to NumPy, `math` or `float`. "
            "Write it with `jax.numpy` (`jnp.array`, `jnp.sin`, ...) instead."
        ) from error
    except _UserFunctionError as error:
        cause = error.__cause__
        error_type = TypeError if isinstance(cause, TypeError) else ValueError
        first_line = str(cause).partition("\n")[0].rstrip(".")
        raise error_type(
            f"Calling the function as {_get_usage(function)} raised {type(cause).__name__}: "
            f"{first_line}. Check its signature, `x0` and `params`."
        ) from cause


@contextlib.contextmanager
def use_default_jvp(overrides: frozenset[DerivativeOverride]) -> Iterator[None]:
    """Make `trace_equations` replace the custom rules in `overrides` with the default JVP."""
    token = _REMOVED_OVERRIDES.set(overrides)
    try:
        yield
    finally:
        _REMOVED_OVERRIDES.reset(token)


def as_setting(name: str, value: object) -> PyTree:
    """Return a field such as `delay`, which is numbers or a function of `params`, as a pytree."""
    if callable(value):
        return value if isinstance(value, jax.tree_util.Partial) else jax.tree_util.Partial(value)
    return jnp.asarray(value) if is_traced(value) else check_real_array(name, value).copy()[()]


def trace_setting(name: str, value: PyTree, params: PyTree, dtype: np.dtype) -> TracedEquations:
    """Trace the result of `as_setting` as equations whose `evaluate_constant` gives its value."""
    scalar = StateStructure.from_state(np.zeros(()))
    signature = Signature(scalar, scalar, flatten_real_result)
    if not callable(value):
        return trace_equations(_get_only_field, None, signature, dtype, float, **{name: value})
    # A `Partial` has no cache key, but the function inside it may have one.
    getter = value if value.args or value.keywords else value.func
    function = AdaptedFunction(_call_with_params, getter, f"{name}(params)")
    return trace_equations(function, params, signature, dtype, float)


def check_array_result(result: PyTree) -> Array:
    """Return the `result` of the user's function as an array, or raise `TypeError`."""
    try:
        return jnp.asarray(result)
    except (TypeError, ValueError):
        shapes = jax.tree.map(np.shape, result)
        raise TypeError(f"The function returned the shapes {shapes}. Return one array.") from None


def flatten_real_result(structure: StateStructure, result: PyTree, dtype: np.dtype) -> Array:
    """Implement `Signature.flatten` for a real `result` of any shape."""
    array = check_array_result(result)
    if jnp.iscomplexobj(array):
        raise TypeError(
            f"The function returned complex values ({array.dtype}). Return real values."
        )
    return array.astype(dtype)


def _call_with_params(
    function: Callable[[PyTree], PyTree], t: Array, x: Array, params: PyTree
) -> PyTree:
    return function(params)


def _get_only_field(t: Array, x: Array, params: None, **fields: PyTree) -> PyTree:
    (value,) = fields.values()
    return value


def _get_usage(function: Callable[..., PyTree]) -> str:
    return function.usage if isinstance(function, AdaptedFunction) else "f(t, x, params)"


class _FlatFunction:
    """The user's function as f(t, x, *parameters), where `x` and the result are real arrays.

    The parameters are the numeric leaves of `fields`, including Python integers if
    `traces_integers` is set. All other leaves are static.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        fields: Mapping[str, PyTree],
        signature: Signature,
        dtype: np.dtype,
        time_type: type,
        *,
        traces_integers: bool,
    ) -> None:
        self.function = function
        self.dtype = dtype
        self._signature = signature
        self._field_names = tuple(fields)
        self._leaves, self._tree = jax.tree.flatten(list(fields.values()))
        self._has_plain_containers = has_only_plain_containers(self._tree)
        integer_dtype = np.int64 if dtype == np.float64 else np.int32
        self._time_type = jax.ShapeDtypeStruct((), dtype if time_type is float else integer_dtype)

        self._parameter_indices = [
            index
            for index, leaf in enumerate(self._leaves)
            if _is_parameter(leaf, traces_integers=traces_integers)
        ]
        sources = [
            ParameterSource(name, leaf_index)
            for name, value in fields.items()
            for leaf_index in range(len(jax.tree.leaves(value)))
        ]
        self.parameter_sources = tuple(sources[index] for index in self._parameter_indices)
        self.parameters = [
            _cast_parameter(self._leaves[index], dtype) for index in self._parameter_indices
        ]
        self._modified_paths: dict[int, jax.tree_util.KeyPath] = {}
        """By leaf index, the leaves of `params` that a call has reassigned."""

    def __call__(self, t: Array, x: Float[Array, " n"], *parameters: Array) -> Array:
        values = jax.tree.unflatten(self._tree, self._replace_parameters(parameters))
        fields = dict(zip(self._field_names, values, strict=True))
        params = fields.pop("params")
        # By JAX's convention, a change to a plain container is local to the call.
        old_leaves = [] if self._has_plain_containers else jax.tree.leaves_with_path(params)
        try:
            state = self._signature.input_structure.unflatten(x)
            result = self.function(t, state, params, **fields)
        except jax.errors.JAXTypeError:
            raise
        except _USER_ERROR_TYPES as error:
            raise _UserFunctionError from error

        new_leaves = dict(jax.tree.leaves_with_path(params)) if old_leaves else {}
        for index, (path, leaf) in enumerate(old_leaves):
            if new_leaves.get(path, leaf) is not leaf:
                self._modified_paths[index] = path
        if result is None or any(isinstance(leaf, str) for leaf in jax.tree.leaves(result)):
            raise TypeError(
                f"{_get_usage(self.function)} returned {format_value(result)}. Return numbers."
            )
        signature = self._signature
        return jnp.asarray(signature.flatten(signature.output_structure, result, self.dtype))

    def trace(self, *, use_caller_settings: bool) -> ClosedJaxpr:
        # By default, accelerators round the factors of a float32 product to 8 or 11 bits. A CPU
        # never rounds float64 factors, and "highest" slows its matrix-vector product severalfold.
        is_default_exact = self.dtype == np.float64 and get_backend().has_exact_matmul
        precision = jax.default_matmul_precision("default" if is_default_exact else "highest")
        state_type = jax.ShapeDtypeStruct((self._signature.input_structure.size,), self.dtype)
        with contextlib.nullcontext() if use_caller_settings else precision:
            jaxpr = trace_with_current_arrays(self, self._time_type, state_type, *self.parameters)
        overrides = _REMOVED_OVERRIDES.get()
        return remove_overrides(jaxpr, overrides) if overrides else jaxpr

    def make_key(self) -> Hashable | None:
        """Return a key of all that determines the trace, or None if some of it is mutable."""
        if not self._has_plain_containers:
            return None
        static_leaves = tuple(self._replace_parameters([None] * len(self.parameters)))
        try:
            function_key = make_cache_key((self.function, static_leaves))
        except UncacheableError:
            return None
        return (
            function_key,
            self._tree,
            self._field_names,
            self._signature,
            self._time_type.dtype,
            tuple((np.shape(value), value.dtype) for value in self.parameters),
            self.dtype,
            tuple(jax.config.values.values()),  # Includes the thread-local settings.
            get_backend(),
            _REMOVED_OVERRIDES.get(),
        )

    def find_stateful_paths(self, program: Program) -> list[jax.tree_util.KeyPath]:
        """Return the leaves of `params` that the trace of `program` both read and reassigned."""
        if not self._modified_paths:
            return []
        is_read = dict(zip(self._parameter_indices, program.reads_parameters, strict=True))
        return [path for index, path in self._modified_paths.items() if is_read.get(index)]

    def _replace_parameters(self, values: Iterable[Array | None]) -> list[object]:
        """Return the leaves of all the fields, with `values` in place of the parameters."""
        leaves = list(self._leaves)
        for index, value in zip(self._parameter_indices, values, strict=True):
            leaves[index] = value
        return leaves


def _build_equations(flat_function: _FlatFunction, *, use_caller_settings: bool) -> TracedEquations:
    parameters, sources = flat_function.parameters, flat_function.parameter_sources
    index_arrays = [
        value if source.field_name == "params" and _is_concrete_integer(value) else None
        for source, value in zip(sources, parameters, strict=True)
    ]
    key = None if use_caller_settings else flat_function.make_key()
    if program := _program_cache.get(key):
        # An integer array in `params` may hold indices, which can change without a new trace.
        if any(array is not None for array in index_arrays):
            _check_indices(program, index_arrays)
    else:
        trace = functools.partial(flat_function.trace, use_caller_settings=use_caller_settings)
        program = Program(_copy_numpy_constants(trace()), flat_function.function)
        check_unmodified(flat_function.find_stateful_paths(program))
        if key is None:
            check_repeatable(program, trace)
        _check_indices(program, index_arrays)
        if key is not None and not is_traced(program.jaxpr.consts):
            if len(_program_cache) >= _MAX_CACHED_PROGRAMS:
                _program_cache.clear()
            _program_cache[key] = program
    return TracedEquations(program, list(program.jaxpr.consts), parameters, sources, parts={})


def _is_concrete_integer(value: AnyArray) -> bool:
    return not is_traced(value) and jnp.issubdtype(jax.dtypes.result_type(value), np.integer)


def _check_indices(program: Program, parameters: list[AnyArray | None]) -> None:
    """Check the indices that follow from the known `parameters`. The others are None."""
    if not program.primitives.isdisjoint(INDEXING_PRIMITIVES):
        check_constant_indices(program.jaxpr, [None, None, *parameters])


def _copy_numpy_constants(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Return `jaxpr` with copies of the NumPy arrays that the function closes over.

    While JAX's conversion of such an array is referenced, every trace reuses it, including the
    user's own, even in another precision or after the array has been modified.
    """
    if all(isinstance(constant, jax.Array) for constant in jaxpr.consts):
        return jaxpr
    copies = [x if isinstance(x, jax.Array) else np.array(x) for x in jaxpr.consts]
    return ClosedJaxpr(get_open_jaxpr(jaxpr), copies)


def _is_parameter(leaf: object, *, traces_integers: bool) -> bool:
    if isinstance(leaf, int | np.integer):
        return traces_integers and not isinstance(leaf, bool)
    return isinstance(leaf, float | complex | np.ndarray | np.inexact | jax.Array)


def _cast_parameter(leaf: PyTree, dtype: np.dtype) -> AnyArray:
    """Return `leaf` in the precision of `dtype`, unless it is an array of integers or keys."""
    if isinstance(leaf, int | np.integer):  # So that 28 and 28.5 share one compilation.
        return dtype.type(check_real("An integer in `params`", leaf))
    if isinstance(leaf, np.ndarray):
        leaf = leaf.view()  # A new identity avoids the outdated conversions of `constant_cache`.
    if not jnp.issubdtype(jax.dtypes.result_type(leaf), jnp.inexact):
        return leaf
    array = leaf if is_traced(leaf) else as_array(leaf)
    if not is_traced(array) and np.isnan(array).any():
        raise ValueError(
            f"`params` contains NaN: {format_value(leaf)}. Pass a number for every parameter."
        )
    is_complex = array.dtype.kind == "c"
    return array.astype(np.result_type(dtype, np.complex64) if is_complex else dtype, copy=False)
