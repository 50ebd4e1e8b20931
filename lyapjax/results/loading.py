"""Reading a result file. `lyapjax.results.saving` describes the format."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

# Importing these modules registers their result classes.
from lyapjax.results import (  # noqa: F401
    alignment_index,
    bifurcation,
    ftle,
    local_exponents,
    response,
    section,
    trajectory,
    vectors,
)
from lyapjax.results.axes import Axes
from lyapjax.results.registry import RESULT_CLASSES
from lyapjax.results.saving import ENUM_FIELDS, RESULT_FORMAT, RESULT_PREFIXES
from lyapjax.results.spectrum import Spectrum, restore_spectrum
from lyapjax.results.sweep import Sweep
from lyapjax.storage.files import as_path


def load(path: str | os.PathLike[str]) -> Any:
    """Load the result that its `save` method wrote to `path`.

    No code from the file is executed. A state that was a custom pytree, such as a named tuple, is
    loaded as a dict of its arrays.

    Raises:
        ValueError: If the file is damaged, is not a saved result, or has a newer format.
    """
    if as_path("path", path).is_dir():
        raise ValueError(
            f"{path} is a directory. To read a checkpoint, repeat the call that wrote it."
        )
    header, arrays = RESULT_FORMAT.read(path)
    with RESULT_FORMAT.translate_errors(path):
        return _decode_result(header["kind"], header["fields"], arrays | _remap_codes(arrays))


def _remap_codes(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the `*_code` arrays, converted from the file's enum order to the current one."""
    remapped = {}
    for prefix, (name, enum_class) in itertools.product(RESULT_PREFIXES, ENUM_FIELDS.items()):
        if (stored_codes := arrays.get(f"{prefix}{name}_code")) is not None:
            codes = np.array([enum_class(text).code for text in arrays[f"{name}_names"]], np.int32)
            # As an unsigned integer, a negative code is out of range and raises an error.
            remapped[f"{prefix}{name}_code"] = np.take(codes, stored_codes.astype(np.uint32))
    return remapped


def _decode_result(
    stored_name: str, nodes: Mapping[str, object], arrays: Mapping[str, np.ndarray]
) -> object:
    stored = RESULT_CLASSES[stored_name]
    arguments = stored.get_arguments({name: _decode(node, arrays) for name, node in nodes.items()})
    if "axes" in arguments:
        arguments["axes"] = Axes(arguments["axes"])
    if not issubclass(stored.cls, Spectrum):
        return stored.cls(**arguments)
    result = restore_spectrum(stored.cls, arguments)
    _check_batch_shapes(result)
    return result


def _check_batch_shapes(result: Spectrum) -> None:
    shapes = {result.exponents.shape[:-1], result.error.shape[:-1], np.shape(result.status_code)}
    if len(shapes) > 1 or (isinstance(result, Sweep) and not result.has_matching_axes):
        raise ValueError(f"The batch shapes {shapes} differ from each other or from the axes.")


def _decode(node: object, arrays: Mapping[str, np.ndarray]) -> object:
    match node:
        case {"kind": stored_name, "fields": fields}:
            return _decode_result(stored_name, fields, arrays)
        case {"array": name}:
            return arrays[name][()]
        case {"dict": items}:
            return {key: _decode(child, arrays) for key, child in items}
        case {"list": children}:
            return [_decode(child, arrays) for child in children]
        case {"tuple": children}:
            return tuple(_decode(child, arrays) for child in children)
        case {"value": value}:
            return value
    raise ValueError(f"Unknown header node: {node}.")
