"""The termination status of a run, and the error message for each failure."""

from __future__ import annotations

import enum
import functools
from typing import Any, overload

import numpy as np

from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray, BoolScalar, IntScalar


class CodedEnum(enum.StrEnum):
    """A string enum that compiled code represents by the index of the member."""

    @functools.cached_property
    def code(self) -> int:
        """The integer that represents this member under `jit` or `vmap`."""
        return list(type(self)).index(self)

    @classmethod
    def decode(cls, code: IntScalar) -> Any:
        """Return the member for a scalar `code`, strings for an array, and a tracer unchanged."""
        if is_traced(code):
            return code
        members = list(cls)
        return members[int(code)] if np.ndim(code) == 0 else np.array(members)[np.asarray(code)]

    def __repr__(self) -> str:
        return repr(self.value)


class Status(CodedEnum):
    """How a run ended. Codes are stored, so new members go last."""

    OK = "ok"
    UNSETTLED = "not settled"
    TOLERANCE_NOT_REACHED = "tolerance not reached"
    DIVERGED = "diverged"
    SOLVER_FAILED = "solver failed"
    STEP_TOO_COARSE = "dt too coarse"
    PRECISION_LOST = "precision lost"
    OVERFLOWED = "overflowed"
    INVALID_INPUT = "invalid input"
    TOO_LONG_TO_DIFFERENTIATE = "too long to differentiate"  # Only in stored results.
    TOO_SLOW = "too slow"
    CLOCK_TOO_COARSE = "clock too coarse"
    RAN_AWAY = "ran away"
    NO_DERIVATIVE = "no derivative"
    ROUGH = "rough"
    INPUT_RAN_OUT = "input ran out"
    NO_CROSSING = "no crossing"
    CHATTERING = "chattering"
    UNDERFLOWED = "underflowed"
    DIRECTION_LOST = "flow direction lost"
    DISCONTINUOUS = "discontinuous"


@overload
def has_valid_results[Array: AnyArray](code: Array) -> Array: ...
@overload
def has_valid_results(code: IntScalar) -> BoolScalar: ...
def has_valid_results(code: IntScalar) -> BoolScalar:
    """Return whether a run with the status `code` has valid results. Otherwise they are NaN."""
    return (code < Status.DIVERGED.code) | (code == Status.ROUGH.code)


_MESSAGES = {
    Status.DIVERGED: (
        "The orbit diverged near t = {time}: the state or its derivative is no longer finite. "
        "Check the equations, `params` and `x0`{hint}."
    ),
    Status.SOLVER_FAILED: (
        "The solver failed near t = {time}: no step there gives an acceptable result. The field "
        "may be singular, discontinuous or NaN at that state, in this precision. Check it, or "
        "{solver_hint}."
    ),
    Status.STEP_TOO_COARSE: (
        "dt is too coarse: up to t = {time}, a step skips a pulse or a steep switch, or halving it "
        "changes the growth of the tangents by over 1%. Pass a smaller `dt`. A `Flow` without "
        "`dt` chooses steps that resolve them, unless they come from a callback."
    ),
    Status.TOO_SLOW: (
        "The run reached only t = {time} within its step limit. Increase `max_steps`, or reduce "
        "`duration`. If the equations are stiff, pass an implicit `solver`."
    ),
    Status.CLOCK_TOO_COARSE: (
        "By t = {time}, floating point is too coarse to resolve the time or an angle that the "
        "equations depend on. Use float64, pass a shorter `duration` or an earlier `t0`, or make "
        "each phase a variable of its own that enters only through `sin` and `cos`."
    ),
    Status.OVERFLOWED: (
        "The matrix overflowed before t = {time}. Reduce `duration`, or use `local_exponents`, "
        "which returns logarithms."
    ),
    Status.INPUT_RAN_OUT: (
        "The inputs ran out near t = {time}. Pass more `inputs`, or reduce `duration`."
    ),
    Status.NO_CROSSING: (
        "From iteration {time} on, the orbit no longer returns to the surface. Check the surface "
        "and its direction, and whether the orbit comes to rest."
    ),
    Status.CHATTERING: (
        "Near t = {time} the orbit sticks to a guard: it slides along it, or infinitely many "
        "events accumulate. Model that contact as a separate state, or smooth the switch."
    ),
    Status.UNDERFLOWED: (
        "A variable underflowed to 0 before t = {time}, which changes the growth of the tangents. "
        "Reduce `duration` and `transient`, use float64, or evolve the variable's logarithm."
    ),
    Status.RAN_AWAY: (
        "The orbit is unbounded: up to t = {time}, the state and the Jacobian keep growing, so "
        "the exponents have no limit. Check `params` and `x0`."
    ),
    Status.DIRECTION_LOST: (
        "Up to t = {time} the orbit keeps moving, but no exponent is zero, as one of an "
        "autonomous flow must be. The steps miss a jump or a steep layer of the field. Reduce "
        "`dt` or `rtol`, smooth the jump, or use `SwitchedFlow`."
    ),
    Status.DISCONTINUOUS: (
        "Near t = {time} the orbit crosses a jump of the equations, which the fixed steps of a "
        "`DelayFlow` or `StochasticFlow` cannot locate. Replace it by a `tanh` that `dt` resolves."
    ),
    Status.PRECISION_LOST: (
        "Precision was lost in R before t = {time}: a single step makes the tangents numerically "
        "dependent. Rescale the variables to similar magnitudes, or reduce `k`."
    ),
}


class ComputationError(RuntimeError):
    """Raised when a direct call fails. `status` is the cause, and `time` is when it occurred."""

    def __init__(self, message: str, status: Status | None = None, time: float | None = None):
        super().__init__(message)
        self.status, self.time = status, time


def make_computation_error(
    status: Status, time: float, *, is_discrete: bool, is_adaptive: bool
) -> ComputationError:
    """Return the error for a failure at `time`, with a remedy that suits the type of stepping."""
    hint = "; a vector field needs `Flow`, not `Map`" if is_discrete else ", or pass a smaller `dt`"
    message = _MESSAGES[status].format(
        time=f"{time:.6g}",
        hint="" if is_adaptive else hint,
        solver_hint="pass a larger `atol` or a fixed `dt`"
        if is_adaptive
        else "pass a smaller `dt`",
    )
    return ComputationError(message, status, time)
