"""Locate the stored fixtures, and compare results with their recorded values."""

import json
from pathlib import Path

import numpy as np

from tests.compatibility.write_fixtures import describe_value
from tests.support.paths import STORED_DIRECTORY


def list_fixtures(category: str) -> list[Path]:
    """Return the directory of each fixture in `category`, for every release."""
    return sorted(STORED_DIRECTORY.glob(f"[0-9]*/{category}/*"))


def get_fixture_id(directory: Path) -> str:
    return f"{directory.parents[1].name}-{directory.name}"


def read_expected(directory: Path) -> dict:
    return json.loads((directory / "expected.json").read_text())


def assert_matches_expected(result: object, directory: Path) -> None:
    """Assert equal types, structure, dtypes and values. NaN equals NaN."""
    np.testing.assert_equal(describe_value(result), read_expected(directory))
