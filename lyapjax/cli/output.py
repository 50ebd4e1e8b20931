"""Formatting of tables and JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lyapjax.core.typing import Json


def print_table(table: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print()


def format_json(document: Json) -> str:
    """Return standard JSON, in which NaN is null and infinities are "inf" and "-inf"."""
    return json.dumps(_replace_non_finite(document), indent=2, allow_nan=False)


def _replace_non_finite(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
