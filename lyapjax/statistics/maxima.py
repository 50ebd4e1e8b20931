"""The local maxima of many unevenly sampled series, which arrive in pieces."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

_HALF_WIDTH = 3
"""The number of samples on each side of a maximum that its polynomial interpolates."""
_REST_RTOL = 1e-9
"""A series is at rest if its range is below this fraction of its largest modulus so far."""
_REST_SAMPLE_COUNT = 16
"""A series that has not advanced in this many samples has stopped, and is not at rest."""
_NEWTON_ITERATIONS = 3
_SMOOTHNESS_RTOL = 0.02
"""The allowed difference between polynomial and parabola, relative to the parabola's sag."""

type Samples = Float[np.ndarray, "series samples"]
type Stencils = Float[np.ndarray, "7 maxima"]


class MaximaCollector:
    """Collects `count` maxima of each series, after discarding its first `skipped_count`.

    A series that has come to rest repeats its last value. Missing maxima are NaN.
    """

    def __init__(
        self,
        series_count: int,
        count: int,
        skipped_count: int,
        initial_moduli: Float[np.ndarray, "#series"],
    ) -> None:
        self.maxima = np.full((series_count, count), np.nan)
        self.found_count = np.full(series_count, -skipped_count)
        self.gap_steps = np.zeros(series_count)
        """The number of samples since the last piece that held a maximum."""
        self.elapsed = np.zeros(series_count)
        self.is_resting = np.zeros(series_count, bool)
        self._max_moduli = initial_moduli
        self._tail_values, self._tail_sizes = np.zeros((2, series_count, 2 * _HALF_WIDTH))

    def add_steps(self, values: Samples, step_sizes: Samples) -> None:
        """Append the `values` after further steps. A step of size zero is ignored."""
        count = self.maxima.shape[1]
        self.elapsed += step_sizes.sum(axis=1)
        series, stencil_values, stencil_sizes = self._extract_stencils(values, step_sizes)
        rank_in_series = np.arange(len(series)) - np.searchsorted(series, series)
        columns = self.found_count[series] + rank_in_series
        is_kept = (columns >= 0) & (columns < count)
        self.maxima[series[is_kept], columns[is_kept]] = interpolate_maxima(
            stencil_values[:, is_kept], stencil_sizes[:, is_kept]
        )
        new_count = np.bincount(series, minlength=len(values))
        self.found_count = self.found_count + new_count
        self.gap_steps = (self.gap_steps + values.shape[1]) * (new_count == 0)

        low, high = values.min(axis=1), values.max(axis=1)
        self._max_moduli = np.maximum(self._max_moduli, np.maximum(high, -low))
        has_advanced = step_sizes[:, -_REST_SAMPLE_COUNT:].max(axis=1) > 0
        is_resting = (high - low <= _REST_RTOL * self._max_moduli) & has_advanced
        for index in np.flatnonzero(is_resting):
            self.maxima[index, max(self.found_count[index], 0) :] = values[index, -1]
        self.found_count[is_resting] = count
        self.is_resting = self.is_resting | is_resting

    def _extract_stencils(
        self, values: Samples, step_sizes: Samples
    ) -> tuple[Int[np.ndarray, " maxima"], Stencils, Stencils]:
        """Return the series and the surrounding values and step sizes of each discrete maximum."""
        values = np.hstack([self._tail_values, values])
        step_sizes = np.hstack([self._tail_sizes, step_sizes])
        is_taken = step_sizes > 0
        # From here on the series are concatenated, and series i spans offsets[i] to offsets[i + 1].
        offsets = np.append(0, np.cumsum(np.count_nonzero(is_taken, axis=1)))
        values, step_sizes = values[is_taken], step_sizes[is_taken]
        is_rising = values[1:] > values[:-1]
        peaks = np.flatnonzero(is_rising[:-1] > is_rising[1:]) + 1
        series = np.searchsorted(offsets, peaks, "right") - 1
        is_interior = peaks - _HALF_WIDTH >= offsets[series]
        is_interior &= peaks + _HALF_WIDTH < offsets[series + 1]
        stencils = peaks[is_interior] + np.arange(-_HALF_WIDTH, _HALF_WIDTH + 1)[:, None]
        if len(values):
            tail = offsets[1:, None] - np.arange(2 * _HALF_WIDTH, 0, -1)
            is_in_series, tail = tail >= offsets[:-1, None], np.maximum(tail, 0)
            self._tail_values, self._tail_sizes = values[tail], step_sizes[tail] * is_in_series
        return series[is_interior], values[stencils], step_sizes[stencils]


def interpolate_maxima(values: Stencils, step_sizes: Stencils) -> Float[np.ndarray, " maxima"]:
    """Return the maximum, near the middle sample, of the polynomial through each column.

    At a kink or a jump the polynomial oscillates, and the middle sample is returned instead.
    """
    times = np.cumsum(step_sizes, axis=0)
    times -= times[_HALF_WIDTH].copy()
    # Newton's divided differences from the middle outward, so the first three give a parabola.
    order = np.argsort(np.abs(np.arange(len(times)) - _HALF_WIDTH), stable=True)
    nodes, coefficients = times[order], values[order]
    for degree in range(1, len(nodes)):
        differences = np.diff(coefficients[degree - 1 :], axis=0)
        coefficients[degree:] = differences / (nodes[degree:] - nodes[:-degree])

    # Newton's method on the derivative, from the parabola's vertex.
    t = vertex = (nodes[1] - coefficients[1] / coefficients[2]) / 2
    for _ in range(_NEWTON_ITERATIONS):
        value, slope, curvature = coefficients[-1], np.zeros(()), np.zeros(())
        for node, coefficient in zip(nodes[-2::-1], coefficients[-2::-1], strict=True):
            curvature = curvature * (t - node) + 2 * slope
            slope = slope * (t - node) + value
            value = value * (t - node) + coefficient
        t = np.clip(t - slope / curvature, nodes[1], nodes[2])

    middle, parabola_rise = coefficients[0], -coefficients[2] * vertex**2
    sag = np.abs(coefficients[2] * nodes[1] * nodes[2])
    is_smooth = np.abs(value - middle - parabola_rise) <= parabola_rise + _SMOOTHNESS_RTOL * sag
    return np.where(is_smooth, np.maximum(value, middle), middle)
