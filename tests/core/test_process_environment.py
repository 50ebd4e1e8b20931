"""Thread-local JAX settings, CPU limits, a missing stderr, and import side effects."""

import contextlib
import io
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.core import cpu_count
from lyapjax.core.progress import Progress
from lyapjax.engine.execution.threads import submit_task


def test_worker_thread_inherits_jax_settings_of_caller():
    def read_settings():
        return jax.config.values, jax.sharding.get_mesh()

    default_settings = read_settings()
    with (
        jax.threefry_partitionable(False),
        jax.numpy_rank_promotion("raise"),
        jax.default_prng_impl("rbg"),
        jax.transfer_guard("log"),
        jax.debug_nans(True),
        jax.disable_jit(),
        jax.set_mesh(jax.make_mesh((1,), ("device",))),
    ):
        assert submit_task(read_settings)() == read_settings() != default_settings
    assert submit_task(read_settings)() == default_settings


@pytest.mark.slow
def test_all_cells_use_prng_setting_of_caller(monkeypatch):
    def step(t, x, key, p):
        return p["a"] * jnp.prod(jax.random.uniform(key, (2,))) * x

    monkeypatch.setenv("PYTHON_CPU_COUNT", "2")
    system, options = lj.RandomMap(step, {"a": 1.0}, x0=1.0), {"duration": 2000, "transient": 0}
    with jax.threefry_partitionable(False):
        exponents = lj.sweep(system, {"a": np.ones(64)}, **options).exponents
        expected = lj.spectrum(system, **options).exponents[0]
    np.testing.assert_allclose(exponents, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("cgroup", "mount", "files", "expected"),
    [
        ("0::/", "/ cgroup2", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", "/ cgroup2", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 0.5),
        ("0::/a/b", "/a cgroup2", {"b/cpu.max": "250000 100000"}, 2.5),
        ("2:cpu,cpuacct:/a", "/a cgroup", {"cpu.cfs_quota_us": "3", "cpu.cfs_period_us": "2"}, 1.5),
        ("2:cpu:/", "/ cgroup", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "2"}, math.inf),
        ("0::/", "/ cgroup2", {"cpu.max": "unknown"}, math.inf),
    ],
)
def test_cpu_count_respects_cgroup_quota(tmp_path, monkeypatch, cgroup, mount, files, expected):
    root, file_system = mount.split()
    (tmp_path / "cgroup").write_text(cgroup)
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 {root} {tmp_path} rw - {file_system} none rw")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(cpu_count, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("PYTHON_CPU_COUNT", "default")
    assert cpu_count.count_usable_cpus() == math.ceil(min(expected, 8))
    monkeypatch.setenv("PYTHON_CPU_COUNT", "5")
    assert cpu_count.count_usable_cpus() == 5


@pytest.mark.parametrize("is_closed", [False, True])
def test_progress_without_stderr_is_silent(is_closed, capsys):
    with io.StringIO() as closed_stream:
        pass
    stream = closed_stream if is_closed else None
    with contextlib.redirect_stderr(stream), contextlib.closing(Progress(True)) as progress:
        progress.report("test", 0.5)
    assert capsys.readouterr() == ("", "")


def test_import_has_no_side_effects():
    program = """
import sys, jax
before = dict(jax.config.values)
import lyapjax as lj
lj.systems.lorenz63(), lj.spectrum, lj.local_exponents, lj.determinism.compare
assert {name: jax.config.values[name] for name in before} == before
assert not {"matplotlib", "flax", "optuna", "sklearn"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Raises once a back end has started.
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
