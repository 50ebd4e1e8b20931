"""Standard errors of synthetic growth series."""

import jax
import numpy as np
import pytest

from lyapjax.statistics.growth_series import BLOCK_COUNT, GrowthSeries
from lyapjax.statistics.standard_error import compute_growth_statistics


def make_random_walks(correlation=0.0, fluctuation=0.0, block_count=BLOCK_COUNT):
    """Return 2,000 growth series of mean zero: AR(1) sums plus a bounded `fluctuation`."""
    rng = np.random.default_rng(1)
    growth = rng.normal(size=(2 * block_count, 2000))
    for i in range(1, 2 * block_count):
        growth[i] += correlation * growth[i - 1]
    sums = np.cumsum(growth[-block_count - 1 :], axis=0) + fluctuation * rng.normal(
        size=(block_count + 1, 2000)
    )
    return GrowthSeries(np.arange(block_count + 1.0), sums - sums[0], np.zeros(2000), block_count)


@pytest.mark.parametrize("correlation", [-0.5, 0, 0.5])
def test_standard_error_matches_autoregression_theory(correlation):
    estimate = compute_growth_statistics(make_random_walks(correlation))
    assert np.mean(estimate.error) == pytest.approx(
        1 / (1 - correlation) / BLOCK_COUNT**0.5, rel=0.15
    )
    assert np.mean(estimate.drift > 0) < 0.005


@pytest.mark.parametrize(
    "options",
    [{}, {"correlation": 0.9}, {"fluctuation": 4}, {"block_count": 32}, {"block_count": 12}],
    ids=["uncorrelated", "long memory", "bounded fluctuation", "sweep block count", "few blocks"],
)
def test_two_standard_errors_cover_mean_of_random_walks(options):
    series = make_random_walks(**options)
    assert 0.92 < np.mean(np.abs(series.mean) < 2 * compute_growth_statistics(series).error) < 0.98


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"correlation": 0.9},
        {"fluctuation": 4},
        {"fluctuation": 12},
        {"fluctuation": 4, "block_count": 64},
    ],
    ids=str,
)
def test_two_standard_errors_cover_mean_of_random_walks_with_flow_priors(options):
    series = make_random_walks(**options).pad(BLOCK_COUNT)
    error = compute_growth_statistics(series, is_flow=True).error
    assert 0.92 < np.mean(np.abs(series.mean) < 2 * error) < 0.98


def test_standard_error_in_float32_under_jit_matches_numpy():
    series = make_random_walks(fluctuation=4)
    traced = jax.jit(compute_growth_statistics)(jax.tree.map(np.float32, series))
    np.testing.assert_allclose(traced.error, compute_growth_statistics(series).error, rtol=1e-3)


@pytest.mark.parametrize("dtypes", [(np.float64, np.float32), (np.float32, np.float64)])
def test_compiled_error_is_independent_of_earlier_precision(dtypes):
    series = make_random_walks(block_count=32)
    expected = compute_growth_statistics(series).error
    # A live jaxpr keeps JAX's conversions of its NumPy constants in a cache.
    compiled = jax.jit(jax.vmap(compute_growth_statistics))
    for dtype in dtypes:
        with jax.enable_x64(dtype is np.float64):
            error = compiled(jax.tree.map(lambda x, t=dtype: np.array([x], t), series)).error[0]
        assert error.dtype == dtype
        np.testing.assert_allclose(error, expected, rtol=1e-9 if dtype is np.float64 else 1e-2)
