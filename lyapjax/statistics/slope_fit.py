"""The derivative of exponents with respect to a parameter, by polynomial regression.

The exponents are expanded in polynomials that are orthonormal on the sampled parameter values.
The coefficients are then uncorrelated, and each is the RMS size of its term. Those of degrees 1
and 2 are the trend, and the higher ones decide at which degree the expansion is truncated.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_MAX_DEGREE = 6
_DETECTION_THRESHOLD = 5
"""In standard errors of one coefficient: the size above which a term is significant."""
_DISCONTINUITY_THRESHOLD = 30
"""In standard errors of one coefficient: the high-degree RMS that implies a kink or a jump."""
_MIN_RELATIVE_ROUGHNESS = 0.02
"""As a fraction of the trend. Smaller high-degree terms are ignored even if significant."""
_NOISE_VARIANCE_FACTOR = 6
"""A squared coefficient of pure noise exceeds this multiple of its variance in 1.4% of fits."""
_MIN_NOISE_FRACTION = 0.8
"""Of the median reported error: a lower bound for the noise that second differences measure."""
_MEDIAN_SECOND_DIFFERENCE = 0.6745 * np.sqrt(6)
"""The median of |x₀ − 2x₁ + x₂| for independent standard normal variables."""


class SlopeFit(NamedTuple):
    """The fit at the center of the sampled range, for each exponent."""

    intercept: Float[np.ndarray, " k"]
    slope: Float[np.ndarray, " k"]
    """Of a cubic; of a sextic if the cubic term is significant; of a parabola if any curve is
    rough."""
    sampling_error: Float[np.ndarray, " k"]
    bias: Float[np.ndarray, " k"]
    """The estimated truncation error of `slope`."""
    residual_rms: Float[np.ndarray, " k"]
    """The RMS of the terms of degrees 3 to 6: the smooth part of the residual of a parabola."""
    is_rough: Bool[np.ndarray, " k"]
    """Whether `residual_rms` is significant, and not negligible compared with the trend."""
    has_discontinuity: Bool[np.ndarray, " k"]
    """Whether there is a kink, a jump or a singularity, which a narrower range may exclude."""

    @classmethod
    def fit(
        cls,
        offsets: Float[np.ndarray, " cells"],
        width: float,
        exponents: Float[np.ndarray, "cells k"],
        errors: Float[np.ndarray, "cells k"],
    ) -> Self:
        """Fit `exponents`, with standard `errors`, at the parameter offsets `width * offsets`.

        `offsets` are in ascending order, between -1 and 1.
        """
        count = len(offsets)
        Q, R = np.linalg.qr(np.vander(offsets, _MAX_DEGREE + 1, increasing=True))
        coefficients = Q.T @ exponents / np.sqrt(count)
        # The value and the derivative of each basis polynomial at the center.
        basis_values, basis_slopes = np.linalg.inv(R)[:2] * np.sqrt(count) / [[1], [width]]
        residuals = exponents - np.sqrt(count) * Q @ coefficients
        degrees_of_freedom = count - _MAX_DEGREE - 1
        coefficient_error = np.linalg.norm(residuals, axis=0) / np.sqrt(count * degrees_of_freedom)

        robust_error = _estimate_noise(exponents, errors) / np.sqrt(count)
        trend_rms = np.linalg.norm(coefficients[1:3], axis=0)
        residual_rms = np.linalg.norm(coefficients[3:], axis=0)
        is_relevant = residual_rms > _MIN_RELATIVE_ROUGHNESS * trend_rms
        is_rough = is_relevant & (residual_rms > _DETECTION_THRESHOLD * robust_error)

        if is_rough.any():
            # Only the trend is meaningful, and the cubic term is small only by chance.
            degree = 2
            cubic = np.maximum(np.abs(coefficients[3]), is_rough * residual_rms / 2)
            bias = abs(basis_slopes[3]) * _subtract_noise(cubic, coefficient_error)
        elif np.any(np.abs(coefficients[3]) > _DETECTION_THRESHOLD * robust_error):
            degree = _MAX_DEGREE
            bias = abs(basis_slopes[5]) * _subtract_noise(coefficients[5], coefficient_error)
        else:
            # A cubic term too small to detect can shift a line's slope by 10 standard errors.
            degree = 3
            bias = np.zeros_like(coefficient_error)

        retained = slice(degree + 1)
        return cls(
            intercept=basis_values[retained] @ coefficients[retained],
            slope=basis_slopes[retained] @ coefficients[retained],
            sampling_error=np.linalg.norm(basis_slopes[retained]) * coefficient_error,
            bias=bias,
            residual_rms=residual_rms,
            is_rough=is_rough,
            has_discontinuity=is_relevant
            & (residual_rms > _DISCONTINUITY_THRESHOLD * robust_error),
        )

    @property
    def error(self) -> Float[np.ndarray, " k"]:
        """The total error of `slope`."""
        return np.hypot(self.sampling_error, self.bias)


def _estimate_noise(
    exponents: Float[np.ndarray, "cells k"], errors: Float[np.ndarray, "cells k"]
) -> Float[np.ndarray, " k"]:
    """Return the standard deviation of one sample, from the median absolute second difference.

    Differences remove the smooth part of the curve, and the median ignores a few sharp features.
    """
    median_difference = np.median(np.abs(np.diff(exponents, 2, axis=0)), axis=0)
    min_noise = _MIN_NOISE_FRACTION * np.median(errors, axis=0)
    return np.maximum(median_difference / _MEDIAN_SECOND_DIFFERENCE, min_noise)


def _subtract_noise(
    coefficient: Float[np.ndarray, " k"], standard_error: Float[np.ndarray, " k"]
) -> Float[np.ndarray, " k"]:
    """Return the magnitude of `coefficient` beyond what its `standard_error` can explain."""
    return np.sqrt(np.maximum(coefficient**2 - _NOISE_VARIANCE_FACTOR * standard_error**2, 0))
