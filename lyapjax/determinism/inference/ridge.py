"""Weighted ridge regressions, one for each unit, that share a design matrix."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_MIN_ROW_SCALE = 1e-4
"""Rows with a smaller scale are skipped. In a large network most are, because they saturate."""
_MIN_PIVOT_FRACTION = 1e-6
"""If a squared pivot is a smaller fraction of its diagonal entry, QR replaces Cholesky."""


class RidgeSolution(NamedTuple):
    update: Float[np.ndarray, "units terms"]
    variances: Float[np.ndarray, "units terms"]
    """The posterior variances of `update`."""
    transformed_variances: Float[np.ndarray, "units n+1"]
    """The posterior variances of `update @ transform`."""


def solve_ridge_regressions(
    design: Float[np.ndarray, "pairs terms"],
    *,
    row_scales: Float[np.ndarray, "units pairs"],
    scaled_targets: Float[np.ndarray, "units pairs"],
    prior_precisions: Float[np.ndarray, " terms"],
    coefficients: Float[np.ndarray, "units terms"],
    transform: Float[np.ndarray, "terms n+1"],
    report_progress: Callable[[float], None],
) -> RidgeSolution:
    """Return, for each unit, the `update` that minimizes the regularized cost

    ‖row_scales × (design @ update) − scaled_targets‖² + prior_precisions @ (coefficients + update)²
    """
    augmented_design, solutions = np.pad(design, ((0, 0), (0, 1))), []
    for unit, scales in enumerate(row_scales):
        is_used = scales > _MIN_ROW_SCALE
        data_rows = augmented_design[is_used]
        data_rows *= scales[is_used, None]
        data_rows[:, -1] = scaled_targets[unit, is_used]
        prior_rows = np.column_stack([np.eye(len(prior_precisions)), -coefficients[unit]])
        R = _compute_triangular_factor(data_rows, prior_rows * np.sqrt(prior_precisions)[:, None])
        inverse = np.linalg.inv(R[:, :-1])
        covariance_factors = inverse, transform.T @ inverse
        solutions.append([inverse @ R[:, -1], *(np.vecdot(x, x) for x in covariance_factors)])
        report_progress(unit / len(row_scales))
    return RidgeSolution(*map(np.array, zip(*solutions, strict=True)))


def _compute_triangular_factor(
    data_rows: Float[np.ndarray, "pairs terms+1"], prior_rows: Float[np.ndarray, "terms terms+1"]
) -> Float[np.ndarray, "terms terms+1"]:
    """Return the R factor of the stacked rows, without its last row.

    The Cholesky factorization of the Gram matrix is faster, and is used if it is well conditioned.
    """
    gram = data_rows.T @ data_rows + prior_rows.T @ prior_rows
    gram[-1, -1] = 2 * gram[-1, -1] + 1  # Keeps the last pivot positive. Its row is discarded.
    with contextlib.suppress(np.linalg.LinAlgError):
        R = np.linalg.cholesky(gram, upper=True)[:-1]
        if np.all(R.diagonal() ** 2 > _MIN_PIVOT_FRACTION * gram.diagonal()[:-1]):
            return R
    return np.linalg.qr(np.vstack([data_rows, prior_rows]), mode="r")[: len(prior_rows)]
