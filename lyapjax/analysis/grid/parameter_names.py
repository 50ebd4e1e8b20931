"""Resolving names such as "rho", "pump.gain" and "x0[2]" to the numbers of a system."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from lyapjax.core.formatting import format_unknown_name, format_value
from lyapjax.dynamics.system import System

_FIELDS = "params", "x0", "t0", "dt", "delay", "seed", "period"
_MAX_SUGGESTED_NAMES = 30
_MAX_PARAMETER_COUNT = 256


class ParameterLocation(NamedTuple):
    """`leaf[entry]`, where `leaf` is leaf number `leaf_index` of the system's `field`."""

    field: str
    leaf_index: int
    leaf: ArrayLike
    entry: tuple[int, ...]


class Parameter(NamedTuple):
    """One real number in `params`."""

    name: str
    leaf_index: int
    entry: tuple[int, ...]
    value: float
    magnitude: float
    """The scale of its changes: its modulus, or for a zero the RMS of its array, or else 1."""


def resolve_parameters(
    system: System, names: str | Sequence[str]
) -> tuple[list[Parameter], tuple[int, ...]]:
    """Return every number that `names` refer to, and the shape of a result with one for each."""
    name_list = [names] if isinstance(names, str) else names
    is_sequence = isinstance(name_list, list | tuple)
    if not (is_sequence and name_list and all(isinstance(name, str) for name in name_list)):
        raise TypeError(
            f'`parameters` must be like "rho" or ["rho", "beta"], not {format_value(names)}.'
        )

    parameters: list[Parameter] = []
    for name in name_list:
        location = locate_parameter(system, name, "parameter")
        array = np.asarray(location.leaf)
        shape = array.shape[len(location.entry) :]
        # An array of integers may hold indices, whereas a plain 28 stands for 28.0.
        is_real = array.dtype.kind == "f" or (
            array.dtype.kind in "iu" and np.isscalar(location.leaf)
        )
        if location.field != "params" or not is_real or not array.size:
            raise ValueError(f"{name} is not a real number or array in `params`. Name one that is.")
        if (count := len(parameters) + math.prod(shape)) > _MAX_PARAMETER_COUNT:
            raise ValueError(
                f"`parameters` has {count} or more entries. Each needs many runs, and the limit "
                f"is {_MAX_PARAMETER_COUNT}. For more, differentiate `local_exponents` over a few "
                "Lyapunov times."
            )
        rms = float(np.sqrt(np.mean(np.square(array, dtype=float))))
        for index in np.ndindex(shape):
            entry = location.entry + index
            value, label = float(array[entry]), f"{name}{list(index) if index else ''}"
            magnitude = abs(value) or rms or 1.0
            parameters.append(Parameter(label, location.leaf_index, entry, value, magnitude))
    if len({(each.leaf_index, each.entry) for each in parameters}) < len(parameters):
        raise ValueError(f"Two of the names {', '.join(name_list)} mean the same. Remove one.")
    return parameters, shape if isinstance(names, str) else (len(parameters),)


def locate_parameter(system: System, name: str, description: str) -> ParameterLocation:
    """Return the location of `name`, or raise `ValueError` for an unknown `description`."""
    suggestions = []
    for prefix in ([], ["params"]):  # A field of the system takes precedence over a parameter.
        requested = prefix + _split_name(name)
        for field in (field for field in _FIELDS if hasattr(system, field)):
            tree = 0.0 if field == "dt" else getattr(system, field)  # `dt` may be None.
            for leaf_index, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
                full_name = f"{field}.{jax.tree_util.keystr(path, simple=True, separator='.')}"
                components = _split_name(full_name)
                indices = requested[len(components) :]
                if requested[: len(components)] == components and all(map(str.isdecimal, indices)):
                    entry = _parse_entry(name, indices, np.shape(leaf))
                    return ParameterLocation(field, leaf_index, leaf, entry)
                if not prefix:
                    suggestions.append(_shorten_name(full_name))
    raise ValueError(format_unknown_name(description, name, suggestions[:_MAX_SUGGESTED_NAMES]))


def _split_name(name: str) -> list[str]:
    return re.findall(r"[^.\[\], ]+", name)


def _shorten_name(full_name: str) -> str:
    """Return "gains[0]" for "params.gains.0"."""
    return re.sub(r"\.(\d+)\b", r"[\1]", full_name).rstrip(".").removeprefix("params.")


def _parse_entry(name: str, indices: list[str], shape: tuple[int, ...]) -> tuple[int, ...]:
    entry = tuple(map(int, indices))
    if len(entry) > len(shape) or any(i >= size for i, size in zip(entry, shape, strict=False)):
        raise ValueError(f"{name} is outside an array of shape {shape}. Indices start at 0.")
    return entry
