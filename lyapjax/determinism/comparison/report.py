"""The result of `compare`: its measurements, the diagnosis and its explanation."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from jaxtyping import Float, PyTree

from lyapjax.core.status import CodedEnum
from lyapjax.core.typing import Json
from lyapjax.determinism import divergence
from lyapjax.determinism.comparison.ablations import MAX_EAGER_STEPS, Cause
from lyapjax.determinism.comparison.repeats import (
    CARRIED_STATE,
    REFERENCE_RERUN,
    RETRACED,
    SAME_EXECUTABLE,
    SUBPROCESSES,
)
from lyapjax.determinism.comparison.rounding import Mismatch
from lyapjax.determinism.divergence import Difference
from lyapjax.results.display import Displayable, Summary, format_with_error, wrap_rows

_SIGNIFICANT_LOG_GROWTH = math.log(1000)
"""An error that has grown by this many e-folds counts as amplified."""
_MAX_FLOAT32_MISMATCH = 1e-5
"""A smaller relative mismatch suggests a conversion to float32, rather than different equations."""
_LIKELY_CAUSES = {
    SAME_EXECUTABLE: "a stateful callback, or atomic additions on a GPU",
    RETRACED: "random numbers, a clock or a counter that Python reads during tracing",
    CARRIED_STATE: "dropout or another layer in training mode, which modifies `params`",
    SUBPROCESSES: "set iteration order, unseeded random numbers at import, or GPU autotuning",
    REFERENCE_RERUN: "random numbers, dropout or mutable state in the reference function",
}


class Diagnosis(CodedEnum):
    """The reason why two rollouts differ. The first member that applies is reported."""

    NONDETERMINISTIC = "nondeterministic"
    DIFFERENT_MODELS = "different models"
    IDENTICAL = "identical"
    AMPLIFIED_ROUNDING = "amplified rounding"
    HARMLESS_ROUNDING = "harmless rounding"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Displayable):
    """The difference between a JAX rollout and a reference, and its cause."""

    states: PyTree
    """JAX's rollout. It has the structure of `x0`, with a leading axis of length steps + 1."""
    reference: PyTree
    """The reference rollout, with the same structure."""
    error: Float[np.ndarray, " steps+1"]
    """‖states − reference‖ / ‖reference‖ at each step. Shape (steps + 1,)."""
    step_error: float
    """The root-mean-square relative error of one step from a state of the reference."""
    first_difference: Difference | None
    """The first difference, in the lower of the two precisions."""
    exponent: float
    """λ₁, from `lj.spectrum`. It is NaN if the function is not differentiable."""
    exponent_error: float
    """The standard error of `exponent`."""
    finite_time_exponent: float
    """The leading finite-time exponent over the steps that `growth_rate` covers."""
    repeats: dict[str, Difference | None]
    """For each kind of repetition, its first difference from the original rollout."""
    mismatch: Mismatch | None
    """A one-step difference that exceeds the rounding tolerance, if there is one."""
    causes: dict[str, Cause]
    """The one-step error and the horizon that each numerical change causes in isolation."""
    notes: list[str]
    """Checks that were skipped, and properties of the reference that were detected."""
    dtype: str
    reference_name: str
    environment: dict[str, str]
    """The library versions, the device and the relevant settings."""

    @property
    def horizon(self) -> float:
        """The first step at which the error reaches 10%, or infinity."""
        step = divergence.find_horizon(self.error)
        return int(step) if step < math.inf else math.inf

    @property
    def predicted_horizon(self) -> float:
        """⌈1 + ln(0.1 / `step_error`) / λ₁⌉, or infinity unless λ₁ exceeds two standard errors."""
        exponent = 0.0 if self.exponent <= 2 * self.exponent_error else self.exponent
        return float(divergence.predict_horizon(self.step_error, exponent))

    @property
    def growth_rate(self) -> float:
        """The slope of ln(error) up to the horizon."""
        return divergence.fit_growth_rate(self.error)

    @property
    def repeatable(self) -> bool:
        """Whether all `repeats` were bit-identical."""
        return not any(self.repeats.values())

    @property
    def verdict(self) -> Diagnosis:
        """The reason why the rollouts differ, if they do."""
        if not self.repeatable:
            return Diagnosis.NONDETERMINISTIC
        if self.mismatch or self.step_error == math.inf:
            return Diagnosis.DIFFERENT_MODELS
        if self.first_difference is None:
            return Diagnosis.IDENTICAL
        if self.horizon < math.inf or self._is_error_growing:
            return Diagnosis.AMPLIFIED_ROUNDING
        return Diagnosis.HARMLESS_ROUNDING

    @property
    def _is_error_growing(self) -> bool:
        """Whether an error that is below 10% is expected to reach it in a longer rollout."""
        with np.errstate(divide="ignore", invalid="ignore"):
            log_growth = np.log(self.error[-1] / self.step_error)
        expected = self.finite_time_exponent * (len(self.error) - 1)
        # If the state grows as fast as the error, λ₁ is positive but the relative error is bounded.
        is_below_prediction = expected > _SIGNIFICANT_LOG_GROWTH and log_growth < expected / 2
        is_predicted = self.predicted_horizon < math.inf and not is_below_prediction
        return bool(log_growth > _SIGNIFICANT_LOG_GROWTH or is_predicted)

    @property
    def explanation(self) -> str:
        """The evidence for `verdict`, and the remedy."""
        match self.verdict:
            case Diagnosis.NONDETERMINISTIC:
                name = next(name for name, difference in self.repeats.items() if difference)
                return (
                    f"The same input gave a different result ({name}). Check for "
                    f"{_LIKELY_CAUSES[name]}."
                )
            case Diagnosis.DIFFERENT_MODELS:
                return self._explain_mismatch()
            case Diagnosis.IDENTICAL:
                return "The rollouts agree at every step, in every digit that both represent."
            case Diagnosis.AMPLIFIED_ROUNDING:
                return self._explain_growth()
        return (
            "Single steps differ only by rounding, which is not amplified: the error never "
            f"exceeds {self.error.max():.1e}."
        )

    def _explain_mismatch(self) -> str:
        if (mismatch := self.mismatch) is None:
            return (
                f"In {self.dtype} the function returns NaN or infinity where the reference is "
                "finite. Pass a wider dtype, or rescale the variables."
            )
        advice = "the weights, their transposes, the equations and t0"
        if mismatch.size < _MAX_FLOAT32_MISMATCH:
            advice = "whether any weights or intermediate values were converted to float32"
        ratio = f"{mismatch.excess:,.{1 if mismatch.excess < 10 else 0}f}"
        return (
            f"From the same state, one step differs by up to {mismatch.size:.1e}, which is {ratio} "
            f"times the rounding tolerance. This first occurs at step {mismatch.step}. "
            f"Check {advice}."
        )

    def _explain_growth(self) -> str:
        opening = f"Single steps differ only by rounding, {self.step_error:.1e}"
        if not self.predicted_horizon < math.inf:
            return (
                f"{opening}, which the dynamics amplify. λ₁ is not significantly positive, so "
                "check for transient chaos, a discontinuity, or drift along a neutral direction."
            )
        return (
            f"{opening}, and chaos multiplies that by 10 every {math.log(10) / self.exponent:.3g} "
            "steps. Neither rollout is wrong. Higher precision only delays the divergence; compare "
            "statistics, or use exact_rollout for a tanh network."
        )

    def to_dict(self) -> dict[str, Json]:
        """Return all results except the two rollouts, as lists, numbers and strings."""
        names = "verdict explanation repeatable horizon predicted_horizon growth_rate".split()
        names += [f.name for f in dataclasses.fields(self) if f.name not in ("states", "reference")]
        return {name: _convert_to_json(getattr(self, name)) for name in names}

    def _format_summary(self) -> Summary:
        steps = len(self.error) - 1
        exponent, predicted = "unknown", "unknown"
        if not math.isnan(self.exponent):
            exponent = format_with_error(self.exponent, self.exponent_error)
            exponent += f", and {self.finite_time_exponent:z.3f} over the same steps"
            predicted = f"{self.predicted_horizon:.0f}".replace("inf", "none")
        rate = "none" if math.isnan(self.growth_rate) else f"{self.growth_rate:z.3f} per step"
        rows = [
            *wrap_rows("explanation", self.explanation),
            *(row for note in self.notes for row in wrap_rows("note", note)),
            ("first difference", _format_difference(self.first_difference, "none")),
            ("growth rate", f"{rate}; λ₁ is {exponent}"),
            ("horizon", f"{divergence.format_horizon(self.horizon, steps)}; predicted {predicted}"),
            ("repeats", ""),
        ]
        for name, difference in self.repeats.items():
            rows.append((f"  {name}", _format_difference(difference, "bit-identical")))
        if self.causes:
            rows.append(("causes in isolation", "one step  horizon"))
        for name, cause in self.causes.items():
            horizon = divergence.format_horizon(cause.horizon, min(steps, MAX_EAGER_STEPS))
            step_error = f"{cause.step_error:.1e}" if cause.step_error else "0"
            rows.append((f"  {name}", f"{step_error:<10}{horizon:<9}{cause.change}"))
        template = "{device}, {system}; JAX {jax}, NumPy {numpy}, Python {python}"
        rows.append(("environment", template.format_map(self.environment)))
        return f"JAX in {self.dtype} against {self.reference_name}: {self.verdict}", rows


def _convert_to_json(value: object) -> Json:
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items()}
    return np.asarray(value).tolist()


def _format_difference(difference: Difference | None, default: str) -> str:
    if difference is None:
        return default
    variables = f"{difference.variables:,} variable{'s' * (difference.variables > 1)}"
    return f"step {difference.step}, by up to {difference.ulp:,} ulp in {variables}"
