"""The estimator for gradient-boosted trees."""

from __future__ import annotations

import dataclasses
import math

import jax
import numpy as np
from jaxtyping import Float32, Float64

from lyapjax.core.memory import require_memory
from lyapjax.core.validation import check_integer, check_real, check_seed
from lyapjax.engine.execution.threads import count_workers, map_parallel
from lyapjax.surrogates.trees.arrays import compute_binary_scale, pad_to_length
from lyapjax.surrogates.trees.binning import MAX_BINS, bin_features
from lyapjax.surrogates.trees.boosting import (
    BoostingSettings,
    estimate_peak_words,
    get_padded_length,
    run_boosting,
)
from lyapjax.surrogates.trees.complete_forest import MAX_DEPTH, CompleteForest
from lyapjax.surrogates.trees.estimator import TreeEstimator

_DEFAULT_SAMPLE_SIZE_RANGE = 2**14, 2**16
"""A smaller sample would save little time, and a larger one would add little accuracy."""
_MAX_INPUT_ELEMENTS = 2**32
"""The binned inputs are indexed with uint32."""
_MAX_L2_REGULARIZATION = 1e15
"""The split criterion squares this value, which must not overflow float32."""


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class BoostedTrees(TreeEstimator[CompleteForest]):
    """Least-squares gradient boosting on binned features, with separate trees for each output.

    With `subsample=1`, the algorithm is that of scikit-learn's `HistGradientBoostingRegressor`
    with `max_leaf_nodes=None` and `early_stopping=False`.

    Args:
        max_iter: The number of trees for each output.
        learning_rate: The shrinkage factor on each tree's values, above 0 and below 2.
        max_depth: The depth of every tree, from 1 to 12. Prediction is fastest up to 6.
        min_samples_leaf: The minimum number of examples of the tree's subsample in a leaf.
        l2_regularization: The L2 penalty on leaf values. It acts as this many additional examples
            with zero residual in every leaf.
        max_bins: The maximum number of quantile bins for each feature, up to 256.
        subsample: The fraction of the examples that is used to choose a tree's splits. None uses
            half, limited to between 16,384 and 65,536. Leaf values use all examples.
        random_state: An integer seed for subsampling. None is equivalent to 0.

    Example:
        >>> x = np.linspace(0, 6, 500)[:, None]
        >>> BoostedTrees().fit(x, np.sin(x)).score(x, np.sin(x)) > 0.999
        True
    """

    max_iter: int = 100
    learning_rate: float = 0.1
    max_depth: int = 6
    min_samples_leaf: int = 20
    l2_regularization: float = 0.0
    max_bins: int = 255
    subsample: float | None = None
    random_state: int | None = None

    @property
    def n_iter_(self) -> int:
        """The number of trees fitted for each output."""
        return int(self.forest_.tree_count)

    def _fit_forest(
        self, x: Float32[np.ndarray, "m features"], y: Float64[np.ndarray, "m k"]
    ) -> CompleteForest:
        example_count, feature_count = x.shape
        settings = self._resolve_settings(example_count)
        max_bins = check_integer("max_bins", self.max_bins, minimum=2, maximum=MAX_BINS)
        seed = 0 if self.random_state is None else check_seed(self.random_state, "random_state")
        _check_problem_size(x.shape, y.shape[1], settings)

        permutation = np.random.default_rng(seed).permutation(example_count)
        bins, edges = bin_features(x, max_bins)
        shuffled_bins = jax.device_put(
            pad_to_length(bins.take(permutation, 1), get_padded_length(example_count), axis=1)
        )
        scale = np.array([compute_binary_scale(column) for column in y.T])
        mean = (y / scale).mean(axis=0)
        centered = (y / scale - mean).astype(np.float32)[permutation]
        trees_by_output = map_parallel(
            lambda column: run_boosting(shuffled_bins, column, settings), list(centered.T)
        )
        trees = jax.tree.map(lambda *fields: np.stack(fields), *trees_by_output)
        return CompleteForest.from_arrays(
            feature_count,
            feature=trees.feature.astype(np.int32),
            threshold=edges[trees.feature, trees.cut],
            value=trees.value,
            offset=mean * scale,
            scale=scale,
        )

    def _resolve_settings(self, example_count: int) -> BoostingSettings:
        learning_rate = check_real("learning_rate", self.learning_rate)
        l2_penalty = check_real("l2_regularization", self.l2_regularization)
        if not 0 < learning_rate < 2:
            raise ValueError(
                f"`learning_rate` must be between 0 and 2 to converge, not {learning_rate:g}."
            )
        if not 0 <= l2_penalty <= _MAX_L2_REGULARIZATION:
            raise ValueError(
                f"`l2_regularization` must be from 0 to {_MAX_L2_REGULARIZATION:g}, "
                f"not {l2_penalty:g}."
            )
        min_leaf_size = check_integer("min_samples_leaf", self.min_samples_leaf, minimum=1)
        return BoostingSettings(
            tree_count=check_integer("max_iter", self.max_iter, minimum=1),
            depth=check_integer("max_depth", self.max_depth, minimum=1, maximum=MAX_DEPTH),
            min_leaf_size=min(min_leaf_size, example_count),
            sample_size=self._resolve_sample_size(example_count),
            learning_rate=np.float32(learning_rate),
            l2_penalty=np.float32(l2_penalty),
        )

    def _resolve_sample_size(self, example_count: int) -> int:
        if self.subsample is None:
            half = math.ceil(example_count / 2)
            return min(example_count, int(np.clip(half, *_DEFAULT_SAMPLE_SIZE_RANGE)))
        fraction = check_real("subsample", self.subsample)
        if not 0 < fraction <= 1:
            raise ValueError(f"`subsample` must be above 0 and at most 1, not {fraction:g}.")
        return math.ceil(fraction * example_count)


def _check_problem_size(
    shape: tuple[int, ...], output_count: int, settings: BoostingSettings
) -> None:
    example_count, feature_count = shape
    forest_words = 8 * output_count * settings.tree_count * 2**settings.depth
    require_memory(
        estimate_peak_words(shape, settings, worker_count=count_workers(output_count))
        + forest_words,
        np.dtype(np.int64),
        f"Boosting on {example_count:,} examples of {feature_count:,} features",
        "Use fewer examples or features, or reduce `max_depth` or `max_iter`",
    )
    if get_padded_length(example_count) * feature_count >= _MAX_INPUT_ELEMENTS:
        raise ValueError(
            f"`X` has shape {shape}, but boosting requires fewer than 2³² elements after padding. "
            "Use fewer examples."
        )
