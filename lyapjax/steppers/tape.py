"""A record of the steps and QR factorizations of an orbit, from which they can be replayed."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from lyapjax.compiler.layout import AbstractLayout, ScalarLayout
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar, IntScalar

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, PyTree

# A row starts with these columns. The state, the tangents and the extras follow.
_EVENT_COLUMN, _TIME_COLUMN, _TIME_RESIDUAL_COLUMN, _SIZE_COLUMN = range(4)
_HEADER_WIDTH = 4


class TapeEvent(enum.IntEnum):
    STEP = 0
    QR = 1
    LAST_QR = 2
    """The factorization that ends a window."""


class TapeEntry(NamedTuple):
    """An event, with the time, the state and the tangents immediately before it."""

    event: IntScalar
    """A `TapeEvent`."""
    time: Float[AnyArray, ""] | Int[AnyArray, ""]
    """The system time, which is an integer for a map."""
    step_size: FloatScalar
    """The step size in system time. It is zero in a lane that waits for the others."""
    y: PyTree[Array]
    """The pair (state, tangents), in the stepper's layout."""
    extras: PyTree[Array] = None
    """Further values that the stepper needs. They are read back as one array, padded with zeros."""


class Tape(NamedTuple):
    """Entries, as the rows of one array, because XLA does not fuse writes to several arrays."""

    rows: Float[Array, "capacity width"]
    entry_count: Int[Array, ""]

    @staticmethod
    def get_row_width(layout: AbstractLayout, extra_count: int = 0) -> int:
        return _HEADER_WIDTH + layout.state_size * (layout.tangent_count + 1) + extra_count

    @classmethod
    def allocate(cls, width: int, capacity: int, dtype: DTypeLike) -> Self:
        return cls(jnp.zeros((capacity, width), dtype), jnp.int32(0))

    def write(self, entry: TapeEntry, *, is_kept: BoolScalar = True) -> Self:
        """Return the tape with `entry` appended. Unless it `is_kept`, the next one replaces it."""
        dtype, time = self.rows.dtype, entry.time
        # A map's integer time takes two columns, because float32 cannot count past 2**24.
        rounded_time = time.astype(dtype)
        time_residual = time - rounded_time.astype(time.dtype)
        columns = entry.event, rounded_time, time_residual, entry.step_size, entry.y, entry.extras
        row = jnp.concatenate([jnp.asarray(x, dtype).reshape(-1) for x in jax.tree.leaves(columns)])
        row = jnp.pad(row, (0, self.rows.shape[1] - len(row)))
        rows = jax.lax.dynamic_update_index_in_dim(
            self.rows, row, self.entry_count, 0, allow_negative_indices=False
        )
        return type(self)(rows, self.entry_count + is_kept)

    def read(self, index: IntScalar, layout: AbstractLayout, time_dtype: DTypeLike) -> TapeEntry:
        row = jax.lax.dynamic_index_in_dim(
            self.rows, index, keepdims=False, allow_negative_indices=False
        )
        # XLA 0.12 does not fuse a loop in which many operations read a large array.
        row = jax.lax.optimization_barrier(row)
        extras_start = self.get_row_width(layout)
        vectors = row[_HEADER_WIDTH:extras_start]
        vectors = vectors.reshape(layout.tangent_count + 1, layout.state_size)
        if isinstance(layout, ScalarLayout):
            vectors = layout.split(vectors)
        time = row[_TIME_COLUMN].astype(time_dtype) + row[_TIME_RESIDUAL_COLUMN].astype(time_dtype)
        return TapeEntry(
            event=row[_EVENT_COLUMN].astype(jnp.int32),
            time=time,
            step_size=row[_SIZE_COLUMN],
            y=(vectors[0], vectors[1:]),
            extras=row[extras_start:],
        )
