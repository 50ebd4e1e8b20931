"""Interrupting, resuming and extending checkpointed calls."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.analysis.grid import driver
from lyapjax.engine.drivers import checkpointing
from lyapjax.engine.execution import batch_loop, cost_model, eager
from lyapjax.storage import partial_checkpoint
from lyapjax.storage.digest import compute_digest
from tests.support.paths import RESULTS_DIRECTORY
from tests.support.systems import FIXED_STEP_LORENZ, HENON, LORENZ

GRID = {"a": np.linspace(0.5, 1.6, 300)}


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.fixture
def chunk_calls(monkeypatch):
    """A list with one entry for each compiled chunk that has run."""
    calls = []
    for loop_class in (batch_loop.BatchLoop, eager._EagerRun):
        run = loop_class._run_compiled_loop
        monkeypatch.setattr(
            loop_class, "_run_compiled_loop", lambda *args, run=run: calls.append(1) or run(*args)
        )
    return calls


@pytest.fixture
def run_with_interrupts(monkeypatch):
    """A function that repeats a call until it completes, and returns (result, attempt_count).

    The call is interrupted after every third distinct partial checkpoint.
    """
    monkeypatch.setattr(checkpointing, "_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(driver, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(cost_model, "CHUNK_SECONDS", 0.002)
    monkeypatch.setattr(partial_checkpoint, "_MIN_WORK_PER_WRITE", 0)
    save_if_due, digests = partial_checkpoint.PartialCheckpoint.save_if_due, set()

    def save_and_interrupt(entry, state, **options):
        save_if_due(entry, state, **options)
        if entry._directory and (digest := compute_digest(state)) not in digests:
            digests.add(digest)
            if len(digests) % 3 == 0:
                raise KeyboardInterrupt

    monkeypatch.setattr(partial_checkpoint.PartialCheckpoint, "save_if_due", save_and_interrupt)

    def retry_until_complete(call):
        for attempt_count in range(1, 500):
            try:
                return call(), attempt_count
            except KeyboardInterrupt:
                pass
        raise AssertionError("The call did not complete in 499 attempts.")

    return retry_until_complete


@pytest.mark.parametrize(
    "call",
    [
        lambda **options: lj.spectrum(LORENZ, duration=3000, **options),
        lambda **options: lj.spectrum(HENON, tolerance=5e-4, **options),
        lambda **options: lj.local_exponents(
            FIXED_STEP_LORENZ, duration=2000, interval=0.04, **options
        ),
        lambda **options: lj.trajectory(FIXED_STEP_LORENZ, duration=4000, interval=0.1, **options),
        lambda **options: lj.sweep(
            LORENZ, {"rho": [0.5, 10, 28, 99, 3e4]}, duration=300, **options
        ),
        lambda **options: lj.sweep(HENON, {"a": np.linspace(1, 1.5, 6)}, tolerance=2e-3, **options),
    ],
    ids=["duration", "tolerance", "local", "trajectory", "sweep", "sweep with tolerance"],
)
@pytest.mark.slow
def test_repeatedly_interrupted_call_gives_bit_identical_result(
    call, run_with_interrupts, tmp_path
):
    result, attempt_count = run_with_interrupts(lambda: call(checkpoint=tmp_path / "run"))
    assert attempt_count > 2
    assert_trees_equal(result, call())


@pytest.mark.slow
def test_sweep_resumes_after_sigkill(tmp_path, chunk_calls):
    call = "lj.sweep(lj.systems.henon(), {'a': np.linspace(1, 1.6, 900)}, duration=2e5, **options)"
    script = (
        f"import sys, numpy as np, lyapjax as lj; options = dict(checkpoint=sys.argv[1]); {call}"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as process:
        while not any(tmp_path.glob("part-*")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert 0 < len(list(tmp_path.glob("part-*"))) < 15
    resumed = eval(call, globals(), {"options": {"checkpoint": tmp_path}})
    resumed_chunk_count = len(chunk_calls)
    assert_trees_equal(resumed, eval(call, globals(), {"options": {}}))
    assert resumed_chunk_count < len(chunk_calls) - resumed_chunk_count


@pytest.mark.slow
def test_full_disk_or_corrupt_part_preserves_other_parts(tmp_path, monkeypatch, chunk_calls):
    remaining_writes = iter(range(3))

    def fsync(_):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"No space left.*repeat the call"):
            lj.sweep(HENON, GRID, duration=500, checkpoint=tmp_path)
    expected = lj.sweep(HENON, GRID, duration=500)
    assert_trees_equal(lj.sweep(HENON, GRID, duration=500, checkpoint=tmp_path), expected)

    part = tmp_path / "part-000002.npz"
    part.write_bytes(part.read_bytes()[:2000])
    assert_trees_equal(lj.sweep(HENON, GRID, duration=500, checkpoint=tmp_path), expected)
    chunk_calls.clear()
    assert_trees_equal(lj.sweep(HENON, GRID, duration=500, checkpoint=tmp_path), expected)
    assert not chunk_calls


@pytest.mark.slow
def test_completed_sweep_is_extended(tmp_path):
    def run_sweep(**length):
        return lj.sweep(HENON, GRID, transient=500, checkpoint=tmp_path, **length)

    short = run_sweep(duration=1000)
    # An offset in the stored sums shows that they are reused, not recomputed.
    with np.load(tmp_path / "part-000000.npz") as stored:
        arrays = dict(stored)
    arrays["endings"]["series.growth"][0, -1] += 3
    np.savez(tmp_path / "part-000000.npz", **arrays)
    longer, uninterrupted = (
        run_sweep(duration=3000),
        lj.sweep(HENON, GRID, transient=500, duration=3000),
    )
    np.testing.assert_allclose(longer.exponents[0], uninterrupted.exponents[0] + 1e-3)
    np.testing.assert_allclose(longer.exponents[1:], uninterrupted.exponents[1:], atol=1e-7)
    assert np.all(longer.duration[longer.ok] == 3000)
    assert np.all(
        longer.error[short.verdict == "chaotic"].mean()
        < short.error[short.verdict == "chaotic"].mean()
    )

    precise = run_sweep(tolerance=3e-3)
    assert np.all(precise.error[precise.status == "ok"] <= 3e-3)
    assert np.array_equal(precise.ok, longer.ok)
    with pytest.raises(ValueError, match=r"tolerance=0.003, and duration=9000 does not extend"):
        run_sweep(duration=9000)


def test_completed_spectrum_is_extended(tmp_path, chunk_calls):
    def run_spectrum(**length):
        return lj.spectrum(FIXED_STEP_LORENZ, transient=20, checkpoint=tmp_path, **length)

    first = run_spectrum(duration=200)
    chunk_calls.clear()
    assert_trees_equal(run_spectrum(duration=200), first)
    longer = run_spectrum(duration=500)
    assert len(chunk_calls) == 1
    uninterrupted = lj.spectrum(FIXED_STEP_LORENZ, transient=20, duration=500)
    np.testing.assert_allclose(longer.exponents, uninterrupted.exponents, atol=1e-7)
    assert (longer.duration, longer.transient) == pytest.approx((500, 20))
    with pytest.raises(ValueError, match="does not extend"):
        run_spectrum(duration=200)
    assert np.all(run_spectrum(tolerance=4e-3).error <= 4e-3)


def test_extended_local_exponents_are_bit_identical(tmp_path, monkeypatch, chunk_calls):
    monkeypatch.setattr(checkpointing, "_INTERVAL_SECONDS", 0)

    def run_local_exponents(duration, **options):
        return lj.local_exponents(
            FIXED_STEP_LORENZ, duration=duration, interval=0.04, transient=5, **options
        )

    run_local_exponents(1000, checkpoint=tmp_path)
    chunk_calls.clear()
    longer = run_local_exponents(1001, checkpoint=tmp_path)
    assert len(chunk_calls) == 1
    assert_trees_equal(longer, run_local_exponents(1001))
    with pytest.raises(ValueError, match="longer run"):
        run_local_exponents(10, checkpoint=tmp_path)


def iterate_clipped_henon(t, x, p):
    """Equal to the Hénon map near `x0`, so that only its jaxpr distinguishes it."""
    return HENON.function(t, x, p).clip(-1e6, 1e6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"system": HENON.replace(b=0.2)}, "params differs"),
        ({"system": HENON.replace(function=iterate_clipped_henon)}, "function differs"),
        ({"system": HENON.replace(t0=1)}, "t0 was 0"),
        ({"grid": {"a": [1.0, 1.1, 1.2, 1.3, 1.41]}}, "grid differs"),
        ({"x0": [0.0, 0.1]}, "x0 differs"),
        ({"k": 1}, "k was 2"),
        ({"seed": 1}, "seed was 0"),
        ({"transient": 5}, "transient was 100"),
        ({"dtype": "float32"}, "dtype was float64"),
        ({"duration": 50}, "does not extend"),
    ],
)
def test_different_problem_is_rejected_without_modifying_checkpoint(change, message, tmp_path):
    arguments = {"system": HENON, "grid": {"a": [1.0, 1.1, 1.2, 1.3, 1.4]}, "duration": 100}
    lj.sweep(**arguments, transient=100, checkpoint=tmp_path)
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message):
        lj.sweep(**arguments | {"transient": 100} | change, checkpoint=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_part_of_other_problem_is_ignored(tmp_path):
    expected = lj.spectrum(HENON, duration=100, checkpoint=tmp_path / "ours")
    lj.spectrum(HENON.replace(a=1.2), duration=100, checkpoint=tmp_path / "other")
    shutil.copy(tmp_path / "other" / "part-000000.npz", tmp_path / "ours")
    assert_trees_equal(lj.spectrum(HENON, duration=100, checkpoint=tmp_path / "ours"), expected)


def test_foreign_or_unreadable_checkpoint_is_rejected(tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(ValueError, match="not a checkpoint"):
            lj.spectrum(HENON, duration=10, checkpoint=path)
    path = tmp_path / "new" / "run"
    lj.spectrum(HENON, duration=10, checkpoint=path)
    with pytest.raises(ValueError, match="made by spectrum"):
        lj.sweep(HENON, GRID, duration=10, checkpoint=path)
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda: lj.spectrum(HENON, duration=10, checkpoint=path))()
    for text, message in [(json.dumps({"format": 2}), "Upgrade"), ("{", "damaged")]:
        (path / "checkpoint.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            lj.spectrum(HENON, duration=10, checkpoint=path)


def test_format_1_checkpoints_open_and_extend(tmp_path, chunk_calls):
    shutil.copytree(RESULTS_DIRECTORY / "checkpoints", tmp_path, dirs_exist_ok=True)
    grid, flow_options = (
        {"a": [0.2, 1.0, 1.2, 1.4, 3.0]},
        {"transient": 20, "checkpoint": tmp_path / "run"},
    )
    sweep_result = lj.sweep(HENON, grid, duration=1000, checkpoint=tmp_path / "sweep")
    single = lj.spectrum(FIXED_STEP_LORENZ, duration=100, **flow_options)
    assert not chunk_calls
    assert_trees_equal(sweep_result, lj.load(RESULTS_DIRECTORY / "sweep.npz"))
    assert_trees_equal(single, lj.load(RESULTS_DIRECTORY / "spectrum.npz"))
    longer = lj.sweep(HENON, grid, duration=1001, checkpoint=tmp_path / "sweep")
    np.testing.assert_allclose(longer.exponents, sweep_result.exponents, atol=3e-3)
    np.testing.assert_allclose(
        lj.spectrum(FIXED_STEP_LORENZ, duration=100.01, **flow_options).exponents,
        single.exponents,
        atol=3e-3,
    )
    with pytest.raises(ValueError, match="function differs"):
        lj.sweep(
            lj.Map(lambda t, x, p: 1.01 * HENON.function(t, x, p), HENON.params, HENON.x0),
            grid,
            duration=1001,
            checkpoint=tmp_path / "sweep",
        )
