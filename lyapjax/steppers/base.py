"""The interface through which the engine advances a state together with its tangent vectors."""

from __future__ import annotations

import abc
import dataclasses
import enum
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree, Real, UInt32

from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.interpreter import evaluate_jaxpr
from lyapjax.compiler.layout import AbstractLayout, ScalarLayout, choose_layout
from lyapjax.compiler.logistic import cap_logistic_exponents
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.core.pytree import pytree, static
from lyapjax.core.tracers import attach_derivative, get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar, IntScalar
from lyapjax.equations.traced import TracedEquations
from lyapjax.steppers.accuracy import AbstractAccuracyControl, FixedSettings
from lyapjax.steppers.tape import Tape, TapeEntry
from lyapjax.steppers.traits import SystemTraits, estimate_step_cost
from lyapjax.steppers.typing import StateAndTangents

_INITIAL_STEP_SIZE = 1e-4
"""In the system's time. Error control corrects any value within a few attempts."""
_TIME_ROUNDING_ULPS = 8
"""The rounding error of a time or a duration that the engine has computed."""
_MIN_INTEGER_RTOL = 1e-9
"""A number of fixed steps within this relative distance of an integer is that integer."""


class Accuracy(NamedTuple):
    """The relative error per step that an analysis requests if the system has no `rtol`."""

    short_run: float
    long_run: float


class InputSamples(NamedTuple):
    """The sample times of an input signal: 0, `spacing`, 2 * `spacing`, ..., `end`."""

    spacing: float
    end: float


class Forcing(NamedTuple):
    """The input signal or the noise that drives a system. The default is neither."""

    samples: InputSamples | None = None
    is_random: bool = False


class StepFault(enum.IntEnum):
    """The reason why an orbit cannot continue. Each but `NONE` has a `Status` of the same name."""

    NONE = 0
    NO_CROSSING = 1
    CHATTERING = 2
    CLOCK_TOO_COARSE = 3
    STEP_TOO_COARSE = 4
    DISCONTINUOUS = 5


class PhasePoint(NamedTuple):
    """All that a stepper keeps between two calls of `advance`.

    The vectors are arrays after `init`, and are in the stepper's layout inside a compiled loop.
    """

    state: PyTree[AnyArray]
    tangents: PyTree[AnyArray]
    step_size: FloatScalar
    """The size proposed for the next adaptive step."""
    stepper_state: PyTree = None
    """Any further state, whose structure only the stepper knows."""

    @property
    def y(self) -> StateAndTangents:
        return self.state, self.tangents


class AdvanceRequest(NamedTuple):
    """A request to advance by `max_time`, or by `max_steps` steps if those end sooner.

    The lanes of a batch share `max_steps` and `is_half_step`. An idle lane has `max_time` = 0.
    """

    time: Real[Array, ""]
    """The system's time at the start, which is an integer for a map."""
    max_time: Float[Array, ""]
    """In the stepper's time units."""
    max_steps: Int[Array, ""]
    total_step_count: Real[Array, ""]
    """The number of steps that the orbit has already taken."""
    is_half_step: BoolScalar
    """Whether a flow halves its step size, so that the engine can estimate the step error."""
    reference_state: PyTree[Array] | None = None
    """A state with which a map compares each iterate, to detect a cycle."""
    tape: Tape | None = None
    """If given, each step is appended to it."""
    total_time: Float[Array, ""] | None = None
    """The system's time since the start of the orbit. If None, the orbit started at time zero."""

    def get_step_index(self, attempt_count: Int[Array, ""]) -> UInt32[Array, ""]:
        """Return the index of a step in the orbit, after `attempt_count` steps of this request."""
        first_index = jnp.asarray(self.total_step_count).astype(np.uint32)
        return first_index + attempt_count.astype(np.uint32)

    def get_total_time(self) -> Float[Array, ""]:
        return jnp.abs(self.time) if self.total_time is None else self.total_time

    def estimate_mean_step_size(self) -> Float[Array, ""]:
        return self.get_total_time() / (self.total_step_count + 1)


class AdvanceResult(NamedTuple):
    """The outcome of `AbstractStepper.advance`."""

    point: PhasePoint
    elapsed: Float[Array, ""]
    """In the stepper's time units."""
    step_count: Int[Array, ""]
    """It includes rejected attempts, but not the steps for which the lane was idle."""
    has_solver_failed: BoolScalar = np.False_
    has_met_reference: BoolScalar = np.False_
    """Whether an iterate was equal to the request's `reference_state`."""
    tape: Tape | None = None
    fault: Int[Array, ""] | None = None
    """A `StepFault`, or None if the stepper cannot report one."""
    growth: Float[Array, " k"] | None = None
    """The logarithmic growth of each tangent, if the stepper keeps the tangents normalized."""


@pytree
class AbstractStepper(abc.ABC):
    """The equations of a system together with the method that advances them.

    A subclass implements `advance` and `step`, and describes itself to the engine by overriding
    `_compute_traits`, `_compute_hints` and `accuracy`. Every other method has a default.

    Durations are counted in time units. With a fixed step size the unit is one step, so that no
    rounding error accumulates. Otherwise it is the unit of the system's own time.
    """

    equations: TracedEquations
    layout: AbstractLayout = static()
    time_unit: Float[AnyArray, ""]
    """The length of one time unit in the system's time."""
    weights: Float[AnyArray, " n"]
    """A power of two for each variable, which gives all variables a similar magnitude in norms."""
    solver_settings: Float[AnyArray, "*settings"]
    """Tolerances or a dither amplitude. The engine replaces them with values from `accuracy`."""
    forcing: Forcing = static(default=Forcing(), kw_only=True)
    periods: Float[AnyArray, " n"] | None = dataclasses.field(default=None, kw_only=True)
    """If given, each variable with a nonzero entry is wrapped to it after every factorization."""

    # Stepping

    def init(
        self, start: Float[AnyArray, " n"], t0: ArrayLike, tangents: Float[AnyArray, "k n"]
    ) -> PhasePoint:
        """Return the point at time `t0`, with its vectors as arrays."""
        return PhasePoint(start, tangents, start.dtype.type(_INITIAL_STEP_SIZE))

    @abc.abstractmethod
    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        """Advance the state and the tangents by several steps, without a QR factorization."""

    @abc.abstractmethod
    def step(
        self, time: Real[Array, ""], size: Real[Array, ""], y: StateAndTangents, loops: LoopContext
    ) -> StateAndTangents:
        """Take one differentiable step of the given `size`, in the system's time."""

    def replay_step(self, entry: TapeEntry, loops: LoopContext) -> StateAndTangents:
        """Repeat a step that `advance` has written to a tape, so that it can be differentiated."""
        return self.step(entry.time, entry.step_size, entry.y, loops)  # type: ignore[arg-type]

    def get_tape_extras(self, point: PhasePoint) -> PyTree[Array]:
        """Return the leading `extras` of a tape entry for a step from `point`."""
        return None

    def evaluate(self, t: ArrayLike, x: Float[Array, " n"], part: str | None = None) -> Array:
        """Evaluate the equations, or the named `part` of them, in the form that suits `layout`."""
        equations = self.equations.parts[part] if part else self.equations
        scalarize = isinstance(self.layout, ScalarLayout)
        # A map is never rewritten, so that its orbit has the same bits as the user's own loop.
        jaxpr = None if self.traits.is_discrete else cap_logistic_exponents(equations.program)
        if not jaxpr:
            return equations(t, x, scalarize=scalarize)
        t = jnp.asarray(t, equations.program.jaxpr.in_avals[0].dtype)
        arguments = *equations.constants, t, x, *equations.parameters
        replacements = get_backend().flow_replacements
        return evaluate_jaxpr(jaxpr, jaxpr.consts, arguments, replacements, scalarize=scalarize)

    # Description

    @functools.cached_property
    def traits(self) -> SystemTraits:
        return self._compute_traits()

    @functools.cached_property
    def hints(self) -> CompilationHints:
        return self._compute_hints()

    @property
    def accuracy(self) -> AbstractAccuracyControl:
        return FixedSettings(self.solver_settings)

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self.weights)[0].dtype

    @property
    def is_linear(self) -> bool:
        """Whether the evolution of the tangents is independent of the state.

        It is not in `traits` because it traces a JVP, which most runs do not need.
        """
        return all(part.is_linear for part in self.equations.iterate_parts())

    def _compute_traits(self) -> SystemTraits:
        """Return the traits of a flow with a fixed step size.

        The engine often copies a stepper, so an override must be cheap and must not read the
        values of array fields.
        """
        return SystemTraits(
            variable_count=self.layout.state_size,
            dimension=self.layout.state_size,
            is_driven=self.forcing != Forcing(),
            has_neutral_direction=self.equations.is_autonomous,
            follows_divergence=not self.forcing.is_random,
            is_monitored=self.layout.tangent_count > 0,
        )

    def _compute_hints(self, evaluation_count: int = 1) -> CompilationHints:
        """Return the hints for a step that evaluates the equations `evaluation_count` times."""
        programs = [part.program for part in self.equations.iterate_parts()]
        evaluation_cost = self.equations.cost
        return CompilationHints(
            is_scalarizable=all(program.is_scalarizable for program in programs),
            primitives=frozenset().union(*(program.primitives for program in programs)),
            cost=estimate_step_cost(self.layout, self.traits, evaluation_cost, evaluation_count),
            equation_cost=evaluation_cost,
        )

    # Time

    def to_time_units(self, length: ArrayLike) -> Float[AnyArray, "*shape"]:
        """Convert `length` from the system's time, rounding to a nearby integer number of steps."""
        units = length / self.time_unit
        if self.traits.is_adaptive:
            return units
        xp = get_namespace(units)
        rtol = max(_TIME_ROUNDING_ULPS * np.finfo(self.dtype).eps, _MIN_INTEGER_RTOL)
        nearest = xp.round(units)
        is_integer = xp.abs(units - nearest) <= rtol * nearest
        return attach_derivative(units, xp.where(is_integer, nearest, units))

    def compute_time_unit(self) -> Float[AnyArray, ""]:
        """Return the value that `time_unit` must have for the current parameters."""
        return self.time_unit

    def is_past_input(self, time: FloatScalar | IntScalar) -> BoolScalar:
        """Return whether `time` is later than the last sample of the input signal."""
        samples = self.forcing.samples
        if samples is None:
            return False
        return time > samples.end * (1 + _TIME_ROUNDING_ULPS * np.finfo(self.dtype).eps)

    # Variants

    def with_tangent_count(self, count: int) -> Self:
        return dataclasses.replace(self, layout=choose_layout(self.layout.state_size, count))

    def with_start(self, start: Float[AnyArray, " n"]) -> Self:
        """Return the stepper for an orbit whose initial state is `start`."""
        return self

    def make_fixed_stepper(self, size: FloatScalar) -> AbstractStepper | None:
        """Return the same method with a fixed step `size`, or None if it may not be substituted."""
        return None
