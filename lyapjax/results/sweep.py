"""The result of `sweep`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from lyapjax.core.optional_dependencies import import_optional
from lyapjax.core.pytree import pytree
from lyapjax.core.status import Status, has_valid_results
from lyapjax.core.verdict import Reason, Verdict
from lyapjax.results.axes import GridIndex
from lyapjax.results.display import Row, Summary
from lyapjax.results.grid import GridResult, count_labels
from lyapjax.results.registry import StoredRecord, register_result
from lyapjax.results.spectrum import Spectrum

if TYPE_CHECKING:
    import xarray

_STATUS_NOTES = {
    Status.UNSETTLED: "a finite-time average",
    Status.TOLERANCE_NOT_REACHED: "increase `duration`, or reduce the step",
    Status.STEP_TOO_COARSE: "reduce `dt`",
    Status.TOO_SLOW: "increase `max_steps`, or pass an implicit `solver` and a smaller `k`",
    Status.CLOCK_TOO_COARSE: "use float64, or reduce `duration`",
}
_NUMERIC_VARIABLES = (
    "exponents",
    "error",
    "ok",
    "kaplan_yorke",
    "kaplan_yorke_error",
    "entropy",
    "lyapunov_time",
    "duration",
    "transient",
)
"""The attributes that `to_xarray` exports, besides those in `_ENUM_VARIABLES`."""
_ENUM_VARIABLES = {"verdict": Verdict, "reason": Reason, "status": Status}


@register_result("Sweep")
@pytree
class Sweep(GridResult, Spectrum):
    """A `Spectrum` for each cell of a grid, from `sweep`.

    Every array has one leading axis for each name in the grid, and a failed cell holds NaN. The
    `running` estimates are not kept.

    Indexing selects a smaller sweep, as in `result[10:20]`, or the `Spectrum` of one cell, as in
    `result[3, 7]`.
    """

    def without_axes(self) -> Spectrum:
        """Return the same arrays as a batched `Spectrum`."""
        return Spectrum(**{name: value for name, value in vars(self).items() if name != "axes"})

    def __getitem__(self, index: GridIndex) -> Any:
        indices = self.axes.expand_index(index)
        selected = jax.tree.map(lambda leaf: leaf[indices], self.without_axes())
        axes = self.axes.select(indices)
        return Sweep(**vars(selected), axes=axes) if axes else selected

    def to_xarray(self) -> xarray.Dataset:
        """Return an `xarray.Dataset` with a dimension for each grid axis, and one named "exponent".

        An axis whose values are arrays has integer coordinates, and its values are in the
        coordinate `<name>_values`. An axis that has the name of a variable gains an underscore.
        """
        xarray = import_optional("xarray", "to_xarray")
        arrays = {name: np.asarray(getattr(self, name)) for name in _NUMERIC_VARIABLES}
        for name, enum_class in _ENUM_VARIABLES.items():
            labels = np.array([str(label) for label in enum_class], object)
            arrays[name] = labels[np.asarray(getattr(self, f"{name}_code"))]
        # xarray has one namespace for dimensions and variables.
        reserved_names = {*arrays, "exponent"}
        dimensions = [f"{name}_" if name in reserved_names else name for name in self.axes]
        coordinates: dict[str, object] = {"exponent": np.arange(1, self.exponents.shape[-1] + 1)}
        for name, values in zip(dimensions, self.axes.values(), strict=True):
            rows = values.reshape(len(values), -1)
            coordinates[name] = rows[:, 0] if rows.shape[1] == 1 else np.arange(len(rows))
            if rows.shape[1] > 1:
                coordinates[f"{name}_values"] = (name, f"{name}_entry"), rows
        variables = {
            name: ([*dimensions, "exponent"][: array.ndim], array) for name, array in arrays.items()
        }
        return xarray.Dataset(variables, coordinates, {"state_size": self.variables})

    def to_dict(self) -> dict[str, Any]:
        """Return the `axes` and the entries of `Spectrum.to_dict`, as nested Python lists."""
        axes = {name: values.tolist() for name, values in self.axes.items()}
        return {"axes": axes} | super().to_dict()

    def _to_record(self) -> StoredRecord:
        return super()._to_record() if self.has_matching_axes else self.without_axes()._to_record()

    def _format_grid(self) -> Summary:
        rows = [*self._format_axes(), *self._format_verdict_counts(), *self._format_status_counts()]
        is_ok = np.asarray(self.ok)
        if is_ok.any():
            leading, error = (np.asarray(x)[..., 0][is_ok] for x in (self.exponents, self.error))
            value_range = f"{leading.min():.4g} to {leading.max():.4g}"
            rows.append(("λ1", f"{value_range}, with a median error of {np.median(error):.2g}"))
        return f"Sweep of {self._format_cell_count()}", rows

    def _format_verdict_counts(self) -> list[Row]:
        is_ok = np.asarray(self.ok)
        verdict_counts = count_labels(Verdict, np.asarray(self.verdict_code)[is_ok])
        rows: list[Row] = [(verdict, f"{count:,}") for verdict, count in verdict_counts.items()]
        for reason, count in count_labels(Reason, np.asarray(self.reason_code)[is_ok]).items():
            if reason is not Reason.NONE:
                rows.append((f"of these, {reason}", f"{count:,}. {reason.explanation}"))
        return rows

    def _format_status_counts(self) -> list[Row]:
        codes, rows = np.asarray(self.status_code), []
        for status, count in count_labels(Status, codes[codes != Status.OK.code]).items():
            label = f"of these, {status}" if has_valid_results(status.code) else f"failed: {status}"
            note = f" ({_STATUS_NOTES[status]})" if status in _STATUS_NOTES else ""
            rows.append((label, f"{count:,}{note}"))
        return rows
