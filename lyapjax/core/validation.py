"""Validation of the user's arguments.

Each `check_*` function takes the argument's `name` for its error message, and returns the value
in a normalized form. A traced value has no contents yet, so only its type and shape are checked.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import sys
from collections.abc import Collection
from typing import Literal, TypeGuard, cast, overload

import jax
import numpy as np

from lyapjax.core.formatting import format_unknown_name, format_value
from lyapjax.core.tracers import is_traced, is_typed_key
from lyapjax.core.typing import AnyArray, FloatScalar

_MAX_INT64 = 2**63 - 1


def _format_name(name: str) -> str:
    """Return `name` in backticks if it is an expression, and unchanged if it is a phrase."""
    return name if " " in name or "`" in name else f"`{name}`"


def _format_rejection(name: str, requirement: str, value: object) -> str:
    return f"{_format_name(name)} must be {requirement}, not {format_value(value)}."


def _is_real_scalar(value: object) -> TypeGuard[FloatScalar]:
    if isinstance(value, np.ndarray | jax.Array):
        is_real = not is_typed_key(value) and value.dtype.kind in "fiu"
        return is_real and value.shape == () and not np.ma.is_masked(value)
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_real(name: str, value: object) -> float:
    """Return `value` as a finite float. A traced scalar is returned as it is, typed as a float."""
    if not _is_real_scalar(value):
        raise TypeError(_format_rejection(name, "one real number", value))
    if is_traced(value):
        return cast(float, value)
    # `math.isfinite` raises `OverflowError` for an integer beyond the range of a float.
    is_too_large = isinstance(value, int) and abs(value) > sys.float_info.max
    if is_too_large or not math.isfinite(value):
        raise ValueError(_format_rejection(name, "finite", value))
    return float(value)


@overload
def check_positive(
    name: str, value: FloatScalar, *, allow_zero: bool = ..., required: bool = ...
) -> float: ...
@overload
def check_positive(
    name: str, value: object, *, allow_zero: bool = ..., required: Literal[True]
) -> float: ...
@overload
def check_positive(
    name: str, value: object, *, allow_zero: bool = ..., required: bool = ...
) -> float | None: ...
def check_positive(
    name: str, value: object, *, allow_zero: bool = False, required: bool = False
) -> float | None:
    """Return `value` as a positive float. None, for "automatic", is valid unless `required`."""
    if value is None and not required:
        return None
    number = check_real(name, value)
    if not is_traced(number) and (number < 0 or (number == 0 and not allow_zero)):
        requirement = "zero or positive" if allow_zero else "positive"
        raise ValueError(f"{_format_name(name)} must be {requirement}, not {number:g}.")
    return number


def check_integer(name: str, value: object, *, minimum: int, maximum: float = _MAX_INT64) -> int:
    """Return `value` as a Python integer between `minimum` and `maximum` inclusive."""
    if isinstance(value, np.ndarray | jax.Array):
        is_concrete_scalar = _is_real_scalar(value) and not is_traced(value)
        value = value.item() if is_concrete_scalar else value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(_format_rejection(name, "a plain integer", value))
    integer = int(value)
    if integer < minimum:
        raise ValueError(_format_rejection(name, f"at least {minimum}", integer))
    if integer > maximum:
        raise ValueError(_format_rejection(name, f"at most {maximum:,}", integer))
    return integer


def check_flag(name: str, value: object) -> bool:
    """Return `value` as a bool. Other truthy values, such as the string "false", are rejected."""
    if not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise TypeError(_format_rejection(name, "True or False", value))
    return bool(value)


def check_seed(value: object, name: str = "seed") -> int:
    if is_typed_key(value):
        raise TypeError(
            f"{_format_name(name)} must be an integer, such as 0, and not a key of jax.random."
        )
    return check_integer(name, value, minimum=0, maximum=math.inf)


def as_seed(value: object) -> jax.Array | np.uint32:
    """Return the low 32 bits of a seed, which may be traced."""
    if _is_real_scalar(value) and isinstance(value, jax.core.Tracer):
        return value.astype(np.uint32)
    return np.uint32(check_seed(value) % 2**32)


def check_index(name: str, index: object, length: int) -> int:
    """Return `index` in `range(length)`. A negative index counts from the end."""
    return check_integer(name, index, minimum=-length, maximum=length - 1) % length


def check_indices(name: str, indices: object, length: int) -> list[int]:
    """Return one index, or a non-empty sequence of them, as a list within `range(length)`."""
    array = np.atleast_1d(as_array(indices))
    is_integer_vector = array.dtype.kind in "iu" and array.ndim == 1 and array.size > 0
    if not is_integer_vector or np.any((array < -length) | (array >= length)):
        raise ValueError(_format_rejection(name, f"integers from 0 to {length - 1}", indices))
    return [int(index) % length for index in array]


def as_array(values: object) -> np.ndarray:
    """Return `values` as a NumPy array, with NaN for masked elements.

    If the conversion fails, the result has dtype `object`, which the caller's check rejects.
    """
    try:
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            return np.where(values.mask, np.nan, values.data)
        return np.asarray(values)
    except (TypeError, ValueError):
        return np.array(object())


def check_finite_numbers(name: str, values: object) -> AnyArray:
    """Return `values` as a finite array of their own dtype, which may be complex."""
    array = jax.numpy.asarray(values) if is_traced(values) else as_array(values)
    if not (array.dtype == bool or jax.numpy.issubdtype(array.dtype, np.number)):
        raise TypeError(f"{_format_name(name)} must contain numbers, not {format_value(values)}.")
    if isinstance(array, np.ndarray) and not np.isfinite(array).all():
        raise ValueError(
            f"{_format_name(name)} contains NaN or infinity: {format_value(values)}. "
            "Pass finite values."
        )
    return array


def check_real_array(name: str, values: object) -> np.ndarray:
    """Return `values` as a float64 array."""
    array = as_array(values)
    if array.dtype.kind in "biufO":
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return array.astype(float, copy=False)
    raise TypeError(_format_rejection(name, "a rectangular array of real numbers", values))


def check_finite_array(name: str, values: object) -> np.ndarray:
    """Return `values` as a finite float64 array."""
    array = check_real_array(name, values)
    if not np.isfinite(array).all():
        rows = np.unique(np.nonzero(~np.isfinite(np.atleast_1d(array)))[0])
        raise ValueError(
            f"{_format_name(name)} contain NaN or infinity in {len(rows)} of their rows, first in "
            f"row {rows[0]}. Drop or fill those rows."
        )
    return array


def check_choice(kind: str, name: object, choices: Collection[str]) -> str:
    """Return `name` if it is in `choices`. `kind` is the noun for it in the error message."""
    if not (isinstance(name, str) and name in choices):
        text = name if isinstance(name, str) else format_value(name)
        raise ValueError(format_unknown_name(kind, text, list(choices)))
    return name
