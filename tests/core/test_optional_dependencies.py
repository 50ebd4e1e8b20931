"""A missing optional dependency raises an error that names the extra to install."""

import ast
import re
import sys
import tomllib

import pytest

import lyapjax as lj
from lyapjax.cli import main
from tests.support.paths import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def block_import(monkeypatch, package):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize(
    ("extra", "call"),
    [
        ("xarray", lambda: lj.load(REPOSITORY_ROOT / "tests/stored/results/sweep.npz").to_xarray()),
        ("sklearn", lambda: lj.surrogates.RegressionTree.from_sklearn(object())),
    ],
)
def test_import_error_names_required_extra(monkeypatch, extra, call):
    block_import(monkeypatch, extra)
    with pytest.raises(ImportError, match=re.escape(f'pip install ".[{extra}]"')):
        call()
    assert extra in PROJECT["optional-dependencies"]


def test_study_reports_missing_extra_before_writing(monkeypatch, capsys, tmp_path):
    block_import(monkeypatch, "sklearn")
    assert main(["study", str(tmp_path / "study"), "--preset", "quick", "--tree", "sklearn"]) == 2
    assert capsys.readouterr().err.endswith('pip install ".[sklearn]"\n')
    assert not (tmp_path / "study").exists()


def test_top_level_imports_are_required_dependencies():
    allowed = {re.split(r"\W", requirement)[0] for requirement in PROJECT["dependencies"]}
    allowed |= {"lyapjax", *sys.stdlib_module_names}
    for path in REPOSITORY_ROOT.glob("lyapjax/**/*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", node.names[0].name)
                assert name.partition(".")[0] in allowed, path
