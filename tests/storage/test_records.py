"""Records store each leaf under its name in the schema."""

from typing import NamedTuple

import numpy as np
import pytest

from lyapjax.storage.records import from_records, to_records
from lyapjax.storage.schema_v1 import STORED_NAMES


class State(NamedTuple):
    weights: np.ndarray
    solver_settings: np.ndarray


def test_records_use_stored_names_and_round_trip():
    state = State(np.arange(6.0).reshape(2, 3), np.array([1, 2], np.float32))
    records = to_records(state, (2,))
    assert records.dtype.names == ("weights", "tuning")
    restored = from_records(records, State(np.zeros(3), np.float32(0)))
    for actual, expected in zip(restored, state, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_leaf_without_stored_name_is_rejected():
    with pytest.raises(KeyError, match="renamed"):
        to_records({"renamed": 1.0})


def test_stored_names_are_distinct():
    assert len(set(STORED_NAMES.values())) == len(STORED_NAMES)
