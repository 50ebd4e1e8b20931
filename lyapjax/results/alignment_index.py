"""The result of `gali` and `sali`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.pytree import pytree, static
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray
from lyapjax.results.display import (
    Summary,
    format_range,
)
from lyapjax.results.grid import GridResult
from lyapjax.results.registry import register_result

if TYPE_CHECKING:
    from jaxtyping import Float


@register_result("AlignmentIndex")
@pytree
class AlignmentIndex(GridResult):
    """The smaller (SALI) or generalized (GALI) alignment index at m times, from `sali` or `gali`.

    With a grid, the arrays have its axes in front, shown as `...` in the shapes below.
    """

    name: str = static()
    """Either "SALI" or "GALI"."""
    times: Float[AnyArray, " m"]
    """The time since the tangent vectors were initialized. Shape (m,), for all cells."""
    log10_by_order: Float[AnyArray, "*cells m orders"]
    """The base-10 logarithms of GALI₂ to GALIₖ, or of SALI alone. Shape (..., m, k - 1)."""

    @property
    def log10(self) -> Float[AnyArray, "*cells m"]:
        """The base-10 logarithm of the requested index, SALI or GALIₖ. Shape (..., m)."""
        return self.log10_by_order[..., -1]

    @property
    def values(self) -> Float[AnyArray, "*cells m"]:
        """The requested index. It can underflow to 0, whereas `log10` cannot. Shape (..., m)."""
        xp = get_namespace(self)
        return xp.exp(xp.asarray(self.log10) * math.log(10))

    @property
    def names(self) -> list[str]:
        """The name of each column of `log10_by_order`, such as `["GALI2", "GALI3"]`."""
        orders = range(2, self.log10_by_order.shape[-1] + 2)
        return [self.name if self.name == "SALI" else f"{self.name}{k}" for k in orders]

    def _get_shared_fields(self) -> tuple[str, ...]:
        return "name", "times"

    def _format_values(self) -> Summary:
        final = np.asarray(self.log10_by_order)[..., -1, :]
        rows = [(f"log10 {name}", format_range(final[..., i])) for i, name in enumerate(self.names)]
        return f"{self.names[-1]} after a time of {self.times[-1]:g}", rows
