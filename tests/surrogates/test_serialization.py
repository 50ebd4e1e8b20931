"""The surrogate file format."""

import io
import json

import numpy as np
import pytest

from lyapjax.surrogates import (
    load,
)
from tests.support.paths import STORED_DIRECTORY
from tests.surrogates.fitted_models import get_surrogate


def rewrite_archive(content, modify):
    arrays = dict(np.load(io.BytesIO(content)))
    modify(arrays)
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def increment_version(arrays):
    header = json.loads(arrays["header"].tobytes()) | {"version": 2}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)


def flip_middle_bytes(content):
    middle = len(content) // 2
    return (
        content[:middle]
        + bytes(255 - byte for byte in content[middle : middle + 300])
        + content[middle + 300 :]
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-40], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: b"x,y\n1,2\n", "another format"),
        (flip_middle_bytes, "damaged"),
        (
            lambda content: rewrite_archive(content, lambda arrays: arrays.pop("header")),
            "no surrogate header",
        ),
        (
            lambda content: rewrite_archive(
                content, lambda arrays: arrays.update(array5=np.zeros(3))
            ),
            "damaged",
        ),
        (
            lambda content: rewrite_archive(
                content, lambda arrays: arrays.update(array0=np.array([{}]))
            ),
            "damaged",
        ),
        (lambda content: rewrite_archive(content, increment_version), "version 2.*Upgrade"),
    ],
)
def test_corrupt_files_are_rejected(corrupt, message, tmp_path):
    get_surrogate("MLP").save(path := tmp_path / "model.npz")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.parametrize("path", sorted(STORED_DIRECTORY.glob("*.npz")), ids=lambda path: path.stem)
def test_format_1_files_load_and_reproduce_recorded_intervals(path):
    """tests/stored/README.md describes these files."""
    recorded = json.loads(path.with_name("expected.json").read_text())
    surrogate, expected = load(path), recorded[path.stem]
    inputs = np.array(recorded["inputs"])[:, -len(surrogate.lags) :]
    np.testing.assert_allclose(surrogate.predict_interval(inputs), expected, atol=2e-3)
