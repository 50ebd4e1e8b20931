"""Parsing of numbers, arrays and ranges in command-line arguments."""

from __future__ import annotations

import contextlib
import json
import math

import numpy as np

from lyapjax.core.formatting import format_value
from lyapjax.core.validation import check_integer

_MAX_AXIS_LENGTH = 10**8
_UNICODE_MINUS = "−"
"""Accepted because it occurs in text that is copied from a paper."""


def parse_override(argument: str) -> tuple[str, float | np.ndarray]:
    """Return the name and the value of NAME=VALUE."""
    name, separator, text = argument.partition("=")
    if not (name and separator):
        raise ValueError(f"Expected NAME=VALUE, such as rho=30, not {format_value(argument)}.")
    return name, parse_value(name, text)


def parse_axis(argument: str) -> tuple[str, np.ndarray] | None:
    """Return the name and the values of NAME=FIRST:LAST:COUNT[:log] or NAME=A,B,..., or None."""
    name, _, text = argument.partition("=")
    if ":" not in text:
        is_list = "," in text and "[" not in text
        return (name, np.atleast_1d(parse_value(name, text))) if is_list else None
    try:
        first_text, last_text, count_text, *suffix = text.lower().split(":")
        is_logarithmic = {(): False, ("log",): True}[tuple(suffix)]
        first, last, count = _parse_number(first_text), _parse_number(last_text), int(count_text)
    except (ValueError, KeyError, ZeroDivisionError):
        raise ValueError(
            "Expected NAME=FIRST:LAST:COUNT with an integer count, as in rho=20:50:300, not "
            f"{format_value(argument)}."
        ) from None
    if not math.isfinite(last - first):
        raise ValueError(
            f"The range {format_value(argument)} is not finite. Pass finite endpoints."
        )
    if is_logarithmic and not (min(first, last) > 0 or max(first, last) < 0):
        raise ValueError(
            f"The logarithmic range {argument} reaches zero. Pass endpoints of one sign."
        )
    count = check_integer(f"The count of {name}", count, minimum=1, maximum=_MAX_AXIS_LENGTH)
    if is_logarithmic:
        return name, np.geomspace(first, last, count)
    return name, np.linspace(first, last, count)


def parse_value(name: str, text: str) -> float | np.ndarray:
    """Parse a number, a fraction such as 8/3, or an array such as 1,2,3 or [[1,2],[3,4]]."""
    with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
        if "[" not in text:
            tokens = text.replace(",", " ").split()
            return np.array([*map(_parse_number, tokens)]) if tokens[1:] else _parse_number(text)
        if (array := np.array(json.loads(text.replace(_UNICODE_MINUS, "-")))).dtype.kind in "biuf":
            return array
    raise ValueError(f"{name} must be a number or a list such as 1,2,3, not {format_value(text)}.")


def _parse_number(text: str) -> float:
    numerator, slash, denominator = text.replace(_UNICODE_MINUS, "-").partition("/")
    number = float(numerator) / float(denominator if slash else 1)
    is_integer = not slash and numerator.strip().lstrip("+-").isdigit() and abs(number) < 2**63
    return int(numerator) if is_integer else number
