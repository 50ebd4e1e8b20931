"""The surrogate file format: a NumPy archive with a JSON header that describes the object tree.

A node of the header is a JSON scalar or list, or one of:

    {"array": name}                                a member of the archive
    {"entries": {key: node}}                       a dict
    {"forest": node, "shape": [features, outputs]} the arrays of a `Forest`
    {"kind": stored_name, "fields": node}          an instance of a class

The root is an instance of a surrogate class, whose field names are public and are stored as they
are. `_STORED_CLASSES` lists every class that can occur below it.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import numpy as np

from lyapjax.core.typing import Json
from lyapjax.storage.archive import ArchiveFormat
from lyapjax.storage.tree_codec import ArrayTable, ClassRegistry, StoredClass, keep_names
from lyapjax.surrogates.calibration import Calibration
from lyapjax.surrogates.networks import CNN, LSTM, MLP
from lyapjax.surrogates.regions import Regions
from lyapjax.surrogates.regressors import ForestPredictor
from lyapjax.surrogates.scaling import Scaler
from lyapjax.surrogates.streaming.dynamics import DynamicsNetwork
from lyapjax.surrogates.streaming.predictor import StreamingPredictor
from lyapjax.surrogates.streaming.readout import Readout
from lyapjax.surrogates.streaming.tangents import StreamState, TangentPropagator
from lyapjax.surrogates.training import TrainedNetwork
from lyapjax.surrogates.trees import Forest, restore_forest

_FORMAT = ArchiveFormat("surrogate", 1, "Pass a file that `Surrogate.save` wrote")

_NETWORK_FIELDS = keep_names(
    "learning_rate", "batch_size", "epochs", "patience", "activity", "seed"
)
_MLP_FIELDS = _NETWORK_FIELDS | keep_names("layers", "units", "activation")

# All keys, of this table and of each `attributes`, are part of format 1 and must never change.
_STORED_CLASSES = {
    "Scaler": StoredClass(Scaler, {"mean": "mean", "deviation": "std"}),
    "Calibration": StoredClass(
        Calibration,
        {
            "regions": "regions",
            "reach": "max_distance",
            "typical": "error_scales",
            "scores": "score_quantiles",
        },
    ),
    "Regions": StoredClass(
        Regions, {"axes": "principal_axes", "centres": "centers", "whitening": "whitening"}
    ),
    "Trees": StoredClass(ForestPredictor, {"forest": "forest"}),
    "TrainedNetwork": StoredClass(
        TrainedNetwork, {"network": "network", "outputs": "output_count", "weights": "weights"}
    ),
    "MLP": StoredClass(MLP, _MLP_FIELDS),
    "CNN": StoredClass(CNN, _MLP_FIELDS | keep_names("filters")),
    "LSTM": StoredClass(LSTM, _NETWORK_FIELDS | keep_names("layers", "units")),
    "Dynamics": StoredClass(
        DynamicsNetwork,
        _NETWORK_FIELDS | {"units": "units", "pace": "increment_scale", "steps": "rk4_step_count"},
    ),
    "Tracker": StoredClass(
        StreamingPredictor,
        {
            "basis": "propagator",
            "readout": "readout",
            "exemplars": "exemplars",
            "memories": "exemplar_streams",
            "usual_miss": "validation_error",
        },
    ),
    "Basis": StoredClass(
        TangentPropagator,
        {"dynamics": "dynamics", "units": "norm_weights", "varying": "variable_mask"},
    ),
    "Readout": StoredClass(
        Readout,
        {
            "scaler": "feature_scaler",
            "linear": "coefficients",
            "rest": "residual_scaler",
            "network": "network",
        },
    ),
    "Memory": StoredClass(StreamState, {"state": "state", "basis": "basis", "age": "window_count"}),
}
_REGISTRY = ClassRegistry(_STORED_CLASSES)


def write_surrogate(
    path: str | os.PathLike[str], stored_name: str, fields: Mapping[str, object]
) -> None:
    """Write the `fields` of a surrogate whose class is stored as `stored_name`."""
    arrays = ArrayTable()

    def encode(value: object) -> object:
        if isinstance(value, np.ndarray | jax.Array):
            return arrays.add_array(f"array{len(arrays)}", value)
        if isinstance(value, Forest):
            shape = [value.feature_count, value.output_count]
            return {"forest": encode(value.to_arrays()), "shape": shape}
        if isinstance(value, dict):
            return {"entries": {key: encode(entry) for key, entry in value.items()}}
        if kind := _REGISTRY.find_name(type(value)):
            return {"kind": kind, "fields": encode(_REGISTRY[kind].get_fields(value))}
        if dataclasses.is_dataclass(value):
            raise TypeError(
                f"{fields['description']} cannot be saved, because loading it would execute code. "
                "Use one of lyapjax's models, or scikit-learn's DecisionTreeRegressor."
            )
        return value

    root = {"kind": stored_name, "fields": encode(dict(fields))}
    _FORMAT.write(path, {"surrogate": cast(Json, root)}, arrays)


def read_surrogate[Result](
    path: str | os.PathLike[str], build: Callable[[str, dict[str, Any]], Result]
) -> Result:
    """Return `build(stored_name, fields)`. An exception in `build` is reported as file damage."""
    header, arrays = _FORMAT.read(path)
    with _FORMAT.translate_errors(path):
        root = header["surrogate"]
        return build(root["kind"], _decode(root["fields"], arrays))


def _decode(node: object, arrays: Mapping[str, np.ndarray]) -> Any:
    match node:
        case {"array": name}:
            return arrays[name]
        case {"forest": forest_arrays, "shape": [feature_count, output_count]}:
            return restore_forest(_decode(forest_arrays, arrays), feature_count, output_count)
        case {"entries": entries}:
            return {key: _decode(entry, arrays) for key, entry in entries.items()}
        case {"kind": kind, "fields": fields}:
            stored = _REGISTRY[kind]
            return stored.cls(**stored.get_arguments(_decode(fields, arrays)))
    return tuple(node) if isinstance(node, list) else node
