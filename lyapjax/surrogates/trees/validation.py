"""Validation of the data that is passed to an estimator.

Several messages contain the exact phrases that scikit-learn's estimator checks match.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float32, Float64, Real

from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import as_array


def check_inputs(X: object) -> Real[AnyArray, "m features"]:
    """Return `X` as a nonempty real matrix. A traced `X` is not converted."""
    x = _to_real_array("X", X)
    if x.ndim != 2:
        raise ValueError(
            f"`X` must have shape (examples, features), not {x.shape}. Reshape your data with "
            "X.reshape(len(X), -1), or with X.reshape(1, -1) if it is one example."
        )
    for count, axis_name in zip(x.shape, ("sample", "feature"), strict=True):
        if not count:
            raise ValueError(
                f"`X` has 0 {axis_name}(s) (shape={x.shape}) while a minimum of 1 is required."
            )
    return x


def copy_to_float32(
    x: Real[AnyArray, "m features"], *, out: Float32[np.ndarray, "m features"]
) -> Float32[np.ndarray, "m features"]:
    """Copy `x` to `out`, the precision in which trees compare it, and check that it is finite."""
    with np.errstate(over="ignore"):
        out[:] = x
    if not np.isfinite(out).all():
        raise ValueError(
            "`X` contains NaN, infinity or a value too large for float32. "
            "Drop those examples, impute the values, or rescale `X`."
        )
    return out


def check_targets(y: object, example_count: int) -> Float64[np.ndarray, "m k"]:
    if y is None:
        raise ValueError("A regressor requires y to be passed, but the target y is None.")
    targets = np.asarray(_to_real_array("y", y), np.float64)
    if targets.ndim not in (1, 2) or len(targets) != example_count or not targets.size:
        raise ValueError(
            f"`y` must have shape ({example_count},) or ({example_count}, outputs) to match `X`, "
            f"not {targets.shape}."
        )
    if not np.isfinite(targets).all():
        raise ValueError("`y` contains NaN or infinity. Drop those examples.")
    return targets.reshape(example_count, -1)


def get_column_names(X: object) -> np.ndarray | None:
    """Return the column names of a data frame, or None unless all of them are strings."""
    names = list(getattr(X, "columns", ()))
    has_names = names and all(isinstance(name, str) for name in names)
    return np.array(names, object) if has_names else None


def _to_real_array(name: str, data: Any) -> AnyArray:
    if hasattr(data, "toarray"):
        raise TypeError(f"`{name}` is sparse, which is not supported. Pass {name}.toarray().")
    try:
        array = data if hasattr(data, "dtype") and is_traced(data) else np.asanyarray(data)
        array = as_array(array) if isinstance(array, np.ndarray) else array
        array = array.astype(np.float64) if array.dtype.kind in "OSU" else array
    except (TypeError, ValueError, OverflowError) as error:
        error_class = TypeError if isinstance(error, TypeError) else ValueError
        raise error_class(f"`{name}` must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind == "c":
        raise ValueError(
            f"Complex data not supported. Split `{name}` into real and imaginary parts."
        )
    return array
