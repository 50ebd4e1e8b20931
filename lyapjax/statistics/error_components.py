"""Contributions to the error of an exponent that the variance of its growth does not show.

Every function returns rates, one for each exponent, in the order of its argument `exponents`.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.statistics.growth_series import GrowthSeries

if TYPE_CHECKING:
    from jaxtyping import Float

_BASE_ROUNDING_ULPS = 8
"""The rounding error of a mean, in ULPs of the largest exponent, apart from that of its sums."""
_STEPS_PER_ROUNDING_ULP = 16
"""The uncompensated sum over one block loses about one ULP in this many steps."""
_MAX_CANCELED_DIGIT_FRACTION = 0.6
"""The largest fraction of the significant digits that one QR factorization is assumed to lose."""
_MIN_ALIGNMENT_GROWTH = 6
"""In e-folds: the relative growth after which two tangents have aligned with their directions."""
_MAX_SHEAR_ERROR_RATIO = 20
"""The largest factor by which the allowance for shear may increase a sampling error."""


def add_divergence_bias(
    xp: ModuleType,
    exponents: Float[AnyArray, " k"],
    bias: Float[AnyArray, " k"],
    divergence: FloatScalar,
) -> Float[AnyArray, " k"]:
    """Return `bias`, with each entry increased by any positive |Σλ − `divergence`| − Σ`bias`.

    By Liouville's theorem, the full spectrum of a flow sums to its mean divergence. A `divergence`
    of NaN, which means unknown, adds nothing.
    """
    unexplained = xp.abs(xp.sum(exponents) - divergence) - xp.sum(bias)
    return bias + xp.where(unexplained > 0, unexplained, 0)


def estimate_rounding_error(
    xp: ModuleType,
    exponents: Float[AnyArray, " k"],
    series: GrowthSeries,
    *,
    member_count: int,
    is_compensated: bool,
) -> Float[AnyArray, " k"]:
    """Return the error from summing the growth, and from rank-deficient QR factorizations.

    The first is a multiple of ε max |λ|, which grows with the steps in a block unless the sums
    are compensated. Each rank-deficient factorization makes the growth uncertain by −log ε.
    """
    eps = np.finfo(exponents.dtype).eps
    max_magnitude = xp.max(xp.abs(exponents))
    steps_per_ulp = _STEPS_PER_ROUNDING_ULP * series.block_count * member_count
    summation_ulps = 0 if is_compensated else series.step_count / steps_per_ulp
    summation_error = eps * max_magnitude * (_BASE_ROUNDING_ULPS + summation_ulps)
    total_time = series.duration * member_count
    return summation_error - np.log(eps) * series.rank_deficient_count / total_time


def estimate_cancellation_error(
    xp: ModuleType,
    exponents: Float[AnyArray, " k"],
    series: GrowthSeries,
    *,
    member_count: int,
    qr_interval: IntScalar,
) -> Float[AnyArray, " k"]:
    """Return ε exp((λ₁ − λᵢ) τ) / τ, where τ is the time between QR factorizations.

    Orthogonalization cancels the leading digits of tangent i. This is the resulting error if every
    factorization rounds in the same direction, as on a regular orbit. `qr_interval` is in steps.
    """
    eps = np.finfo(exponents.dtype).eps
    tau = qr_interval * series.duration * member_count / series.step_count
    relative_growth = (xp.max(exponents) - exponents) * tau
    amplification = xp.exp(xp.minimum(relative_growth, -_MAX_CANCELED_DIGIT_FRACTION * np.log(eps)))
    return eps * amplification / tau


def estimate_alignment_error(
    exponents: Float[AnyArray, " k"], total_time: FloatScalar
) -> Float[AnyArray, " k"]:
    """Return half the gap to a neighbor so close that the two tangents have not aligned, or 0.

    The estimates of two equal exponents with only one eigenvector differ by about 1 / t.
    `total_time` includes the transient, during which the tangents align too.
    """
    xp = get_namespace(exponents, total_time)
    order = xp.argsort(exponents)
    gaps = xp.diff(exponents[order])
    half_gaps = xp.pad(xp.where(gaps * total_time < _MIN_ALIGNMENT_GROWTH, gaps / 2, 0), 1)
    return xp.maximum(half_gaps[:-1], half_gaps[1:])[xp.argsort(order)]


def add_shear_error(
    xp: ModuleType, exponents: Float[AnyArray, " k"], sampling_error: Float[AnyArray, " k"]
) -> Float[AnyArray, " k"]:
    """Return the `sampling_error` of zero exponents, increased toward |λ| / 2.

    Under shear a tangent grows linearly, so its estimate approaches zero like 1 / t. That is a
    slower convergence than the variance between blocks implies.
    """
    shear_error = xp.minimum(xp.abs(exponents) / 2, _MAX_SHEAR_ERROR_RATIO * sampling_error)
    return xp.maximum(sampling_error, shear_error)
