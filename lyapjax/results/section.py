"""The result of `section`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax

from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray
from lyapjax.results.display import (
    Summary,
    format_shapes,
)
from lyapjax.results.grid import GridResult
from lyapjax.results.registry import register_result

if TYPE_CHECKING:
    from jaxtyping import PyTree


@register_result("Section")
@pytree
class Section(GridResult):
    """A Poincaré or stroboscopic section: m successive points of each orbit, from `section`."""

    states: PyTree[AnyArray]
    """The points, excluding the initial state.

    It has the structure of `x0`. Each array has the grid's axes in front, then one of length m.
    """

    def _format_values(self) -> Summary:
        point_count = jax.tree.leaves(self.states)[0].shape[len(self.shape)]
        return f"Section of {point_count:,} points", [("states", format_shapes(self.states))]
