"""The runner under `jit`, `vmap` or `grad`, where a whole run becomes part of the caller's program.

Each call of `advance` is one `jax.custom_jvp` function. Its value comes from the QR loop, with the
batching rule of `vmap_rule`, and its derivative from `autodiff.linearization`.
"""

from __future__ import annotations

import dataclasses
import functools
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from lyapjax.compiler.backend import run_traced_loop
from lyapjax.compiler.layout import select_tree
from lyapjax.compiler.loop_context import ENCLOSING_VMAP_AXES, LoopContext
from lyapjax.core.tracers import attach_derivative
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.engine.autodiff.linearization import RunInputs, RunOutputs, compute_run_jvp
from lyapjax.engine.autodiff.replay import RecordedRun, divide_rounding_up
from lyapjax.engine.diagnostics.failures import mark_failed
from lyapjax.engine.execution.runner import AbstractRunner, LoopBody
from lyapjax.engine.execution.vmap_rule import (
    AdvanceArguments,
    broadcast_over_vmap,
    compute_step_budget,
    limit_steps,
    run_with_vmap_rule,
)
from lyapjax.engine.qr.cycle import QRLoop
from lyapjax.engine.qr.state import UNLIMITED_STEPS, OrbitState, WindowResults, run_in_layout
from lyapjax.engine.qr.window_loop import finish_window, read_row
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

_RESIDUAL_NAME = "lyapjax run"
"""The `checkpoint_name` of the results of a run, which reverse mode stores and never recomputes."""
_PART_STARTS_ELEMENT_COUNT = 2**20
"""The target size of the orbits that a differentiated run stores for its replay."""
_PART_COUNT_RANGE = 8, 64
"""The bounds on the number of those orbits."""


class _RepeatState[Carry, Output](NamedTuple):
    carry: Carry
    output: Output
    should_repeat: Bool[Array, ""]


class _PartOutput(NamedTuple):
    rows: Float[Array, "windows_per_part width"]
    start: OrbitState | None


class _PartitionedRun(NamedTuple):
    orbit: OrbitState
    rows: Float[Array, "windows width"]
    part_starts: OrbitState | None
    """The orbit at the start of each part, along a leading axis, if parts were requested."""


class _DifferentiableRun(NamedTuple):
    orbit: OrbitState
    rows: Float[Array, "windows width"]
    outputs: RunOutputs
    """Copies of the differentiable values in the other two fields, whose derivatives are zero."""


@dataclasses.dataclass
class TracedRunner(AbstractRunner):
    """The `AbstractRunner` for traced calls. A failure stops its orbit and sets a status code."""

    loop: QRLoop
    start: Float[AnyArray, " n"]
    max_steps: float | None = None

    is_traced = True

    @property
    def xp(self) -> ModuleType:
        return jnp

    def advance(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        window_lengths: Float[AnyArray, " windows"],
        max_steps: IntScalar = UNLIMITED_STEPS,
        *,
        label: str,
        override_states: Float[AnyArray, "windows n"] | None = None,
    ) -> tuple[OrbitState, WindowResults]:
        dtype, step_limit = orbit.clock.dtype, None
        if self.max_steps is not None and max_steps is UNLIMITED_STEPS:
            step_limit = jnp.asarray(self.max_steps, dtype)
        arguments = AdvanceArguments(
            stepper=stepper,
            orbit=orbit,
            window_lengths=jnp.asarray(window_lengths, dtype),
            max_steps=jnp.int32(max_steps),
            override_states=override_states,
            step_limit=step_limit,
        )
        return _advance(self.loop, arguments)

    def repeat[Carry, Output](
        self,
        body: LoopBody[Carry, Output],
        carry: Carry,
        max_count: int,
    ) -> Output:
        carry = jax.tree.map(jnp.asarray, carry)
        # One trace of `body` gives both the program and the shapes of its output.
        jaxpr, shapes = jax.make_jaxpr(body, return_shape=True)(carry)

        def run_body(state: _RepeatState[Carry, Output]) -> _RepeatState[Carry, Output]:
            leaves = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *jax.tree.leaves(state.carry))
            result = _RepeatState(*jax.tree.unflatten(jax.tree.structure(shapes), leaves))
            new_carry = jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), result.carry, carry)
            return select_tree(state.should_repeat, result._replace(carry=new_carry), state)

        # Reverse mode needs a loop of static length. Without this policy, it would store a copy
        # of the parameters for every round.
        @functools.partial(
            jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(_RESIDUAL_NAME)
        )
        def run_round(
            state: _RepeatState[Carry, Output], _: None
        ) -> tuple[_RepeatState[Carry, Output], None]:
            # Under `vmap`, a condition for each member would make both branches run.
            is_needed = LoopContext(ENCLOSING_VMAP_AXES).any(state.should_repeat)
            return jax.lax.cond(is_needed, run_body, lambda state: state, state), None

        _, output_shapes, _ = shapes
        placeholder = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), output_shapes)
        initial = _RepeatState(carry, placeholder, jnp.bool_(True))
        final, _ = jax.lax.scan(run_round, initial, length=max_count)
        return final.output

    def check_failure(
        self, stepper: AbstractStepper, orbit: OrbitState, code: IntScalar
    ) -> OrbitState:
        return mark_failed(orbit, self.start, code)


@functools.partial(jax.jit, static_argnums=0)
def _advance(loop: QRLoop, arguments: AdvanceArguments) -> tuple[OrbitState, WindowResults]:
    """Run the windows, and replace each differentiable result by its copy with a derivative."""
    stepper, initial_orbit = arguments.stepper, arguments.orbit
    run = _run_differentiably(loop, arguments)
    states, growth = jnp.split(run.outputs.table, [stepper.traits.variable_count], axis=1)
    windows = WindowResults.from_rows(stepper, run.rows)._replace(states=states, growth=growth)
    state, tangents = run.outputs.y
    orbit = run.orbit._replace(point=run.orbit.point._replace(state=state, tangents=tangents))
    if stepper.traits.is_discrete:
        return orbit, windows

    # The times of a flow depend on the start time and on the window lengths alone.
    durations = _compute_durations(arguments.window_lengths, stepper.time_unit, windows.elapsed)
    clock = attach_derivative(initial_orbit.clock + jnp.sum(durations), orbit.clock)
    elapsed = attach_derivative(durations / stepper.time_unit, windows.elapsed)
    return orbit._replace(t0=initial_orbit.t0, clock=clock), windows._replace(elapsed=elapsed)


def _compute_durations(
    window_lengths: Float[AnyArray, " windows"],
    time_unit: FloatScalar,
    elapsed: Float[AnyArray, " windows"],
) -> Float[Array, " windows"]:
    """Return `elapsed` in system time, as a function of `window_lengths` where those were reached.

    A window that ended at its step limit does not depend on its requested length.
    """
    return jnp.where(elapsed == window_lengths, window_lengths, elapsed) * time_unit


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_differentiably(loop: QRLoop, arguments: AdvanceArguments) -> _DifferentiableRun:
    def run_single_orbit(arguments: AdvanceArguments) -> tuple[OrbitState, Array]:
        run = _run_in_parts(loop, arguments, max_part_count=1)
        return run.orbit, run.rows

    orbit, rows = run_with_vmap_rule(loop, run_single_orbit, arguments)
    return _DifferentiableRun(orbit, rows, _extract_outputs(arguments.stepper, orbit, rows))


@functools.partial(_run_differentiably.defjvp, symbolic_zeros=True)
def _compute_jvp(
    loop: QRLoop, primals: tuple[AdvanceArguments], tangents: tuple[AdvanceArguments]
) -> tuple[_DifferentiableRun, _DifferentiableRun]:
    (arguments,), (d_arguments,) = primals, tangents
    stepper = arguments.stepper
    orbit_size = sum(map(np.size, jax.tree.leaves(arguments.orbit)))
    part_count = int(np.clip(_PART_STARTS_ELEMENT_COUNT // orbit_size, *_PART_COUNT_RANGE))
    run = _run_in_parts(loop, arguments, part_count)
    run = jax.tree.map(lambda x: checkpoint_name(x, _RESIDUAL_NAME), run)

    elapsed = WindowResults.from_rows(stepper, run.rows).elapsed
    replayed_lengths = jnp.where(run.orbit.failure == 0, elapsed, 0)
    recorded = RecordedRun(stepper, run.part_starts, replayed_lengths, arguments.override_states)

    orbit, rows = broadcast_over_vmap(arguments, (run.orbit, run.rows))
    outputs = _extract_outputs(stepper, orbit, rows)
    d_inputs = _extract_input_perturbations(arguments, d_arguments, elapsed)
    d_outputs = compute_run_jvp(loop, recorded, d_inputs, outputs)
    d_orbit, d_rows = zero_from_primal((orbit, rows), symbolic_zeros=True)
    return _DifferentiableRun(orbit, rows, outputs), _DifferentiableRun(d_orbit, d_rows, d_outputs)


def _extract_outputs(
    stepper: AbstractStepper, orbit: OrbitState, rows: Float[Array, "windows width"]
) -> RunOutputs:
    windows = WindowResults.from_rows(stepper, rows)
    table = jnp.concatenate([windows.states, windows.growth], axis=1)
    return RunOutputs((orbit.point.state, orbit.point.tangents), table)


def _extract_input_perturbations(
    arguments: AdvanceArguments, d_arguments: AdvanceArguments, elapsed: Float[AnyArray, " windows"]
) -> RunInputs:
    """Convert `d_arguments`, in which each constant leaf is a symbolic zero, to `RunInputs`."""
    stepper, d_orbit = arguments.stepper, d_arguments.orbit
    d_start_time = d_durations = None
    if not stepper.traits.is_discrete:
        d_clock_terms = d_orbit.t0, d_orbit.clock
        if not _is_symbolic_zero(d_clock_terms):
            d_t0, d_clock = _instantiate_zeros(d_clock_terms)
            d_start_time = jnp.add(d_t0, d_clock)
        d_length_factors = d_arguments.window_lengths, d_arguments.stepper.time_unit
        if not _is_symbolic_zero(d_length_factors):
            _, d_durations = jax.jvp(
                functools.partial(_compute_durations, elapsed=elapsed),
                (arguments.window_lengths, stepper.time_unit),
                _instantiate_zeros(d_length_factors),
            )
    d_equations, d_override_states = jax.tree.map(
        lambda x: None if _is_symbolic_zero(x) else x,
        (d_arguments.stepper.equations, d_arguments.override_states),
    )
    d_y = _instantiate_zeros((d_orbit.point.state, d_orbit.point.tangents))
    return RunInputs(d_equations, d_y, d_start_time, d_durations, d_override_states)


def _is_symbolic_zero(tree: object) -> bool:
    return all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tree))


def _instantiate_zeros[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if _is_symbolic_zero(x) else x, tree)


def _run_in_parts(
    loop: QRLoop, arguments: AdvanceArguments, max_part_count: int
) -> _PartitionedRun:
    """Run the windows in up to `max_part_count` parts, padded with empty windows to equal size."""
    stepper, window_count = arguments.stepper, len(arguments.window_lengths)
    part_count = divide_rounding_up(window_count, divide_rounding_up(window_count, max_part_count))
    windows_per_part = divide_rounding_up(window_count, part_count)

    def run_window(orbit: OrbitState, index: Int[Array, ""]) -> tuple[OrbitState, Array]:
        length = jnp.where(index < window_count, read_row(arguments.window_lengths, index), 0)
        progress = loop.advance_window(
            stepper, orbit, length, arguments.max_steps, compute_step_budget(arguments)
        )
        orbit = limit_steps(progress.orbit, arguments, progress.is_complete)
        return finish_window(stepper, orbit, arguments.override_states, index)

    def run_part(
        start: OrbitState, indices: Int[Array, " windows_per_part"]
    ) -> tuple[OrbitState, _PartOutput]:
        def run_windows(orbit: OrbitState) -> tuple[OrbitState, Array]:
            return jax.lax.scan(run_window, orbit, indices)

        orbit, rows = run_traced_loop(
            lambda: run_in_layout(stepper, run_windows, start), stepper.hints, stepper.layout
        )
        return orbit, _PartOutput(rows, start if max_part_count > 1 else None)

    padded_count = part_count * windows_per_part
    indices = jnp.arange(padded_count, dtype=jnp.int32).reshape(part_count, windows_per_part)
    orbit, parts = jax.lax.scan(run_part, arguments.orbit, indices)
    return _PartitionedRun(orbit, parts.rows.reshape(padded_count, -1)[:window_count], parts.start)
