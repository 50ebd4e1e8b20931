"""`lyapjax spectrum`, `lyapjax sweep` and `lyapjax systems`."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import lyapjax as lj
from lyapjax.cli import main

MODEL = """
import lyapjax as lj
print("loading")
decay = lj.Flow(lambda t, x, p: p["rate"] * x, {"rate": -1.0}, 1.0)
def build(gain=0.5):
    return lj.Map(lambda t, x, p: gain * x, x0=1.0)
def field(t, x, p):
    return x
"""


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "SCRIPT.PY").write_text("raise SystemExit(0)")

    def run(line):
        return main(line.split()), *capsys.readouterr()

    return run


def test_spectrum_prints_text_report(run_command):
    code, stdout, stderr = run_command("spectrum lorenz63 --no-progress")
    assert (code, stderr) == (0, "")
    assert "chaotic" in stdout
    assert "-14.57" in stdout


def test_json_matches_python_api(run_command):
    code, stdout, _ = run_command(
        "spectrum lorenz63 rho=40 --dt 0.01 beta=8/3 --duration 100 -k 2 --x0=-1,2,3 --json"
    )
    expected = lj.spectrum(
        lj.systems.lorenz63(rho=40).replace(dt=0.01), [-1, 2, 3], duration=100, k=2
    )
    document = json.loads(stdout)
    assert (code, document["format"], document["kaplan_yorke"]) == (0, 1, None)
    assert document["exponents"] == expected.exponents.tolist()


def test_json_encodes_infinity_as_string(run_command):
    document = json.loads(run_command("spectrum henon b=0 --json")[1])
    assert (document["exponents"][1], document["lyapunov_time"]) == ("-inf", "inf")


@pytest.mark.parametrize(
    ("arguments", "exponent"),
    [("model.py:decay rate=-3 --solver dopri5", -3), ("model.py:build gain=0.25", np.log(0.25))],
)
def test_system_is_loaded_from_file(run_command, arguments, exponent):
    assert json.loads(run_command(f"spectrum {arguments} --json")[1])["exponents"] == pytest.approx(
        [exponent], rel=1e-3
    )


def test_plot_replaces_file_atomically(run_command, tmp_path):
    (tmp_path / "out.png").write_text("old")
    assert run_command("spectrum henon --plot out.png")[0] == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert not list(tmp_path.glob("*.part"))


def test_systems_lists_catalogue(run_command):
    stdout = run_command("systems")[1]
    assert all(name in stdout for name in lj.systems.CATALOGUE)
    assert "rho=28" in stdout


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("lorenz", 2, "Did you mean lorenz"),
        ("lorenz63 rh=3", 2, "Did you mean rho"),
        ("lorenz63 rho=abc", 2, "rho must be a number"),
        ("lorenz63 rho", 2, "NAME=VALUE"),
        ("lorenz63 --x0 1,2", 2, "2 numbers, but the state has 3"),
        ("lorenz63 --x0 1,nan,2", 2, "NaN"),
        ("lorenz63 --duration -5", 2, "must be positive"),
        ("lorenz63 --solver euclid", 2, "Unknown solver"),
        ("lorenz63 --plot nowhere/out.png", 2, "Cannot write"),
        ("lorenz63 --plot out.doc", 2, "format"),
        ("henon --dt 0.1", 2, "for flows"),
        ("missing.py:decay", 2, "no file"),
        ("model.py", 2, "FILE.py:NAME"),
        ("model.py:decoy", 2, "Did you mean decay"),
        ("model.py:field", 2, "wrap it in lj.Flow"),
        ("broken.py:x", 2, "ZeroDivisionError"),
        ("SCRIPT.PY:x", 2, "raised SystemExit"),
        ("henon a=−3", 1, "diverged"),
        ("henon a=3", 1, "diverged"),
    ],
)
def test_error_is_one_line_on_stderr(run_command, arguments, code, message):
    actual_code, stdout, stderr = run_command(f"spectrum {arguments}")
    (line,) = stderr.removeprefix("loading\n").splitlines()
    assert (actual_code, stdout) == (code, "")
    assert message in line


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_sigint_exits_without_traceback():
    # A test runner started in the background ignores SIGINT, and its children would too.
    program = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "runpy.run_module('lyapjax', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, *"spectrum lorenz63 --duration 1e9".split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.stderr.read(1) not in ("%", ""):
                pass
            process.send_signal(signal.SIGINT)
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert "interrupted" in stderr
    assert "Traceback" not in stderr


@pytest.mark.slow
def test_sweep_writes_default_outputs_without_overwriting(run_command, tmp_path):
    for name in ("sweep", "sweep-2"):
        code, stdout, stderr = run_command(
            "sweep henon a=0.1:2:4:log b=0.1,0.3 --duration 200 --no-progress"
        )
        assert code == 0
        assert "Sweep of 4 × 2 cells" in stdout
        assert f"{name}.npz and {name}.png" in stderr
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    np.testing.assert_allclose(lj.load("sweep-2.npz").axes["a"], np.geomspace(0.1, 2, 4))


def test_sweep_prints_json_and_writes_checkpoint(run_command, tmp_path):
    code, stdout, _ = run_command(
        "sweep henon a=0.2:3:5 b=1/4 --duration 200 --json --checkpoint state"
    )
    document = json.loads(stdout)
    assert (code, document["axes"]["a"][-1], document["exponents"][-1]) == (0, 3, [None, None])
    assert sum(document["exponents"][0]) == pytest.approx(np.log(1 / 4))
    assert (tmp_path / "state" / "checkpoint.json").exists()
    assert not list(tmp_path.glob("sweep*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a=1", "No parameter has a range"),
        ("a=0:1", "FIRST:LAST:COUNT"),
        ("a=0:1:0.1", "integer count"),
        ("a=0:1:0", "at least 1"),
        ("a=0:1:9:log", "reaches zero"),
        ("a=0:1:3 a=1:2:3", "two ranges"),
        ("c=0:1:3", "Choose from: a, b"),
        ("a=0:1:3 b=0:1:3 x0[0]=0:1:3 --plot map.png", "too many axes"),
        ("a=0:1:3 --save map.csv", ".npz"),
        ("a=0:1:3 --save nowhere/map.npz", "Cannot write"),
    ],
)
def test_invalid_sweep_is_rejected_before_compilation(
    run_command, arguments, message, compilations
):
    code, _, stderr = run_command(f"sweep henon {arguments}")
    assert code == 2
    assert message in stderr
    assert not compilations
