"""Counter-based pseudo-random numbers, which need no generator state in a loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from lyapjax.core.typing import AnyArray

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray

_HASH_MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F
_SIGN_AND_EXPONENT_BITS = np.uint32(0xFF800000)


def hash_to_uniform[Array: AnyArray](counters: Array, dtype: DTypeLike) -> Array:
    """Map each of the uint32 `counters` to a number in (0, 1), identically in NumPy and JAX.

    The result has 23 random bits, so that it is exact in float32.
    """
    bits: AnyArray = counters
    for multiplier in _HASH_MULTIPLIERS:
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return ((bits >> 9).astype(dtype) + 0.5) * 2.0**-23  # type: ignore[return-value]


def add_stochastically(x: jax.Array, increment: jax.Array, fraction: jax.Array) -> jax.Array:
    """Return `x + increment` in float32, rounded without bias if `fraction` is uniform in (0, 1).

    Rounding to nearest loses every increment below half a unit in the last place (ulp), which
    stalls a slow variable. Variables that are equal or opposite remain so, and a zero increment
    is exact.
    """
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), np.uint32)
    power_of_two = jax.lax.bitcast_convert_type(bits & _SIGN_AND_EXPONENT_BITS, np.float32)
    offset = power_of_two * (np.finfo(np.float32).eps * (fraction - 0.5))
    return x + (increment + jnp.where(increment == 0, 0, offset))


def derive_key(seed: ArrayLike, counter: AnyArray | np.integer) -> PRNGKeyArray:
    """Return key number `counter` of `seed`, independently of `jax_default_prng_impl`."""
    return jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), counter.astype(np.uint32))
