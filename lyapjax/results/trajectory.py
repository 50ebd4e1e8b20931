"""The result of `trajectory`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.pytree import pytree, static
from lyapjax.core.typing import AnyArray
from lyapjax.results.axes import Axes
from lyapjax.results.display import (
    Summary,
    format_shapes,
)
from lyapjax.results.grid import GridResult
from lyapjax.results.registry import StoredRecord, register_result

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree


@register_result("Trajectory")
@pytree
class Trajectory(GridResult):
    """The states of an orbit at m + 1 equally spaced times, from the end of the transient on.

    With a grid, it holds one orbit for each cell, and a failed cell holds NaN. Indexing selects
    a smaller grid, as in `result[10:20]`, or one orbit, as in `result[3, 7]`.
    """

    axes: Axes = static(default_factory=Axes, kw_only=True)
    """The values along each axis of the grid, by name. It is empty for a single orbit."""
    times: Float[AnyArray, "*cells samples"]
    """The time of each state. Shape (m + 1,), for m intervals.

    If the grid varies `t0`, the times differ between cells, and have the grid's axes in front.
    """
    states: PyTree[AnyArray]
    """The states, with the structure of `x0`.

    Each array has the grid's axes in front, if there is a grid, then one of length m + 1.
    """

    def _get_shared_fields(self) -> tuple[str, ...]:
        return ("times",) if np.ndim(self.times) == 1 else ()

    def _to_record(self) -> StoredRecord:
        record = super()._to_record()
        if not self.axes:  # Version 0.1.0 can then load the file too.
            del record.fields["axes"]
        return record

    def _format_values(self) -> Summary:
        times = np.asarray(self.times)
        start, end = np.nanmin(times[..., 0]), np.nanmax(times[..., -1])
        title = f"Trajectory from t = {start:.6g} to {end:.6g}"
        return title, [("states", format_shapes(self.states))]
