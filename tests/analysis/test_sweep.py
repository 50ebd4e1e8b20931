"""Spectra on a parameter grid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.engine.execution.batch_loop import BatchLoop
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import FIXED_STEP_LORENZ, HENON, LORENZ, LORENZ_EXPONENTS


def assert_within_errors(cell, expected, expected_error=0.0):
    distance = np.abs(cell.exponents - expected)
    assert np.all(distance <= 4 * np.hypot(cell.error, expected_error)), (cell, expected)


@pytest.mark.slow
def test_cells_match_single_runs_in_every_regime():
    rhos = [0.5, 10, 28, 45, 160, 350, 400]
    result = lj.sweep(LORENZ, {"rho": rhos}, duration=300, transient=100)
    assert isinstance(result, lj.Spectrum)
    assert result.exponents.shape == result.error.shape == (7, 3)
    assert result.exponents.dtype == np.float64
    assert result.verdict.tolist() == 2 * ["fixed point"] + 2 * ["chaotic"] + 3 * ["periodic"]
    for i, rho in enumerate(rhos):
        single = lj.spectrum(LORENZ.replace(rho=rho), duration=300, transient=100)
        assert_within_errors(result[i], single.exponents, single.error)
    assert np.all(result.error < 0.06)
    np.testing.assert_allclose([result.duration, result.transient], [[300] * 7, [100] * 7])


def test_henon_grid_matches_exact_exponents_and_isolates_divergence():
    a, b = np.linspace(-0.1, 3, 70), np.linspace(0.02, 0.4, 60)
    result = lj.sweep(HENON, {"a": a, "b": b}, duration=1000)
    assert result.shape == (70, 60)
    assert set(result.status[a > 2.2].ravel()) == {"diverged"}
    assert np.array_equal(np.isnan(result.exponents).all(axis=-1), ~result.ok)
    sums = np.broadcast_to(np.log(b), result.shape)
    np.testing.assert_allclose(result.exponents[result.ok].sum(-1), sums[result.ok], atol=1e-7)

    a = a[:, None]
    is_stable = (a > 0) & (a < 0.7 * (1 - b) ** 2)
    slope = (np.sqrt(np.abs((1 - b) ** 2 + 4 * a)) - (1 - b)) / 2
    leading = np.log(slope + np.sqrt(slope**2 + b))
    exact = np.stack([leading, np.log(b) - leading], axis=-1)
    assert set(result.verdict[is_stable]) == {"fixed point"}
    assert np.all(np.abs(result.exponents - exact)[is_stable] <= 4 * result.error[is_stable])
    assert np.max(result.error[is_stable]) < 1e-6


@pytest.mark.slow
def test_two_standard_errors_cover_published_value():
    initial_states = np.random.default_rng(0).uniform(1, 10, (256, 3))
    result = lj.sweep(FIXED_STEP_LORENZ, {"x0": initial_states}, duration=500, transient=50)
    z_scores = (result.exponents[:, 0] - LORENZ_EXPONENTS[0]) / result.error[:, 0]
    assert np.mean(np.abs(z_scores) < 2) > 0.92
    assert np.std(z_scores) > 0.3


@pytest.mark.slow
def test_each_cell_runs_until_it_reaches_tolerance():
    grid = {"a": [0.2, 1.0, 1.2, 1.4, 1.3, 2.5]}
    result = lj.sweep(HENON, grid, tolerance=1e-3)
    assert result.status.tolist() == 5 * ["ok"] + ["diverged"]
    assert np.all(result.error[:5] <= 1e-3)
    assert result.duration[0] < result.duration[3] / 20
    assert_exponents_agree(result[3], [0.41922, -1.62319], max_error=1e-3)

    short = lj.sweep(HENON, grid, tolerance=1e-5, max_steps=20_000)
    assert short.status[[0, 3]].tolist() == ["ok", "tolerance not reached"]
    assert_exponents_agree(short[3], [0.41922, -1.62319], max_error=0.01)


@pytest.mark.slow
def test_cell_with_long_required_duration_switches_to_ensemble(tmp_path):
    grid = {"a": [0.2, 1.0, 1.4, 0.5, 3.0]}
    result = lj.sweep(HENON, grid, tolerance=5e-5, checkpoint=tmp_path)
    assert result.members.tolist() == [1, 1, 64, 1, 1]
    assert result.status.tolist() == 4 * ["ok"] + ["diverged"]
    assert_exponents_agree(result[2], [0.41922, -1.62319], 2e-5, max_error=5e-5)
    finer = lj.sweep(HENON, grid, tolerance=4e-5, checkpoint=tmp_path)
    assert_exponents_agree(finer[2], [0.41922, -1.62319], 2e-5, max_error=4e-5)


@pytest.mark.slow
def test_default_relative_tolerance_is_one_percent():
    result = lj.sweep(HENON, {"a": np.linspace(1.35, 1.4, 6)})
    assert_exponents_agree(result[5], [0.41922, -1.62319], max_error=0.0043)


@pytest.mark.slow
def test_stragglers_run_separately_and_cells_over_budget_fail(monkeypatch):
    batched_step_counts, run_chunk = [], BatchLoop._run_compiled_loop

    def record_chunk(batch_loop, *arguments):
        chunk_state = run_chunk(batch_loop, *arguments)
        if batch_loop.plan.lane_count > 1:
            batched_step_counts.append(np.max(chunk_state.orbit.schedule.cycle_count.values))
        return chunk_state

    monkeypatch.setattr(BatchLoop, "_run_compiled_loop", record_chunk)
    rates = np.array([*np.linspace(1, 2, 20), 1e4, 1e12])
    spiral = lj.Flow(lambda t, x, w: jnp.array([w * x[1], -w * x[0]]) - 0.5 * x, 1.0, [0.0, 0.0])
    result = lj.sweep(spiral, {"params": rates}, duration=200, transient=0)
    assert result.status.tolist() == 21 * ["ok"] + ["too slow"]
    assert_within_errors(result[:21], -0.5)
    assert len(batched_step_counts) < 12
    assert "max_steps" in repr(result)


@pytest.mark.slow
def test_runaway_cells_fail_early():
    result = lj.sweep(LORENZ, {"beta": [-1, -0.3, -0.1, 2, 8 / 3]}, duration=300)
    assert result.status.tolist() == 3 * ["ran away"] + 2 * ["ok"]
    assert_within_errors(result[4], LORENZ_EXPONENTS)


@pytest.mark.slow
def test_sweep_applies_dither_only_to_cells_with_spurious_cycle():
    tent = lj.Map(lambda t, x, slope: slope * jnp.minimum(x, 1 - x), 2.0, 0.3)
    slopes = np.array([1.5, 1.7, 1.8, 1.9, 2.0])
    result = lj.sweep(tent, {"params": slopes}, duration=2000)
    np.testing.assert_allclose(result.exponents[:, 0], np.log(slopes), rtol=1e-12)
    assert result.verdict.tolist() == 5 * ["chaotic"]  # Without dither, slope 2 ends at x = 0.
    assert np.max(result.error[:4]) < 1e-12 < result.error[4]


@pytest.mark.slow
def test_x0_t0_and_dt_can_be_grid_axes():
    def vector_field(t, x, p):
        return jnp.zeros(2).at[0].set(x[0] - x[0] ** 3).at[1:].add(p["gain"] * jnp.cos(t) * x[1:])

    system = lj.Flow(vector_field, {"gain": 1}, [1.0, 0.0])
    grid = {"x0[0]": [0.0, 1.0], "t0": [0, 1, 2], "dt": [0.01, 0.03], "gain": [0.5, 1]}
    result = lj.sweep(system, grid, duration=40, transient=0, k=1)
    assert result.shape == (2, 3, 2, 2)
    t0, gain = np.arange(3.0)[:, None, None], np.array([0.5, 1])
    forced = gain * (np.sin(t0 + 40) - np.sin(t0)) / 40
    # The initial overlap of the tangent with the leading direction shifts all cells equally.
    np.testing.assert_allclose(result.exponents[0], result.exponents[0, 0, 0, 0, 0], atol=1e-6)
    assert result.exponents[0, 0, 0, 0, 0] == pytest.approx(1, abs=0.05)
    assert np.ptp(result.exponents[1, ..., 0] - forced) < 1e-6


@pytest.mark.slow
def test_one_matrix_entry_of_unbatched_system_can_be_grid_axis():
    diagonal = np.linspace(0.2, 0.6, 40)
    system = lj.Map(lambda t, x, p: p["matrix"] @ x, {"matrix": np.diag(diagonal)}, np.zeros(40))
    result = lj.sweep(system, {"matrix[3,3]": [0.7, 0.9, 2.0]}, duration=100, transient=2000, k=2)
    np.testing.assert_allclose(result.exponents, np.log([[0.7, 0.6], [0.9, 0.6], [2, 0.6]]))


@pytest.mark.slow
def test_sweep_under_jit_uses_precision_of_caller():
    run_sweep = jax.jit(
        lambda r: lj.sweep(lj.systems.logistic(), {"r": r}, duration=200, transient=99)
    )
    result = run_sweep(jnp.array([2.5, 4.5]))
    assert result.exponents.dtype == np.float32
    assert result.exponents[0, 0] == pytest.approx(np.log(0.5), abs=1e-5)
    assert result.status.tolist() == ["ok", "diverged"]


def test_new_values_and_duration_do_not_recompile(compilations):
    lj.sweep(HENON, {"a": np.linspace(1, 1.4, 10)}, duration=100)
    compilations.clear()
    lj.sweep(HENON.replace(b=0.2), {"a": np.linspace(0, 1, 200)}, duration=300)
    assert not compilations


def test_slices_and_xarray_keep_axes():
    initial_states = [[0.1, 0.1], [0.0, 0.2], [9.0, 9.0]]
    result = lj.sweep(HENON, {"a": [0.2, 1.4], "x0": initial_states}, duration=500)
    assert list(result[1].axes) == ["x0"]
    assert result[1:, :2].axes["a"].tolist() == [1.4]
    assert type(result[1, 0]) is lj.Spectrum
    assert "chaotic" in repr(result[1, 0])
    assert "failed: diverged  1" in repr(result)

    dataset = result.to_xarray()
    assert dataset.exponents.dims == ("a", "x0", "exponent")
    assert dataset.exponents.sel(a=1.4, x0=0, exponent=1) == result.exponents[1, 0, 0]
    assert dataset.status.sel(a=0.2).values.tolist() == ["ok", "ok", "ok"]
    assert dataset.status.sel(a=1.4, x0=2) == "diverged"
    assert dataset.x0_values.values.tolist() == initial_states


@pytest.mark.parametrize(
    ("grid", "settings", "message"),
    [
        ([20, 30], {}, "must name what varies"),
        ({}, {}, "must name what varies.*not {}"),
        (None, {}, "must name what varies.*not None"),
        ({"rh0": [1]}, {}, "Did you mean rho"),
        ({"rho": 28}, {}, "system.replace"),
        ({"rho": ["a"]}, {}, "numbers"),
        ({"rho": []}, {}, "no values"),
        ({"rho": [1, np.nan]}, {}, "NaN"),
        ({"rho": [[1, 2]]}, {}, r"each must have shape \(\)"),
        ({"x0": [1, 1, 20]}, {}, r"leading axis, or vary one entry as x0\[0\]"),
        ({"x0[3]": [1]}, {}, "outside"),
        ({"x0[0]": [1j]}, {}, "real"),
        ({"rho": [1], "params.rho": [2]}, {}, "mean the same"),
        ({"dt": [0.1, -1]}, {}, "positive"),
        ({"dt": [0.1, 1e-14]}, {"duration": 10}, "over the limit"),
        ({"rho": [1]}, {"k": 4}, "more than"),
        ({"rho": [1]}, {"max_steps": 0}, "positive"),
        ({"rho": [1]}, {"checkpoint": True}, "path"),
        (dict.fromkeys(["rho", "sigma", "beta"], np.ones(2000)), {}, "coarser `grid`"),
    ],
)
def test_sweep_rejects_invalid_arguments_before_compiling(grid, settings, message, compilations):
    with pytest.raises((ValueError, TypeError), match=message):
        lj.sweep(LORENZ, grid, **settings)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("cell_count", [2, 32], ids=["sequential", "lanes"])
def test_only_cells_over_max_steps_fail_under_jit(cell_count):
    # The number of adaptive steps is proportional to the frequency.
    system = lj.Flow(lambda t, x, p: jnp.cos(p * t) * p - x, 1.0, x0=0.0)
    frequencies = np.append(np.ones(cell_count - 1), 1e4)

    @jax.jit
    def run_sweep(values):
        return lj.sweep(system, {"params": values}, duration=100, transient=0, max_steps=20_000)

    result = run_sweep(frequencies)
    assert list(result.status) == ["ok"] * (cell_count - 1) + ["too slow"]
    np.testing.assert_allclose(result.exponents[:-1], -1, atol=1e-2)
    assert np.isnan(result.exponents[-1]).all()


def test_traced_max_steps_is_rejected():
    with pytest.raises(TypeError, match="`max_steps` is traced"):
        jax.jit(lambda n: lj.sweep(lj.systems.henon(), {"a": [1.0]}, max_steps=n))(100.0)
