"""Plots of spectra, local exponents and sweeps."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import lyapjax as lj
from tests.support.systems import FIXED_STEP_LORENZ


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_convergence_draws_running_estimate_with_error_band():
    result, ax = lj.spectrum(FIXED_STEP_LORENZ, duration=500), plt.subplot()
    assert lj.plot.convergence(result, ax=ax) is ax
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], result.running.T)
    vertices = ax.collections[0].get_paths()[0].vertices
    final_band = vertices[vertices[:, 0] == result.running_times[-1], 1]
    assert np.ptp(final_band) == pytest.approx(4 * result.error[0])


def test_spectrum_labels_negative_infinity():
    result = lj.spectrum(lj.systems.henon(a=1.6, b=0))
    ax = lj.plot.spectrum(result)
    assert ax.lines[0].get_ydata() == result.exponents[:1]
    assert r"$-\infty$" in [text.get_text() for text in ax.texts]
    lj.plot.convergence(result).figure.canvas.draw()


def test_attractor_colors_states_by_local_exponent():
    local = lj.local_exponents(FIXED_STEP_LORENZ, duration=40, interval=0.04)
    assert lj.plot.attractor(local).name == "3d"
    points = lj.plot.attractor(
        local, plt.figure().add_subplot(), exponent=1, variables=(0, 2)
    ).collections[0]
    np.testing.assert_array_equal(points.get_offsets(), local.states[:, [0, 2]])
    assert np.corrcoef(points.get_array(), local.exponents[:, 1])[0, 1] > 0.999


def test_attractor_of_scalar_state_is_return_map():
    ax = lj.plot.attractor(lj.local_exponents(lj.systems.logistic(), duration=200))
    x, y = ax.collections[0].get_offsets().T
    np.testing.assert_allclose(y, 4 * x * (1 - x))


def test_invalid_arguments_are_rejected():
    result = lj.spectrum(lj.systems.henon())
    with pytest.raises(TypeError, match="local_exponents"):
        lj.plot.attractor(result)
    with pytest.raises(ValueError, match="from 0 to 1"):
        lj.plot.convergence(result, exponents=2)


@pytest.fixture(scope="module")
def henon_sweep():
    return lj.sweep(lj.systems.henon(), {"a": [1.4, 0.2, 3.0], "b": [0.1, 0.3]}, duration=500)


def test_one_axis_sweep_has_error_bands_and_marks_failures(henon_sweep):
    line = henon_sweep[:, 1:]
    ax = lj.plot.sweep(line, exponents=0)
    assert ax.get_xlabel() == "a"
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), line.exponents[[1, 0, 2], 0, 0])
    band, failed = (patch.get_paths()[0].vertices for patch in ax.collections)
    assert np.ptp(band[band[:, 0] == 1.4, 1]) == pytest.approx(4 * line.error[0, 0, 0])
    assert (failed[:, 0].min(), failed[:, 0].max()) == pytest.approx((2.2, 3.8))


@pytest.mark.parametrize("show", ["exponents", "error", "kaplan_yorke", "entropy", "verdict"])
def test_heat_map_marks_failed_cells(henon_sweep, show):
    ax = lj.plot.sweep(henon_sweep, show=show)
    ax.figure.canvas.draw()
    values, failed = (mesh.get_array() for mesh in ax.collections)
    assert values.mask.tolist() == (~failed.mask).tolist() == 2 * [[False, False, True]]
    assert np.all(values[:, 1] > values[:, 0])  # Chaos, against a fixed point.
    assert "failed: diverged" in [text.get_text() for text in ax.get_legend().texts]


def test_single_run_plots_reject_sweep(henon_sweep):
    with pytest.raises(ValueError, match=r"lj\.plot\.sweep"):
        lj.plot.spectrum(henon_sweep)
    with pytest.raises(ValueError, match="no running estimates"):
        lj.plot.convergence(henon_sweep[0, 0])
