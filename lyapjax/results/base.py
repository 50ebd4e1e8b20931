"""The base class of all results."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from lyapjax.core.pytree import pytree
from lyapjax.core.status import Status, has_valid_results
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import Codes
from lyapjax.results.display import Displayable, Summary
from lyapjax.results.registry import Storable
from lyapjax.results.saving import save_result

if TYPE_CHECKING:
    pass


@pytree
class Result(Displayable, Storable):
    """An immutable pytree with a status. It can be returned from `jit` and `vmap`, and saved."""

    status_code: Codes

    @property
    def status(self) -> Any:
        """How the run ended: a `Status`, or an array of status strings for a batch or a grid.

        Inside `jit` or `vmap`, which cannot hold strings, it is the integer `Status.code`.
        """
        return Status.decode(self.status_code)

    @property
    def ok(self) -> Any:
        """Whether the run succeeded: a bool, or a boolean array for a batch or a grid.

        The values of a failed run are NaN, and its `status` gives the cause.
        """
        is_ok = has_valid_results(self.status_code)
        return is_ok if is_traced(is_ok) or np.ndim(is_ok) else bool(is_ok)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result atomically to a NumPy `.npz` archive, for `lj.load` or `np.load`."""
        save_result(self, path)

    def _format_values(self) -> Summary:
        """Describe the values of a concrete result that has at least one successful run."""
        raise NotImplementedError

    def _format_summary(self) -> Summary:
        name = type(self).__name__
        # After `jax.eval_shape` or `jax.tree.map`, the leaves can be arbitrary objects.
        if is_traced(self) or not isinstance(self.status_code, np.ndarray | np.integer | jax.Array):
            return f"{name} (traced)", []
        if np.ndim(self.status_code):
            statuses, counts = np.unique(self.status, return_counts=True)
            rows = [(status, str(count)) for status, count in zip(statuses, counts, strict=True)]
            return f"{name}, a batch of shape {self.status_code.shape}", rows
        return self._format_values() if self.ok else (f"{name}: {self.status}", [])
