"""NumPy implementations of JAX's exactly specified primitives, with XLA's edge cases."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.jaxprs import JaxprEqn, get_array_types

type Implementation = Callable[..., np.ndarray]
"""Takes the operands of a primitive, and its parameters as keyword arguments."""


def ignore_parameters(functions: dict[str, Implementation]) -> dict[str, Implementation]:
    """Return `functions`, wrapped so that they discard the parameters of the primitive."""
    return {name: lambda *xs, _f=function, **_: _f(*xs) for name, function in functions.items()}


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return `x / y`. An integer quotient is truncated, and has all bits set where `y` is 0."""
    if x.dtype.kind not in "iu":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _compute_remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the remainder of `_divide`. For integers it is `x` where `y` is 0."""
    return np.where(y == 0, x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


def _compute_integer_power(x: np.ndarray, y: int) -> np.ndarray:
    """Return `x ** y`. NumPy rejects a `y` that is outside the range of an integer `x`."""
    return x.astype(np.uint64) ** y if x.dtype.kind in "iu" else x**y


def _make_complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    """Return `real + 1j * imaginary`, but keep the real part where `imaginary` is not finite."""
    result = np.empty(np.broadcast(real, imaginary).shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imaginary
    return result


def _convert_element_type(x: np.ndarray, new_dtype: np.dtype, **_: object) -> np.ndarray:
    """Return `x` in a form that NumPy casts to `new_dtype` as XLA does.

    A cast of a float to an integer saturates, and gives 0 for NaN.
    """
    if x.dtype.kind == "c" and new_dtype.kind != "c":
        x = x.real
    if new_dtype.kind not in "iu" or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    limits, x = np.iinfo(new_dtype), x.astype(float)
    # `limits.max` of a 64-bit type is not a float64, so `np.clip` cannot be used.
    is_too_large = x >= float(limits.max)
    in_range = np.where(is_too_large | np.isnan(x), 0, np.maximum(x, limits.min))
    return np.where(is_too_large, new_dtype.type(limits.max), in_range.astype(new_dtype))


def _select_case(index: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.select([index < i + 1 for i in range(len(cases))], cases, cases[-1])


_SAME_NAME = "abs add ceil conj floor imag real sign sqrt square".split()
_WITHOUT_PARAMETERS: dict[str, Implementation] = {
    **{name: getattr(np, name) for name in _SAME_NAME},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    "div": _divide,
    "rem": _compute_remainder,
    "complex": _make_complex,
    "select_n": _select_case,
    "copy": np.asarray,
    "stop_gradient": np.asarray,
}
ARITHMETIC: dict[str, Implementation] = ignore_parameters(_WITHOUT_PARAMETERS) | {
    "integer_pow": _compute_integer_power,
    "convert_element_type": _convert_element_type,
}
"""By primitive name. The caller casts each result to the type of the primitive's output."""


def _broadcast_in_dim(
    x: np.ndarray, shape: tuple[int, ...], broadcast_dimensions: Sequence[int], **_: object
) -> np.ndarray:
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    ordered = x.transpose(np.argsort(broadcast_dimensions).tolist())
    return np.broadcast_to(np.expand_dims(ordered, new_axes), shape)


def _reshape(
    x: np.ndarray, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: object
) -> np.ndarray:
    return x.transpose(dimensions or range(x.ndim)).reshape(new_sizes)


def _slice(
    x: np.ndarray,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


SHAPE_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: np.squeeze(x, dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}
"""The primitives that only rearrange elements. `split` and `unstack` return a list of arrays."""


def has_numpy_semantics(eqn: JaxprEqn) -> bool:
    """Return whether NumPy supports the types of `eqn` and computes in the same type as JAX."""
    types = [aval.dtype for aval in get_array_types(eqn)]
    if not all(isinstance(dtype, np.dtype) and "int4" not in dtype.name for dtype in types):
        return False  # Typed PRNG keys and sub-byte integers.
    if eqn.primitive.name in ("dot_general", "mul"):  # These have an output type of their own.
        return len(set(types)) == 1 and not has_dot_algorithm(eqn)
    return True


def has_dot_algorithm(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` is a product whose `precision` sets the types of its factors."""
    return not isinstance(eqn.params.get("precision"), tuple | None)
