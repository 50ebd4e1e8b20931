"""Prediction intervals and out-of-distribution detection, calibrated on the validation set.

The intervals are normalized split conformal intervals: the conformity score of an example is its
absolute error divided by the error scale of the input region that contains it.
"""

from __future__ import annotations

import math
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from lyapjax.core.pytree import pytree
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import check_real
from lyapjax.surrogates.batching import apply_in_batches
from lyapjax.surrogates.regions import Regions

_MAX_QUANTILE_COUNT = 999
"""The number of stored quantiles of the conformity score. It allows levels up to 0.999."""
_DISTANCE_QUANTILE = 0.999
"""The fraction of the validation inputs that are not flagged as out of distribution."""
_PRIOR_COUNT = 3
"""Pseudo-observations of the overall mean log error in each region, which may have no example."""
_ERROR_FLOOR = 1e-12
"""Added to standardized errors, so that the logarithm of an exact prediction's error is finite."""
_RANK_TOLERANCE = 1e-9
"""Keeps a rounding error in `level * (count + 1)` from raising the rank by one."""


@pytree
class Calibration:
    regions: Regions
    max_distance: Float[AnyArray, ""]
    """The Mahalanobis distance from `regions` above which an input is out of distribution."""
    error_scales: Float[AnyArray, "regions k"]
    """The geometric mean of the standardized absolute error in each region."""
    score_quantiles: Float[AnyArray, "quantiles k"]
    """Evenly spaced quantiles of the conformity score, in ascending order."""

    @classmethod
    def fit(
        cls,
        train_inputs: Float[np.ndarray, "train history n"],
        valid_inputs: Float[np.ndarray, "valid history n"],
        states: Float[np.ndarray, "m history n"],
        errors: Float[np.ndarray, "m k"],
    ) -> Self:
        """Calibrate on the absolute `errors` at `states`. All arguments are standardized."""
        regions = Regions.fit(train_inputs)
        labels = apply_in_batches(Regions.find_nearest, regions, states)
        log_errors = np.log(errors + _ERROR_FLOOR)

        def estimate_error_scales(subset: np.ndarray | slice) -> np.ndarray:
            prior = _PRIOR_COUNT * log_errors[subset].mean(axis=0)
            sums = np.tile(prior, (len(regions.centers), 1))
            np.add.at(sums, labels[subset], log_errors[subset])
            counts = _PRIOR_COUNT + np.bincount(labels[subset], minlength=len(sums))
            return np.exp(sums / counts[:, None])

        # Cross-fitting: each half of the errors is normalized by the scales of the other half.
        is_first_half = np.arange(len(errors)) < len(errors) // 2
        scales = np.where(
            is_first_half[:, None],
            estimate_error_scales(~is_first_half)[labels],
            estimate_error_scales(is_first_half)[labels],
        )
        # Quantile j of q is the score of rank ceil(j (m + 1) / (q + 1)), counted from 1.
        quantile_count = min(len(errors), _MAX_QUANTILE_COUNT)
        j = np.arange(1, quantile_count + 1)
        ranks = -(-j * (len(errors) + 1) // (quantile_count + 1))
        distances = apply_in_batches(Regions.compute_distance, regions, valid_inputs)
        return cls(
            regions=regions,
            max_distance=np.array(max(np.quantile(distances, _DISTANCE_QUANTILE), 1.0), float),
            error_scales=estimate_error_scales(slice(None)),
            score_quantiles=np.sort(errors / scales, axis=0)[ranks - 1],
        )

    def compute_half_width(
        self, states: Float[AnyArray, "m history n"], level: float
    ) -> Float[AnyArray, "m k"]:
        """Return the standardized half-width of the interval whose coverage is `level`."""
        count = len(self.score_quantiles)
        if is_traced(level) or not 0 < check_real("level", level) < 1:
            raise ValueError(f"`level` must be a concrete number between 0 and 1, not {level}.")
        if (rank := math.ceil(level * (count + 1) - _RANK_TOLERANCE)) > count:
            alternative = ", or fit with more validation examples" * (count != _MAX_QUANTILE_COUNT)
            raise ValueError(
                f"`level` is {level}, which the calibration cannot resolve. "
                f"Pass a level of at most {count / (count + 1):.4g}{alternative}."
            )
        return self.get_error_scale(states) * self.score_quantiles[max(rank, 1) - 1]

    def get_error_scale(self, states: Float[AnyArray, "m history n"]) -> Float[AnyArray, "m k"]:
        labels = apply_in_batches(Regions.find_nearest, self.regions, states)
        return get_namespace(labels).asarray(self.error_scales)[labels]

    def is_out_of_distribution(
        self, states: Float[AnyArray, "m history n"]
    ) -> Bool[AnyArray, " m"]:
        distances = apply_in_batches(Regions.compute_distance, self.regions, states)
        return ~(distances <= self.max_distance)  # True for a NaN distance.
