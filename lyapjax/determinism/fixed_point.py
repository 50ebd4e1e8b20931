"""A tanh layer in fixed-point arithmetic, in which all rounding is explicit.

A state is an integer multiple of 2⁻²⁸, and is split into two slices of 14 bits. Each row of
weights is quantized so that its absolute sum is at most 2³⁹ quanta. Every partial sum of a product
with one slice then fits the 53-bit significand of float64, so neither the summation order nor fused
multiply-adds can change it. All other arithmetic is in integers. NumPy and JAX run the same code.

The resulting bits are a stored format, and must not change between versions.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, IntScalar
from lyapjax.determinism.layers import Layer

STATE_UNIT = 2.0**-28
MAX_PREACTIVATION_TERM = 2**14
"""The limit on the absolute sum of a row of weights, and on a bias."""

_SLICE_BITS = 14
_ROW_BITS = 53 - _SLICE_BITS
_PREACTIVATION_BITS = 32
"""Fractional bits of the argument of tanh."""
_KNOT_BITS = 12
"""Fractional bits of the table's knots. The error of linear interpolation is under 6e-9."""
_TABLE_LIMIT = 11
"""The table covers [−11, 11]. Outside that range, tanh rounds to ±1."""
_ROW_BOUND_BITS = 10
"""Fractional bits to which weights are rounded up in `compute_row_bounds`."""
_SERIES_BITS = 96
"""Fractional bits of the integers with which the table is computed."""

# For a small vector, NumPy takes longer to convert a Python integer or type than to apply it.
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)
_LOW_MASK = np.array(2**_SLICE_BITS - 1, np.int64)
_HIGH_MASK = np.array(-(2**_SLICE_BITS), np.int64)
_KNOT_SHIFT = np.array(_PREACTIVATION_BITS - _KNOT_BITS, np.int64)
_SLOPE_MASK = np.array(2**17 - 1, np.int64)


class QuantizedNetwork(NamedTuple):
    layers: list[Layer]
    tanh_table: Int[AnyArray, " knots"]


def step(
    network: QuantizedNetwork, t: IntScalar, x: Int[AnyArray, " n *batch"]
) -> Int[AnyArray, " n *batch"]:
    """Return the next state. For a batch, each bias must have a trailing axis of length 1."""
    for layer in network.layers:
        high = layer.weights.dot((x & _HIGH_MASK).astype(_FLOAT64))
        low = layer.weights.dot((x & _LOW_MASK).astype(_FLOAT64))
        preactivation = high.astype(_INT64) + low.astype(_INT64) + layer.bias
        segment = network.tanh_table.take(preactivation >> _KNOT_SHIFT, mode="clip")
        x = (segment + (segment & _SLOPE_MASK) * preactivation) >> _KNOT_SHIFT
    return x


def compute_row_bounds(weights: Float[AnyArray, "outputs inputs"]) -> Float[AnyArray, " outputs"]:
    """Return an upper bound on each row's absolute sum. It is computed without rounding error."""
    xp, scale = get_namespace(weights), 2**_ROW_BOUND_BITS
    return (xp.floor(xp.abs(weights) * scale).sum(axis=1) + weights.shape[1]) / scale


def quantize_layer(layer: Layer, row_bounds: Float[AnyArray, " outputs"]) -> Layer:
    """Return `layer` in the fixed-point representation that `step` takes."""
    xp = get_namespace(layer)
    fraction_bits = _ROW_BITS - xp.frexp(row_bounds)[1].astype(np.int64)
    scale = (np.int64(1) << fraction_bits).astype(np.float64)[:, None]
    weights = xp.rint(layer.weights * scale) * (STATE_UNIT * 2**_PREACTIVATION_BITS / scale)
    # The first knot is at −_TABLE_LIMIT. Adding that offset to the bias saves an operation.
    offset = _TABLE_LIMIT << _PREACTIVATION_BITS
    return Layer(weights, xp.rint(layer.bias * 2**_PREACTIVATION_BITS).astype(np.int64) + offset)


@functools.cache
def build_tanh_table() -> Int[np.ndarray, " knots"]:
    """Return the linear segments of tanh, with the intercept in the high bits and the slope below.

    The values are computed with Python's arbitrary-precision integers, so they do not depend on a
    math library: tanh(jh) = (gʲ − 1) / (gʲ + 1), where g = exp(2h) and h is the knot spacing.
    """
    one, state_scale = 1 << _SERIES_BITS, round(1 / STATE_UNIT)
    growth = term = one
    for order in range(1, 10):  # The Taylor series of g.
        term = 2 * term // (order << _KNOT_BITS)
        growth += term
    power, knot_values = one, []
    for _ in range((_TABLE_LIMIT << _KNOT_BITS) + 1):
        knot_values.append((2 * state_scale * (power - one) // (power + one) + 1) // 2)
        power = power * growth >> _SERIES_BITS
    upper_half = np.array(knot_values, np.int64)
    values = np.concatenate([-upper_half[:0:-1], upper_half])
    slopes = np.diff(values, append=values[-1])  # Zero at both ends, so clipped indices saturate.
    intercepts = values - slopes * np.arange(len(values))
    # Adding 1/2 to the intercept makes the final shift in `step` round to nearest.
    return ((2 * intercepts + 1) << (_KNOT_SHIFT - 1)) + slopes
