"""The result of `ftle`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.results.display import (
    Summary,
    format_range,
)
from lyapjax.results.grid import GridResult
from lyapjax.results.registry import register_result

if TYPE_CHECKING:
    from jaxtyping import Float


@register_result("FTLE")
@pytree
class FTLE(GridResult):
    """The largest finite-time Lyapunov exponent (FTLE) of each initial state, from `ftle`."""

    exponents: Float[AnyArray, "*cells"]
    """ln σ / |`duration`|, where σ is the largest singular value of the flow map's Jacobian.

    The unit is nats per unit of time, and the shape is that of the grid.
    """
    duration: FloatScalar
    """The integration time. It is negative for a run backward in time."""

    def _get_shared_fields(self) -> tuple[str, ...]:
        return ("duration",)

    def _format_values(self) -> Summary:
        direction = "Backward" if self.duration < 0 else "Forward"
        title = f"{direction} FTLE over {abs(self.duration):g}"
        return title, [("exponents", format_range(self.exponents))]
