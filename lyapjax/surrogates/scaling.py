"""Standardization, and the coefficient of determination."""

from __future__ import annotations

from typing import Self

import numpy as np
from jaxtyping import Float

from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray

_CONSTANT_THRESHOLD = 1e-12
"""A column is constant if its standard deviation is at most this fraction of its magnitude."""


@pytree
class Scaler:
    """The affine map that gives each column a mean of 0 and a standard deviation of 1."""

    mean: Float[np.ndarray, "*columns"]
    std: Float[np.ndarray, "*columns"]
    """Zero for a constant column, which is standardized to zero and restored exactly."""

    @classmethod
    def fit(cls, values: Float[np.ndarray, " m *columns"]) -> Self:
        magnitude = np.abs(values).max(axis=0)
        magnitude = np.where(magnitude > 0, magnitude, 1)
        # The shift makes a constant column exactly zero, and the division keeps squares finite.
        shifted = (values - values[0]) / magnitude
        relative_std = shifted.std(axis=0)
        mean = values[0] + magnitude * shifted.mean(axis=0)
        return cls(mean, np.where(relative_std > _CONSTANT_THRESHOLD, magnitude * relative_std, 0))

    @property
    def scale(self) -> Float[np.ndarray, "*columns"]:
        """The divisor of standardization: `std`, or `|mean| + 1` for a constant column."""
        return self.std + (self.std == 0) * (abs(self.mean) + 1)

    @property
    def constant_tolerance(self) -> Float[np.ndarray, "*columns"]:
        """The amount by which a constant column may differ from `mean`. Zero for other columns."""
        return (self.std == 0) * 10 * _CONSTANT_THRESHOLD * abs(self.mean)

    def standardize[Values: AnyArray](self, values: Values) -> Values:
        """Return `(values - mean) / scale` in float32."""
        with np.errstate(over="ignore"):
            return ((values - self.mean) / self.scale).astype(np.float32)  # type: ignore[return-value]

    def unstandardize(self, values: AnyArray) -> AnyArray:
        return values * self.std + self.mean


def compute_r_squared(
    true: Float[np.ndarray, "m k"], predicted: Float[AnyArray, "m k"]
) -> Float[np.ndarray, " k"]:
    """Return R² = 1 − (mean squared error) / variance for each column.

    A constant column scores 1 if it is predicted to within rounding, and otherwise 0.
    """
    scaler = Scaler.fit(true)
    relative_mse = np.mean(((predicted - true) / scaler.scale) ** 2, axis=0)
    is_exact = relative_mse <= (scaler.constant_tolerance / scaler.scale) ** 2
    return np.where(scaler.std > 0, 1 - relative_mse, is_exact)
