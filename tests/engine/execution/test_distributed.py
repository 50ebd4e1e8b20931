"""Sweeps that two processes share over the loopback interface."""

import contextlib
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import lyapjax as lj

SWEEP_EXPRESSION = (
    "lj.sweep(lj.systems.henon(), {'a': np.linspace(0.5, 1.6, 700)}, duration=2000, **options)"
)
WORKER_SCRIPT = f"""
import os, sys, time, jax, numpy as np
address, rank, directory, role = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_recoverability", True)
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
import lyapjax as lj
from lyapjax.storage.checkpoint import Checkpoint

def save_and_log(self, index, part, save_part=Checkpoint.save_part):
    save_part(self, index, part)
    print(index, flush=True, file=open(f"{{directory}}/{{role}}.log", "a"))
    time.sleep(600 * (role == "killed"))

Checkpoint.save_part = save_and_log
options = dict(checkpoint=f"{{directory}}/checkpoint")
result = {SWEEP_EXPRESSION}
try:
    lj.sweep(lj.systems.henon(), dict(a=[float(rank)]), duration=10)
except ValueError as error:
    assert "different calls" in str(error)
    result.save(f"{{directory}}/{{role}}.npz")
time.sleep(600)
"""

DISTRIBUTED_SWEEP = """
import functools, sys, jax
from lyapjax.cli import main
address, rank = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize = functools.partial(
    jax.distributed.initialize, address, 2, int(rank),
    cluster_detection_method="deactivate", coordinator_bind_address=address,
)
main("sweep henon a=1:1.4:64 --duration 1e12 --json --progress --distributed".split())
"""


def wait_for_file(path, *processes):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes)
        time.sleep(0.05)


@pytest.mark.slow
def test_two_hosts_complete_sweep_after_one_is_killed_and_restarted(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    processes = []

    def start_worker(rank, role):
        command = [sys.executable, "-c", WORKER_SCRIPT, address, str(rank), tmp_path, role]
        processes.append(subprocess.Popen(command))
        return processes[-1]

    try:
        first, killed = start_worker(0, "first"), start_worker(1, "killed")
        wait_for_file(tmp_path / "killed.log", first, killed)
        killed.kill()
        killed.wait()
        second = start_worker(1, "restarted")
        wait_for_file(tmp_path / "first.npz", first, second)
        wait_for_file(tmp_path / "restarted.npz", first, second)
    finally:
        for process in processes:
            process.kill()
            process.wait()

    batches = {log.stem: log.read_text().split() for log in tmp_path.glob("*.log")}
    assert batches == {"first": ["0", "2", "4"], "killed": ["1"], "restarted": ["3", "5"]}
    expected = eval(SWEEP_EXPRESSION, {"lj": lj, "np": np, "options": {}})
    for role in ("first", "restarted"):
        distributed = lj.load(tmp_path / f"{role}.npz")
        np.testing.assert_allclose(distributed.exponents, expected.exponents, rtol=1e-9)
        assert np.array_equal(distributed.status, expected.status)
    # A single process resumes the checkpoint of two, whatever its device count.
    (tmp_path / "checkpoint" / "part-000003.npz").unlink()
    resumed = eval(
        SWEEP_EXPRESSION, {"lj": lj, "np": np, "options": {"checkpoint": tmp_path / "checkpoint"}}
    )
    np.testing.assert_allclose(resumed.exponents, expected.exponents, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGTERM")
def test_distributed_sweep_terminates_on_sigterm():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in "01":
            command = [sys.executable, "-c", DISTRIBUTED_SWEEP, address, rank]
            processes.append(stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE)))
            stack.callback(processes[-1].kill)
        while processes[0].stderr.read(1) not in (b"%", b""):  # Until the progress bar appears.
            pass
        for process in reversed(processes):
            process.terminate()
        assert [process.wait(timeout=30) for process in processes] == [-signal.SIGTERM] * 2
