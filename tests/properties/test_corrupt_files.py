"""A corrupt file either yields the saved values or raises a clear error."""

import functools
import io
import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lyapjax as lj
from lyapjax.surrogates.replication.directory import StudyDirectory
from lyapjax.surrogates.replication.protocol import PRESETS
from tests.support.assertions import call_unless_rejected
from tests.support.paths import STORED_DIRECTORY
from tests.support.systems import HENON

LOADERS = dict.fromkeys(sorted(STORED_DIRECTORY.glob("results/*.npz")), lj.load)
LOADERS |= {
    STORED_DIRECTORY / f"{name}.npz": lj.surrogates.load for name in ("mlp", "tree", "boosting")
}


def truncate_or_flip_bit(draw, content):
    index = draw(st.integers(0, len(content) - 1))
    if draw(st.booleans()):
        return content[:index]
    return (
        content[:index]
        + bytes([content[index] ^ 1 << draw(st.integers(0, 7))])
        + content[index + 1 :]
    )


def encode_npy(array, shape=None):
    """Return `array` in NPY format, with `shape` in the header whatever its true shape."""
    header = np.lib.format.header_data_from_array_1_0(array)
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header | {"shape": shape})
    return file.getvalue() + array.tobytes()


def replace_member(draw, content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = draw(st.sampled_from(sorted(members)))
    array = np.load(io.BytesIO(members.pop(name)))
    malformed_arrays = [
        array.ravel()[1:],
        array[None],
        np.zeros(array.shape, "U1"),
        np.zeros(array.shape, "D"),
    ]
    choices = [encode_npy(malformed, malformed.shape) for malformed in malformed_arrays]
    choices += [encode_npy(array, shape) for shape in [(10**15,), (10**15, 0), (-1,)]] + [b"", None]
    if (member := draw(st.sampled_from(choices))) is not None:
        members[name] = member
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return file.getvalue()


def corrupt_file(draw, path):
    corruptions = [truncate_or_flip_bit] + [replace_member] * (path.suffix == ".npz")
    path.write_bytes(draw(st.sampled_from(corruptions))(draw, path.read_bytes()))


def assert_trees_equal(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


@functools.cache
def load_original(path):
    return LOADERS[path](path)


@pytest.mark.parametrize("path", LOADERS, ids=lambda path: path.stem)
@given(data=st.data())
def test_corrupt_file_loads_unchanged_or_is_rejected(path, tmp_path, data):
    load_original(path).save(copy_path := tmp_path / "copy.npz")
    corrupt_file(data.draw, copy_path)
    if (loaded := call_unless_rejected(lambda: LOADERS[path](copy_path))) is not None:
        assert_trees_equal(loaded, load_original(path))


@given(
    st.sampled_from([*LOADERS, *STORED_DIRECTORY.glob("results/checkpoints/*/*"), Path(__file__)])
)
def test_file_of_other_type_is_rejected(path):
    for load in {lj.load, lj.surrogates.load} - {LOADERS.get(path)}:
        with pytest.raises(ValueError, match=f"Cannot load .*{path.name}: it .* Pass a file"):
            load(path)


def test_corrupt_shape_in_array_header_is_detected(tmp_path):
    path, times = tmp_path / "orbit.npz", np.arange(9000.0)
    lj.Trajectory(np.int32(0), times, times).save(path)
    with np.load(path) as file:  # The earliest files have no list of members.
        arrays = dict(file)
    header = json.loads(arrays["header"].tobytes())
    del header["members"]
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    path.write_bytes(path.read_bytes().replace(b"(9000,)", b"(1000,)", 1))
    with pytest.raises(ValueError, match="damaged"):
        lj.load(path)


def test_archive_over_memory_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("LYAPJAX_MEMORY_GIB", "0.001")
    np.savez_compressed(tmp_path / "zeros.npz", header=np.zeros(10**6))
    with pytest.raises(ValueError, match="GiB"):
        lj.load(tmp_path / "zeros.npz")


def assert_resumes_or_rejects(run, directory):
    """Assert that a run with one corrupt file resumes correctly or is rejected.

    `run(directory, length)` stores its state in `directory`, and resumes from it for a larger
    `length`.
    """
    run(directory / "intact", 1)
    expected = run(shutil.copytree(directory / "intact", directory / "extended"), 2)

    @given(st.data())
    def check_corruption(data):
        copy_directory = shutil.copytree(
            directory / "intact", tempfile.mkdtemp(dir=directory), dirs_exist_ok=True
        )
        corrupt_file(data.draw, data.draw(st.sampled_from(sorted(Path(copy_directory).iterdir()))))
        if (result := call_unless_rejected(lambda: run(Path(copy_directory), 2))) is not None:
            np.testing.assert_allclose(result, expected, atol=0.05)

    check_corruption()


@pytest.mark.parametrize(
    "analysis",
    [
        lj.spectrum,
        pytest.param(functools.partial(lj.sweep, grid={"a": [1, 1.4]}), marks=pytest.mark.slow),
    ],
    ids=["spectrum", "sweep"],
)
def test_corrupt_checkpoint_resumes_or_is_rejected(analysis, tmp_path):
    assert_resumes_or_rejects(
        lambda path, length: analysis(HENON, duration=1000 * length, checkpoint=path).exponents,
        tmp_path,
    )


@pytest.mark.parametrize("part_size", [0, -1, 10**15, 1.5, None])
def test_checkpoint_with_invalid_part_size_is_rejected(part_size, tmp_path):
    path = Path(
        shutil.copy(STORED_DIRECTORY / "results/checkpoints/sweep/checkpoint.json", tmp_path)
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"part_size": part_size}))
    with pytest.raises(ValueError, match="damaged"):
        lj.sweep(HENON, {"a": [0.2, 1.0, 1.2, 1.4, 3.0]}, duration=1000, checkpoint=tmp_path)


@pytest.mark.slow
def test_corrupt_tuning_journal_resumes_or_is_rejected(tmp_path):
    inputs = np.arange(40.0)[:, None] % 2
    data = lj.surrogates.Dataset(inputs, inputs)

    def run_tuning(directory, trial_count):
        directory.mkdir(exist_ok=True)
        model, storage = lj.surrogates.RegressionTree, directory / "trials.jsonl"
        lj.surrogates.tune(model, data, data, trials=trial_count, storage=storage)
        return len(
            lj.surrogates.tune(model, data, data, trials=trial_count, storage=storage).outcomes
        )

    assert_resumes_or_rejects(run_tuning, tmp_path)


@settings(max_examples=50)
@given(data=st.data())
def test_corrupt_study_step_is_recomputed_or_rejected(tmp_path, data):
    path, step = Path(tempfile.mkdtemp(dir=tmp_path)), {"r2": [0.91, 0.52], "size": 31}

    def run_step():
        return StudyDirectory(path, PRESETS["quick"]).run_step("fit", lambda: step)

    run_step()
    corrupt_file(data.draw, data.draw(st.sampled_from(sorted(path.rglob("*.json")))))
    assert (call_unless_rejected(run_step) or step).items() >= step.items()
