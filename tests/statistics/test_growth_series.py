"""Construction and resampling of growth series."""

from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from lyapjax.statistics.change_point import estimate_growth_shift
from lyapjax.statistics.growth_series import GrowthSeries
from lyapjax.statistics.standard_error import compute_growth_statistics


def make_series(rates, time_unit=1.0):
    """Return a series of one tangent, with a window of one time unit for each of `rates`."""
    ones = np.ones(len(rates))
    windows = SimpleNamespace(
        elapsed=ones,
        step_count=10 * ones,
        growth=time_unit * np.array(rates, float)[:, None],
        rank_deficient_count=ones[:, None],
    )
    return GrowthSeries.from_windows(windows, time_unit)


def test_series_accumulates_windows():
    series = make_series([1, 2, 6], time_unit=0.5)
    assert_array_equal(series.times, [0, 0.5, 1, 1.5])
    assert_array_equal(series.growth[:, 0], [0, 0.5, 1.5, 4.5])
    assert (series.mean, series.step_count, series.rank_deficient_count) == (3, 30, 3)


def test_padding_appends_blocks_of_zero_length():
    series = make_series([1, 3]).pad(4)
    assert_array_equal(series.times, [0, 1, 2, 2, 2])
    assert series.mean == 2


def test_concatenation_keeps_totals_and_block_count():
    series = make_series([1, 1, 1, 1]).concatenate(make_series([3, 3, 3, 3]))
    assert_array_equal(series.times, [0, 2, 4, 6, 8])
    assert_array_equal(series.growth[:, 0], [0, 2, 4, 10, 16])
    assert series.step_count == 80


def test_growth_shift_is_distance_from_mean_after_change_point():
    series = make_series([5] * 8 + [1] * 24)
    assert_allclose(estimate_growth_shift(series), (series.mean - 1) * series.duration)


def test_few_blocks_give_classical_standard_error():
    rates = [1.0, 4.0, 2.0, 7.0, 3.0]
    statistics = compute_growth_statistics(make_series(rates).pad(128))
    assert_allclose(statistics.error, np.std(rates, ddof=1) / np.sqrt(len(rates)))


def test_single_block_has_infinite_standard_error():
    assert compute_growth_statistics(make_series([1]).pad(128)).error == np.inf
