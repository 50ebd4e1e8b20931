"""Resolution of the axis names of a parameter grid."""

import jax
import numpy as np

import lyapjax as lj
from lyapjax.analysis.grid.parameter_grid import Grid


def test_axis_names_address_nested_pytree_entries():
    params = {"pump": {"gain": 1}, "rates": [1.0, 2.0], "weights": np.zeros((2, 2), int)}
    system = lj.Flow(lambda t, x, p: x, params, {"u": 0.0, "v": [0.0, 0.0]})
    initial_states = [{"u": 1, "v": [2, 3]}, {"u": 4, "v": [5, 6]}]
    axes = {
        "x0.v[1]": [9],
        "pump.gain": [7],
        "rates[1]": [8],
        "weights[0, 1]": [0.5],
        "x0": initial_states,
    }
    grid = Grid.from_arguments(system, axes, None)
    cell = grid.make_system(jax.tree.map(lambda x: x[0], grid.get_cell_values(np.array([1]))))
    assert jax.tree.map(lambda x: np.asarray(x).tolist(), (cell.params, cell.x0)) == (
        {"pump": {"gain": 7}, "rates": [1, 8], "weights": [[0, 0.5], [0, 0]]},
        {"u": 4, "v": [5, 9]},
    )
