"""A partition of the training inputs into clusters, each with its own covariance."""

from __future__ import annotations

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray

_MAX_AXIS_COUNT = 24
_MAX_REGION_COUNT = 64
_MAX_SAMPLE_SIZE = 16_384
"""The number of training inputs that are clustered."""
_MIN_POINTS_PER_DIMENSION = 10
"""Limits the number of clusters, so that an average one has enough points for a covariance."""
_MIN_REGION_WIDTH = 1e-3
"""A lower bound on a region's standard deviation along any axis, in standardized units."""
_SUBSPACE_ITERATION_COUNT = 3
_K_MEANS_ITERATION_COUNT = 8


@pytree
class Regions:
    """Ellipsoids around clusters of inputs, which cover an attractor more tightly than a box.

    An input has `d` coordinates: its projections on the principal axes, and the residual's norm.
    """

    principal_axes: Float[Array, "features d-1"]
    centers: Float[Array, "regions d"]
    whitening: Float[Array, "regions d d"]
    """The inverse Cholesky factor of each region's covariance."""

    @classmethod
    def fit(cls, states: Float[np.ndarray, "m history n"]) -> Self:
        rng = np.random.default_rng(0)
        indices = rng.permutation(len(states))[:_MAX_SAMPLE_SIZE]
        sample = states[indices].reshape(len(indices), -1)
        axes = _estimate_principal_axes(sample, rng)
        points = np.asarray(_project(axes, sample), float)
        dimension = points.shape[1]
        clusters = _run_k_means(points)
        centers = np.array([cluster.mean(axis=0) for cluster in clusters])
        covariances = np.array([np.cov(cluster.T, bias=True) for cluster in clusters])
        # The mean covariance regularizes that of a cluster with few points.
        sizes = np.array([len(cluster) for cluster in clusters])[:, None, None]
        covariances = np.where(
            sizes > 2 * dimension, covariances, covariances + covariances.mean(axis=0)
        )
        cholesky = np.linalg.cholesky(covariances + _MIN_REGION_WIDTH**2 * np.eye(dimension))
        whitening = np.linalg.inv(cholesky)
        return cls(*(jnp.asarray(array, np.float32) for array in (axes, centers, whitening)))

    def find_nearest(self, states: Float[Array, "m history n"]) -> Int[Array, " m"]:
        """Return the index of the center at the least Euclidean distance from each input."""
        return jnp.argmin(jnp.sum(self._compute_offsets(states) ** 2, axis=-1), axis=0)

    def compute_distance(self, states: Float[Array, "m history n"]) -> Float[Array, " m"]:
        """Return the least Mahalanobis distance of each input from any region."""
        offsets = self._compute_offsets(states)
        whitened = jnp.einsum("rma,rba->rmb", offsets, self.whitening, precision="highest")
        return jnp.sqrt(jnp.min(jnp.sum(whitened**2, axis=-1), axis=0))

    def _compute_offsets(self, states: Float[Array, "m history n"]) -> Float[Array, "regions m d"]:
        with jax.default_matmul_precision("highest"):
            points = _project(self.principal_axes, states.reshape(len(states), -1))
        return jnp.subtract(points, self.centers[:, None])


def _estimate_principal_axes(
    sample: Float[np.ndarray, "m features"], rng: np.random.Generator
) -> Float[np.ndarray, "features d-1"]:
    """Return an orthonormal basis of the leading principal subspace, by subspace iteration."""
    feature_count = sample.shape[1]
    axes = rng.standard_normal((feature_count, min(feature_count, _MAX_AXIS_COUNT)), np.float32)
    for _ in range(_SUBSPACE_ITERATION_COUNT):
        axes = np.linalg.qr(sample.T @ (sample @ axes)).Q
    return axes


def _run_k_means(points: Float[np.ndarray, "m d"]) -> list[Float[np.ndarray, "_ d"]]:
    """Return the nonempty clusters of Lloyd's algorithm, started from the first points."""
    point_count, dimension = points.shape
    supported_count = point_count // (_MIN_POINTS_PER_DIMENSION * dimension)
    centers = points[: np.clip(supported_count, 1, _MAX_REGION_COUNT)]
    for _ in range(_K_MEANS_ITERATION_COUNT):
        labels = np.argmin(np.sum(centers**2, 1) - 2 * points @ centers.T, axis=1)
        clusters = [points[labels == label] for label in np.unique(labels)]
        centers = np.array([cluster.mean(axis=0) for cluster in clusters])
    return clusters


def _project(
    axes: Float[AnyArray, "features d-1"], rows: Float[AnyArray, "m features"]
) -> Float[AnyArray, "m d"]:
    xp = rows.__array_namespace__()
    projections = rows @ axes
    residual_norms = xp.linalg.vector_norm(rows - projections @ axes.T, axis=1, keepdims=True)
    return xp.concat([projections, residual_norms], axis=1)
