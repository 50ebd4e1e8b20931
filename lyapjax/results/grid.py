"""The base class of the results that hold either one orbit, or one for each cell of a grid."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Self

import jax
import numpy as np

from lyapjax.core.pytree import pytree, static
from lyapjax.core.status import CodedEnum, Status
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, Codes
from lyapjax.engine.drivers.measurement import mask_with_nan
from lyapjax.results.axes import Axes, GridIndex
from lyapjax.results.base import Result
from lyapjax.results.display import Row, Summary

if TYPE_CHECKING:
    from jaxtyping import Float, Int


@pytree
class GridResult(Result):
    """A result whose arrays have one leading axis for each name in the grid.

    A failed cell holds NaN. Indexing selects a smaller grid, as in `result[10:20]`, or one cell, as
    in `result[3, 7]`.
    """

    axes: Axes = static()
    """The values along each axis of the grid, by name. It is empty for a single orbit."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis of the grid."""
        return np.shape(self.status_code)

    @property
    def has_matching_axes(self) -> bool:
        """Whether `axes` matches `shape`, which `vmap` or `jax.tree.map` may have changed."""
        return self.shape == tuple(map(len, self.axes.values()))

    def __getitem__(self, index: GridIndex) -> Self:
        indices = self.axes.expand_index(index)
        excluded = {"axes", *self._get_shared_fields()}
        cell_fields = {name: value for name, value in vars(self).items() if name not in excluded}
        selected = jax.tree.map(
            lambda leaf: leaf[indices], cell_fields, is_leaf=lambda node: isinstance(node, Result)
        )
        return dataclasses.replace(self, **selected, axes=self.axes.select(indices))

    def _get_shared_fields(self) -> tuple[str, ...]:
        """Return the names of the fields that have no grid axes."""
        return ()

    def _format_summary(self) -> Summary:
        if is_traced(self) or not self.axes or not self.has_matching_axes:
            return super()._format_summary()
        return self._format_grid()

    def _format_grid(self) -> Summary:
        """Describe a concrete result whose `axes` are not empty and match its shape."""
        is_ok = np.asarray(self.ok)
        failure_counts = count_labels(Status, np.asarray(self.status_code)[~is_ok])
        failure_rows = [(f"failed: {status}", f"{n:,}") for status, n in failure_counts.items()]
        title, value_rows = self._format_values() if is_ok.any() else (type(self).__name__, [])
        rows = [*self._format_axes(), *failure_rows, *value_rows]
        return f"{title}, for {self._format_cell_count()}", rows

    def _format_cell_count(self) -> str:
        return " × ".join(f"{length:,}" for length in self.shape) + " cells"

    def _format_axes(self) -> list[Row]:
        return [(name, _format_axis(values)) for name, values in self.axes.items()]


def _format_axis(values: np.ndarray) -> str:
    if values.size > len(values) or not values.size:
        return f"{len(values):,} values of shape {values.shape[1:]}"
    return f"{values.flat[0]:.6g} to {values.flat[-1]:.6g}"


def count_labels[Label: CodedEnum](
    enum_class: type[Label], codes: Int[np.ndarray, " cells"]
) -> dict[Label, int]:
    """Return how often each member of `enum_class` occurs in `codes`, omitting zero counts."""
    counts = np.bincount(codes, minlength=len(enum_class))
    return {label: int(count) for label, count in zip(enum_class, counts, strict=True) if count}


def mask_failed_cells(
    failure: Codes, values: Float[AnyArray, "*shape"]
) -> Float[AnyArray, "*shape"]:
    """Return `values`, with NaN throughout each cell whose `failure` code is not zero."""
    failure = failure.reshape(failure.shape + (1,) * (values.ndim - failure.ndim))
    if is_traced((failure, values)):
        return mask_with_nan(get_namespace(values, failure).asarray(failure), values)
    return np.where(failure == 0, values, np.nan) if failure.any() else values
