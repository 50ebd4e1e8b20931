"""Array operations that fitting and prediction share."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Float64, Int32, Integer

from lyapjax.core.typing import AnyArray, IntScalar


def gather(table: Array, indices: Integer[Array, "*shape"]) -> Array:
    """Return `table[indices]` for indices known to be in range, without handling negative ones."""
    return table.at[indices].get(mode="clip", wrap_negative_indices=False)


def slice_last_axis(array: Array, start: IntScalar, length: int) -> Array:
    """Return `array[..., start : start + length]` for a traced `start`."""
    return jax.lax.dynamic_slice_in_dim(array, start, length, -1, allow_negative_indices=False)


def to_sort_keys[Values: (Array, np.ndarray)](x: Values) -> Values:
    """Return int32 keys that compare as the float32 values `x` do.

    Trees compare keys because XLA treats subnormal floating-point numbers as zero.
    """
    return _invert_negative_magnitudes(x.view(np.int32))


def from_sort_keys(keys: Int32[np.ndarray, "*shape"]) -> Float32[np.ndarray, "*shape"]:
    return _invert_negative_magnitudes(keys).view(np.float32)


def _invert_negative_magnitudes[Bits: (Array, np.ndarray)](bits: Bits) -> Bits:
    """Invert the 31 low bits wherever the sign bit is set. The function is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def round_down_to_float32(
    thresholds: Float64[np.ndarray, "*shape"],
) -> Float32[np.ndarray, "*shape"]:
    """Return float32 thresholds that partition float32 inputs exactly as `thresholds` do."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def compute_threshold(
    lower: Float32[np.ndarray, "*shape"], upper: Float32[np.ndarray, "*shape"]
) -> Float32[np.ndarray, "*shape"]:
    """Return the midpoint of two inputs, rounded down so that it is less than `upper`."""
    return round_down_to_float32((lower.astype(np.float64) + upper) / 2)


def round_up_to_power_of_two(count: int, *, minimum: int = 1) -> int:
    """Round a size up, so that problems of similar size share one compiled program."""
    return max(minimum, 1 << (count - 1).bit_length())


def pad_to_length(array: np.ndarray, length: int, fill: float = 0, *, axis: int = 0) -> np.ndarray:
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, length - array.shape[axis]
    return np.pad(array, widths, constant_values=fill)


def compute_binary_scale(y: Float[AnyArray, " m"]) -> float:
    """Return a power of two near max |y|. Division by it is exact and keeps squares finite."""
    _, exponent = np.frexp(np.abs(y).max())
    return float(np.ldexp(0.5, exponent))
