"""Maxima of sampled series, against exact values."""

import numpy as np

from lyapjax.statistics.maxima import MaximaCollector


def test_maxima_of_unevenly_sampled_sines_are_found_across_pieces():
    step_sizes = np.random.default_rng(0).uniform(0.1, 0.3, (2, 400))
    amplitudes = np.array([[1.0], [3.0]])
    values = amplitudes * np.sin(np.cumsum(step_sizes, axis=1))
    collector = MaximaCollector(2, count=10, skipped_count=1, initial_moduli=np.zeros(2))
    for piece in np.split(np.arange(400), 16):
        collector.add_steps(values[:, piece], step_sizes[:, piece])
    np.testing.assert_allclose(collector.maxima, np.tile(amplitudes, 10), rtol=1e-6)


def test_constant_series_repeats_its_value_and_monotonic_series_has_no_maxima():
    collector = MaximaCollector(2, count=3, skipped_count=0, initial_moduli=np.ones(2))
    collector.add_steps(np.array([np.full(50, 2.0), np.arange(50.0)]), np.ones((2, 50)))
    np.testing.assert_array_equal(collector.maxima, [[2.0] * 3, [np.nan] * 3])
    assert list(collector.is_resting) == [True, False]
