"""Reductions over a batch, with which its members share the control flow of a loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from lyapjax.compiler.register_kernel import evaluate_in_registers
from lyapjax.core.typing import BoolScalar

ENCLOSING_VMAP_AXES = "<enclosing vmap axes>"
"""The `axis_name` that denotes the axes of all the user's `vmap` calls, whose names are unknown."""


@dataclasses.dataclass(frozen=True)
class LoopContext:
    """How the loops of one compiled program are batched."""

    axis_name: str | None = None
    """A `vmap` axis whose members share every loop condition, so that no loop needs masking."""
    uses_registers: bool = False
    """Whether each lane holds only scalars, on a CPU where a register kernel is fastest."""

    def any(self, condition: BoolScalar) -> jax.Array:
        """Return whether the scalar `condition` holds for any member of the batch."""
        flag = cast(jax.Array, condition)
        return self.max(flag.astype(jnp.int32)) > 0 if self.axis_name else flag

    def max(self, value: jax.Array) -> jax.Array:
        """Return the maximum of a nonnegative scalar over the batch, with floats in float32."""
        if not self.axis_name:
            return value
        if value.dtype.kind == "f":
            # Nonnegative floats are ordered like their bits, and the integer maximum vectorizes.
            bits = jax.lax.bitcast_convert_type(value.astype(jnp.float32), jnp.int32)
            return jax.lax.bitcast_convert_type(self.max(bits), jnp.float32).astype(value.dtype)
        if self.axis_name == ENCLOSING_VMAP_AXES:
            return _find_max_member(value)
        return jax.lax.pmax(value, self.axis_name)

    def evaluate_fused[Result](self, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, which must have no control flow and no reduction over the batch."""
        return evaluate_in_registers(compute) if self.uses_registers else compute()


@custom_vmap
def _find_max_member(value: jax.Array) -> jax.Array:
    """Return the maximum of `value` over all enclosing `vmap` axes, as an unbatched scalar."""
    return jnp.max(value)


@_find_max_member.def_vmap
def _batch_find_max_member(
    axis_size: int, in_batched: list[bool], values: jax.Array
) -> tuple[jax.Array, bool]:
    return _find_max_member(values), False
