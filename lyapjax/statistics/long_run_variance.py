"""The standard error of the total growth of a tangent, whose increments are correlated.

The growth G is modeled as a random walk plus a bounded, stationary fluctuation. The variance of
G(T) is then the power of the increments at frequency zero, plus a term from the fluctuation at
the two end points. Both are estimated from the lowest cosine amplitudes of the increments,

    aⱼ = √2 Σᵦ cos(π j sᵦ) ΔBᵦ,    j = 1, 2, …,

where sᵦ is the midpoint of block b in the normalized time s = t / T, and B(s) = G(t) − s G(T) is
the bridge. For independent increments, each aⱼ has the variance of G(T). For correlated ones, the
power is extrapolated to j = 0 by a Bayesian average over a few spectral shapes, so that
uncertainty about the shape or the level increases the error.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar
from lyapjax.statistics.growth_series import BLOCK_COUNT

if TYPE_CHECKING:
    from jaxtyping import Float

_MAX_HARMONIC_COUNT = 48
"""Higher harmonics say little about frequency zero. At most 3/4 of the available ones are used."""
_MIN_FIT_HARMONIC_COUNT = 7
"""With fewer, two end terms and a level cannot be fitted, and the blocks count as independent."""
_MIN_DENSE_BLOCK_COUNT = 64
"""The number of non-empty blocks from which a flow's series is dense: it has its own priors, and
its end term comes from `_FLUCTUATION_LAGS`."""
_FLUCTUATION_LAGS = np.arange(4, 13)
"""In blocks: lags at which bounded fluctuations are uncorrelated and the random walk is small."""
_FLUCTUATION_VARIANCE_FACTOR = 0.8
"""Bounded fluctuations have lighter tails than a normal variable, so less than their variance
gives the nominal coverage."""
_MAX_END_TERM_RATIO = 5
"""The largest ratio of the fitted end term's square to the variance that is allowed for it."""
_STEEP_POWER_RATIO = 0.75
"""A shape is steep if its power at zero is below this fraction of that at the first harmonic."""
_MIN_WALK_FRACTION = 0.4
"""A lower bound for a long run's random-walk variance, relative to that without steep shapes."""


class _Priors(NamedTuple):
    """The prior probability of a family of shapes for each type of series."""

    map: float
    sparse_flow: float
    dense_flow: float


class _SpectralShapes(NamedTuple):
    """Candidates for the power spectrum P(j) of the increments, up to a constant factor."""

    weights: Float[np.ndarray, "harmonics shapes"]
    """P(0) / P(j)."""
    sparse_log_priors: Float[np.ndarray, " shapes"]
    """For a series with fewer than `_MIN_DENSE_BLOCK_COUNT` non-empty blocks."""
    dense_log_priors: Float[np.ndarray, " shapes"]


def estimate_growth_error(
    s: Float[AnyArray, " blocks+1"],
    bridge: Float[AnyArray, "blocks+1 k"],
    *,
    is_flow: bool,
    is_long_run: BoolScalar,
) -> Float[AnyArray, " k"]:
    """Return the standard error of G(T) in e-folds, or infinity for fewer than two blocks.

    Args:
        s: The block boundaries as fractions of the duration.
        bridge: G(t) − s G(T) at those boundaries.
        is_flow: Selects the spectral shapes and their priors.
        is_long_run: Whether the random walk should be visible above the bounded fluctuations.
    """
    xp = get_namespace(s, bridge)
    padded_block_count = len(s) - 1
    harmonic_count = min(_MAX_HARMONIC_COUNT, 3 * padded_block_count // 4)
    harmonics = np.arange(1, harmonic_count + 1, dtype=s.dtype)
    block_count = xp.sum(xp.diff(s) > 0).astype(s.dtype)
    is_dense = block_count >= _MIN_DENSE_BLOCK_COUNT
    mask = (harmonics < block_count).astype(s.dtype)
    cosines = xp.cos(np.pi * harmonics[:, None] * (s[1:] + s[:-1]) / 2)
    end_cosines = xp.cos(np.pi * harmonics / (2 * xp.maximum(block_count, 1)))
    # JAX caches a conversion by the array's identity, so the cached arrays must be copied.
    cached_shapes = _make_spectral_shapes(harmonic_count, padded_block_count, is_flow)
    shapes = _SpectralShapes(*(array.astype(bridge.dtype) for array in cached_shapes))
    with jax.default_matmul_precision("highest"):
        amplitudes = 2**0.5 * (cosines @ xp.diff(bridge, axis=0)).T * mask
        log_priors = xp.where(is_dense, shapes.dense_log_priors, shapes.sparse_log_priors)
        walk_variance, squared_end_term = _fit_variance_components(
            amplitudes, end_cosines, mask, shapes.weights, log_priors, is_long_run
        )
    fitted_variance = walk_variance + squared_end_term

    if is_flow and padded_block_count >= BLOCK_COUNT:
        # A flow's end term may exceed its random walk. Its fitted value would then put the error
        # near the actual deviation in every run, so its variance is estimated from the whole run.
        lag, lagged_variance = _compute_lagged_variance(s, bridge)
        stationary_variance = walk_variance * (1 - lag) + xp.maximum(
            _FLUCTUATION_VARIANCE_FACTOR * lagged_variance, squared_end_term / _MAX_END_TERM_RATIO
        )
        fitted_variance = xp.where(is_dense, stationary_variance, fitted_variance)

    independent_variance = xp.sum(amplitudes**2, axis=1) / xp.maximum(block_count - 1, 1)
    can_fit = block_count > _MIN_FIT_HARMONIC_COUNT
    variance = xp.where(can_fit, fitted_variance, independent_variance)
    return xp.where(block_count > 1, xp.sqrt(variance + np.finfo(s.dtype).tiny), np.inf)


def _compute_lagged_variance(
    s: Float[AnyArray, " blocks+1"], bridge: Float[AnyArray, "blocks+1 k"]
) -> tuple[Float[AnyArray, ""], Float[AnyArray, " k"]]:
    """Return a mean lag h, as a fraction of the run, and the mean of (B(s + h) − B(s))².

    That mean is h times the random walk's variance, plus the variance of the two end terms.
    """
    xp = get_namespace(s, bridge)
    starts = np.repeat(np.arange(len(s) - _FLUCTUATION_LAGS[-1]), 2)
    ends = starts + np.resize(_FLUCTUATION_LAGS, len(starts))
    mask = (s[ends] > s[ends - 1]).astype(s.dtype)  # Empty blocks are padding.
    weights = mask / xp.maximum(xp.sum(mask), 1)
    variance = xp.sum(weights[:, None] * (bridge[ends] - bridge[starts]) ** 2, axis=0)
    return xp.sum(weights * (s[ends] - s[starts])), variance


def _fit_variance_components(
    amplitudes: Float[AnyArray, "k harmonics"],
    end_cosines: Float[AnyArray, " harmonics"],
    mask: Float[AnyArray, " harmonics"],
    weights: Float[np.ndarray, "harmonics shapes"],
    log_priors: Float[AnyArray, " shapes"],
    is_long_run: BoolScalar,
) -> tuple[Float[AnyArray, " k"], Float[AnyArray, " k"]]:
    """Return the power at frequency zero, and the square of the end points' contribution to G(T).

    The fluctuations at the two end points offset the odd harmonics by their sum, and the even
    ones by their difference, which is their contribution to G(T). For each shape, both offsets
    are fitted by weighted least squares. With the residual sum of squares S and d degrees of
    freedom, the marginal likelihood is proportional to S^(−d/2), and the posterior mean of the
    power is S / (d − 2).
    """
    xp = get_namespace(amplitudes, end_cosines)
    limits = np.finfo(amplitudes.dtype)
    total_squares = amplitudes**2 @ weights
    residual_squares = total_squares
    log_posterior = log_priors + mask @ np.log(weights) / 2
    for parity in (1, 0):  # After the loop, `offset` is that of the even harmonics.
        regressor = end_cosines * mask * (np.arange(1, len(mask) + 1) % 2 == parity)
        squared_norm = xp.maximum(regressor**2 @ weights, limits.eps)
        offset = (amplitudes * regressor) @ weights / squared_norm
        residual_squares = residual_squares - squared_norm * offset**2
        log_posterior = log_posterior - xp.log(squared_norm) / 2
    residual_squares = xp.maximum(residual_squares, limits.eps * total_squares) + limits.tiny
    degrees_of_freedom = xp.maximum(xp.sum(mask), _MIN_FIT_HARMONIC_COUNT) - 2
    log_posterior = log_posterior - degrees_of_freedom / 2 * xp.log(residual_squares)
    odds = xp.exp(log_posterior - xp.max(log_posterior, axis=1, keepdims=True))
    posterior = odds / xp.sum(odds, axis=1, keepdims=True)
    mean_squares = xp.sum(posterior * residual_squares, axis=1)

    # A steep shape infers the level from very few harmonics. Its rare large underestimates would
    # end a run early, so the average over the other shapes sets a lower bound.
    is_flat = weights[0] >= _STEEP_POWER_RATIO
    if not is_flat.all():
        log_odds = log_posterior[:, is_flat]
        odds = xp.exp(log_odds - xp.max(log_odds, axis=1, keepdims=True))
        flat_squares = xp.sum(odds * residual_squares[:, is_flat], axis=1) / xp.sum(odds, axis=1)
        min_squares = xp.where(is_long_run, _MIN_WALK_FRACTION * flat_squares, 0)
        mean_squares = xp.maximum(mean_squares, min_squares)
    return mean_squares / (degrees_of_freedom - 2), xp.sum(posterior * offset**2, axis=1) / 2


@functools.cache
def _make_spectral_shapes(harmonic_count: int, block_count: int, is_flow: bool) -> _SpectralShapes:
    """Return the candidate spectra. Their corner frequencies are in harmonics."""
    # The gain of a first difference over one block, which is close to j for low harmonics j.
    harmonics = np.arange(1, harmonic_count + 1)
    frequencies = 2 * block_count / np.pi * np.sin(np.pi * harmonics / (2 * block_count))

    def make_rising(corner: float) -> np.ndarray:
        return 1 + (frequencies / corner) ** 2

    def make_falling(corner: float, white_fraction: float = 0) -> np.ndarray:
        return white_fraction + (1 - white_fraction) / make_rising(corner)

    def make_peak_flank(corner: float, slow_fraction: float) -> np.ndarray:
        flank = 1 + (frequencies / corner) ** 4
        return (1 - slow_fraction) * flank + slow_fraction / make_rising(3)

    fluctuation_corners = np.array([1, 2, 4, 8]) * (2.5 if is_flow else 4)
    families = [
        # Independent blocks.
        ([np.ones(harmonic_count)], _Priors(0.75, 0.4, 0.05)),
        # A random walk plus bounded fluctuations.
        ([make_rising(corner) for corner in fluctuation_corners], _Priors(0.1, 0.4, 0.002)),
        # Correlations that are longer than a block, alone and in addition to white noise.
        ([make_falling(corner) for corner in (2, 4, 8, 16, 32)], _Priors(0.1, 0.12, 0.002)),
        (
            [make_falling(corner, fraction) for corner in (3, 8) for fraction in (0.15, 0.4)],
            _Priors(0.05, 0.08, 0.002),
        ),
    ]
    if is_flow and block_count == BLOCK_COUNT:
        families += [
            # Bounded fluctuations that hide nearly all of the random walk.
            ([make_rising(1.4)], _Priors(0, 0, 0.12)),
            # The flank of a spectral peak, above a slow component such as laminar phases. A
            # parabola through that flank would extrapolate to far too little power.
            ([make_peak_flank(8, 0.6)], _Priors(0, 0, 0.08)),
            ([make_peak_flank(16, 0.6)], _Priors(0, 0, 0.75)),
            ([make_peak_flank(22, 0.3)], _Priors(0, 0, 0.04)),
        ]
    spectra = np.concatenate([family for family, _ in families])
    # A family's prior is divided equally among its shapes.
    rows = [np.divide(priors, len(family)) for family, priors in families for _ in family]
    by_shape = _Priors(*np.transpose(rows))
    selected = [by_shape.sparse_flow, by_shape.dense_flow] if is_flow else [by_shape.map] * 2
    with np.errstate(divide="ignore"):
        return _SpectralShapes(1 / spectra.T, *np.log(selected))
