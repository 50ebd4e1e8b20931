"""Differential equations with constant delays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.adapted_function import AdaptedFunction
from lyapjax.compiler.layout import ArrayLayout
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.core.validation import (
    check_integer,
    check_positive,
)
from lyapjax.dynamics.system import System, UserFunction
from lyapjax.equations.discontinuities.frozen_field import (
    find_discontinuities,
)
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.traced import TracedEquations
from lyapjax.equations.tracing import (
    Signature,
    as_setting,
    trace_equations,
    trace_setting,
)
from lyapjax.steppers.base import AbstractStepper, Accuracy
from lyapjax.steppers.delay import SPARE_POINT_COUNT, DelayStepper
from lyapjax.steppers.jump_check import CheckedDelayStepper
from lyapjax.steppers.step_selection import estimate_fastest_rate

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree

_USAGE = "f(t, x, past, params)"
_EXTRA_EXPONENT_COUNT = 3
"""The default `k` exceeds the number of variables by this."""
_MAX_DELAY_COUNT = 64

# The following step counts are per longest delay.
_MIN_HISTORY_STEPS = 2
_MAX_HISTORY_STEPS = 2**20
_MIN_AUTOMATIC_STEPS = 16
_MIN_STEPS_PER_EXPONENT = 8
"""Each exponent beyond the first n belongs to a faster oscillation, which needs more steps."""
_TRACED_STEP_COUNT = 128
"""The default if the system is traced, so that no trial run can choose the count."""
_TRIAL_STEP_COUNTS = 256, 4096, 65536

_MIN_STEP_FRACTION = 0.04
"""The shortest automatic step, as a fraction of the fastest time scale."""
_STEP_COUNT_TOLERANCE = 1e-6
"""The rounding error that is allowed in delay / dt."""
_DIVISIBILITY_RTOL = 1e-10
"""A step divides an interval if their ratio is an integer to this relative error."""
_GRID_ACCURACY = Accuracy(short_run=3e-4, long_run=3e-4)
"""The accuracy for which `covering` chooses the steps of a grid."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DelayFlow(System):
    """The delay differential equation (DDE) dx/dt = function(t, x, past, params).

    `past` is the delayed state x(t − delay). The equation has infinitely many exponents. By default
    the leading n + 3 are computed, for n variables. It is integrated with fixed steps of the
    classical Runge-Kutta method (RK4).

    Args:
        function: A JAX function that returns dx/dt with the same structure as `x`.
        params: Any pytree, passed to `function` as its fourth argument.
        x0: The default state at `t0`, and at all earlier times unless there is a `history`.
        t0: The initial time.
        delay: A constant delay, a list of up to 64 of them, or a function of `params` that returns
            either. With a list, each array of `past` has a leading axis over the delays.
        history: A function of (t, params) that returns the state before `t0`. Its value at `t0` is
            the default for `x0`.
        dt: The fixed step size. The delays need not be multiples of it. By default a trial run
            chooses it.
        history_steps: The number of steps that the stored history spans. Without `dt`, the longest
            delay is divided into at least this many steps. With `dt`, it is required only if
            `delay` or `dt` is traced.

    Example:
        >>> import lyapjax as lj
        >>> system = lj.DelayFlow(lambda t, x, past, p: -past, x0=1.0, delay=1.0)
        >>> lj.spectrum(system).exponents.round(2)
        array([-0.32, -0.32, -2.06, -2.06])
    """

    _: dataclasses.KW_ONLY
    delay: PyTree
    history: UserFunction | None = None
    dt: float | None = None
    history_steps: int | None = None

    _static_fields: ClassVar[tuple[str, ...]] = ("function", "history", "history_steps")

    def __post_init__(self) -> None:
        if self.history is not None:
            self._check_callable("history", "of (t, params)")
            if self.x0 is None:
                self._set_fields(x0=self.history(self.t0, self.params))
        super().__post_init__()
        self._set_fields(delay=as_setting("delay", self.delay), dt=check_positive("dt", self.dt))
        if self.history_steps is not None:
            step_count = check_integer(
                "history_steps",
                self.history_steps,
                minimum=_MIN_HISTORY_STEPS,
                maximum=_MAX_HISTORY_STEPS,
            )
            self._set_fields(history_steps=step_count)

    @property
    def step(self) -> float | None:
        return self.dt

    def count_tangents(self, variables: int, k: int | None) -> int:
        return k or variables + _EXTRA_EXPONENT_COUNT

    def check_restartable(self, what: str) -> None:
        raise TypeError(
            f"{what} needs complete states, but the state of a delay equation includes its "
            "history. Let the system generate its own orbit."
        )

    def stepping(self) -> dict[str, object]:
        return super().stepping() | {"history_steps": self.history_steps}

    def covering(self, others: Iterable[Any]) -> System:
        if self.history_steps is not None:
            return self
        step_counts = (
            system._choose_history_steps(system.start(), _GRID_ACCURACY, None)
            for system in (self, *others)
        )
        return self._with_history_steps(max(step_counts))

    def prepared(
        self, x0: PyTree, seed: IntScalar, accuracy: Accuracy, interval: FloatScalar | None
    ) -> System:
        if self.history_steps is not None:
            return self
        return self._with_history_steps(self._choose_history_steps(x0, accuracy, interval))

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        equations = self._trace_equations(form, start.dtype)
        step_count = self.history_steps or _TRACED_STEP_COUNT
        max_delay = _find_max_delay(equations.parts["delay"].evaluate_constant())
        if self.dt is None:
            min_step_count = _MIN_STEPS_PER_EXPONENT * max(k - form.size + 1, 1)
            step_count *= math.ceil(min_step_count / step_count)
            return self._make_stepper(equations, start, k, step_count)
        is_concrete = not is_traced((max_delay, self.dt))
        if is_concrete and max_delay > step_count * self.dt * (1 + _STEP_COUNT_TOLERANCE):
            raise ValueError(
                f"A delay of {max_delay:g} is longer than `history_steps` × `dt` = "
                f"{step_count * self.dt:g}. Increase `history_steps`."
            )
        if k > (step_count + 1) * form.size:
            raise ValueError(
                f"A history of {step_count} steps cannot resolve {k} exponents. Reduce `dt` or `k`."
            )
        return self._make_stepper(equations, start, k, step_count)

    def _with_history_steps(self, step_count: int) -> Self:
        if step_count > _MAX_HISTORY_STEPS:
            raise ValueError(
                f"The longest delay spans {step_count:,} steps, over the limit of "
                f"{_MAX_HISTORY_STEPS:,}. Increase `dt`, or reduce `delay`."
            )
        return self.replace(history_steps=step_count)

    def _choose_history_steps(
        self, x0: PyTree, accuracy: Accuracy, interval: FloatScalar | None
    ) -> int:
        """Return the number of steps in the longest delay, from `dt` or else from trial runs."""
        structure, dtype = StateStructure.from_state(x0), jnp.result_type(float)
        max_delay = _find_max_delay(self._compute_delays(dtype))
        if self.dt is not None:
            if is_traced((max_delay, self.dt)):
                raise TypeError(
                    "`delay` / `dt` sets the size of the stored history, and one of them is "
                    "traced. Pass `history_steps`, the maximum number of steps that a delay spans."
                )
            step_count = math.ceil(max_delay / self.dt - _STEP_COUNT_TOLERANCE)
            return max(step_count, _MIN_HISTORY_STEPS)
        equations, start = self._trace_equations(structure, dtype), structure.flatten(x0, dtype)
        if is_traced((equations, start, self.t0)):
            return _TRACED_STEP_COUNT
        for trial_step_count in _TRIAL_STEP_COUNTS:
            with jax.ensure_compile_time_eval():
                stepper = self._make_stepper(equations, start, 0, trial_step_count)
                rate = float(estimate_fastest_rate(stepper, start, dtype.type(self.t0)))
            time_scale_count = float(max_delay * rate)
            if time_scale_count < trial_step_count:  # The trial has resolved the fastest scale.
                break
        if not math.isfinite(time_scale_count):
            # The orbit diverges at every step size, which the run itself will report.
            return _round_step_count(_TRIAL_STEP_COUNTS[0], max_delay, interval)
        # The error is proportional to the fourth power of the step over the fastest time scale.
        step_fraction = max(2 * accuracy.long_run**0.25, _MIN_STEP_FRACTION)
        return _round_step_count(time_scale_count / step_fraction, max_delay, interval)

    def _make_stepper(
        self, equations: TracedEquations, start: Float[AnyArray, " n"], k: int, step_count: int
    ) -> DelayStepper:
        dtype = start.dtype
        point_count = 2 * step_count + SPARE_POINT_COUNT  # The history has a point every half step.
        time_unit: FloatScalar | None = self.dt
        if time_unit is None:
            time_unit = _find_max_delay(equations.parts["delay"].evaluate_constant()) / step_count
        has_jumps = k and find_discontinuities(equations.parts["delayed"].program)
        stepper_class = CheckedDelayStepper if has_jumps else DelayStepper
        return stepper_class(
            equations=equations,
            layout=ArrayLayout(point_count * len(start), k),
            time_unit=get_namespace(time_unit).asarray(time_unit, dtype),
            weights=np.ones(point_count * len(start), dtype),
            solver_settings=dtype.type(0),
            point_count=point_count,
            steps_per_delay=step_count if self.dt is None else None,
        )

    def _compute_delays(self, dtype: np.dtype) -> Float[AnyArray, "*delays"]:
        if callable(self.delay):
            return self._trace_delay(dtype).evaluate_constant()
        _check_delay_shape(self.delay.shape)
        return self.delay.astype(dtype)

    def _trace_delay(self, dtype: np.dtype) -> TracedEquations:
        delay = trace_setting("delay", self.delay, self.params, dtype)
        _check_delay_shape(delay.program.jaxpr.out_avals[0].shape)
        return delay

    def _trace_equations(self, structure: StateStructure, dtype: np.dtype) -> TracedEquations:
        """Return the field for a constant history, with the parts that `DelayStepper` needs.

        That field is zero at an equilibrium, like the field of an ordinary differential equation.
        """
        delay = self._trace_delay(dtype)
        delay_shape = delay.program.jaxpr.out_avals[0].shape
        adapter = _call_with_several_delays if delay_shape else _call_with_one_delay
        delayed = trace_equations(
            AdaptedFunction(adapter, self.function, _USAGE),
            self.params,
            Signature(structure.repeat(1 + math.prod(delay_shape)), structure),
            dtype,
            float,
        )
        parts = {"delay": delay, "delayed": delayed}
        if self.history is not None:
            history = AdaptedFunction(_call_history, self.history, "history(t, params)")
            parts["history"] = trace_equations(history, self.params, structure, dtype, float)
        field = AdaptedFunction(_call_with_constant_history, self.function, _USAGE)
        equations = trace_equations(
            field, self.params, structure, dtype, float, delays=np.zeros(delay_shape)
        )
        return equations.with_parts(**parts)


def _check_delay_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > 1 or not 0 < math.prod(shape) <= _MAX_DELAY_COUNT:
        raise ValueError(
            f"`delay` must be a number or a list of 1 to {_MAX_DELAY_COUNT} numbers, not an array "
            f"of shape {shape}."
        )


def _find_max_delay(delays: Float[AnyArray, "*delays"]) -> FloatScalar:
    """Return the longest of the `delays`, after validating them if they are concrete."""
    if is_traced(delays):
        return jnp.max(delays)
    if not (np.all(delays >= 0) and 0 < np.max(delays) < np.inf):
        raise ValueError(
            f"`delay` is {delays}. No delay may be negative or infinite, and one must be positive."
        )
    return float(np.max(delays))


def _round_step_count(
    min_step_count: float, delay: FloatScalar, interval: FloatScalar | None
) -> int:
    """Return a number of steps per `delay` that is at least `min_step_count`.

    The default is the next 2ʲ or 3 · 2ʲ, so that similar systems share a compiled program. If its
    step does not divide `interval`, the smallest count whose step does is returned, provided that
    it is under four times the default.
    """
    min_step_count = max(min_step_count, _MIN_AUTOMATIC_STEPS)
    power = 2 ** math.ceil(math.log2(min_step_count))
    default = 3 * power // 4 if min_step_count <= 0.75 * power else power
    if interval is None or is_traced(interval) or min_step_count > _MAX_HISTORY_STEPS:
        return default
    candidates = np.append(default, np.arange(math.ceil(min_step_count), 4 * default))
    steps_per_interval = candidates * interval / delay
    remainders = np.abs(steps_per_interval - np.round(steps_per_interval))
    return int(candidates[np.argmax(remainders < _DIVISIBILITY_RTOL * steps_per_interval)])


def _call_with_one_delay(
    function: UserFunction, t: Array, states: tuple[PyTree, PyTree], params: PyTree
) -> PyTree:
    x, past = states
    return function(t, x, past, params)


def _call_with_several_delays(
    function: UserFunction, t: Array, states: tuple[PyTree, ...], params: PyTree
) -> PyTree:
    x, *delayed_states = states
    past = jax.tree.map(lambda *leaves: jnp.stack(leaves), *delayed_states)
    return function(t, x, past, params)


def _call_with_constant_history(
    function: UserFunction, t: Array, x: PyTree, params: PyTree, delays: Array
) -> PyTree:
    """Call `function` with every delayed state equal to `x`. Only the shape of `delays` is used."""
    past = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, delays.shape + leaf.shape), x)
    return function(t, x, past, params)


def _call_history(history: UserFunction, t: Array, x: PyTree, params: PyTree) -> PyTree:
    return history(t, params)
