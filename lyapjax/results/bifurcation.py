"""The result of `bifurcation`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.pytree import pytree, static
from lyapjax.core.typing import AnyArray
from lyapjax.results.display import (
    Summary,
    format_range,
)
from lyapjax.results.grid import GridResult
from lyapjax.results.registry import register_result
from lyapjax.results.sweep import Sweep

if TYPE_CHECKING:
    from jaxtyping import Float


@register_result("Bifurcation")
@pytree
class Bifurcation(GridResult):
    """A bifurcation diagram: the values of one variable on the attractor of each grid cell."""

    points: Float[AnyArray, "*cells m"]
    """The successive iterates of a map, or local maxima of a flow. Shape (..., m).

    The grid's axes come first. If a flow has fewer than m maxima, the remaining entries are NaN.
    """
    sweep: Sweep | None
    """The Lyapunov exponents of the same cells, or None if `k` was 0."""
    name: str = static()
    """The label of the quantity in `points`."""

    def _get_shared_fields(self) -> tuple[str, ...]:
        return ("name",)

    def _format_values(self) -> Summary:
        points = np.asarray(self.points)
        rows = [(self.name, format_range(points))]
        if incomplete_count := np.sum(np.isnan(points[..., -1]) & self.ok):
            rows.append(("too few maxima", f"{incomplete_count:,} (try another variable)"))
        if self.sweep is not None:
            rows.append(("λ1", format_range(self.sweep.exponents[..., 0])))
        return f"Bifurcation diagram of {points.shape[-1]:,} points", rows
