"""Gradient boosting of one output, with complete trees grown level by level from histograms.

Each example contributes one packed int64: its residual in fixed point in the high 32 bits, and a
count of 1 in the low 32 bits. One addition then updates both the sum and the count of a bin. The
sums are exact, so they do not depend on the order in which a device adds them.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int, Int64, Integer, UInt, UInt8, UInt32

from lyapjax.compiler.backend import get_backend, jit_with_wide_vectors
from lyapjax.core.typing import AnyArray
from lyapjax.surrogates.trees.arrays import (
    gather,
    pad_to_length,
    round_up_to_power_of_two,
    slice_last_axis,
)
from lyapjax.surrogates.trees.binning import MAX_BINS
from lyapjax.surrogates.trees.complete_forest import evaluate_tree

_MIN_COMPILED_DEPTH = 6
"""All depths up to this one use the same compiled program."""
_BLOCK_SIZE = 512
"""The number of examples that a CPU passes through a finished tree while they are in its cache."""
_MAX_FEATURE_GROUP_SIZE = 24
"""The number of histograms that are separate operations, which XLA distributes over the cores."""
_GAIN_TOLERANCE = 1e-12
"""The relative gain that float32 rounding can produce in a node whose residuals are all equal."""
_FIXED_POINT_SCALE = 2.0**30
"""The sum of all absolute residuals in fixed point, so that any partial sum fits in 32 bits."""


class BoostingSettings(NamedTuple):
    tree_count: int
    depth: int
    min_leaf_size: int
    sample_size: int
    """The number of examples that determine a tree's splits. Leaf values use all examples."""
    learning_rate: np.float32
    l2_penalty: np.float32


class BinnedTree(NamedTuple):
    """A complete tree on binned features. With a leading axis, a sequence of trees."""

    feature: UInt32[AnyArray, "*trees leaves-1"]
    cut: UInt32[AnyArray, "*trees leaves-1"]
    """The highest bin that goes to the left child."""
    value: Float32[AnyArray, "*trees leaves"]


class _StaticShape(NamedTuple):
    """The sizes for which a boosting round is compiled."""

    depth: int
    sample_length: int


def get_padded_length(example_count: int) -> int:
    """Round `example_count` up to a multiple of 1,024, adding at most 1/8 to a large count."""
    multiple = max(2 * _BLOCK_SIZE, round_up_to_power_of_two(example_count) // 16)
    return example_count + -example_count % multiple


def estimate_peak_words(
    shape: tuple[int, ...], settings: BoostingSettings, *, worker_count: int
) -> int:
    """Return the peak memory in 64-bit words, with `worker_count` outputs boosted concurrently."""
    example_count, feature_count = shape
    histogram_words = feature_count * MAX_BINS * 2 ** max(settings.depth, _MIN_COMPILED_DEPTH)
    worker_words = histogram_words + example_count * (8 + feature_count // 8)
    return example_count * feature_count + worker_count * worker_words


def run_boosting(
    bins: UInt8[Array, "features padded"], y: Float32[np.ndarray, " m"], settings: BoostingSettings
) -> BinnedTree:
    """Return the trees for the centered targets `y`. The examples must be in random order."""
    shape = _StaticShape(
        max(settings.depth, _MIN_COMPILED_DEPTH), get_padded_length(settings.sample_size)
    )
    # Successive samples are contiguous ranges that cover the examples, so that every example is
    # used about equally often.
    sample_count = math.ceil(len(y) / settings.sample_size)
    sample_starts = np.linspace(0, len(y) - settings.sample_size, sample_count).astype(int)
    trees = []
    with jax.enable_x64(True):
        residuals, constants = jax.device_put((pad_to_length(y, bins.shape[1]), (len(y), settings)))
        for sample_start in np.resize(sample_starts, settings.tree_count):
            residuals, tree = _run_round_jitted(shape, bins, residuals, sample_start, *constants)
            trees.append(tree)
    stacked = BinnedTree(*map(np.stack, zip(*jax.device_get(trees), strict=True)))
    # Remove the compiled levels below `settings.depth`, on which every example goes left.
    leaf_count = 2**settings.depth
    return BinnedTree(
        feature=stacked.feature[:, : leaf_count - 1],
        cut=stacked.cut[:, : leaf_count - 1],
        value=stacked.value[:, :: stacked.value.shape[1] // leaf_count],
    )


def _pack(residuals: Float32[Array, " m"]) -> Int64[Array, " m"]:
    """Pack `residuals`, whose absolute values must sum to at most 1."""
    return (jnp.round(residuals * _FIXED_POINT_SCALE).astype(jnp.int32).astype(jnp.int64) << 32) + 1


def _unpack(
    packed: Int64[Array, "*shape"],
) -> tuple[Float32[Array, "*shape"], Float32[Array, "*shape"]]:
    """Return the sums of the residuals, and the counts."""
    sums, counts = (packed >> 32).astype(jnp.int32), packed.astype(jnp.int32)
    return sums.astype(jnp.float32) * (1 / _FIXED_POINT_SCALE), counts.astype(jnp.float32)


def _sum_by_index(
    length: int, indices: Integer[Array, " m"], packed: Int64[Array, " m"]
) -> Int64[Array, " length"]:
    zeros = jnp.zeros(length, packed.dtype)
    return zeros.at[indices].add(packed, mode="promise_in_bounds", wrap_negative_indices=False)


def _to_histogram_slots(bins: UInt8[Array, "features m"]) -> UInt8[Array, "features m"]:
    """Return each bin's flat index in a 16 × 16 histogram: bin 16i + j is in row j, column i."""
    return bins << 4 | bins >> 4


def _compute_histograms(
    slots: UInt8[Array, "features m"],
    node: UInt32[Array, " m"],
    packed: Int64[Array, " m"],
    node_count: int,
) -> Int64[Array, "features nodes 16 16"]:
    feature_count, example_count = slots.shape

    def compute_group(group: UInt8[Array, "group m"]) -> Array:
        length = node_count * MAX_BINS
        return jnp.stack([_sum_by_index(length, node * MAX_BINS + slot, packed) for slot in group])

    group_count = math.ceil(feature_count / _MAX_FEATURE_GROUP_SIZE)
    padded_slots = jnp.pad(slots, [(0, -feature_count % group_count), (0, 0)])
    groups = padded_slots.reshape(group_count, -1, example_count)
    return jax.lax.map(compute_group, groups).reshape(-1, node_count, 16, 16)[:feature_count]


def _compute_prefix_sums(
    histograms: Int64[Array, "features 16 16"],
) -> Int64[Array, "features 16 16"]:
    """Return cumulative sums in bin order. In this layout, most additions are of whole rows."""
    within_column = list(itertools.accumulate(jnp.unstack(histograms, axis=1)))
    preceding_columns = jnp.cumsum(within_column[-1], axis=1) - within_column[-1]
    return jnp.stack(within_column, axis=1) + preceding_columns[:, None]


def _find_best_split(
    histograms: Int64[Array, "features 16 16"], settings: BoostingSettings
) -> UInt32[Array, " 2"]:
    """Return a node's feature and cut. If no split has a gain, the cut sends everything left."""
    prefix_sums = _compute_prefix_sums(histograms)
    packed_total = prefix_sums[0, -1, -1]
    left_sum, left_count = _unpack(prefix_sums)
    right_sum, right_count = _unpack(packed_total - prefix_sums)
    total, count = _unpack(packed_total)
    # The gain is left_sum² / a + right_sum² / b − total² / (count + l2_penalty). It is proportional
    # to contrast − cost, which is computed without cancellation.
    a, b = left_count + settings.l2_penalty, right_count + settings.l2_penalty
    is_valid = jnp.minimum(left_count, right_count) >= settings.min_leaf_size
    contrast = jnp.where(is_valid, (left_sum * b - right_sum * a) ** 2 / (a * b), 0)
    cost = total**2 * (settings.l2_penalty / (count + settings.l2_penalty) + _GAIN_TOLERANCE)
    max_contrast = contrast.max(axis=(1, 2))
    feature = max_contrast.argmax()
    cut = jnp.where(max_contrast[feature] > cost, contrast[feature].T.argmax(), MAX_BINS - 1)
    return jnp.uint32([feature, cut])


def _find_splits(
    bins: UInt8[Array, "features m"],
    packed: Int64[Array, " m"],
    leaf_count: int,
    settings: BoostingSettings,
) -> tuple[UInt32[Array, " m"], UInt32[Array, "2 leaves-1"]]:
    """Return the leaf of each example of a sample, and the feature and the cut of each node."""
    example_indices, slots = jnp.arange(len(packed), dtype=jnp.uint32), _to_histogram_slots(bins)

    def split_level(level: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        node, splits = carry  # `node` is the index of each example's node within the level.
        first_node = (1 << level) - 1
        histograms = _compute_histograms(slots, node, packed, leaf_count // 2)

        def split_node(i: Array, splits: Array) -> Array:
            return splits.at[:, first_node + i].set(_find_best_split(histograms[:, i], settings))

        splits = jax.lax.fori_loop(0, first_node + 1, split_node, splits)
        feature, cut = slice_last_axis(splits, first_node, leaf_count // 2)
        tested_bins = gather(bins.ravel(), gather(feature * len(packed), node) + example_indices)
        return 2 * node + (tested_bins > gather(cut, node)), splits

    no_splits = jnp.tile(jnp.uint32([[0], [MAX_BINS - 1]]), leaf_count - 1)
    node, splits = jax.lax.fori_loop(
        0, settings.depth, split_level, (example_indices * 0, no_splits)
    )
    return node * jnp.uint32(leaf_count >> settings.depth), splits


def _find_leaves(
    bins: UInt8[Array, "features m"],
    feature: UInt32[Array, " leaves-1"],
    cut: UInt32[Array, " leaves-1"],
) -> UInt[Array, " m"]:
    leaf_indices = jnp.arange(len(cut) + 1, dtype=np.min_scalar_type(len(cut)))
    block_size = _BLOCK_SIZE if get_backend().prefers_small_blocks else bins.shape[1]

    def evaluate_block(start: Array) -> Array:
        block = slice_last_axis(bins, start, block_size)
        return evaluate_tree(block, feature, cut.astype(bins.dtype), leaf_indices)

    return jax.lax.map(evaluate_block, jnp.arange(0, bins.shape[1], block_size)).ravel()


def _run_round(
    shape: _StaticShape,
    bins: UInt8[Array, "features padded"],
    residuals: Float32[Array, " padded"],
    sample_start: Int[Array, ""],
    example_count: Int[Array, ""],
    settings: BoostingSettings,
) -> tuple[Float32[Array, " padded"], BinnedTree]:
    """Fit one tree to `residuals`, and return the new residuals and the tree."""
    leaf_count = 2**shape.depth
    indices = jnp.arange(len(residuals), dtype=jnp.int32)
    is_example = indices < example_count
    l1_norm = jnp.maximum(jnp.abs(residuals).sum(where=is_example), jnp.finfo(jnp.float32).tiny)
    packed = jnp.where(is_example, _pack(residuals / l1_norm), 0)
    is_sampled = (sample_start <= indices) & (indices < sample_start + settings.sample_size)
    packed_sample = jnp.where(is_sampled, packed, 0)
    leaf, (feature, cut) = _find_splits(
        slice_last_axis(bins, sample_start, shape.sample_length),
        slice_last_axis(packed_sample, sample_start, shape.sample_length),
        leaf_count,
        settings,
    )
    if shape.sample_length < len(residuals):
        leaf = _find_leaves(bins, feature, cut)
    sums, counts = _unpack(_sum_by_index(leaf_count, leaf, packed))
    value = settings.learning_rate * l1_norm * sums / jnp.maximum(counts + settings.l2_penalty, 1)
    return residuals - gather(value, leaf), BinnedTree(feature, cut, value)


_run_round_jitted = jit_with_wide_vectors(_run_round, static_argnums=0, donate_argnums=2)
