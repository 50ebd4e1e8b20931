"""The kinds of asymptotic Lyapunov vector, each as a backward pass over a `ForwardRecording`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lyapjax.core.typing import IntScalar
from lyapjax.engine.vectors.adjoint import AdjointPass
from lyapjax.engine.vectors.ginelli import GinelliPass
from lyapjax.engine.vectors.recording import (
    DeferredVectors,
    ForwardRecording,
    RecordedSegment,
    SegmentVectors,
    Transitions,
)

type BackwardPass = Callable[[RecordedSegment], DeferredVectors]
"""A stateful function that must be called on each segment, from the last to the first."""


class VectorKind(NamedTuple):
    make_pass: Callable[[ForwardRecording, int, IntScalar], BackwardPass]
    """A function of the recording, the number of requested vectors and the seed."""
    needs_past: bool = True
    """Whether the vectors converge over the orbit before them."""
    needs_future: bool = True
    """Whether the vectors converge over the orbit after them."""


def _make_gram_schmidt_pass(recording: ForwardRecording, k: int, seed: IntScalar) -> BackwardPass:
    """Return the pass for backward vectors, which are the tangents of the forward run."""

    def compute_vectors(transitions: Transitions) -> SegmentVectors:
        # The frames of windows that deferred their factorization are not yet orthonormal.
        q, r = np.linalg.qr(transitions.frames.mT)
        diagonal = np.diagonal(r, axis1=1, axis2=2)
        signs = np.where(diagonal < 0, -1, 1)[:, None]
        growth = transitions.growth + np.diff(np.log(np.abs(diagonal)), axis=0)
        return SegmentVectors(q * signs, growth)

    return lambda segment: functools.partial(compute_vectors, recording.get_transitions(segment))


def _make_dual_pass(recording: ForwardRecording, k: int, seed: IntScalar) -> BackwardPass:
    """Return the pass for adjoint vectors.

    The leading k of them are dual to the covariant vectors V, and span the same space as the
    forward vectors F. They are therefore the columns of F (Vᵀ F)⁻¹, normalized.
    """
    covariant_pass, forward_pass = GinelliPass(recording), AdjointPass(recording, seed)

    def compute_vectors(
        compute_covariant: DeferredVectors, compute_forward: DeferredVectors
    ) -> SegmentVectors:
        covariant, basis = compute_covariant(), compute_forward().vectors[..., :k]
        duals = np.linalg.solve(basis.mT @ covariant.vectors[..., :k], basis.mT).mT
        norms = np.linalg.norm(duals, axis=1)
        growth = covariant.growth[:, :k] - np.diff(np.log(norms), axis=0)
        return SegmentVectors(duals / norms[:, None], growth)

    return lambda segment: functools.partial(
        compute_vectors, covariant_pass(segment), forward_pass(segment)
    )


VECTOR_KINDS = {
    "covariant": VectorKind(lambda recording, k, seed: GinelliPass(recording)),
    "backward": VectorKind(_make_gram_schmidt_pass, needs_future=False),
    "forward": VectorKind(
        lambda recording, k, seed: AdjointPass(recording, seed), needs_past=False
    ),
    "adjoint": VectorKind(_make_dual_pass),
}
