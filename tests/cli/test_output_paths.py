"""No output overwrites a source file or another output, and stdout holds only the result."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import lyapjax as lj
from lyapjax.cli import main
from lyapjax.storage.files import write_atomically
from tests.support.paths import STORED_DIRECTORY

MODEL = "import lyapjax as lj\nsystem = lj.systems.henon()\n"
PRINTING_MODEL = """
import atexit, os, sys
import lyapjax as lj

print("import")
def step(t, x, p):
    print("trace")
    return p["gain"] * x
def build(gain=0.5):
    print("build", file=sys.__stdout__)
    os.write(1, b"descriptor")
    return lj.Map(step, {"gain": gain}, x0=1.0)
if "JSON_TEST_SUBPROCESS" in os.environ:
    atexit.register(print, "exit")
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and modes")


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in ("model.py", "helper.PY", "kernel.c", "source.npz"):
        Path(name).write_text(MODEL)
    Path("checkpoint").mkdir()
    Path("printing.py").write_text(PRINTING_MODEL)
    links = {"link.npz": "model.py", "link.png": "model.py", "linked.py": "source.npz"}
    links |= {"dangling.png": "out.npz", "here": ".", "cycle.npz": "cycle.npz"}
    for name, target in links.items():
        Path(name).symlink_to(target)


@pytest.fixture(params=["result", "surrogate"])
def save_object(request):
    if request.param == "result":
        return lj.load(STORED_DIRECTORY / "results/spectrum.npz").save
    return lj.surrogates.load(STORED_DIRECTORY / "tree.npz").save


def read_files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("command", ["spectrum {}", "sweep {} a=1,1.4"])
@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("model.py", "--save model.py", "source file"),
        ("model.py", "--save helper.PY", "source file"),
        ("model.py", "--save link.npz", "source file"),
        ("model.py", "--plot link.png", "source file"),
        ("model.py", "--save kernel.c", "not a NumPy archive"),
        ("linked.py", "--save source.npz", "same file"),
        ("model.py", "--save out.png --plot checkpoint/../out.png", "same file"),
        ("model.py", "--save here/out.npz --plot dangling.png", "same file"),
        ("model.py", "--save checkpoint/part-000000.npz --checkpoint here/checkpoint", "uses"),
        ("model.py", "--save run --checkpoint run/inner", "uses"),
        ("model.py", "--save cycle.npz", "regular file"),
    ],
)
def test_conflicting_paths_are_rejected_before_compilation(
    command, source, options, message, capsys, compilations
):
    original_files = read_files()
    assert main([*command.format(f"{source}:system").split(), *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert read_files() == original_files
    assert not compilations


def test_save_rejects_redirection_target_of_stdout(monkeypatch):
    with open("out.npz", "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        assert main("spectrum henon --json --save out.npz".split()) == 2


@pytest.mark.parametrize("name", ["model.py", "link.npz", "kernel.c", "pipe.npz"])
def test_save_does_not_replace_other_file_types(save_object, name):
    os.mkfifo("pipe.npz")
    original_files = read_files()
    with pytest.raises(ValueError, match="Cannot write"):
        save_object(name)
    assert read_files() == original_files


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_save_keeps_permissions_and_symbolic_links(save_object, mode):
    target = Path("checkpoint/target.npz")
    Path("alias.npz").symlink_to(target)
    save_object("alias.npz")
    assert target.stat().st_mode == Path("model.py").stat().st_mode
    target.write_text("old")
    target.chmod(mode)
    os.utime(target, (0, 0))
    save_object("alias.npz")
    assert Path("alias.npz").is_symlink()
    assert target.read_bytes().startswith(b"PK")
    assert stat.S_IMODE(target.stat().st_mode) == mode
    assert target.stat().st_mtime > 0


def test_temporary_file_is_private_during_write():
    with write_atomically(Path("source.npz")) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600


def test_model_output_goes_to_stderr(capfd):
    assert main("spectrum printing.py:build --duration 10 --json".split()) == 0
    stdout, stderr = capfd.readouterr()
    assert json.loads(stdout)["ok"]
    assert all(word in stderr for word in ("import", "build", "descriptor", "trace"))


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["", "2>&-"])
def test_sweep_subprocess_prints_valid_json(redirection):
    arguments = "sweep printing.py:build gain=0.5,0.7 --duration 10 --json --progress".split()
    command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-m", "lyapjax", *arguments]
    environment = os.environ | {
        "JSON_TEST_SUBPROCESS": "1",
        "PYTHONPATH": str(Path(lj.__file__).parents[1]),
    }
    process = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert json.loads(process.stdout)["ok"] == [True, True]
