"""NumbaCS, which differentiates the flow map by finite differences."""

from __future__ import annotations

import numpy as np
from numbacs import diagnostics, flows, integration

from benchmarks.harness.selection import Method
from benchmarks.problems.diagrams import FieldProblem


def list_field_methods(problem: FieldProblem) -> list[Method]:
    """Return differences on the grid, and on the auxiliary grid that an error of 1e-6 needs."""
    function, params, _ = flows.get_predefined_flow("double_gyre")
    duration, spacing = problem.duration, (problem.xs[1], problem.ys[1])

    def compute_on_grid(rtol: float, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        flow_map = integration.flowmap_grid_2D(
            function, 0.0, duration, xs, ys, params, rtol=rtol, atol=rtol / 100
        )
        return diagnostics.ftle_grid_2D(flow_map, duration, *spacing)

    def compute_on_auxiliary_grid(rtol: float, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        flow_map = integration.flowmap_aux_grid_2D(
            function, 0.0, duration, xs, ys, params, eig_main=False, rtol=rtol, atol=rtol / 100
        )
        eigenvalues, _ = diagnostics.C_eig_aux_2D(flow_map, *spacing, eig_main=False)
        return diagnostics.ftle_from_eig(eigenvalues[..., 1], duration)

    return [
        problem.build_method("rtol", compute_on_grid),
        problem.build_method("auxiliary grid, rtol", compute_on_auxiliary_grid),
    ]
