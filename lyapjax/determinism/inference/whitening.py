"""PCA whitening of the inputs, so that correlated units do not make the fit ill-conditioned."""

from __future__ import annotations

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from lyapjax.determinism.inference.noise import NoiseModel

_MIN_SPREAD = 1e-13
"""Axes with a smaller standard deviation contain only rounding error, and are dropped."""
_NOISE_EDGE_MARGIN = 1.2
"""The allowance for finite-sample fluctuation above the Marchenko-Pastur edge."""


@dataclasses.dataclass(frozen=True)
class Whitening:
    design: Float[np.ndarray, "pairs axes+1"]
    """The whitened inputs and a column of ones for the bias. The columns are orthogonal."""
    spreads: Float[np.ndarray, " axes"]
    """The standard deviation of the inputs along each principal axis."""
    axes: Float[np.ndarray, "axes n"]
    mean: Float[np.ndarray, " n"]

    @classmethod
    def from_inputs(cls, inputs: Float[np.ndarray, "pairs n"]) -> Self:
        scale, mean = len(inputs) ** 0.5, inputs.mean(axis=0)
        scores, spreads, axes = np.linalg.svd((inputs - mean) / scale, full_matrices=False)
        is_kept = spreads > _MIN_SPREAD
        design = np.column_stack([scores[:, is_kept] * scale, np.ones(len(inputs))])
        return cls(design, spreads[is_kept], axes[is_kept], mean)

    def compute_prior_precisions(self, weight_variance: float) -> Float[np.ndarray, " axes+1"]:
        """Return the inverse prior variance of the coefficient of each column of `design`."""
        bias_variance = max(weight_variance, 1) * (1 + len(self.mean))
        return 1 / np.append(weight_variance * self.spreads**2, bias_variance)

    def build_parameter_transform(
        self, axis_scales: Float[np.ndarray, " axes"] | float = 1.0
    ) -> Float[np.ndarray, "axes+1 n+1"]:
        """Return the matrix that maps coefficients, times `axis_scales`, to weights and a bias."""
        weights = self.axes * (axis_scales / self.spreads)[:, None]
        bias_row = np.append(np.zeros(len(self.mean)), 1)
        return np.vstack([np.column_stack([weights, -weights @ self.mean]), bias_row])

    def find_resolved_axes(
        self, noise: NoiseModel, is_predictive: Bool[np.ndarray, " axes"]
    ) -> Bool[np.ndarray, " axes"]:
        """Return whether the variance along each axis exceeds that of observation noise.

        Pure noise has sample variances up to the Marchenko-Pastur edge. Process noise is part of
        the true state, so it does not count against an axis that predicts the next state.
        """
        edge = _NOISE_EDGE_MARGIN * (1 + (len(self.mean) / len(self.design)) ** 0.5) ** 2
        noise_variances = np.where(is_predictive, noise.observation_variance, noise.output_variance)
        return self.spreads**2 > edge * noise_variances

    def compute_unresolved_fractions(
        self, is_resolved: Bool[np.ndarray, " axes"]
    ) -> Float[np.ndarray, " n+1"]:
        """Return the squared component of each weight and the bias outside the resolved axes."""
        resolved_axes = self.axes[is_resolved]
        directions = np.column_stack([np.eye(len(self.mean)), -self.mean])
        return np.sum((directions - resolved_axes.T @ (resolved_axes @ directions)) ** 2, axis=0)
