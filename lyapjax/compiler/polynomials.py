"""Polynomial approximations of sine, cosine and the logarithm, for float64 on a CPU.

XLA calls the C library for each element, which takes several times as long as the rest of a small
system's step and is not vectorized. The absolute error of sine and cosine is below 5e-16 for
arguments up to 1e6, and below the rounding error of the argument beyond that. The relative error of
the logarithm is below 5e-16.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_PI_TERMS = 3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21
"""Their sum is π. The first two have so few bits that their integer multiples are exact."""
_TERM_COUNT = 11
_SINE_COEFFICIENTS = [(-1) ** i / math.factorial(2 * i + 1) for i in range(_TERM_COUNT)]
_COSINE_COEFFICIENTS = [(-1) ** i / math.factorial(2 * i) for i in range(_TERM_COUNT)]
_ARTANH_COEFFICIENTS = [1 / (2 * i + 1) for i in range(_TERM_COUNT)]
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023


@jax.custom_jvp
def compute_sin_cos(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return sin(x) and cos(x) from the Taylor series at r, where x = n π + r and |r| <= π / 2."""
    n = jnp.round(x * (1 / math.pi))
    r = x
    for term in _PI_TERMS:
        r = r - n * term
    r = jnp.clip(r, -2.0, 2.0)  # Keeps the series bounded where the spacing of `x` exceeds π.
    sign = 1 - 2 * (n - 2 * jnp.floor(n / 2))
    # XLA regards a division as expensive, so it does not recompute these results for each use.
    sine = r * _evaluate_polynomial(_SINE_COEFFICIENTS, r * r) / sign
    cosine = _evaluate_polynomial(_COSINE_COEFFICIENTS, r * r) / sign
    return sine, cosine


@compute_sin_cos.defjvp
def _compute_sin_cos_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    (x,), (tangent,) = primals, tangents
    sine, cosine = compute_sin_cos(x)
    return (sine, cosine), (cosine * tangent, -sine * tangent)


def compute_log(x: jax.Array) -> jax.Array:
    """Return log(x) = e log(2) + 2 artanh((m - 1) / (m + 1)), where x = m 2^e, √½ <= m < √2."""
    bitcast = jax.lax.bitcast_convert_type
    one_bits, min_mantissa_bits = _get_bits(1), _get_bits(0.5**0.5)
    bits = bitcast(x, np.uint64) + (one_bits - min_mantissa_bits)
    mantissa = bitcast((bits & np.uint64(2**_MANTISSA_BITS - 1)) + min_mantissa_bits, np.float64)
    # Few CPUs have a vector conversion from 64-bit integers. The biased exponent is written into
    # the mantissa of 2^52 instead, which gives the float 2^52 + 1023 + e.
    offset = 2.0**_MANTISSA_BITS
    offset_exponent = bitcast((bits >> np.uint64(_MANTISSA_BITS)) | _get_bits(offset), np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    log_scale = (offset_exponent - (offset + _EXPONENT_BIAS)) * math.log(2)
    logarithm = log_scale + 2 * ratio * _evaluate_polynomial(_ARTANH_COEFFICIENTS, ratio**2)
    special_value = jnp.where(x == 0, -np.inf, jnp.where(x > 0, x, np.nan))
    return jnp.where((x > 0) & (x < np.inf), logarithm, special_value)


def _get_bits(value: float) -> np.uint64:
    return np.float64(value).view(np.uint64)


def _compute_sqrt(x: jax.Array) -> jax.Array:
    """Return √x. The `maximum` keeps XLA from rewriting 1 / √x as an unvectorized `rsqrt`."""
    return jnp.maximum(jnp.sqrt(x), 0)


def _evaluate_polynomial(
    coefficients: Sequence[float | jax.Array], x: jax.Array
) -> float | jax.Array:
    """Return Σ cᵢ xⁱ by Estrin's scheme, which has a shorter dependency chain than Horner's."""
    if len(coefficients) == 1:
        return coefficients[0]
    pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
    combined = [even + odd * x for even, odd in pairs]
    return _evaluate_polynomial([*combined, *coefficients[2 * len(combined) :]], x * x)


FLOW_REPLACEMENTS = {"sin": lambda x: compute_sin_cos(x)[0], "cos": lambda x: compute_sin_cos(x)[1]}
"""The replacements of primitives, by name, in the vector field of a flow."""
LANE_REPLACEMENTS = FLOW_REPLACEMENTS | {
    "log": compute_log,
    "sqrt": _compute_sqrt,
    "rsqrt": lambda x: 1 / _compute_sqrt(x),
}
"""The replacements in a register kernel, which is never differentiated."""
