"""The result file format: a NumPy archive with each array under the dotted path of its field.

A node of the JSON header is one of:

    {"kind": stored_name, "fields": {name: node}}  a result; the root is one
    {"array": name}                                a member of the archive
    {"value": value}                               None, a string or the number of variables
    {"list": [node]}, {"tuple": [node]}            a sequence
    {"dict": [[key, node]]}                        a dict, whose keys need not be strings
"""

from __future__ import annotations

import os

import jax
import numpy as np

from lyapjax.core.status import CodedEnum, Status
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import Json
from lyapjax.core.verdict import Reason, Verdict
from lyapjax.results.registry import Storable
from lyapjax.storage.archive import ArchiveFormat
from lyapjax.storage.files import as_path
from lyapjax.storage.tree_codec import ArrayTable

RESULT_FORMAT = ArchiveFormat("result", 1, "Pass a file that a result's `save` wrote")
ENUM_FIELDS: dict[str, type[CodedEnum]] = {"status": Status, "verdict": Verdict, "reason": Reason}
"""The array `<name>_code` holds indices into the array `<name>_names` of the enum's strings."""
RESULT_PREFIXES = "", "sweep."
"""The prefixes of the array names of the root, and of the sweep inside a `Bifurcation`."""

_INLINE_PATHS = {f"{prefix}variables" for prefix in RESULT_PREFIXES}
"""The integers that are stored in the header, because they are static fields."""
_OTHER_FORMAT_SUFFIXES = ".nc", ".h5", ".zarr", ".csv", ".json", ".npy", ".txt", ".mat", ".pkl"


def check_suffix(path: str | os.PathLike[str]) -> None:
    """Raise `ValueError` if the suffix of `path` denotes another file format."""
    suffix = as_path("path", path).suffix.lower()
    if suffix in _OTHER_FORMAT_SUFFIXES:
        raise ValueError(
            f"A result is saved as a NumPy archive, so end its name in .npz, not {suffix}. "
            "For other formats, use `Sweep.to_xarray`."
        )


def save_result(result: Storable, path: str | os.PathLike[str]) -> None:
    check_suffix(path)
    if is_traced(result):
        raise TypeError("A traced result has no values yet. Save it outside jit, vmap and grad.")
    arrays = ArrayTable()
    header = _encode_result(result, "", arrays)
    for name, enum_class in ENUM_FIELDS.items():
        if any(f"{prefix}{name}_code" in arrays for prefix in RESULT_PREFIXES):
            arrays[f"{name}_names"] = np.array(list(enum_class))
    RESULT_FORMAT.write(path, header, arrays)


def _encode_result(result: Storable, prefix: str, arrays: ArrayTable) -> dict[str, Json]:
    record = result._to_record()
    fields = {name: _encode(value, prefix + name, arrays) for name, value in record.fields.items()}
    return {"kind": record.stored_name, "fields": fields}


def _encode(value: object, path: str, arrays: ArrayTable) -> Json:
    """Return the node for `value`, and add its arrays to `arrays` under the dotted `path`."""
    if value is None or isinstance(value, str):
        return {"value": value}
    if path in _INLINE_PATHS and isinstance(value, int):
        return {"value": value}
    if isinstance(value, Storable):
        return _encode_result(value, f"{path}.", arrays)
    if type(value) is list or type(value) is tuple:
        nodes = [_encode(child, f"{path}.{i}", arrays) for i, child in enumerate(value)]
        return {type(value).__name__: nodes}
    if not (isinstance(value, dict) or jax.tree_util.all_leaves([value])):
        # A custom pytree is stored as a dict, since rebuilding it would execute the user's code.
        value = {
            jax.tree_util.keystr(key_path, simple=True, separator="."): leaf
            for key_path, leaf in jax.tree.leaves_with_path(value)
        }
    if isinstance(value, dict):
        items = [[key, _encode(child, f"{path}.{key}", arrays)] for key, child in value.items()]
        return {"dict": items}
    return arrays.add_array(path, value)
