"""scikit-learn's regressor interface, implemented without importing scikit-learn."""

from __future__ import annotations

import abc
import dataclasses
import sys
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jaxtyping import Float, Float32, Float64
from numpy.typing import ArrayLike

from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import check_choice
from lyapjax.surrogates.trees.forest import Forest
from lyapjax.surrogates.trees.validation import (
    check_inputs,
    check_targets,
    copy_to_float32,
    get_column_names,
)

if TYPE_CHECKING:
    from sklearn.utils import Tags


@dataclasses.dataclass(eq=False, repr=False)
class TreeEstimator[FittedForest: Forest](abc.ABC):
    """A subclass is a dataclass of hyperparameters, which are validated by `fit`.

    Attributes:
        forest_: The fitted trees, a `Forest`.
        n_features_in_, n_outputs_, feature_names_in_: As in scikit-learn.
    """

    @abc.abstractmethod
    def _fit_forest(
        self, x: Float32[np.ndarray, "m features"], y: Float64[np.ndarray, "m k"]
    ) -> FittedForest:
        """Return the trees for finite inputs `x` and targets `y`."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to inputs `X` of shape (m, d) and targets `y` of shape (m,) or (m, k)."""
        if is_traced((X, y)):
            raise TypeError("Trees cannot be fitted under jit, vmap or grad. Call `fit` outside.")
        inputs = check_inputs(X)
        x = copy_to_float32(inputs, out=np.empty(inputs.shape, np.float32))
        with jax.core.eval_context():  # Keeps the arrays concrete inside a caller's `jit`.
            forest = self._fit_forest(x, check_targets(y, len(x)))
        return self._set_fitted_attributes(forest, get_column_names(X))

    @support_shard_map
    def predict(self, X: ArrayLike) -> Float[AnyArray, " m *k"]:
        """Return predictions of shape (m, k), or (m,) if there is one output.

        The result is a float64 NumPy array, or a float32 JAX array if `X` is traced.
        """
        x = self._check_prediction_inputs(X)
        predictions = self.forest_(x) if is_traced(x) else self.forest_.predict(x)
        return predictions[:, 0] if self.n_outputs_ == 1 else predictions

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: np.ndarray | None = None) -> float:
        """Return R², averaged over the outputs. A constant output scores 1 if exact, else 0."""
        predictions = self.predict(X).reshape(-1, self.n_outputs_)
        targets = check_targets(y, len(predictions))
        if targets.shape != predictions.shape:
            raise ValueError(
                f"`y` has {targets.shape[1]} outputs, but the trees have {self.n_outputs_}."
            )
        mean = np.average(targets, axis=0, weights=sample_weight)
        error = np.average((targets - predictions) ** 2, axis=0, weights=sample_weight)
        variance = np.average((targets - mean) ** 2, axis=0, weights=sample_weight)
        return float(1 - np.divide(error, variance, out=np.sign(error), where=variance > 0).mean())

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the hyperparameters by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def set_params(self, **settings: object) -> Self:
        """Set hyperparameters, which take effect in the next `fit`."""
        for name in settings:
            check_choice("parameter", name, self.get_params())
        vars(self).update(settings)
        return self

    def __repr__(self) -> str:
        defaults = type(self)().get_params()
        arguments = (
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if value is not defaults[name]
        )
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __sklearn_tags__(self) -> Tags:
        from sklearn import utils

        target_tags = utils.TargetTags(required=True, multi_output=True)
        return utils.Tags("regressor", target_tags, regressor_tags=utils.RegressorTags())

    def _set_fitted_attributes(
        self, forest: FittedForest, feature_names: np.ndarray | None
    ) -> Self:
        self.forest_ = forest
        self.n_features_in_, self.n_outputs_ = forest.feature_count, forest.output_count
        vars(self).pop("feature_names_in_", None)
        if feature_names is not None:
            self.feature_names_in_ = feature_names
        return self

    def _check_prediction_inputs(self, X: ArrayLike) -> Float[AnyArray, "m features"]:
        """Return `X` as an array, after checking that it has the columns that were fitted."""
        class_name = type(self).__name__
        if not hasattr(self, "forest_"):
            # A caller that catches scikit-learn's subclass of `ValueError` has already imported it.
            error = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", ValueError)
            raise error(f"This {class_name} is not fitted yet. Call `fit` first.")
        x = check_inputs(X)
        if x.shape[1] != self.n_features_in_:
            raise ValueError(  # scikit-learn's estimator checks match this wording.
                f"X has {x.shape[1]} features, but {class_name} is expecting "
                f"{self.n_features_in_} features as input."
            )
        names, expected = get_column_names(X), getattr(self, "feature_names_in_", None)
        if names is not None and expected is not None and list(names) != list(expected):
            raise ValueError(
                f"`X` has columns {list(names)}, but {class_name} was fitted to {list(expected)}."
            )
        return x
