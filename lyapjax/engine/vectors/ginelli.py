"""Covariant Lyapunov vectors by Ginelli's algorithm.

The covariant vectors are the columns of Q C, where Q holds the tangents of the forward run and C is
an upper triangular matrix of coefficients. A factorization with R = D U relates the coefficients
before and after it by C = R⁻¹ C', up to the scale of each column. Iterated backward, a generic
combination of the first j tangents converges to the direction in their span that grows least, which
is the j-th covariant vector.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from lyapjax.core.typing import AnyArray, IntScalar
from lyapjax.engine.qr.factorization import MAX_UNROLLED_SIZE
from lyapjax.engine.qr.triangular_factor import compute_scale_ratios, multiply_matrices
from lyapjax.engine.vectors.recording import (
    DeferredVectors,
    ForwardRecording,
    RecordedSegment,
    SegmentVectors,
    pad_rows,
)

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_write_row = functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0)


class GinelliPass:
    """Computes covariant vectors. Call it on each segment of `recording`, from last to first."""

    def __init__(self, recording: ForwardRecording) -> None:
        self._recording = recording
        # The final tangents are generic, so the identity is a generic initial value of C.
        stepper = recording.stepper
        self._coefficients: AnyArray = np.eye(stepper.layout.tangent_count, dtype=stepper.dtype)

    def __call__(self, segment: RecordedSegment) -> DeferredVectors:
        transitions = self._recording.get_transitions(segment)
        capacity, boundary_count = self._recording.capacity, segment.window_count + 1
        factorized = transitions.factorized_indices
        self._coefficients, coefficient_table = _iterate_coefficients(
            self._coefficients,
            pad_rows(transitions.uppers, capacity),
            pad_rows(transitions.growth[factorized], capacity),
            np.int32(len(factorized)),
        )

        def compute_vectors() -> SegmentVectors:
            # C is constant between factorizations, so each boundary uses that of the next one.
            table_indices = np.searchsorted(factorized, np.arange(boundary_count)).astype(np.int32)
            padded_table = _combine_tangents(
                pad_rows(transitions.frames, capacity + 1),
                coefficient_table,
                pad_rows(table_indices, capacity + 1),
                np.int32(boundary_count),
            )
            vector_table = np.asarray(padded_table)[:boundary_count]
            # The growth is the change of ln |Q C|, plus the factor by which C was rescaled.
            growth = np.diff(vector_table[:, 0], axis=0)
            coefficient_log_norms = np.asarray(coefficient_table)[: len(factorized), 0]
            growth[factorized] += transitions.growth[factorized] - coefficient_log_norms
            return SegmentVectors(vector_table[:, 1:], growth)

        return compute_vectors


@jax.jit
def _iterate_coefficients(
    final_coefficients: Float[Array, "k k"],
    uppers: Float[Array, "capacity k k"],
    growth: Float[Array, "capacity k"],
    factorization_count: IntScalar,
) -> tuple[Float[Array, "k k"], Float[Array, "capacity+1 1+k k"]]:
    """Iterate C = U⁻¹ (D⁻¹ C' D) backward, and return the first C and a table of all of them.

    The table has the `_normalize_columns` of C before each factorization and after the last. The
    factor D on the right only scales the columns, and keeps the entries within range.
    """

    def step_backward(iteration: Int[Array, ""], carry: tuple[Array, Array]) -> tuple[Array, Array]:
        coefficients, table = carry
        index = factorization_count - 1 - iteration
        upper = uppers[index]
        scaled = coefficients * compute_scale_ratios(growth[index], growth[index])
        row = _normalize_columns(_solve_unit_triangular(upper, scaled))
        return row[1:], _write_row(table, row, index)

    k = len(final_coefficients)
    table = jnp.zeros((len(uppers) + 1, k + 1, k), final_coefficients.dtype)
    table = _write_row(table, _normalize_columns(final_coefficients), factorization_count)
    return jax.lax.fori_loop(0, factorization_count, step_backward, (final_coefficients, table))


@jax.jit
def _combine_tangents(
    frames: Float[Array, "boundaries k n"],
    coefficient_table: Float[Array, "boundaries 1+k k"],
    table_indices: Int[Array, " boundaries"],
    boundary_count: IntScalar,
) -> Float[Array, "boundaries 1+n k"]:
    """Return the `_normalize_columns` of Q C at each of the first `boundary_count` boundaries."""

    def write_vectors(index: Int[Array, ""], table: Array) -> Array:
        vectors = multiply_matrices(frames[index].T, coefficient_table[table_indices[index], 1:])
        return _write_row(table, _normalize_columns(vectors), index)

    capacity, k, n = frames.shape
    table = jnp.zeros((capacity, n + 1, k), frames.dtype)
    return jax.lax.fori_loop(0, boundary_count, write_vectors, table)


def _normalize_columns(columns: Float[Array, "m k"]) -> Float[Array, "1+m k"]:
    """Return a row with the log of each column's norm, stacked above the normalized columns."""
    squares = jnp.sum(columns**2, axis=0, keepdims=True)
    return jnp.concatenate([jnp.log(squares) / 2, columns * (1 / jnp.sqrt(squares))])


def _solve_unit_triangular(
    upper: Float[Array, "k k"], right_side: Float[Array, "k k"]
) -> Float[Array, "k k"]:
    k = len(upper)
    if k > MAX_UNROLLED_SIZE:
        return solve_triangular(upper, right_side, unit_diagonal=True)
    # At this size, a library call would cost more than the rest of the loop.
    rows = list(right_side)
    for i in reversed(range(k)):
        rows[i] -= sum(upper[i, j] * rows[j] for j in range(i + 1, k))
    return jnp.stack(rows)
