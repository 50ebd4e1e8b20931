"""Checkpoints that earlier releases wrote open, and are extended from their stored state.

lyapjax silently recomputes a part that it cannot read, and fills a missing field with a default.
Each test therefore alters the stored data, or compares the state field by field.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.compatibility.fixtures import (
    assert_matches_expected,
    get_fixture_id,
    list_fixtures,
    read_expected,
)
from tests.compatibility.write_fixtures import (
    CHECKPOINT_CASES,
    WINDOW_CASES,
    list_parts,
    offset_stored_growth,
    read_arrays,
)

FIXTURES = list_fixtures("checkpoints")
DURATION_FIXTURES = [
    path for path in FIXTURES if "duration" in CHECKPOINT_CASES[path.name].stored_length
]
TOLERANCE_FIXTURES = [path for path in FIXTURES if path not in DURATION_FIXTURES]
QUICK_FIXTURE_IDS = {"0.1.0-map", "0.2.0-map", "0.1.0-tolerance", "0.2.0-flow-float32"}
RELEASE_DEPENDENT_FIELDS = {
    "0.1.0": ("orbit.watch.", "orbit.earlier_steps", "orbit.point.step_size", "series."),
}
"""Prefixes of the fields that depend on how a release divides an adaptive run into blocks."""


def parametrize_fixtures(directories: list[Path]) -> pytest.MarkDecorator:
    parameters = [
        pytest.param(
            directory,
            id=get_fixture_id(directory),
            marks=() if get_fixture_id(directory) in QUICK_FIXTURE_IDS else pytest.mark.slow,
        )
        for directory in directories
    ]
    return pytest.mark.parametrize("directory", parameters)


@pytest.fixture
def checkpoint(directory, tmp_path):
    """A writable copy of the checkpoint in `directory`."""
    return shutil.copytree(directory / "checkpoint", tmp_path / "checkpoint")


def offset_stored_field(checkpoint: Path, array_name: str, field: str, offset: float) -> None:
    for path in list_parts(checkpoint):
        arrays = read_arrays(path)
        arrays[array_name][field] += offset
        np.savez(path, **arrays)


def assert_has_fields(actual: np.ndarray, expected: np.ndarray) -> None:
    """Assert that each field of the record array `expected` keeps its name, dtype and shape."""
    expected_fields = {name: expected.dtype[name] for name in expected.dtype.names}
    actual_fields = {name: actual.dtype[name] for name in actual.dtype.names}
    assert {name: actual_fields.get(name) for name in expected_fields} == expected_fields


def test_every_checkpoint_case_has_a_fixture():
    assert {directory.name for directory in FIXTURES} == set(CHECKPOINT_CASES)
    assert {directory.name for directory in list_fixtures("windows")} == set(WINDOW_CASES)


@parametrize_fixtures([path for path in FIXTURES if not CHECKPOINT_CASES[path.name].part_size])
def test_finished_checkpoint_returns_its_stored_result(directory, checkpoint):
    case = CHECKPOINT_CASES[directory.name]
    result = case.run(checkpoint=checkpoint, **case.stored_length)
    assert_matches_expected(result, directory)

    offset_stored_field(checkpoint, "results", "exponents", 1)
    altered = case.run(checkpoint=checkpoint, **case.stored_length)
    np.testing.assert_array_equal(altered.exponents, result.exponents + 1)


@parametrize_fixtures([path for path in FIXTURES if CHECKPOINT_CASES[path.name].part_size])
def test_interrupted_sweep_computes_only_the_missing_part(directory, checkpoint):
    case = CHECKPOINT_CASES[directory.name]
    offset_stored_field(checkpoint, "results", "exponents", 1)
    result = case.run(checkpoint=checkpoint, **case.stored_length)

    expected = np.array(read_expected(directory)["exponents"]["values"])
    is_missing = np.arange(len(expected)) // case.part_size == 1
    np.testing.assert_array_equal(result.exponents[~is_missing], expected[~is_missing] + 1)
    # A chaotic orbit differs between processors, so only the statistical error bounds this.
    np.testing.assert_allclose(result.exponents[is_missing], expected[is_missing], atol=0.1)


@parametrize_fixtures(DURATION_FIXTURES)
def test_longer_duration_continues_from_the_stored_state(directory, checkpoint):
    case = CHECKPOINT_CASES[directory.name]
    offset_stored_growth(checkpoint)
    case.run(checkpoint=checkpoint, **case.extended_length)

    actual = read_arrays(list_parts(checkpoint)[0])
    expected = read_arrays(directory / "extended.npz")
    assert_has_fields(actual["results"], expected["results"])
    assert_has_fields(actual["endings"], expected["endings"])
    tolerance = 1e-3 if "float32" in directory.name else 1e-6
    skipped_prefixes = RELEASE_DEPENDENT_FIELDS.get(directory.parents[1].name, ())
    compared_fields = [
        *(("results", name) for name in ("exponents", "duration", "transient", "members")),
        *(("endings", name) for name in expected["endings"].dtype.names),
    ]
    mismatches = [
        f"{array_name}: {field}"
        for array_name, field in compared_fields
        if not field.startswith(skipped_prefixes)
        and not np.allclose(
            actual[array_name][field],
            expected[array_name][field],
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
        )
    ]
    assert not mismatches


@parametrize_fixtures(TOLERANCE_FIXTURES)
def test_smaller_tolerance_extends_the_stored_run(directory, checkpoint):
    case = CHECKPOINT_CASES[directory.name]
    offset_stored_field(checkpoint, "endings", "origin", 0.25)
    result = case.run(checkpoint=checkpoint, **case.extended_length)

    actual = read_arrays(list_parts(checkpoint)[0])
    expected = read_arrays(directory / "extended.npz")
    assert_has_fields(actual["endings"], expected["endings"])
    np.testing.assert_allclose(actual["endings"]["origin"], expected["endings"]["origin"] + 0.25)
    tolerance = case.extended_length["tolerance"]
    assert np.all(result.error[result.ok] <= tolerance)
    expected_exponents = np.array(read_expected(directory)["exponents"]["values"])
    combined_error = np.hypot(result.error, read_expected(directory)["error"]["values"])
    assert np.all((np.abs(result.exponents - expected_exponents) <= 5 * combined_error)[result.ok])


@pytest.mark.parametrize("directory", list_fixtures("windows"), ids=get_fixture_id)
def test_window_checkpoint_is_accepted_and_gives_the_same_states(directory, checkpoint):
    result = WINDOW_CASES[directory.name](checkpoint=checkpoint)
    expected = read_expected(directory)
    np.testing.assert_array_equal(result.times, expected["times"]["values"])
    np.testing.assert_allclose(result.states, expected["states"]["values"], atol=1e-10)
