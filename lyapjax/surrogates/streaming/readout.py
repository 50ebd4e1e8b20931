"""The map from the growth of the tangent basis, and the state, to the exponents."""

from __future__ import annotations

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray
from lyapjax.surrogates.networks import MLP
from lyapjax.surrogates.scaling import Scaler
from lyapjax.surrogates.training import Examples, ProgressCallback, TrainedNetwork, train_network

_RIDGE_PENALTY = 1e-6
"""The L2 regularization per example, on standardized features."""


@pytree
class Readout:
    """A ridge regression, plus a network that is fitted to its residuals.

    If the learned dynamics are accurate, the linear part explains nearly all the variance.
    """

    feature_scaler: Scaler
    coefficients: Float[AnyArray, "features k"]
    residual_scaler: Scaler
    network: TrainedNetwork

    @classmethod
    def fit(
        cls, network: MLP, train: Examples, valid: Examples, callback: ProgressCallback
    ) -> Self:
        """Fit to examples whose inputs have shape (m, features)."""
        feature_scaler = Scaler.fit(train.inputs.astype(float))
        train_x = feature_scaler.standardize(train.inputs)
        valid_x = feature_scaler.standardize(valid.inputs)
        design = train_x.astype(float)
        gram = design.T @ design + _RIDGE_PENALTY * len(design) * np.eye(design.shape[1])
        coefficients = np.linalg.solve(gram, design.T @ train.targets)
        train_residuals = train.targets - train_x @ coefficients
        valid_residuals = valid.targets - valid_x @ coefficients
        residual_scaler = Scaler.fit(train_residuals)
        residual_network = train_network(
            network,
            Examples(train_x[:, None], residual_scaler.standardize(train_residuals)),
            Examples(valid_x[:, None], residual_scaler.standardize(valid_residuals)),
            callback,
        )
        readout = cls(feature_scaler, coefficients, residual_scaler, residual_network)
        return jax.tree.map(np.float32, readout)

    def __call__(self, features: Float[Array, "m features"]) -> Float[Array, "m k"]:
        x = self.feature_scaler.standardize(features)
        linear_part = jnp.matmul(x, self.coefficients, precision="highest")
        residual = self.residual_scaler.unstandardize(self.network(x[:, None]))
        return (linear_part + residual).astype(np.float32)

    @property
    def size(self) -> int:
        return self.network.size + self.coefficients.size
