"""Reference exponents of the catalogue's systems. None is computed with lyapjax."""

import dataclasses
import decimal
import importlib.resources
import json
import math


@dataclasses.dataclass(frozen=True)
class Reference:
    """The leading exponents of a system, at its default parameters and initial state."""

    exponents: tuple[float, ...]
    """In descending order, in nats per unit of time, or per iteration for a map."""
    uncertainty: tuple[float, ...]
    """One standard error each. For a published value, the uncertainty of its last digits."""
    origin: str
    """The exact result, the publication or the independent computation."""

    def formatted(self) -> list[str]:
        """Return each exponent as text, rounded to the last digit of its uncertainty."""
        return list(map(_format_with_uncertainty, self.exponents, self.uncertainty))


def _format_with_uncertainty(value: float, error: float) -> str:
    if not error:
        return f"{value:.6g}"
    decimal_count = max(0, -int(decimal.Decimal(f"{error:.2g}").as_tuple().exponent))
    return f"{value:.{decimal_count}f} ± {error:.{decimal_count}f}"


def _make_exact_reference(formula: str, *exponents: float) -> Reference:
    return Reference(exponents, (0.0,) * len(exponents), f"Exact: {formula}")


def _load_computed_references() -> dict[str, Reference]:
    """Return the references that the benchmarks computed with independent implementations."""
    text = (importlib.resources.files("lyapjax.systems") / "computed.json").read_text("utf-8")
    return {
        name: Reference(tuple(entry["exponents"]), tuple(entry["uncertainty"]), entry["origin"])
        for name, entry in json.loads(text).items()
    }


_SPROTT_CITATION = "J. C. Sprott, Common Chaotic Systems"
_ARNOLD_CAT_EXPONENT = math.log((3 + math.sqrt(5)) / 2)
_RANDOM_FIBONACCI_EXPONENT = math.log(1.13198824)
_LAMBERT_W0_REAL_PART, _LAMBERT_W1_REAL_PART = -0.318131505204764, -2.062277729598284

REFERENCES: dict[str, Reference] = {
    "lorenz63": Reference((0.9056, 0.0, -14.5723), (2e-4, 0.0, 2e-4), _SPROTT_CITATION),
    "rossler": Reference((0.0714, 0.0, -5.3943), (1e-4, 0.0, 1e-3), _SPROTT_CITATION),
    "henon": Reference((0.41922, -1.62319), (1e-5, 1e-5), _SPROTT_CITATION),
    "logistic": _make_exact_reference("ln 2", math.log(2)),
    "tent": _make_exact_reference("ln 2", math.log(2)),
    "arnold_cat": _make_exact_reference(
        "±ln((3 + √5)/2)", _ARNOLD_CAT_EXPONENT, -_ARNOLD_CAT_EXPONENT
    ),
    "linear_delay": _make_exact_reference(
        "the real parts of the branches of Lambert's W at −1",
        *2 * [_LAMBERT_W0_REAL_PART],
        *2 * [_LAMBERT_W1_REAL_PART],
    ),
    "geometric_brownian": _make_exact_reference("μ − σ²/2", -0.25),
    "random_fibonacci": Reference(
        (_RANDOM_FIBONACCI_EXPONENT, -_RANDOM_FIBONACCI_EXPONENT),
        (1e-8, 1e-8),
        "±ln 1.13198824, from PlanetMath, Viswanath's constant",
    ),
    "leaky_integrate_and_fire": _make_exact_reference(
        "a perturbation along the orbit neither grows nor decays", 0.0
    ),
    **_load_computed_references(),
}
"""The reference exponents of each system, by its name in the catalogue."""
