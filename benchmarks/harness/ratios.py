"""Confidence intervals for the ratio of two running times.

Timing noise is multiplicative, so every estimate is computed on the logarithms of the times.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit

MAX_RATIO = 1.05
"""The largest ratio of the new time to the old time that is not a regression."""
CONFIDENCE = 0.95
_SINGLE_SAMPLE_ERROR = 0.1
"""The assumed standard deviation of a log time, where one sample gives no estimate of it."""
_MEDIAN_ERROR_PER_MAD = 1.4826 * math.sqrt(math.pi / 2)
"""√n times the standard error of the median of n normal samples, in median absolute deviations."""


class Ratio(NamedTuple):
    """The new time divided by the old time, with its confidence interval."""

    value: float
    lower: float
    upper: float

    @property
    def verdict(self) -> str:
        if self.lower > MAX_RATIO:
            return "SLOWER"
        if self.value > MAX_RATIO:
            return "inconclusive"
        return "faster" if self.upper < 1 / MAX_RATIO else "ok"


def estimate_unpaired_ratio(old: Sequence[float], new: Sequence[float]) -> Ratio:
    """Return the ratio of the medians of two independent series of times."""
    old_median, old_error = _estimate_median([math.log(seconds) for seconds in old])
    new_median, new_error = _estimate_median([math.log(seconds) for seconds in new])
    error = math.hypot(old_error, new_error)
    return _build_ratio(new_median - old_median, error, min(len(old), len(new)))


def estimate_paired_ratio(rounds: Sequence[Sequence[tuple[float, float]]]) -> Ratio:
    """Return the ratio from (old, new) pairs of times, grouped by the processes that took them.

    The speed of compiled code varies between processes, so the independent observations are the
    rounds, each reduced to its median. A single round can use only the scatter of its own pairs.
    """
    log_ratios = [[math.log(new / old) for old, new in pairs] for pairs in rounds]
    if len(rounds) > 1:
        return average_ratios([math.exp(statistics.median(values)) for values in log_ratios])
    (values,) = log_ratios
    median, error = _estimate_median(values)
    return _build_ratio(median, error if len(values) > 1 else math.sqrt(2) * error, len(values))


def average_ratios(ratios: Sequence[float]) -> Ratio:
    """Return the geometric mean of at least two independent `ratios`."""
    values = [math.log(ratio) for ratio in ratios]
    error = statistics.stdev(values) / math.sqrt(len(values))
    return _build_ratio(statistics.fmean(values), error, len(values))


def _estimate_median(values: Sequence[float]) -> tuple[float, float]:
    """Return the median of `values` and its standard error, both insensitive to outliers."""
    median = statistics.median(values)
    if len(values) == 1:
        return median, _SINGLE_SAMPLE_ERROR
    deviation = statistics.median(abs(value - median) for value in values)
    return median, _MEDIAN_ERROR_PER_MAD * deviation / math.sqrt(len(values))


def _build_ratio(log_ratio: float, standard_error: float, sample_count: int) -> Ratio:
    probability = (1 + CONFIDENCE) / 2
    if sample_count > 1:
        quantile = float(stdtrit(sample_count - 1, probability))
    else:
        quantile = statistics.NormalDist().inv_cdf(probability)
    margin = quantile * standard_error
    return Ratio(math.exp(log_ratio), math.exp(log_ratio - margin), math.exp(log_ratio + margin))
