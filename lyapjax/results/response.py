"""The result of `response`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lyapjax.core.pytree import pytree, static
from lyapjax.core.typing import AnyArray
from lyapjax.results.base import Result
from lyapjax.results.display import (
    MAX_EXPONENT_ROWS,
    Row,
    Summary,
    format_with_error,
    wrap_rows,
)
from lyapjax.results.registry import register_result

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_ROUGH_NOTE = (
    "the exponents also vary on finer scales, so this is their trend over that range, and it "
    "depends on the range"
)


@register_result("Response")
@pytree
class Response(Result):
    """The derivatives of the long-time Lyapunov exponents with respect to parameters."""

    value: Float[AnyArray, " k *parameters"]
    """The derivatives, with the axes in the same order as from `jax.jacobian`.

    The shape is (k,) for a scalar parameter, (k, *shape) for an array, and (k, entries) for a list
    of parameter names.
    """
    error: Float[AnyArray, " k *parameters"]
    """The standard error of each derivative. It includes the bias from `scale`."""
    scale: Float[AnyArray, "*parameters"]
    """The amount by which each parameter was varied in both directions."""
    is_smooth: Bool[AnyArray, "*parameters"]
    """Whether the exponents are smooth in each parameter.

    If they are not, `value` is only their trend over ± `scale`, and the status is "rough".
    """
    exponents: Float[AnyArray, " k"]
    """The Lyapunov exponents, estimated from the same runs. Shape (k,)."""
    names: tuple[str, ...] = static()
    """The name of each scalar entry of the parameters, in flattened order."""

    def _format_values(self) -> Summary:
        values, errors = (np.reshape(x, (len(x), -1)).T.tolist() for x in (self.value, self.error))
        scales, is_smooth = np.ravel(self.scale), np.ravel(self.is_smooth)
        rows: list[Row] = []
        for index, name in enumerate(self.names):
            texts = list(map(format_with_error, values[index], errors[index]))
            rows += [
                (f"dλ{i}/d {name}", text) for i, text in enumerate(texts[:MAX_EXPONENT_ROWS], 1)
            ]
            if len(texts) > MAX_EXPONENT_ROWS:
                rows.append(("...", ""))
            rows.append(("over", f"{name} ± {scales[index]:.2g}"))
            if not is_smooth[index]:
                rows += wrap_rows("rough", _ROUGH_NOTE)
        return "Response of the Lyapunov exponents", rows
