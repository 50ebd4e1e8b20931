"""The command line's compilation cache, which is enabled only in a separate process."""

import os
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME"),
]


@pytest.fixture
def run_command(tmp_path):
    def run(*arguments):
        settings = {"XDG_CACHE_HOME": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "true"}
        command = [
            sys.executable,
            "-m",
            "lyapjax",
            "spectrum",
            "logistic",
            "--no-progress",
            *arguments,
        ]
        process = subprocess.run(
            command, env=os.environ | settings, capture_output=True, check=True
        )
        assert process.stderr == b""
        return process.stdout

    return run


def read_cache_entries(tmp_path):
    return {path: path.read_bytes() for path in (tmp_path / "lyapjax").glob("*-cache")}


def test_executables_are_reused_and_corrupt_entries_removed(run_command, tmp_path):
    expected_output, original_entries = run_command(), read_cache_entries(tmp_path)
    assert original_entries
    assert (tmp_path / "lyapjax").stat().st_mode & 0o077 == 0
    assert b"-0.91" in run_command("r=3.2")
    assert read_cache_entries(tmp_path) == original_entries

    for path, content in original_entries.items():
        path.write_bytes(content[:100])
    assert run_command() == expected_output
    assert all(len(content) > 100 for content in read_cache_entries(tmp_path).values())


def test_world_writable_directory_is_not_used(run_command, tmp_path):
    (tmp_path / "lyapjax").mkdir()
    (tmp_path / "lyapjax").chmod(0o777)
    assert b"chaotic" in run_command()
    assert not read_cache_entries(tmp_path)
