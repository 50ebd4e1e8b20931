"""Splitting and validation of data sets."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lyapjax as lj
from lyapjax.surrogates import Dataset, dataset


@given(st.integers(400, 3000), st.integers(0, 40))
def test_contiguous_splits_share_no_state(count, overlap):
    data = Dataset(np.arange(count)[:, None], np.zeros(count), overlap=overlap)
    train, valid, test = (subset.inputs[:, 0] for subset in data.split())
    assert len(train) == round(0.6 * count)
    assert valid[0] - overlap > train[-1]
    assert test[0] - overlap > valid[-1]
    assert test[-1] == count - 1


@given(st.integers(2, 200), st.integers(0, 1000))
def test_shuffled_split_assigns_every_example_once(fifth, seed):
    data = Dataset(np.arange(5 * fifth)[:, None], -np.arange(5 * fifth))
    subsets = data.split(shuffle=True, seed=seed)
    assert [len(subset) for subset in subsets] == [3 * fifth, fifth, fifth]
    assert sorted(np.concatenate([subset.inputs[:, 0] for subset in subsets])) == list(
        range(5 * fifth)
    )
    assert all(np.array_equal(subset.inputs, -subset.targets) for subset in subsets)


LORENZ = lj.systems.lorenz63().replace(dt=0.01)
SINGULAR_MAP = lj.Map(lambda t, x, p: jnp.array([3.9 * x[0] * (1 - x[0]), 0.0]), x0=[0.3, 0.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dataset(LORENZ, interval=0.025), "integer multiple of the step"),
        (lambda: dataset(lj.systems.lorenz63()), "Pass `interval`"),
        (lambda: dataset(LORENZ, history=2, lags=[0]), "not both"),
        (lambda: dataset(LORENZ, lags=[0, 3, 3]), "duplicate"),
        (lambda: dataset(LORENZ, lags=[0, -1]), "at least 0"),
        (lambda: dataset(LORENZ, lags=5), "list of integers"),
        (lambda: dataset(LORENZ, examples=10**10), "GiB"),
        (lambda: dataset(np.zeros((9, 3))), "use Dataset"),
        (lambda: dataset(SINGULAR_MAP, examples=20), "Exclude that exponent"),
        (lambda: Dataset([[0.0], [np.nan]], [1, 2]), "first in row 1"),
        (lambda: Dataset(np.zeros((4, 3)), np.zeros(5)), r"\(4, 3\) and \(5, 1\)"),
        (lambda: Dataset([["a"]], [1]), "real numbers"),
        (lambda: Dataset(np.zeros((2, 3)), np.zeros(2)).split(), "too few"),
        (lambda: Dataset(np.zeros((9, 3)), np.zeros(9)).split((0.5, 0.2)), "add up to 1"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
