"""The Ninomiya-Ninomiya method for dx = f dt + g dW, of weak order 2 for any noise.

A step of size h has two halves. Each solves the ordinary equation x' = f + g w with a constant
force w, which is (a + √2 b) / √h in the first half and (a − √2 b) / √h in the second. Here a and b
are independent standard normal vectors.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.compiler.scalarizer import ELEMENTWISE_PRIMITIVES
from lyapjax.core.hash_random import derive_key
from lyapjax.core.pytree import pytree, static
from lyapjax.steppers.base import AdvanceRequest, AdvanceResult, PhasePoint, StepFault
from lyapjax.steppers.fixed_loop import run_fixed_steps
from lyapjax.steppers.flow import AbstractFlowStepper
from lyapjax.steppers.skip_check import SkipCheck
from lyapjax.steppers.tape import TapeEntry, TapeEvent
from lyapjax.steppers.traits import SystemTraits
from lyapjax.steppers.typing import StateAndTangents

type _SubstepCarry = tuple[StateAndTangents, Bool[Array, ""]]
"""`y`, and whether any substep has failed."""

_DIAGONAL_PRIMITIVES = ELEMENTWISE_PRIMITIVES | {"broadcast_in_dim", "jit", "reshape"}
"""A function that uses only these has a diagonal Jacobian."""
_MAX_SUBSTEP_COUNT = 4
"""Two halves, each of which is halved again when the engine estimates the step error."""
_MAX_UNROLLED_NOISE_COUNT = 4
_MAX_TIME_ROUNDING = 0.2
"""In steps. With a larger rounding error, the time does not identify a step's noise."""
_INDEX_OFFSET = 0.37
"""Keeps time / size away from the integers and half-integers, where rounding would decide."""
_STREAMS_PER_E_FOLD = 1000
"""Step sizes that differ by more than the inverse of this, relatively, get independent noise."""
_STREAM_MULTIPLIER = np.uint32(0x9E3779B9)
"""2³² over the golden ratio, which separates a stream from those of nearby seeds."""


class _StochasticState(NamedTuple):
    y: StateAndTangents
    has_failed: Bool[Array, ""]
    fault: Int[Array, ""] | None


@pytree
class StochasticStepper(AbstractFlowStepper):
    """Steps of one time unit. The equations are the drift, with parts "diffusion" and "seed"."""

    is_ito: bool = static()

    def advance(
        self, point: PhasePoint, request: AdvanceRequest, loops: LoopContext
    ) -> AdvanceResult:
        dtype, join = request.max_time.dtype, self.layout.join
        elapsed = jnp.minimum(request.max_steps.astype(dtype), request.max_time)
        step_count = jnp.ceil(elapsed).astype(jnp.int32)
        max_step_count = loops.max(step_count)
        # Half steps keep the forces of the full ones, so that both follow the same noise path.
        substeps_per_half = jnp.where(request.is_half_step, 2, 1).astype(jnp.int32)
        check = SkipCheck.create_for_layers(self.equations, self.layout)

        def get_interval(index: Int[Array, ""]) -> tuple[Float[Array, ""], Float[Array, ""]]:
            offset = index.astype(dtype)
            t = request.time + self.time_unit * offset
            return t, cast(Array, self.time_unit * jnp.clip(elapsed - offset, 0, 1))

        def take_step(index: Int[Array, ""], current: _StochasticState) -> _StochasticState:
            t, h = get_interval(index)
            y, has_failed = self._solve_halves(
                t, h, current.y, loops, substeps_per_half, request.get_step_index(index)
            )
            (state, _), (end_state, _) = current.y, y
            fault = check.update_fault(current.fault, t, h, join(state), join(end_state))
            return _StochasticState(y, current.has_failed | has_failed, fault)

        def make_tape_entry(index: Int[Array, ""], current: _StochasticState) -> TapeEntry:
            t, h = get_interval(index)
            return TapeEntry(TapeEvent.STEP, t, h, current.y)

        start = _StochasticState(point.y, jnp.bool_(False), check.init_fault())
        end, tape = run_fixed_steps(take_step, make_tape_entry, start, max_step_count, request.tape)
        is_clock_coarse = jnp.abs(request.time) > self.traits.max_steps * self.time_unit
        fault = StepFault.NONE if end.fault is None else end.fault
        return AdvanceResult(
            PhasePoint(*end.y, point.step_size),
            elapsed,
            step_count,
            has_solver_failed=end.has_failed,
            tape=tape,
            fault=jnp.where(is_clock_coarse, StepFault.CLOCK_TOO_COARSE, fault),
        )

    def step(
        self,
        time: Float[Array, ""],
        size: Float[Array, ""],
        y: StateAndTangents,
        loops: LoopContext,
    ) -> StateAndTangents:
        y, _ = self._solve_halves(time, size, y, loops, substeps_per_half=1)
        return y

    def sample_forces(
        self, time: Float[Array, ""], size: Float[Array, ""], x: Float[Array, " n"]
    ) -> tuple[Float[Array, " noises"], Float[Array, " noises"]]:
        """Return the force w in each half of a step.

        The noise is a function of the seed, `time` and `size`, because a tape stores nothing else.
        """
        size = jnp.where(size > 0, size, self.time_unit)
        time, fraction, fixed_size = jax.lax.stop_gradient((time, size / self.time_unit, size))
        step_index = jnp.mod(jnp.floor(time / fixed_size + _INDEX_OFFSET), 2.0**32)
        # A step that the end of a window has shortened takes its noise from another stream.
        stream = jnp.round(-_STREAMS_PER_E_FOLD * jnp.log(fraction)).astype(np.uint32)
        seed_offset = stream * _STREAM_MULTIPLIER
        key = derive_key(self.evaluate(time, x, "seed") + seed_offset, step_index)
        noise_count = self.equations.parts["diffusion"].program.jaxpr.out_avals[0].shape[0]
        a, b = jax.random.normal(key, (2, noise_count), size.dtype) * jax.lax.rsqrt(size)
        return a + 2**0.5 * b, a - 2**0.5 * b

    def evaluate_forced(
        self, t: Float[Array, ""], x: Float[Array, " n"], force: Float[Array, " noises"]
    ) -> Float[Array, " n"]:
        """Return f + g `force`, minus Σ (∂g[j] / ∂x) g[j] / 2 if f is an Itô drift.

        The diffusion g has one row per noise, or is a vector if the noise is diagonal.
        """

        def compute_diffusion(x: Float[Array, " n"]) -> Float[Array, "*noises n"]:
            return self.evaluate(t, x, "diffusion")

        def differentiate(direction: Float[Array, " n"]) -> Float[Array, "*noises n"]:
            return jax.jvp(compute_diffusion, (x,), (direction,))[1]

        g = compute_diffusion(x)
        is_diagonal = g.ndim == 1
        drift = self.evaluate(t, x)
        field = drift + (g * force if is_diagonal else jnp.sum(g.T * force, axis=1))
        program = self.equations.parts["diffusion"].program
        _, reads_state, *_ = program.reads
        if not (self.is_ito and reads_state):
            return field
        if is_diagonal and (len(g) == 1 or program.primitives <= _DIAGONAL_PRIMITIVES):
            return field - differentiate(g) / 2
        if is_diagonal:
            return field - jnp.diagonal(jax.vmap(differentiate)(jnp.diag(g))) / 2
        if len(g) <= _MAX_UNROLLED_NOISE_COUNT:
            return field - sum(differentiate(row)[j] for j, row in enumerate(g)) / 2
        return field - jnp.trace(jax.vmap(differentiate)(g)) / 2

    def _solve_halves(
        self,
        time: Float[Array, ""],
        size: Float[Array, ""],
        y: StateAndTangents,
        loops: LoopContext,
        substeps_per_half: Int[Array, ""] | int,
        step_index: UInt32[Array, ""] | None = None,
    ) -> _SubstepCarry:
        state, _ = y
        first_force, second_force = self.sample_forces(time, size, self.layout.join(state))
        h = size / jnp.asarray(2 * substeps_per_half, size.dtype)

        def take_substep(index: Int[Array, ""], carry: _SubstepCarry) -> _SubstepCarry:
            y, has_failed = carry
            force = jnp.where(index < substeps_per_half, first_force, second_force)
            field = functools.partial(self.evaluate_forced, force=force)
            method = self.make_diffrax_method(field, loops, is_adaptive=False)
            t = time + h * jnp.asarray(index, h.dtype)
            substep_index = None
            if step_index is not None:
                substep_index = _MAX_SUBSTEP_COUNT * step_index + jnp.uint32(index)
            result = method.step(t, h, y, method.init(t, y), substep_index)
            return result.y, has_failed | result.has_failed

        return jax.lax.fori_loop(0, 2 * substeps_per_half, take_substep, (y, jnp.bool_(False)))

    def _compute_traits(self) -> SystemTraits:
        max_steps = _MAX_TIME_ROUNDING / float(np.finfo(self.dtype).eps)
        return super()._compute_traits()._replace(has_neutral_direction=False, max_steps=max_steps)

    def _compute_hints(self, evaluation_count: int = 1) -> CompilationHints:
        # Each stage of both halves evaluates the drift and the diffusion.
        hints = super()._compute_hints(4 * evaluation_count)
        # The further terms are for the key and the random numbers.
        cost = hints.cost + 150 + 20 * self.layout.state_size
        return hints._replace(is_scalarizable=False, cost=cost)
