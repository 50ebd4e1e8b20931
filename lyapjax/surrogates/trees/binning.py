"""Quantization of each feature to at most 256 bins. It runs in NumPy, which sorts faster."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float32, UInt8

from lyapjax.engine.execution.threads import map_parallel
from lyapjax.surrogates.trees.arrays import compute_threshold, pad_to_length

MAX_BINS = 256


def bin_features(
    x: Float32[np.ndarray, "m features"], max_bins: int
) -> tuple[UInt8[np.ndarray, "features m"], Float32[np.ndarray, "features 256"]]:
    """Return the bin index of each value, and the upper edge of each bin (infinite if unused)."""

    def bin_column(column: Float32[np.ndarray, " m"]) -> tuple[np.ndarray, np.ndarray]:
        edges = _compute_edges(np.sort(column), max_bins)
        bins = np.searchsorted(edges, column).astype(np.uint8)
        return bins, pad_to_length(edges, MAX_BINS, np.inf)

    bins, edges = zip(*map_parallel(bin_column, list(x.T)), strict=True)
    return np.stack(bins), np.stack(edges)


def _compute_edges(
    sorted_values: Float32[np.ndarray, " m"], max_bins: int
) -> Float32[np.ndarray, " edges"]:
    """Return an edge in each gap between distinct values or, if too many, at each quantile."""
    gaps = np.flatnonzero(sorted_values[:-1] < sorted_values[1:])
    if len(gaps) >= max_bins:
        quantile_indices = np.arange(1, max_bins) * len(sorted_values) // max_bins - 1
        gaps = np.unique(gaps.take(np.searchsorted(gaps, quantile_indices), mode="clip"))
    return compute_threshold(sorted_values[gaps], sorted_values[gaps + 1])
