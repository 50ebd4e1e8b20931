"""The fitted surrogate: scalers, a predictor and a calibration."""

from __future__ import annotations

import math
import os
from typing import ClassVar, Protocol

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.formatting import format_value
from lyapjax.core.pytree import pytree, static
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import check_finite_array
from lyapjax.surrogates.batching import apply_in_batches
from lyapjax.surrogates.calibration import Calibration
from lyapjax.surrogates.datasets import Dataset
from lyapjax.surrogates.regressors import HostPredictor
from lyapjax.surrogates.scaling import Scaler, compute_r_squared
from lyapjax.surrogates.serialization import write_surrogate


class Predictor(Protocol):
    """A pytree that maps standardized float32 states to standardized exponents."""

    def __call__(self, states: Float[Array, "m history n"], /) -> Float[AnyArray, "m k"]: ...

    @property
    def size(self) -> int | None:
        """The number of weights or tree nodes, if it is known."""


@pytree
class Surrogate:
    """A fitted model that predicts local exponents from recent states. See `fit` and `load`.

    Each method accepts a `Dataset`, or inputs of shape (..., *input_shape). A direct call returns
    NumPy arrays. Under `jit` or `vmap`, the prediction for a non-finite input is NaN.
    """

    _STORED_NAME: ClassVar[str] = "Surrogate"

    description: str = static()
    """The class and the hyperparameters of the fitted model."""
    lags: tuple[int, ...] | None = static()
    """The number of steps from each state of an input to the window's end, oldest state first."""
    exponents: tuple[int, ...] = static()
    """The zero-based exponent index of each output."""
    input_scaler: Scaler
    target_scaler: Scaler
    predictor: Predictor
    calibration: Calibration | None  # None only in the result of `fit_uncalibrated`.

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return self.input_scaler.mean.shape

    @property
    def size(self) -> int | None:
        """The number of network weights or tree nodes. None for another library's regressor."""
        return self.predictor.size

    @support_shard_map
    def predict(self, inputs: Dataset | ArrayLike) -> Float[AnyArray, "*batch k"]:
        """Return the predicted local exponents, of shape (..., k)."""
        states, batch_shape = self._standardize_inputs(inputs)
        return self._unstandardize_outputs(self._predict_standardized(states), states, batch_shape)

    @support_shard_map
    def predict_interval(
        self, inputs: Dataset | ArrayLike, level: float = 0.9
    ) -> tuple[Float[AnyArray, "*batch k"], Float[AnyArray, "*batch k"]]:
        """Return bounds that contain each true exponent in a fraction `level` of the windows."""
        states, batch_shape = self._standardize_inputs(inputs)
        half_width = self._compute_half_width(states, level)
        center = self._predict_standardized(states)
        return self._compute_bounds(center, half_width, states, batch_shape)

    @support_shard_map
    def is_unfamiliar(self, inputs: Dataset | ArrayLike) -> Bool[AnyArray, "*batch"]:
        """Return whether each input is out of distribution, so that its prediction is invalid."""
        # The base method is called because this test does not require consecutive inputs.
        states, batch_shape = Surrogate._standardize_inputs(self, inputs)
        return self._get_calibration().is_out_of_distribution(states).reshape(batch_shape)

    def score(self, data: Dataset) -> Float[np.ndarray, " k"]:
        """Return R² for each exponent: 1 for exact predictions, and 0 for predicting the mean."""
        self.check_targets(data)
        return compute_r_squared(data.targets, self.predict(data))

    def check_targets(self, data: Dataset) -> None:
        """Raise an error unless the targets of `data` are the exponents that are predicted."""
        if not isinstance(data, Dataset):
            raise TypeError(
                f"`data` must be a Dataset, not {format_value(data)}. "
                "Wrap arrays as Dataset(inputs, targets)."
            )
        if data.exponents != self.exponents:
            raise ValueError(
                f"This surrogate predicts the exponents {list(self.exponents)}, but `data` has "
                f"{list(data.exponents or ())}. Generate it with the same `k` or `exponents`."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the surrogate to one file, for `load`. An existing file is replaced atomically."""
        write_surrogate(path, self._STORED_NAME, vars(self))

    def __repr__(self) -> str:
        lags = "" if self.lags is None else f" at lags {list(self.lags)}"
        return (
            f"{type(self).__name__}: {self.description}\n"
            f"  inputs {self.input_shape}{lags}, exponents {list(self.exponents)}"
        )

    def _get_calibration(self) -> Calibration:
        if self.calibration is None:
            raise ValueError("This surrogate is not calibrated. Create it with `fit`.")
        return self.calibration

    def _predict_standardized(
        self, states: Float[AnyArray, "m history n"]
    ) -> Float[AnyArray, "m k"]:
        if isinstance(self.predictor, HostPredictor) and not is_traced(states):
            return self.predictor.predict_on_host(states)
        return apply_in_batches(type(self.predictor).__call__, self.predictor, states)

    def _compute_half_width(
        self, states: Float[AnyArray, "m history n"], level: float
    ) -> Float[AnyArray, "m k"]:
        return self._get_calibration().compute_half_width(states, level)

    def _compute_bounds(
        self,
        center: Float[AnyArray, "m k"],
        half_width: Float[AnyArray, "m k"],
        states: Float[AnyArray, "m history n"],
        batch_shape: tuple[int, ...],
    ) -> tuple[Float[AnyArray, "*batch k"], Float[AnyArray, "*batch k"]]:
        """Return the bounds `center ± half_width` in the original units."""
        lower, upper = (
            self._unstandardize_outputs(center + offset, states, batch_shape)
            for offset in (-half_width, half_width)
        )
        tolerance = self.target_scaler.constant_tolerance
        return lower - tolerance, upper + tolerance

    def _standardize_inputs(
        self, inputs: Dataset | ArrayLike
    ) -> tuple[Float[AnyArray, "m history n"], tuple[int, ...]]:
        """Return the standardized inputs with one batch axis, and their original batch shape."""
        if isinstance(inputs, Dataset):
            if None not in (inputs.lags, self.lags) and inputs.lags != self.lags:
                raise ValueError(
                    f"This surrogate was fitted at the lags {self.lags}, but `inputs` has the lags "
                    f"{inputs.lags}. Generate it with lags=surrogate.lags."
                )
            inputs = inputs.inputs
        array = jnp.asarray(inputs) if is_traced(inputs) else check_finite_array("inputs", inputs)
        shape = self.input_shape
        if array.shape[-len(shape) :] != shape:
            has_one_state = len(shape) == 2 and shape[0] == 1
            remedy = " Add the history axis with states[:, None]." if has_one_state else ""
            raise ValueError(
                f"`inputs` must have shape (..., {', '.join(map(str, shape))}), as in training, "
                f"not {array.shape}.{remedy}"
            )
        batch_shape = array.shape[: -len(shape)]
        states = self.input_scaler.standardize(array)
        return states.reshape(math.prod(batch_shape), math.prod(shape[:-1]), shape[-1]), batch_shape

    def _unstandardize_outputs(
        self,
        outputs: Float[AnyArray, "m k"],
        states: Float[AnyArray, "m history n"],
        batch_shape: tuple[int, ...],
    ) -> Float[AnyArray, "*batch k"]:
        """Return `outputs` in the original units. Non-finite `states` give NaN or an error."""
        with np.errstate(invalid="ignore"):
            exponents = self.target_scaler.unstandardize(outputs)
        if is_traced(outputs):
            exponents = jnp.where(jnp.isfinite(states).all(axis=(1, 2))[:, None], exponents, np.nan)
        elif not all(np.isfinite(np.asarray(array)).all() for array in (exponents, states)):
            raise ValueError(
                "`inputs` is so far from the training data that the prediction overflows. "
                "Check its units."
            )
        return exponents.reshape(*batch_shape, len(self.exponents))
