"""The result of `spectrum`, and the quantities derived from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lyapjax.core.pytree import pytree, static
from lyapjax.core.status import Status
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, Codes
from lyapjax.core.verdict import Reason, Verdict
from lyapjax.results.base import Result
from lyapjax.results.display import (
    MAX_EXPONENT_ROWS,
    Row,
    Summary,
    format_with_error,
)
from lyapjax.results.registry import register_result
from lyapjax.statistics.kaplan_yorke import (
    compute_dimension_error,
    compute_kaplan_yorke_dimension,
    compute_partial_sum_weights,
    propagate_errors,
)

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

_SIGNIFICANCE_THRESHOLD = 3
"""The number of standard errors within which an exponent is consistent with zero."""
_TRAILING_ROW_COUNT = 2
"""The number of exponents that an abbreviated summary shows after the ellipsis."""
_STATUS_NOTES = {
    Status.UNSETTLED: "the result is a finite-time average",
    Status.TOLERANCE_NOT_REACHED: "increase `duration`, which is the budget, or reduce the step",
}
_DICT_KEYS = (
    "exponents",
    "error",
    "verdict",
    "reason",
    "status",
    "ok",
    "kaplan_yorke",
    "entropy",
    "lyapunov_time",
    "kaplan_yorke_error",
    "duration",
    "transient",
    "members",
    "variables",
)


@register_result("Spectrum")
@pytree
class Spectrum(Result):
    """The k leading Lyapunov exponents with their standard errors, from `spectrum`.

    Under `vmap`, every array gains a leading batch axis.
    """

    exponents: Float[AnyArray, "*batch k"]
    """The exponents in descending order. Shape (k,).

    The unit is nats per unit of time for a flow, and nats per iteration for a map.
    """
    error: Float[AnyArray, "*batch k"]
    """The standard error of each exponent. Shape (k,).

    It includes the sampling error, the discretization error and the bias from the transient.
    """
    running: Float[AnyArray, "*batch m k"] | None
    """The running estimate of the exponents at each of `running_times`. Shape (m, k)."""
    running_times: Float[AnyArray, "*batch m"] | None
    """The averaging time of each row of `running`. Shape (m,)."""
    duration: Float[AnyArray, "*batch"]
    """The averaging time of each of the `members`."""
    transient: Float[AnyArray, "*batch"]
    """The time that was discarded before averaging began."""
    members: Int[AnyArray, "*batch"] | np.integer | int
    """The number of orbits in the average."""
    verdict_code: Codes
    variables: int = static()
    """The number of real state variables, which is the length of the full spectrum."""
    partial_sum_error: Float[AnyArray, "*batch"]
    """The standard error of the sum of the exponents up to the Kaplan-Yorke dimension.

    It is NaN in a result that version 0.1.0 saved.
    """
    reason_code: Codes

    @property
    def verdict(self) -> Any:
        """The type of motion that the exponents and their errors support, such as "chaotic".

        It is a `Verdict`, an array of strings or an integer code, in the same cases as `status`.
        """
        return Verdict.decode(self.verdict_code)

    @property
    def reason(self) -> Reason | AnyArray:
        """Why the verdict is "undecided", or what qualifies it. It is empty if neither applies.

        It is a `Reason`, an array of strings or an integer code, in the same cases as `status`.
        `Reason.explanation` gives the remedy.
        """
        return Reason.decode(self.reason_code)

    @property
    def kaplan_yorke(self) -> Float[AnyArray, "*batch"]:
        """The Kaplan-Yorke (Lyapunov) dimension, j + (λ₁ + … + λⱼ) / |λⱼ₊₁|.

        j is the largest number of leading exponents whose sum is not negative. The dimension is NaN
        if a partial spectrum ends before λⱼ₊₁.
        """
        dimension = compute_kaplan_yorke_dimension(self._significant_exponents, self.variables)
        return get_namespace(self).where(self.ok, dimension, np.nan)[()]

    @property
    def kaplan_yorke_error(self) -> Float[AnyArray, "*batch"]:
        """The standard error of `kaplan_yorke`, including correlations between the exponents.

        It is zero for a periodic or quasi-periodic orbit, whose dimension is an integer.
        """
        xp, exponents = get_namespace(self), self._significant_exponents
        sum_error = propagate_errors(compute_partial_sum_weights(exponents), xp.asarray(self.error))
        sum_error = xp.where(xp.isnan(self.partial_sum_error), sum_error, self.partial_sum_error)
        sum_error = xp.where(self._is_regular, 0, sum_error)
        error = compute_dimension_error(exponents, sum_error, self.variables)
        return xp.where(self.ok, error, np.nan)[()]

    @property
    def entropy(self) -> Float[AnyArray, "*batch"]:
        """The sum of the positive exponents, an upper bound on the Kolmogorov-Sinai entropy.

        It is NaN if the last exponent of a partial spectrum is significantly positive.
        """
        xp, exponents = get_namespace(self), self._significant_exponents
        is_full_spectrum = exponents.shape[-1] == self.variables
        threshold = _SIGNIFICANCE_THRESHOLD * xp.asarray(self.error)[..., -1]
        is_known = is_full_spectrum | (exponents[..., -1] <= threshold)
        return xp.where(is_known, xp.sum(xp.maximum(exponents, 0), axis=-1), np.nan)[()]

    @property
    def lyapunov_time(self) -> Float[AnyArray, "*batch"]:
        """1 / λ₁, the time in which a perturbation grows by a factor e, or infinity if λ₁ ≤ 0."""
        xp, leading = get_namespace(self), self._significant_exponents[..., 0]
        return xp.where(leading <= 0, np.inf, 1 / xp.where(leading <= 0, 1, leading))[()]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as Python lists, numbers and strings, without the running estimates."""
        return {name: np.asarray(getattr(self, name)).tolist() for name in _DICT_KEYS}

    @property
    def _is_regular(self) -> Bool[AnyArray, "*batch"]:
        code = get_namespace(self).asarray(self.verdict_code)
        return (code == Verdict.PERIODIC.code) | (code == Verdict.QUASI_PERIODIC.code)

    @property
    def _significant_exponents(self) -> Float[AnyArray, "*batch k"]:
        """The exponents, with exact zeros for the neutral directions of a regular orbit."""
        xp = get_namespace(self)
        exponents, error = xp.asarray(self.exponents), xp.asarray(self.error)
        is_neutral = self._is_regular[..., None] & (exponents >= -_SIGNIFICANCE_THRESHOLD * error)
        return xp.where(is_neutral, 0, exponents)

    def _format_values(self) -> Summary:
        rows = _format_exponents(self.exponents.tolist(), self.error.tolist())
        dimension, dimension_error = float(self.kaplan_yorke), float(self.kaplan_yorke_error)
        orbits = f"{int(self.members)} orbits × " if self.members > 1 else ""
        rows += [
            ("Kaplan-Yorke dimension", _format_derived_value(dimension, dimension_error)),
            ("entropy bound", _format_derived_value(float(self.entropy))),
            ("Lyapunov time", _format_derived_value(float(self.lyapunov_time))),
            ("averaged over", f"{orbits}{self.duration:.6g}, after {self.transient:.6g}"),
        ]
        if self.status in _STATUS_NOTES:
            rows.append(("status", f"{self.status}: {_STATUS_NOTES[self.status]}"))
        if reason := Reason(str(self.reason)):
            rows.append(("reason", f"{reason}. {reason.explanation}"))
        return f"Lyapunov spectrum: {self.verdict}", rows


def restore_spectrum[SpectrumT: Spectrum](
    cls: type[SpectrumT], fields: Mapping[str, Any]
) -> SpectrumT:
    """Construct a stored result, with defaults for the fields that version 0.1.0 did not write."""
    shape, dtype = np.shape(fields["status_code"]), fields["exponents"].dtype
    defaults: dict[str, Any] = {
        "partial_sum_error": np.full(shape, np.nan, dtype)[()],
        "reason_code": np.full(shape, Reason.NONE.code, np.int32)[()],
    }
    return cls(**defaults | dict(fields))


def _format_exponents(exponents: list[float], errors: list[float]) -> list[Row]:
    """Return a row for each exponent, aligned at the decimal point and abbreviated if too many."""
    texts = [format_with_error(*pair) for pair in zip(exponents, errors, strict=True)]
    column = max(map(_find_decimal_point, texts))
    rows = [
        (f"λ{i}", " " * (column - _find_decimal_point(text)) + text)
        for i, text in enumerate(texts, 1)
    ]
    if len(rows) > MAX_EXPONENT_ROWS:
        rows[MAX_EXPONENT_ROWS - _TRAILING_ROW_COUNT - 1 : -_TRAILING_ROW_COUNT] = [("...", "")]
    return rows


def _format_derived_value(value: float, error: float = 0) -> str:
    if np.isnan(value):
        return "needs a larger k"
    return format_with_error(value, error) if error > 0 else f"{value:.4g}"


def _find_decimal_point(text: str) -> int:
    """Return the index at which the integer part of the first number in `text` ends."""
    return len(text.split(" ")[0].split(".")[0])
