"""The classification of the motion, and the reasons for which it can be undecided."""

from lyapjax.core.status import CodedEnum


class Verdict(CodedEnum):
    """The type of motion that a spectrum indicates. Each member compares equal to its string."""

    UNDECIDED = "undecided"
    FIXED_POINT = "fixed point"
    PERIODIC = "periodic"
    QUASI_PERIODIC = "quasi-periodic"
    CHAOTIC = "chaotic"
    HYPERCHAOTIC = "hyperchaotic"
    STABLE = "stable"
    UNSTABLE = "unstable"


class Reason(CodedEnum):
    """Why a verdict is `undecided`, or what qualifies it. New members go last: codes are stored."""

    NONE = ""
    FAILED = "run failed"
    TOO_SHORT = "run too short"
    TOO_FEW_EXPONENTS = "k too small"
    REGIME_CHANGE = "regime changed"
    SLOW_FORCING = "slow forcing"
    UNBOUNDED = "unbounded orbit"
    MARGINAL = "marginal stability"
    NEAR_SADDLE = "near a saddle"
    TRANSVERSELY_UNSTABLE = "transversely unstable"
    STEP_ERROR = "step error"

    @property
    def explanation(self) -> str:
        """The cause and the remedy, in a sentence or two."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Reason.NONE: "",
    Reason.FAILED: "See `status`.",
    Reason.TOO_SHORT: "The exponents nearest to zero are not resolved. Increase `duration`.",
    Reason.TOO_FEW_EXPONENTS: "All computed exponents are zero. Increase `k`.",
    Reason.REGIME_CHANGE: "The orbit has not reached its attractor. Increase `transient`.",
    Reason.SLOW_FORCING: (
        "The run ends within one period of the forcing. Set `duration` to several periods."
    ),
    Reason.UNBOUNDED: "The state keeps growing, so there is no attractor. Check `params` and `x0`.",
    Reason.MARGINAL: (
        "The orbit nearly repeats but does not attract exponentially, as at a bifurcation or a "
        "resonance. Change a parameter slightly, or increase `duration`."
    ),
    Reason.NEAR_SADDLE: (
        "The orbit stays at an unstable equilibrium, as on a heteroclinic cycle, where the "
        "averages may have no limit. Use `local_exponents`."
    ),
    Reason.TRANSVERSELY_UNSTABLE: (
        "The orbit lies in an invariant subspace and is transversely unstable, so it is not an "
        "attractor. Perturb `x0` out of the subspace."
    ),
    Reason.STEP_ERROR: "The step's error exceeds the exponents. Reduce `dt` or `rtol`.",
}
