"""The least-squares fit of targets ≈ tanh(W @ inputs + b).

Each unit is a separate regression. Linear least squares on artanh(targets) solves the noise-free
case. Gauss-Newton iterations then weight each residual by its inverse variance, and a Gaussian
prior shrinks poorly constrained weights towards zero. NumPy does the work, because it needs float64
and would gain nothing from compilation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from lyapjax.core.progress import Progress
from lyapjax.determinism.inference.noise import ROUNDING_VARIANCE, NoiseModel
from lyapjax.determinism.inference.ridge import solve_ridge_regressions
from lyapjax.determinism.inference.whitening import Whitening
from lyapjax.determinism.layers import Layer

_MAX_ITERATIONS = 30
_MAX_STEP_HALVINGS = 8
_INITIAL_PRIOR_PRECISION = 1e-8
"""It only keeps the initial solution finite."""
_SATURATED_ROW_SCALE = 1e-2
"""The row scale of a target at or beyond ±1, which determines only the preactivation's sign."""
_MIN_RELATIVE_SPREAD = 1e-3
"""Axes with a smaller fraction of the largest spread are excluded from the weight scale."""
_MAX_COST_INCREASE = 1
"""The increase in a unit's χ² that the line search tolerates."""


class LayerFit(NamedTuple):
    layer: Layer[np.ndarray]
    standard_errors: Layer[np.ndarray]
    weight_scale: float
    """The root mean square of a typical unit's weights."""
    noise_std: float
    """The standard deviation of the noise in a target."""
    rank: int
    """The number of independent directions in which the inputs vary by more than their noise."""
    is_saturated: Bool[np.ndarray, " units"]
    """Whether too few of a unit's targets differ from ±1 to determine its weights."""
    has_converged: bool


def fit_layer(
    inputs: Float[np.ndarray, "pairs n"], targets: Float[np.ndarray, "pairs n"], progress: Progress
) -> LayerFit:
    solver = _GaussNewtonSolver(inputs, targets, functools.partial(progress.report, "initial fit"))
    for iteration in range(1, _MAX_ITERATIONS + 1):
        decrease = solver.step(functools.partial(progress.report, f"iteration {iteration}"))
        tolerance = min(len(solver.prior_precisions), 0.1 * len(inputs) + 1)
        # Once the residuals are rounding errors, χ² fluctuates without converging.
        if decrease < tolerance or (iteration > 1 and solver.is_at_rounding_level):
            return solver.build_result(has_converged=True)
    return solver.build_result(has_converged=False)


class _GaussNewtonSolver:
    """The state of the iteration. Arrays have one row for each unit.

    `coefficients` multiply the whitened inputs. `parameters` are the corresponding weights, with
    the bias in the last column.
    """

    def __init__(
        self,
        inputs: Float[np.ndarray, "pairs n"],
        targets: Float[np.ndarray, "pairs n"],
        report_progress: Callable[[float], None],
    ) -> None:
        self.whitening, self.targets = Whitening.from_inputs(inputs), targets.T.copy()
        self.augmented_inputs = np.pad(inputs, ((0, 0), (0, 1)), constant_values=1)
        self.prior_precisions = _INITIAL_PRIOR_PRECISION * self.whitening.compute_prior_precisions(
            1
        )
        to_parameters = self.whitening.build_parameter_transform()

        preactivations = np.arctanh(np.clip(self.targets, np.nextafter(-1, 0), np.nextafter(1, 0)))
        row_scales = np.where(
            abs(self.targets) < 1,
            _compute_tanh_slope(preactivations) / ROUNDING_VARIANCE**0.5,
            _SATURATED_ROW_SCALE,
        )
        self.solution = solve_ridge_regressions(
            self.whitening.design,
            row_scales=row_scales,
            scaled_targets=row_scales * preactivations,
            prior_precisions=self.prior_precisions,
            coefficients=np.zeros((len(row_scales), len(self.prior_precisions))),
            transform=to_parameters,
            report_progress=report_progress,
        )
        self.coefficients = self.solution.update
        # Residuals are computed from `parameters`, so iterations correct the whitening's rounding.
        self.parameters = self.coefficients @ to_parameters
        # Smaller weights could not produce the observed variance of the preactivations.
        output_variance = np.var(np.clip(preactivations, -2, 2), axis=1).mean()
        input_variance = np.sum(self.whitening.spreads**2)
        self.min_weight_variance = max(
            output_variance / (2 * input_variance + ROUNDING_VARIANCE), ROUNDING_VARIANCE
        )

    def step(self, report_progress: Callable[[float], None]) -> float:
        """Take a Gauss-Newton step, and return the largest decrease of any unit's χ²."""
        design = self.whitening.design
        preactivations = self.parameters @ self.augmented_inputs.T
        residuals = self.targets - np.tanh(preactivations)
        slopes = _compute_tanh_slope(preactivations)
        inverse_stds = self._update_hyperparameters(residuals, slopes) ** -0.5
        self.solution = solve_ridge_regressions(
            design,
            row_scales=inverse_stds * slopes,
            scaled_targets=inverse_stds * residuals,
            prior_precisions=self.prior_precisions,
            coefficients=self.coefficients,
            transform=self.whitening.build_parameter_transform(self.attenuation_corrections),
            report_progress=report_progress,
        )

        def compute_costs(update: Float[np.ndarray, "units terms"]) -> Float[np.ndarray, " units"]:
            errors = inverse_stds * (self.targets - np.tanh(preactivations + update @ design.T))
            penalties = (self.coefficients + update) ** 2 @ self.prior_precisions
            return np.vecdot(errors, errors) + penalties

        update, decrease = _search_line(compute_costs, self.solution.update)
        self.coefficients = self.coefficients + update
        self.parameters = self.parameters + update @ self.whitening.build_parameter_transform()
        return decrease

    def _update_hyperparameters(
        self, residuals: Float[np.ndarray, "units pairs"], slopes: Float[np.ndarray, "units pairs"]
    ) -> Float[np.ndarray, "units pairs"]:
        """Estimate the noise and the prior again, and return the variance of each residual."""
        whitening, variances = self.whitening, self.solution.variances
        pair_count = residuals.shape[1]
        squared_weights = (self.coefficients[:, :-1] / whitening.spreads) ** 2
        self.squared_weight_norms = squared_weights.sum(axis=1, keepdims=True)
        gains = slopes**2 * self.squared_weight_norms
        max_mean_square = np.mean(residuals**2 / (1 + gains), axis=1).max()
        self.is_at_rounding_level = max_mean_square < 10 * ROUNDING_VARIANCE

        effective_parameter_counts = len(self.prior_precisions) - variances @ self.prior_precisions
        degrees_of_freedom = np.maximum(pair_count - effective_parameter_counts, 1)
        squared_residuals = residuals**2 * (pair_count / degrees_of_freedom)[:, None]
        self.noise = NoiseModel.fit(squared_residuals, gains)
        noise_variances = self.noise.predict_variances(gains)
        reduced_chi_squares = np.mean(squared_residuals / noise_variances, axis=1, keepdims=True)
        self.variance_inflation = np.maximum(reduced_chi_squares, 1)

        is_predictive = np.mean(self.coefficients**2 - 2 * variances, axis=0)[:-1] > 0
        self.is_resolved = whitening.find_resolved_axes(self.noise, is_predictive)
        # Input noise attenuates the coefficient of an axis by its fraction of that axis's variance.
        noise_fractions = self.is_resolved * self.noise.observation_variance / whitening.spreads**2
        self.attenuation_corrections = 1 / (1 - noise_fractions)
        variance = _estimate_weight_variance(squared_weights, whitening.spreads * self.is_resolved)
        self.weight_variance = max(variance, self.min_weight_variance)
        self.prior_precisions = whitening.compute_prior_precisions(self.weight_variance)
        return self.variance_inflation * noise_variances

    def build_result(self, *, has_converged: bool) -> LayerFit:
        """Return the parameters, corrected for input noise, and their standard errors."""
        whitening, noise = self.whitening, self.noise
        correction = self.coefficients @ (
            whitening.build_parameter_transform(self.attenuation_corrections)
            - whitening.build_parameter_transform()
        )
        # Input noise of variance σ² also smooths tanh(a) to about tanh(a / √(1 + πσ²‖w‖² / 2)).
        slope_correction = np.sqrt(
            1 + np.pi / 2 * noise.observation_variance * self.squared_weight_norms
        )
        parameters = slope_correction * (self.parameters + correction)
        unresolved = self.weight_variance * whitening.compute_unresolved_fractions(self.is_resolved)
        errors = slope_correction * np.sqrt(self.solution.transformed_variances + unresolved)

        # A target is informative if it is three standard deviations from ±1.
        margins = np.minimum(3 * np.sqrt(self.variance_inflation * noise.output_variance), 0.5)
        informative_counts = np.sum(1 - abs(self.targets) > margins, axis=1)
        is_saturated = informative_counts < min(whitening.design.shape)
        magnitudes = np.sqrt(np.mean(parameters**2, axis=1, keepdims=True) + self.weight_variance)
        errors = np.maximum(errors, is_saturated[:, None] * magnitudes)
        return LayerFit(
            layer=Layer(parameters[:, :-1].copy(), parameters[:, -1].copy()),
            standard_errors=Layer(errors[:, :-1].copy(), errors[:, -1].copy()),
            weight_scale=self.weight_variance**0.5,
            noise_std=noise.output_variance**0.5,
            rank=int(self.is_resolved.sum()),
            is_saturated=is_saturated,
            has_converged=has_converged,
        )


def _compute_tanh_slope(x: Float[np.ndarray, " *shape"]) -> Float[np.ndarray, " *shape"]:
    return np.cosh(np.clip(x, -100, 100)) ** -2.0


def _estimate_weight_variance(
    squared_weights: Float[np.ndarray, "units axes"], spreads: Float[np.ndarray, " axes"]
) -> float:
    """Return the median over units of the mean squared weight along the well-sampled axes."""
    is_well_sampled = spreads > _MIN_RELATIVE_SPREAD * spreads.max(initial=0)
    if not is_well_sampled.any():
        return 1.0
    return float(np.median(squared_weights[:, is_well_sampled].mean(axis=1)))


def _search_line(
    compute_costs: Callable[[np.ndarray], np.ndarray], update: Float[np.ndarray, "units terms"]
) -> tuple[Float[np.ndarray, "units terms"], float]:
    """Halve each unit's update until its cost is acceptable. Also return the largest decrease."""
    initial_costs = compute_costs(0 * update)
    for _ in range(_MAX_STEP_HALVINGS):
        decreases = initial_costs - compute_costs(update)
        is_accepted = decreases[:, None] > -_MAX_COST_INCREASE
        if is_accepted.all():
            break
        update = np.where(is_accepted, update, update / 2)
    return np.where(is_accepted, update, 0), float(decreases.max())
