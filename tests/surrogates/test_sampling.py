"""Generation of examples by `dataset`."""

import numpy as np
import pytest

import lyapjax as lj
from lyapjax.surrogates import dataset

LORENZ = lj.systems.lorenz63().replace(dt=0.01)


@pytest.mark.parametrize(
    ("inputs", "lags"),
    [({}, [0]), ({"history": 6}, [5, 4, 3, 2, 1, 0]), ({"lags": [0, 10, 6]}, [10, 6, 0])],
)
def test_inputs_are_lagged_from_the_end_of_the_window(inputs, lags):
    data = dataset(LORENZ, examples=50, interval=0.04, transient=1, **inputs)
    steps = lj.trajectory(LORENZ, duration=2.2, interval=0.01, transient=1)
    windows = lj.local_exponents(LORENZ, duration=2.2, interval=0.04, transient=1)
    rows = slice(lags[0] // 4, lags[0] // 4 + 50)
    end_indices = np.searchsorted(steps.times, windows.times[rows] - 1e-6)
    assert data.lags == tuple(lags)
    np.testing.assert_allclose(data.inputs, steps.states[end_indices[:, None] - lags], atol=1e-10)
    # `local_exponents` sorts its columns by their means, which in a short run can be out of order.
    np.testing.assert_allclose(np.sort(data.targets), np.sort(windows.exponents[rows]), atol=1e-9)


def test_target_is_the_mean_growth_over_the_iterations_of_its_window():
    data = dataset(lj.systems.logistic(3.9), examples=200, interval=3, history=4)
    x = data.inputs[..., 0]
    np.testing.assert_allclose(x[:, 1:], 3.9 * x[:, :-1] * (1 - x[:, :-1]), atol=1e-14)
    log_slopes = np.log(np.abs(3.9 * (1 - 2 * x[:, :3])))
    np.testing.assert_allclose(data.targets[:, 0], log_slopes.mean(axis=1), atol=1e-10)
    np.testing.assert_array_equal(x[1:, 0], x[:-1, -1])


def test_exponents_select_columns_and_seed_changes_the_trajectory():
    options = {"examples": 2000, "interval": 0.04}
    full, subset = dataset(LORENZ, **options), dataset(LORENZ, **options, exponents=[2, 0])
    np.testing.assert_array_equal(subset.targets, full.targets[:, [2, 0]])
    other = dataset(LORENZ, **options, seed=1)
    assert np.abs(other.inputs - full.inputs)[:200].max() > 5


def test_seed_perturbs_an_initial_state_at_the_origin():
    first, second = (dataset(lj.systems.henon(), [0, 0], examples=50, seed=seed) for seed in (0, 1))
    assert np.abs(first.inputs - second.inputs).max() > 0.5


def test_column_order_is_independent_of_run_length():
    long_targets = dataset(LORENZ, examples=400, interval=0.04, transient=21).targets
    cumulative_sums = np.cumsum(long_targets, axis=0)
    count = 1 + int(np.argmax(cumulative_sums[:, 1] - cumulative_sums[:, 0]))
    assert cumulative_sums[count - 1, 1] > cumulative_sums[count - 1, 0]
    short_targets = dataset(LORENZ, examples=count, interval=0.04, transient=21).targets
    np.testing.assert_allclose(short_targets, long_targets[:count], atol=1e-6)


def test_pytree_state_is_flattened():
    def rotate(t, x, p):
        return {"a": 0.5 * x["a"] + 1, "z": 1j * x["z"]}

    data = dataset(lj.Map(rotate, x0={"a": 2.0, "z": 1 + 0j}), examples=8, history=2, transient=0)
    np.testing.assert_allclose(data.inputs[0], [[2, 0, 1], [2, -1, 0]], atol=1e-12)
