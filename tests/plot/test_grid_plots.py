"""Plots of FTLE fields, alignment indices, sections and bifurcation diagrams."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import lyapjax as lj
from tests.support.paths import RESULTS_DIRECTORY


def load_stored_result(name):
    return lj.load(RESULTS_DIRECTORY / f"{name}.npz")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_ftle_plot_draws_field_or_curve():
    result = load_stored_result("ftle")
    ax = lj.plot.ftle(result)
    plotted = ax.collections[0].get_array()
    assert np.corrcoef(plotted.ravel(), result.exponents.T.ravel())[0, 1] > 0.99
    assert (ax.get_xlabel(), ax.get_aspect()) == ("x0[0]", 1)
    line = lj.plot.ftle(result[:, 1:2]).lines[0]
    np.testing.assert_array_equal(line.get_ydata(), result.exponents[:, 1])
    with pytest.raises(ValueError, match="one initial state"):
        lj.plot.ftle(result[0, 0])


def test_alignment_plot_draws_orders_orbits_or_initial_states():
    result = load_stored_result("gali")
    orders = [line.get_ydata() for line in lj.plot.gali(result[0]).lines]
    np.testing.assert_allclose(np.log10(orders), result.log10_by_order[0].T)
    assert len(lj.plot.gali(result[:3]).lines) == 3
    offsets = lj.plot.sali(result).collections[0].get_offsets()
    np.testing.assert_array_equal(offsets, result.axes["x0"][:, [1, 3]])


def test_section_plot_omits_variables_fixed_by_surface():
    result = load_stored_result("section")
    ax = lj.plot.section(result)
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), result.states[1][:, [1, 3]])
    assert lj.plot.section(result[0], variables=(2, 1)).get_xlabel() == "$x_{2}$"
    with pytest.raises(TypeError, match=r"lj\.section"):
        lj.plot.section(load_stored_result("ftle"))


def test_bifurcation_plot_shares_x_axis_with_exponents():
    result, (ax, _) = load_stored_result("bifurcation"), plt.subplots(1, 2)[1]
    assert lj.plot.bifurcation(result, ax) is ax
    lower_ax = ax.figure.axes[-1]
    assert ax.get_shared_x_axes().joined(ax, lower_ax)
    assert lower_ax.get_position().y1 < ax.get_position().y0
    assert lower_ax.get_position().x1 == ax.get_position().x1
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), result.points.ravel())
    np.testing.assert_array_equal(lower_ax.lines[0].get_ydata(), result.sweep.exponents[:, 0])
    assert ax.get_legend().texts[0].get_text() == "failed: diverged"
