"""Every analysis that takes a grid has checkpoints and `max_steps`, through one driver."""

import jax
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.analysis.grid import driver

HENON = lj.systems.henon()
GRID = {"a": [1.0, 1.2, 1.4, 3.0]}  # The last orbit diverges.

ANALYSES = {
    "trajectory": lambda **options: lj.trajectory(HENON, duration=40, **options),
    "ftle": lambda **options: lj.ftle(HENON, duration=40, **options),
    "gali": lambda **options: lj.gali(HENON, duration=40, interval=10, **options),
    "sali": lambda **options: lj.sali(HENON, duration=40, interval=10, **options),
    "section": lambda **options: lj.section(HENON, duration=40, **options),
    "bifurcation": lambda **options: lj.bifurcation(HENON, points=40, k=0, **options),
}
ANALYSES_WITHOUT_GRID = [name for name in ANALYSES if name != "bifurcation"]


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)


def forbid_computation(monkeypatch):
    monkeypatch.setattr(driver, "make_batch", lambda *_: pytest.fail("A batch was recomputed."))


@pytest.mark.parametrize("name", ANALYSES)
def test_finished_checkpoint_returns_result_without_recomputation(name, tmp_path, monkeypatch):
    expected = ANALYSES[name](grid=GRID)
    assert list(expected.status) == ["ok", "ok", "ok", "diverged"]
    assert_identical(ANALYSES[name](grid=GRID, checkpoint=tmp_path), expected)

    forbid_computation(monkeypatch)
    assert_identical(ANALYSES[name](grid=GRID, checkpoint=tmp_path), expected)


@pytest.mark.parametrize("name", ANALYSES_WITHOUT_GRID)
def test_checkpoint_of_single_orbit_does_not_change_result(name, tmp_path):
    expected = ANALYSES[name]()
    for _ in range(2):
        assert_identical(ANALYSES[name](checkpoint=tmp_path), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"duration": 50}, "duration was 40"),
        ({"transient": 5}, "transient was 0"),
        ({"grid": {"a": [1.1, 1.2, 1.4, 3.0]}}, "grid differs"),
    ],
)
def test_checkpoint_rejects_different_call(changes, message, tmp_path):
    options = {"grid": GRID, "duration": 40, "checkpoint": tmp_path}
    lj.ftle(HENON, **options)
    with pytest.raises(ValueError, match=message):
        lj.ftle(HENON, **options | changes)
    with pytest.raises(ValueError, match="made by ftle"):
        lj.section(HENON, **options)
    with pytest.raises(ValueError, match="grid differs"):
        lj.ftle(HENON, **options | {"grid": None})


@pytest.mark.slow
def test_bifurcation_checkpoint_distinguishes_variables_and_extends_exponents(tmp_path):
    options = {"grid": GRID, "points": 40, "checkpoint": tmp_path}
    short = lj.bifurcation(HENON, duration=500, **options)
    with pytest.raises(ValueError, match="first variable was 0"):
        lj.bifurcation(HENON, duration=500, variable=1, **options)

    long = lj.bifurcation(HENON, duration=2000, **options)
    np.testing.assert_array_equal(long.points, short.points)
    uninterrupted = lj.bifurcation(HENON, GRID, points=40, duration=2000)
    np.testing.assert_allclose(long.sweep.exponents, uninterrupted.sweep.exponents, rtol=1e-9)


def test_bifurcation_checkpoint_rejects_directory_with_other_files(tmp_path):
    (tmp_path / "data.csv").write_text("1")
    with pytest.raises(ValueError, match="not a checkpoint"):
        lj.bifurcation(HENON, GRID, checkpoint=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


def make_oscillator():
    """Return a flow whose step count is proportional to the parameter."""
    return lj.Flow(lambda t, x, omega: omega * jax.numpy.array([x[1], -x[0]]), 1.0, [1.0, 0.0])


@pytest.mark.parametrize(
    "analyze",
    [
        lambda system, **options: lj.trajectory(system, duration=10, interval=5, **options),
        lambda system, **options: lj.ftle(system, duration=10, **options),
        pytest.param(
            lambda system, **options: lj.sali(system, duration=10, interval=5, **options),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda system, **options: lj.section(system, duration=2, period=5.0, **options),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["trajectory", "ftle", "sali", "section"],
)
def test_max_steps_fails_only_orbits_that_exceed_it(analyze):
    result = analyze(make_oscillator(), grid={"params": [1.0, 1e5]}, max_steps=5000)
    assert list(result.status) == ["ok", "too slow"]

    assert analyze(make_oscillator(), max_steps=5000).ok
    with pytest.raises(lj.ComputationError, match="max_steps") as error:
        analyze(make_oscillator().replace(params=1e5), max_steps=5000)
    assert error.value.status == "too slow"


def test_max_steps_limits_search_for_maxima():
    options = {"grid": {"params": [1.0, 2.0]}, "k": 0, "points": 2}
    assert lj.bifurcation(make_oscillator(), max_steps=1e6, **options).ok.all()
    result = lj.bifurcation(make_oscillator(), max_steps=300, **options)
    assert list(result.status) == ["too slow", "too slow"]


def test_trajectory_grid_matches_exact_solution():
    omega, amplitude = np.array([1.0, 2.0, 3.0]), np.array([0.5, 2.0])
    grid = {"params": omega, "x0[0]": amplitude}
    result = lj.trajectory(make_oscillator(), duration=2, interval=0.5, transient=1, grid=grid)

    np.testing.assert_allclose(result.times, [1, 1.5, 2, 2.5, 3])
    expected = amplitude[:, None] * np.cos(omega[:, None, None] * result.times)
    np.testing.assert_allclose(result.states[..., 0], expected, atol=1e-7)
    np.testing.assert_array_equal(result[2, 1].states, result.states[2, 1])


def test_trajectory_grid_is_rejected_as_supplied_orbit():
    orbits = lj.trajectory(HENON, duration=40, grid=GRID)
    with pytest.raises(ValueError, match=r"`along` holds a grid of shape \(4,\)"):
        lj.local_exponents(HENON, along=orbits)


def test_trajectory_grid_over_t0_has_times_for_each_cell(tmp_path):
    accumulator = lj.Map(lambda t, x, p: x + t, x0=0.0)
    result = lj.trajectory(accumulator, duration=4, interval=2, grid={"t0": [0, 10]})
    np.testing.assert_array_equal(result.times, [[0, 2, 4], [10, 12, 14]])
    np.testing.assert_array_equal(result.states, [[0, 1, 6], [0, 21, 46]])
    np.testing.assert_array_equal(result[1].times, [10, 12, 14])

    result.save(tmp_path / "orbits.npz")
    assert_identical(lj.load(tmp_path / "orbits.npz"), result)


@pytest.mark.slow
def test_trajectory_grid_is_differentiable(x64):
    def sum_final_positions(omega):
        result = lj.trajectory(make_oscillator(), duration=1, interval=1, grid={"params": omega})
        return result.states[:, -1, 0].sum()

    omega = np.array([1.0, 2.0])
    np.testing.assert_allclose(jax.grad(sum_final_positions)(omega), -np.sin(omega), rtol=1e-6)
