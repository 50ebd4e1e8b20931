"""Display of an object as a title and labeled rows, in a terminal and in a notebook."""

from __future__ import annotations

import html
import math
import textwrap
from typing import TYPE_CHECKING

import jax
import numpy as np

if TYPE_CHECKING:
    from jax.typing import ArrayLike
    from jaxtyping import PyTree

type Row = tuple[str, str]
"""A label and its text."""
type Summary = tuple[str, list[Row]]
"""A title and the rows below it."""

MAX_EXPONENT_ROWS = 12
"""A longer list of exponents is abbreviated."""
_MAX_TEXT_WIDTH = 72
_FIXED_NOTATION_EXPONENTS = range(-8, 6)
"""The decimal exponents of the values that are printed without a power of ten."""
_MAX_DECIMALS = 10
_HTML_CELL = '<td style="text-align:left;white-space:pre;font-family:monospace">{}</td>'


class Displayable:
    """Derives the text and HTML representations from `_format_summary`."""

    def _format_summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        title, rows = self._format_summary()
        width = max((len(label) for label, _ in rows), default=0)
        lines = [f"  {label:<{width}}  {text}".rstrip() for label, text in rows]
        return "\n".join([title, *lines])

    def _repr_html_(self) -> str:
        title, rows = self._format_summary()
        lines = ("".join(_HTML_CELL.format(html.escape(text)) for text in row) for row in rows)
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return f"<div><b>{html.escape(title)}</b><table>{body}</table></div>"


def wrap_rows(label: str, text: str) -> list[Row]:
    """Return `text` wrapped into rows, of which only the first has the `label`."""
    lines = textwrap.wrap(text, _MAX_TEXT_WIDTH)
    return [("" if i else label, line) for i, line in enumerate(lines)]


def format_range(values: ArrayLike) -> str:
    """Return "minimum to maximum" for the `values` that are not NaN."""
    numbers = np.asarray(values)
    numbers = numbers[~np.isnan(numbers)]
    if numbers.size < 2:
        return f"{numbers[0]:.6g}" if numbers.size else "none"
    return f"{numbers.min():.4g} to {numbers.max():.4g}"


def format_shapes(tree: PyTree) -> str:
    """Return `tree` as text, with each array replaced by its shape."""
    return str(jax.tree.map(lambda leaf: list(leaf.shape), tree))


def format_with_error(value: float, error: float) -> str:
    """Return "value ± error", rounded to the two leading digits of `error`."""
    if not (math.isfinite(value) and 0 < error < math.inf):
        return f"{value:.6g}" + (" ± inf" if error == math.inf else "")
    magnitude = math.floor(math.log10(max(abs(value), error)))
    power = 0 if magnitude in _FIXED_NOTATION_EXPONENTS else magnitude
    value, error = value / 10.0**power, error / 10.0**power
    decimals = max(1 - math.floor(math.log10(error)), 0)
    error_text = f"{error:.{decimals}f}" if decimals <= _MAX_DECIMALS else f"{error:.0e}"
    text = f"{value:z.{min(decimals, _MAX_DECIMALS)}f} ± {error_text}"
    return f"({text})e{power}" if power else text
