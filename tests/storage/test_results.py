"""Saving and loading results."""

import json
from typing import NamedTuple

import jax
import numpy as np
import pytest

import lyapjax as lj
from tests.support.paths import RESULTS_DIRECTORY
from tests.support.systems import HENON


class Pair(NamedTuple):
    left: float
    right: float


def make_halving_map(x0):
    return lj.Map(lambda t, x, p: jax.tree.map(lambda leaf: leaf / 2, x), x0=x0)


@pytest.mark.parametrize(
    "make_result",
    [
        lambda: lj.spectrum(HENON, duration=100),
        lambda: lj.load(RESULTS_DIRECTORY / "sweep.npz"),
        lambda: lj.load(RESULTS_DIRECTORY / "sweep.npz")[4],
        lambda: lj.local_exponents(HENON, duration=10),
        lambda: lj.trajectory(make_halving_map({"a": 1j, "b": (np.ones(2), 1.0)}), duration=3),
    ],
    ids=["spectrum", "sweep", "failed cell", "local", "trajectory"],
)
def test_result_round_trips(make_result, tmp_path):
    result = make_result()
    result.save(tmp_path / "result.npz")
    loaded = lj.load(tmp_path / "result.npz")
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, result)
    assert repr(loaded) == repr(result)


def test_user_named_tuple_loads_as_dict(tmp_path):
    lj.trajectory(make_halving_map(Pair(1.0, 2.0)), duration=1).save(tmp_path / "orbit.npz")
    assert lj.load(tmp_path / "orbit.npz").states["right"].tolist() == [2, 1]


def test_cell_selected_by_tree_map_loads_as_spectrum(tmp_path):
    sweep_result = lj.load(RESULTS_DIRECTORY / "sweep.npz")
    jax.tree.map(lambda x: x[3], sweep_result).save(tmp_path / "cell.npz")
    assert repr(lj.load(tmp_path / "cell.npz")) == repr(sweep_result[3])


def test_format_1_is_readable_with_numpy_only():
    with np.load(RESULTS_DIRECTORY / "sweep.npz") as file:
        assert json.loads(file["header"].tobytes())["version"] == 1
        assert file["axes.a"].tolist() == [0.2, 1.0, 1.2, 1.4, 3.0]
        assert file["status_names"][file["status_code"]].tolist() == 4 * ["ok"] + ["diverged"]
        np.testing.assert_allclose(file["exponents"][:4].sum(axis=1), np.log(0.3))


@pytest.mark.parametrize("name", ["σ", "λ₁", "速"])
def test_netcdf_keeps_unicode_axis_names(tmp_path, name):
    import xarray

    stored = lj.load(RESULTS_DIRECTORY / "sweep.npz")
    axes = type(stored.axes)(zip([name], stored.axes.values(), strict=True))
    dataset = lj.Sweep(**vars(stored.without_axes()), axes=axes).to_xarray()
    dataset.to_netcdf(tmp_path / "sweep.nc")
    xarray.testing.assert_equal(xarray.load_dataset(tmp_path / "sweep.nc"), dataset)


def test_xarray_dataset_round_trips_through_netcdf(tmp_path):
    import xarray

    dataset = lj.load(RESULTS_DIRECTORY / "sweep.npz").to_xarray()
    dataset.to_netcdf(tmp_path / "sweep.nc")
    xarray.testing.assert_equal(xarray.load_dataset(tmp_path / "sweep.nc"), dataset)


def test_unreadable_files_are_rejected_with_cause(tmp_path):
    with np.load(RESULTS_DIRECTORY / "sweep.npz") as file:
        arrays = dict(file)
    future_header = arrays["header"].tobytes().replace(b'"version": 1', b'"version": 2')
    np.savez(tmp_path / "later.npz", **arrays | {"header": np.frombuffer(future_header, np.uint8)})
    np.savez(tmp_path / "pickled.npz", **arrays | {"error": np.array([print], object)})
    np.savez(tmp_path / "ragged.npz", **arrays | {"error": np.ones(3)})
    (tmp_path / "cut.npz").write_bytes((RESULTS_DIRECTORY / "sweep.npz").read_bytes()[:999])
    causes = {"later": "Upgrade", "pickled": "damaged", "ragged": "damaged", "cut": "truncated"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            lj.load(tmp_path / f"{name}.npz")
    with pytest.raises(ValueError, match="no result header"):
        lj.load(RESULTS_DIRECTORY.parent / "streaming.npz")
    with pytest.raises(ValueError, match="repeat the call"):
        lj.load(RESULTS_DIRECTORY / "checkpoints" / "sweep")
    with pytest.raises(ValueError, match="to_xarray"):
        lj.load(RESULTS_DIRECTORY / "sweep.npz").save(tmp_path / "sweep.nc")


def load_stored_result(name):
    return lj.load(RESULTS_DIRECTORY / f"{name}.npz")


@pytest.mark.parametrize("name", ["ftle", "gali", "section", "bifurcation"])
def test_grid_result_and_its_cells_round_trip(name, tmp_path):
    for result in (load_stored_result(name), load_stored_result(name)[1]):
        result.save(tmp_path / "result.npz")
        loaded = lj.load(tmp_path / "result.npz")
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, result)
        assert repr(loaded) == repr(result)
