"""The result of `local_exponents`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.pytree import pytree
from lyapjax.core.typing import AnyArray
from lyapjax.results.base import Result
from lyapjax.results.display import (
    Summary,
)
from lyapjax.results.registry import register_result

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree


@register_result("LocalExponents")
@pytree
class LocalExponents(Result):
    """The local (finite-time) Lyapunov exponents in each of m windows of an orbit."""

    times: Float[AnyArray, " m"]
    """The time at the end of each window. Shape (m,)."""
    states: PyTree[AnyArray]
    """The state at each of `times`: the structure of `x0`, with a leading axis of length m."""
    exponents: Float[AnyArray, "m k"]
    """The growth rate of each tangent vector in each window, in nats per unit of time.

    Shape (m, k). The columns are in descending order of their means.
    """

    def _format_values(self) -> Summary:
        exponents = np.asarray(self.exponents)
        with np.errstate(invalid="ignore"):  # An exponent can be minus infinity.
            mean, deviation = exponents.mean(axis=0), exponents.std(axis=0)
        with np.printoptions(precision=4, threshold=8, suppress=True):
            rows = [("mean", str(mean)), ("deviation", str(deviation))]
        time_range = f"t = {self.times[0]:.6g} to {self.times[-1]:.6g}"
        return f"Local exponents in {len(self.times)} windows, ending at {time_range}", rows
