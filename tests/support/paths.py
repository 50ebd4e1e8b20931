"""Locations of files that the tests read."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
STORED_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored"
RESULTS_DIRECTORY = STORED_DIRECTORY / "results"
