"""`infer`, which estimates the weights of a tanh network from observed states."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from typing import ClassVar, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from lyapjax.core.memory import require_memory
from lyapjax.core.progress import Progress
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.core.validation import (
    check_choice,
    check_finite_array,
    check_integer,
    check_positive,
    check_seed,
)
from lyapjax.determinism import divergence
from lyapjax.determinism.comparison.reference import get_stored_states
from lyapjax.determinism.inference import least_squares
from lyapjax.determinism.layers import Layer, extract_tanh_layers
from lyapjax.determinism.model import FLOAT32, FLOAT64, Model, check_map
from lyapjax.dynamics.map import Map
from lyapjax.results.display import Displayable, Summary, wrap_rows
from lyapjax.results.trajectory import Trajectory
from lyapjax.systems.high_dimensional import iterate_tanh_network

_METHODS = ["least_squares", "adam"]
_MAX_UNITS = 2000
_MAX_STATE_RMS = 1.5
"""The limit on a unit's root mean square. It exceeds the range of tanh to allow for noise."""
_MAX_RELATIVE_STANDARD_ERROR = 0.5
"""A weight is unidentified if its standard error exceeds this fraction of a typical weight."""


class Score(NamedTuple):
    """The accuracy of an inferred network, relative to the true one."""

    weights_percent: float
    """100 ‖W − true W‖ / ‖true W‖."""
    bias_percent: float
    horizon: float
    """The first step at which the forecast's error reaches 10%, or infinity."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InferredNetwork(Displayable, Map):
    """A `Map` like `lj.systems.tanh_network`, whose initial state is the last observed state."""

    error: dict[str, AnyArray]
    """The standard errors of `params`, with the same structure."""
    noise: FloatScalar
    """The standard deviation of the part of an observed state that the network does not explain."""
    caveat: str
    """The reason why the data do not identify the weights. It is empty if they do."""

    _static_fields: ClassVar[tuple[str, ...]] = ("function", "caveat")

    @property
    def identified(self) -> bool:
        """Whether the data determine every weight."""
        return not self.caveat

    def score(self, truth: Map, x0: ArrayLike | None = None, *, steps: int = 1000) -> Score:
        """Return the errors of the parameters, and the horizon of a float64 forecast from `x0`."""
        check_map(truth)
        steps, state = check_integer("steps", steps, minimum=1), self.start(x0)
        require_memory(4 * steps * np.size(state), FLOAT64, "This forecast", "Pass fewer steps")
        true_layers = extract_tanh_layers(truth, len(self.params["bias"]))
        if len(true_layers) > 1:
            raise ValueError(
                f"`truth` has {len(true_layers)} layers, and one layer cannot be scored against "
                "several. Pass a network with one layer."
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            weights_percent, bias_percent = (
                float(100 * np.linalg.norm(self.params[name] - value) / np.linalg.norm(value))
                for name, value in true_layers[0]._asdict().items()
            )
        models = (Model.from_system(system, state, FLOAT32) for system in (self, truth))
        forecast, reference = (model.roll_out(model.numpy_rollout, steps) for model in models)
        horizon = divergence.find_horizon(divergence.compute_relative_error(forecast, reference))
        return Score(weights_percent, bias_percent, float(horizon))

    def _format_summary(self) -> Summary:
        if is_traced(self):
            return "InferredNetwork (traced)", []
        error_norm, norm = (np.linalg.norm(tree["weights"]) for tree in (self.error, self.params))
        return f"Inferred tanh network of {len(self.params['bias']):,} units", [
            ("weight error", f"about {100 * error_norm / max(norm, divergence.MIN_DIVISOR):.2g}%"),
            ("noise", f"{self.noise:.2g}"),
            *wrap_rows("identified", f"No. {self.caveat}" if self.caveat else "yes"),
        ]


def infer(
    states: ArrayLike | Trajectory,
    *,
    method: str = "least_squares",
    epochs: int = 1000,
    batch_size: int = 100,
    learning_rate: float = 0.001,
    seed: int = 0,
    progress: bool | None = None,
) -> InferredNetwork:
    """Fit the network x ← tanh(Wx + b) to consecutive states.

    Args:
        states: Shape (steps + 1, n), or (orbits, steps + 1, n). They may be noisy.
        method: "least_squares", whose accuracy is limited only by the noise, or "adam", the method
            of Andrecut's "TensorFlow Chaotic Prediction and Blow Up".
        epochs: Used only by Adam, as are `batch_size`, `learning_rate` and `seed`. The defaults
            are those of the paper.
        progress: Whether to show a progress bar. By default, only long runs show one.

    Warns:
        UserWarning: If the data do not identify the weights. The result still fits the data.

    Example:
        >>> import lyapjax as lj
        >>> truth = lj.systems.tanh_network(size=50)
        >>> fitted = lj.determinism.infer(lj.trajectory(truth, duration=1000).states)
        >>> fitted.identified, fitted.score(truth).weights_percent < 1e-9
        (True, True)
    """
    check_choice("method", method, _METHODS)
    epochs = check_integer("epochs", epochs, minimum=1)
    batch_size = check_integer("batch_size", batch_size, minimum=1)
    learning_rate = check_positive("learning_rate", learning_rate, required=True)
    seed = check_seed(seed)
    orbits = _validate_states(states)
    inputs, targets = (x.reshape(-1, orbits.shape[2]) for x in (orbits[:, :-1], orbits[:, 1:]))
    with contextlib.closing(Progress(progress)) as progress_bar:
        fit = least_squares.fit_layer(inputs, targets, progress_bar)
        layer, error = fit.layer, fit.standard_errors
        if method == "adam":
            from lyapjax.determinism.inference.adam import train_layer  # Flax is slow to import.

            layer = train_layer(
                inputs,
                targets,
                progress=progress_bar,
                epochs=epochs,
                batch_size=batch_size,
                learning_rate=learning_rate,
                seed=seed,
            )
            # Adam's distance from the least-squares solution adds to the error in quadrature.
            error = Layer(*map(np.hypot, error, map(np.subtract, layer, fit.layer)))
    caveat = _describe_insufficient_data(fit, len(inputs))
    if caveat := caveat or _describe_wrong_model(fit.layer, orbits):
        warnings.warn(f"The data do not identify the weights. {caveat}", stacklevel=2)
    return InferredNetwork(
        iterate_tanh_network,
        layer._asdict(),
        targets[-1],
        error=error._asdict(),
        noise=fit.noise_std,
        caveat=caveat,
    )


def _validate_states(states: object) -> Float[np.ndarray, "orbits steps+1 n"]:
    array = check_finite_array("The states", get_stored_states(states))
    orbits = array[None] if array.ndim == 2 else array
    if orbits.ndim != 3 or orbits.shape[1] < 2 or not orbits.size:
        raise ValueError(
            "`states` must have shape (steps + 1, n) or (orbits, steps + 1, n), with at least one "
            f"step, not {array.shape}."
        )
    if orbits.shape[2] > _MAX_UNITS:
        raise ValueError(
            f"`states` has {orbits.shape[2]:,} units, over the limit of {_MAX_UNITS:,}. "
            "Check that time runs along the first axis."
        )
    require_memory(20 * orbits.size, FLOAT64, "This fit", "Pass fewer steps")
    rms = (
        divergence.compute_norm(orbits.reshape(-1, orbits.shape[2]).T) / orbits[..., 0].size ** 0.5
    )
    if rms.max() > _MAX_STATE_RMS:
        raise ValueError(
            f"Unit {rms.argmax()} of `states` has a root mean square of {rms.max():.3g}, but a "
            "tanh network's states lie within ±1. Pass only its outputs, scaled to that range."
        )
    return orbits


def _describe_insufficient_data(fit: least_squares.LayerFit, pair_count: int) -> str:
    """Return the reason why the data do not determine the weights, or an empty string."""
    size = len(fit.layer.bias)
    if pair_count <= size + 1:
        return (
            f"{pair_count} steps cannot determine the {size + 1} parameters of a unit. Pass many "
            "more steps."
        )
    saturated_units, reasons = np.flatnonzero(fit.is_saturated), []
    if len(saturated_units):
        units = np.array2string(saturated_units, threshold=8, separator=", ")
        reasons.append(f"The units {units} are saturated: too few outputs differ from ±1.")
    if fit.rank < size - len(saturated_units):
        reasons.append(
            f"The states vary by more than their noise in only {fit.rank} of {size} directions, "
            "as on a fixed point or a periodic orbit."
        )
    if reasons:
        return " ".join([*reasons, "Pass short orbits from many different initial states."])
    max_standard_error = _MAX_RELATIVE_STANDARD_ERROR * fit.weight_scale
    if not fit.has_converged or fit.standard_errors.weights.max() > max_standard_error:
        return (
            f"Residual noise of {fit.noise_std:.2g} leaves some of them undetermined. Pass more "
            "steps, and check that `states` are consecutive and come from a single tanh layer."
        )
    return ""


def _describe_wrong_model(layer: Layer, orbits: Float[np.ndarray, "orbits steps+1 n"]) -> str:
    # SciPy is slow to import.
    from lyapjax.determinism.inference.lack_of_fit import describe_lack_of_fit

    evidence = describe_lack_of_fit(layer, orbits)
    return evidence and (
        f"{evidence} Check that `states` are consecutive, include every unit, and come from a "
        "single tanh layer."
    )
