"""The noise in observed states, estimated from the residuals of a fit."""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

ROUNDING_VARIANCE = np.finfo(float).eps ** 2
"""The minimum noise variance of a float64 state."""
_MAX_SAMPLE_SIZE = 100_000
_REWEIGHTING_ITERATIONS = 4
_MAX_RESIDUAL_TO_MEDIAN = 10
"""A unit with a larger mean squared residual is excluded, because its error is not noise."""
_VARIANCE_FLOOR_FRACTION = 1e-3
"""Of the mean squared residual. It limits the weight of saturated outputs, whose residual is 0."""
_MIN_VARIANCE_RATIO = 1e-6
"""The lower bound on the ratio of the two variances, which keeps both positive."""


class NoiseModel(NamedTuple):
    """Var(residual) = output_variance + input_variance × gain.

    The gain is the squared norm of an output's gradient with respect to the inputs. Observation
    noise contributes equally to both variances, and process noise only to `output_variance`.
    """

    output_variance: float
    input_variance: float

    @property
    def observation_variance(self) -> float:
        return min(self.output_variance, self.input_variance)

    def predict_variances(
        self, gains: Float[np.ndarray, " *shape"]
    ) -> Float[np.ndarray, " *shape"]:
        return self.output_variance + self.input_variance * gains

    @classmethod
    def fit(
        cls,
        squared_residuals: Float[np.ndarray, "units pairs"],
        gains: Float[np.ndarray, "units pairs"],
    ) -> Self:
        """Regress `squared_residuals` on `gains` by iteratively reweighted least squares."""
        mean_squares = squared_residuals.mean(axis=1)
        is_used = mean_squares <= _MAX_RESIDUAL_TO_MEDIAN * np.median(mean_squares)
        stride = max(is_used.sum() * squared_residuals.shape[1] // _MAX_SAMPLE_SIZE, 1)
        squares, gains = (x[is_used, ::stride].ravel() for x in (squared_residuals, gains))
        design, model = np.stack([np.ones_like(gains), gains], axis=1), cls(1.0, 1.0)
        for _ in range(_REWEIGHTING_ITERATIONS):
            variances = model.predict_variances(gains) + _VARIANCE_FLOOR_FRACTION * squares.mean()
            weighted = design * (variances.min() / variances)[:, None] ** 2
            solution = np.linalg.lstsq(weighted.T @ design, weighted.T @ squares)[0]
            min_variance = _MIN_VARIANCE_RATIO * abs(solution).max() + ROUNDING_VARIANCE
            model = cls(*np.maximum(solution, min_variance).tolist())
        return model
