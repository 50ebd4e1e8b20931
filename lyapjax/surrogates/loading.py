"""`load`: reconstruction and validation of a saved surrogate."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from lyapjax.surrogates.regressors import ForestPredictor
from lyapjax.surrogates.serialization import read_surrogate
from lyapjax.surrogates.streaming_surrogate import StreamingSurrogate
from lyapjax.surrogates.surrogate import Surrogate

_SURROGATE_CLASSES = {cls._STORED_NAME: cls for cls in (Surrogate, StreamingSurrogate)}


def load(path: str | os.PathLike[str]) -> Surrogate:
    """Read a surrogate that `Surrogate.save` wrote. No code from the file is executed."""
    return read_surrogate(path, _build_surrogate)


def _build_surrogate(stored_name: str, fields: dict[str, Any]) -> Surrogate:
    surrogate = _SURROGATE_CLASSES[stored_name](**fields)
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(surrogate)):
        raise ValueError("An array of the surrogate contains NaN.")
    # A forest stays on the host, because `device_put` could round its float64 leaf values.
    if not isinstance(surrogate.predictor, ForestPredictor):
        surrogate = dataclasses.replace(surrogate, predictor=jax.device_put(surrogate.predictor))
    # Tracing a prediction checks that all shapes are consistent, without computing anything.
    inputs = jax.ShapeDtypeStruct((2, *surrogate.input_shape), np.float32)
    jax.eval_shape(
        lambda x: (surrogate.predict_interval(x, 0.5), surrogate.is_unfamiliar(x)), inputs
    )
    return surrogate
