"""Formatting of values and names for error messages."""

import difflib
import reprlib
from collections.abc import Sequence

import jax
import numpy as np

_MAX_REPR_CHARACTERS = 60
_SHORT_REPR = reprlib.Repr(maxstring=_MAX_REPR_CHARACTERS, maxother=_MAX_REPR_CHARACTERS)


def format_value(value: object) -> str:
    """Return an abbreviated one-line `repr` of `value`, or the shape if it is an array."""
    if isinstance(value, np.ndarray | jax.Array) and value.shape:
        return f"an array of shape {value.shape}"
    return " ".join(_SHORT_REPR.repr(value).split())


def format_unknown_name(kind: str, name: str, choices: Sequence[str]) -> str:
    """Return the error message for a `name` that is not in `choices`, with the closest match."""
    matches = difflib.get_close_matches(name, choices, n=1)
    suggestion = f" Did you mean {matches[0]}?" if matches else ""
    return f"Unknown {kind} {format_value(name)}.{suggestion} Choose from: {', '.join(choices)}."
