"""Indexing, printing and saving of results with a grid, and the registry of result classes."""

import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.core.status import Status
from lyapjax.results import loading  # noqa: F401
from lyapjax.results.axes import Axes
from lyapjax.results.registry import RESULT_CLASSES

TIMES = np.linspace(0, 2, 5)


def make_single_trajectory():
    return lj.Trajectory(status_code=np.int32(0), times=TIMES, states={"x": np.ones((5, 3))})


def make_grid_trajectory(name="rho"):
    """Return a 5 × 2 grid, whose first axis is as long as `TIMES`."""
    axes = Axes({name: np.arange(5.0), "beta": np.array([1.0, 2.0])})
    times = np.broadcast_to(axes[name][:, None, None] + TIMES, (5, 2, 5)) if name == "t0" else TIMES
    states = {"x": np.arange(150.0).reshape(5, 2, 5, 3)}
    status_code = np.zeros((5, 2), np.int32)
    status_code[4, 1] = Status.DIVERGED.code
    return lj.Trajectory(status_code=status_code, axes=axes, times=times, states=states)


def test_single_trajectory_has_no_axes():
    result = make_single_trajectory()
    assert result.axes == {}
    assert result.shape == ()
    assert repr(result).startswith("Trajectory from t = 0 to 2\n")
    with pytest.raises(IndexError, match="one orbit"):
        result[0]


@pytest.mark.parametrize(("name", "offset"), [("rho", 0), ("t0", 3)])
def test_indexing_selects_the_times_only_if_they_vary(name, offset):
    result = make_grid_trajectory(name)
    cell = result[3, 1]
    assert cell.axes == {}
    assert cell.ok
    np.testing.assert_array_equal(cell.times, TIMES + offset)
    np.testing.assert_array_equal(cell.states["x"], result.states["x"][3, 1])
    assert repr(result[2:][1][1]) == repr(cell)
    assert list(result[3].axes) == ["beta"]


@pytest.mark.parametrize(("name", "end"), [("rho", 2), ("t0", 6)])
def test_grid_trajectory_prints_its_cells_and_failures(name, end):
    text = repr(make_grid_trajectory(name))
    assert text.startswith(f"Trajectory from t = 0 to {end}, for 5 × 2 cells")
    assert "failed: diverged" in text


@pytest.mark.parametrize(
    "result", [make_single_trajectory(), make_grid_trajectory(), make_grid_trajectory("t0")]
)
def test_saved_trajectory_is_loaded_unchanged(result, tmp_path):
    result.save(tmp_path / "orbit.npz")
    loaded = lj.load(tmp_path / "orbit.npz")
    assert isinstance(loaded.axes, Axes)
    jax.tree.map(np.testing.assert_array_equal, loaded, result)


def test_grid_trajectory_is_rejected_where_one_orbit_is_needed():
    with pytest.raises(ValueError, match=r"grid of shape \(5, 2\)"):
        lj.determinism.infer(make_grid_trajectory())


def test_load_works_as_the_first_call(tmp_path):
    make_grid_trajectory().save(path := tmp_path / "orbit.npz")
    code = "import sys, lyapjax as lj; assert lj.load(sys.argv[1]).shape == (5, 2)"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_every_field_of_every_public_result_is_stored():
    public = (getattr(lj, name) for name in lj.__all__ if name[0].isupper())
    assert {cls for cls in public if hasattr(cls, "save")} == {
        stored.cls for stored in RESULT_CLASSES.values()
    }
    for stored in RESULT_CLASSES.values():
        fields = [field.name for field in dataclasses.fields(stored.cls)]
        assert list(stored.attributes.values()) == fields
