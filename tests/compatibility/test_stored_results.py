"""Results that earlier releases saved load with all of their public content."""

import numpy as np
import pytest

import lyapjax as lj
from tests.compatibility.fixtures import assert_matches_expected, get_fixture_id, list_fixtures
from tests.compatibility.write_fixtures import RESULT_CASES, read_arrays

for_each_result = pytest.mark.parametrize("directory", list_fixtures("results"), ids=get_fixture_id)


def test_every_result_case_has_a_fixture():
    assert {directory.name for directory in list_fixtures("results")} == set(RESULT_CASES)


@for_each_result
def test_stored_result_loads_with_expected_values(directory):
    result = lj.load(directory / "result.npz")
    assert_matches_expected(result, directory)
    assert str(result)


@for_each_result
def test_saving_a_loaded_result_keeps_the_stored_array_names(directory, tmp_path):
    lj.load(directory / "result.npz").save(tmp_path / "result.npz")
    assert_matches_expected(lj.load(tmp_path / "result.npz"), directory)
    stored, saved = read_arrays(directory / "result.npz"), read_arrays(tmp_path / "result.npz")
    del stored["header"]
    for name, array in stored.items():
        # A later release may append labels, but the existing ones keep their codes.
        actual = saved[name][: len(array)] if name.endswith("_names") else saved[name]
        np.testing.assert_array_equal(actual, array, err_msg=name)
