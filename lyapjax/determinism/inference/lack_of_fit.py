"""A lack-of-fit test of whether the residuals of a fitted tanh layer are noise.

Standard errors shrink with the number of steps even if the model is wrong. Noise differs between
two steps that start from similar states, whereas the error of a wrong model repeats.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from lyapjax.determinism.layers import Layer

_MAX_RESIDUAL_FRACTION = 0.25
"""Of the variance of the states. Above it, noise is indistinguishable from a missing term."""
_MAX_SYSTEMATIC_FRACTION = 0.15
"""Of a unit's residual variance. Strong noise makes a smaller part systematic."""
_MIN_Z_SCORE = 5.0
_MAX_MEAN_TO_MEDIAN = 30.0
"""Of the squared residuals of unsaturated outputs. It is 2.2 for Gaussian noise."""
_MIN_UNSATURATED_SLOPE = 0.3
_NEGLIGIBLE_VARIANCE = 1e-11
"""float32 rounding and approximations of tanh are systematic too, but smaller than this."""
_MAX_QUERY_COUNT, _MAX_CANDIDATE_COUNT, _QUERY_BATCH_SIZE = 2000, 20_000, 250


def describe_lack_of_fit(layer: Layer, orbits: Float[np.ndarray, "orbits steps+1 n"]) -> str:
    """Return the evidence that `layer` does not generate `orbits`, or an empty string."""
    predictions = _apply_layer(layer, orbits[:, :-1])
    # Neighbors in the observed inputs would share their observation noise, and hence part of their
    # residuals. The prediction from the step before is independent of that noise.
    inputs = np.concatenate([orbits[:, :1], predictions[:, :-1]], axis=1)
    inputs, predictions, outputs = (
        array.reshape(-1, orbits.shape[2]) for array in (inputs, predictions, orbits[:, 1:])
    )
    residuals = outputs - predictions
    min_variance = max(_NEGLIGIBLE_VARIANCE, _estimate_resolution(outputs) ** 2)
    if np.mean(residuals**2) < min_variance:
        return ""
    if (fraction := np.mean(residuals**2) / outputs.var(axis=0).mean()) > _MAX_RESIDUAL_FRACTION:
        return f"The residual is {fraction:.0%} of the variance of the states."
    return _describe_outliers(layer, predictions, residuals) or _describe_systematic_error(
        layer, inputs, residuals, min_variance
    )


def _apply_layer(layer: Layer, states: np.ndarray) -> np.ndarray:
    return np.tanh(states @ layer.weights.T + layer.bias)


def _estimate_resolution(states: np.ndarray) -> float:
    """Return the spacing of the largest values. Rounding to it repeats, but is no model error."""
    magnitudes = np.unique(np.abs(states))
    gaps = np.diff(magnitudes[magnitudes > magnitudes[-1] / 2])
    return float(gaps.min()) if len(gaps) else 0.0


def _describe_outliers(
    layer: Layer, predictions: Float[np.ndarray, "pairs n"], residuals: Float[np.ndarray, "pairs n"]
) -> str:
    """Detect a wrong model that fits a small attractor closely, but not the transient."""
    slopes = 1 - predictions**2
    gains = slopes**2 * np.sum(layer.weights**2, axis=1)
    squares = (residuals**2 / (1 + gains))[slopes > _MIN_UNSATURATED_SLOPE]
    if not squares.size or squares.mean() <= _MAX_MEAN_TO_MEDIAN * np.median(squares):
        return ""
    return (
        f"A few steps have residuals of up to {np.abs(residuals).max():.2g}, far above the median "
        f"of {np.median(np.abs(residuals)):.2g}."
    )


def _describe_systematic_error(
    layer: Layer,
    inputs: Float[np.ndarray, "pairs n"],
    residuals: Float[np.ndarray, "pairs n"],
    min_variance: float,
) -> str:
    stride = -(-len(inputs) // _MAX_CANDIDATE_COUNT)
    inputs, residuals = inputs[::stride], residuals[::stride]
    queries = np.unique(np.linspace(0, len(inputs) - 1, _MAX_QUERY_COUNT).astype(int))
    state_neighbors = _find_state_neighbors(inputs, queries)
    predictions = _apply_layer(layer, inputs[queries])
    for unit, query_residuals in enumerate(residuals[queries].T):
        # In high dimensions no neighbor is close. These two features still detect a different
        # activation function or a leak.
        features = np.column_stack([predictions[:, unit], inputs[queries, unit]])
        for paired in (
            residuals[state_neighbors, unit],
            query_residuals[_find_feature_neighbors(features)],
        ):
            if fraction := _estimate_systematic_fraction(query_residuals, paired, min_variance):
                return (
                    f"{min(fraction, 1):.0%} of the residual variance of unit {unit} repeats at "
                    "similar states, so it is not noise."
                )
    return ""


def _estimate_systematic_fraction(
    query_residuals: Float[np.ndarray, " queries"],
    paired: Float[np.ndarray, " queries"],
    min_variance: float,
) -> float:
    """Return the variance fraction that paired residuals share, or 0 unless it is significant."""
    products = query_residuals * paired
    # The factor 2 allows for mutual neighbors, whose product appears twice.
    is_significant = products.sum() > _MIN_Z_SCORE * np.sqrt(2 * np.sum(products**2))
    threshold = max(_MAX_SYSTEMATIC_FRACTION * np.mean(query_residuals**2), min_variance)
    is_large = products.mean() > threshold
    return (
        float(products.mean() / np.mean(query_residuals**2)) if is_significant and is_large else 0.0
    )


def _find_state_neighbors(
    states: Float[np.ndarray, "pairs n"], queries: Int[np.ndarray, " queries"]
) -> Int[np.ndarray, " queries"]:
    """Return the nearest other row for each index in `queries`, by brute force."""
    centered = states - states.mean(axis=0)
    squared_norms, neighbors = np.vecdot(centered, centered), []
    for start in range(0, len(queries), _QUERY_BATCH_SIZE):
        batch = queries[start : start + _QUERY_BATCH_SIZE]
        distances = squared_norms - 2 * centered[batch] @ centered.T
        distances[np.arange(len(batch)), batch] = np.inf
        neighbors.append(distances.argmin(axis=1))
    return np.concatenate(neighbors)


def _find_feature_neighbors(
    features: Float[np.ndarray, "queries features"],
) -> Int[np.ndarray, " queries"]:
    """Return the nearest other row for each row of a few `features`."""
    first, second = KDTree(features).query(features, k=2)[1].T
    return np.where(first == np.arange(len(features)), second, first)  # Rows may be equal.
