"""Finite-time singular vectors, which stay accurate however far apart their growth rates are.

The propagator over a horizon is never formed. It is kept as Q' D U Qᵀ, with the logarithm of the
diagonal matrix D, so its singular values can span more than the range of floating point.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from scipy.linalg import lapack

from lyapjax.core.formatting import format_value
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import check_finite_array
from lyapjax.engine.vectors.recording import ForwardRecording, SegmentVectors, Transitions

if TYPE_CHECKING:
    from jaxtyping import Float

_MAX_STANDARD_SVD_RANGE = 8.0
"""The range of singular values, in e-folds, up to which the standard SVD loses few digits."""
_DECOUPLING_GAP = 20.0
"""A gap between row scales, in e-folds, beyond which the vectors change by less than rounding."""
_SYMMETRY_TOLERANCE = 1e-6
"""The asymmetry |Nᵢⱼ − Nⱼᵢ| / √(Nᵢᵢ Nⱼⱼ) that a norm matrix may have."""


class _DenseTransitions(NamedTuple):
    """`Transitions` with a matrix U for every window."""

    frames: Float[np.ndarray, "windows+1 n n"]
    uppers: Float[np.ndarray, "windows n n"]
    growth: Float[np.ndarray, "windows n"]

    @classmethod
    def from_transitions(cls, transitions: Transitions) -> _DenseTransitions:
        window_count, n = transitions.growth.shape
        uppers = np.tile(np.eye(n), (window_count, 1, 1))
        uppers[transitions.factorized_indices] = transitions.uppers
        return cls(transitions.frames, uppers, np.asarray(transitions.growth))

    def concatenate(self, later: _DenseTransitions) -> _DenseTransitions:
        return _DenseTransitions(
            np.concatenate([self.frames[:-1], later.frames]),
            np.concatenate([self.uppers, later.uppers]),
            np.concatenate([self.growth, later.growth]),
        )

    def drop_windows(self, count: int) -> _DenseTransitions:
        return _DenseTransitions(self.frames[count:], self.uppers[count:], self.growth[count:])


def factorize_norm(norm: ArrayLike | None, n: int) -> Float[np.ndarray, "n n"]:
    """Return the Cholesky factor L of the user's `norm` N, such that vᵀ N v = |L v|²."""
    if norm is None:
        return np.eye(n)
    matrix = check_finite_array("The entries of `norm`", norm)
    if matrix.shape == (n,):
        matrix = np.diag(matrix)
    if matrix.shape != (n, n):
        raise ValueError(
            f"`norm` has shape {matrix.shape}. Pass {n} weights or a {n} × {n} matrix N, "
            "for the squared length vᵀNv."
        )
    scales = np.sqrt(np.abs(np.diag(matrix)))
    if np.all(np.abs(matrix - matrix.T) <= _SYMMETRY_TOLERANCE * np.outer(scales, scales)):
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrix, upper=True)
    raise ValueError(
        f"`norm` = {format_value(norm)} does not define a norm. Pass positive weights or a "
        "symmetric positive definite matrix."
    )


def generate_singular_vectors(
    recording: ForwardRecording,
    window_lengths: Float[AnyArray, " windows"],
    override_states: Float[AnyArray, "windows n"],
    horizon_window_count: int,
    norm_factor: Float[np.ndarray, "n n"],
) -> Iterator[SegmentVectors]:
    """Yield the singular vectors at the start of each window, in batches of consecutive windows.

    `recording` must have n tangents and no deferral. The growth is the logarithm of the singular
    values over `horizon_window_count` windows, so the last windows only serve as a horizon.
    """
    pending = None
    for rows in recording.iterate_segments(len(window_lengths)):
        recording.extend(window_lengths[rows], override_states=override_states[rows])
        recording.runner.check_failure(recording.stepper, recording.orbit, 0)
        transitions = recording.get_transitions(recording.segments[-1])
        recording.discard_segments()

        latest = _DenseTransitions.from_transitions(transitions)
        pending = latest if pending is None else pending.concatenate(latest)
        ready_count = len(pending.growth) - horizon_window_count + 1
        if ready_count > 0:
            yield _decompose_propagators(pending, ready_count, horizon_window_count, norm_factor)
            pending = pending.drop_windows(ready_count)


def _decompose_propagators(
    transitions: _DenseTransitions,
    count: int,
    horizon_window_count: int,
    norm_factor: Float[np.ndarray, "n n"],
) -> SegmentVectors:
    """Return the singular vectors of the propagators that start at the first `count` windows."""
    growth, upper = transitions.growth[:count].astype(float), transitions.uppers[:count]
    for offset in range(1, horizon_window_count):
        rows = slice(offset, offset + count)
        upper = (transitions.uppers[rows] * _compute_scale_ratios(growth)) @ upper
        growth = growth + transitions.growth[rows]

    # In the coordinates L v, a propagator is an orthogonal matrix times D X, with X well
    # conditioned. The orthogonal matrix does not affect the right singular vectors.
    initial_frames = transitions.frames[:count]
    final_frames = transitions.frames[horizon_window_count : horizon_window_count + count]
    final_r = np.linalg.qr(norm_factor @ final_frames.mT, mode="r")
    inverse_factor = np.linalg.inv(norm_factor)
    x = (final_r * _compute_scale_ratios(growth)) @ upper @ initial_frames @ inverse_factor
    vectors, log_singular_values = _compute_graded_svd(growth, x)
    vectors = inverse_factor @ vectors

    # The sign of each vector makes its largest component positive.
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1, keepdims=True), axis=1)
    return SegmentVectors(vectors * np.sign(largest), log_singular_values)


def _compute_scale_ratios(growth: Float[np.ndarray, "batch n"]) -> Float[np.ndarray, "batch n n"]:
    """Return the matrices whose elementwise product with a triangular U is D⁻¹ U D.

    This is `triangular_factor.compute_scale_ratios` for a batch, in NumPy's float64.
    """
    return np.exp(np.triu(growth[:, None, :] - growth[:, :, None]))


def _compute_graded_svd(
    log_scales: Float[np.ndarray, "batch n"], x: Float[np.ndarray, "batch n n"]
) -> tuple[Float[np.ndarray, "batch n n"], Float[np.ndarray, "batch n"]]:
    """Return the right singular vectors and log singular values of diag(exp(`log_scales`)) `x`."""
    row_norms = np.linalg.norm(x, axis=2)
    log_scales, x = log_scales + np.log(row_norms), x / row_norms[..., None]
    order = np.argsort(-log_scales, axis=1)
    log_scales = np.take_along_axis(log_scales, order, axis=1)
    x = np.take_along_axis(x, order[..., None], axis=1)

    # Clipping the widest gaps and centering the scales keeps the matrices in floating-point range.
    differences = np.diff(log_scales, axis=1, prepend=log_scales[:, :1])
    clipped_scales = np.cumsum(np.maximum(differences, -_DECOUPLING_GAP), axis=1)
    clipped_scales -= clipped_scales[:, -1:] / 2
    matrices = np.exp(clipped_scales)[..., None] * x

    vectors, values, _ = np.linalg.svd(matrices.mT)
    for index in np.flatnonzero(values[:, 0] > np.exp(_MAX_STANDARD_SVD_RANGE) * values[:, -1]):
        # Jacobi's method keeps the relative accuracy of the smallest singular values.
        scaled_values, left, _, work, *_ = lapack.dgejsv(matrices[index].T, joba=0, jobv=3, jobr=0)
        vectors[index], values[index] = left, scaled_values * work[0] / work[1]
    return vectors, np.log(values) + log_scales - clipped_scales
