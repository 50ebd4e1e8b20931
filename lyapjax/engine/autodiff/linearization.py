"""The derivative of a run, in forward and reverse mode, from a replay of its events.

A run is a composition of steps and QR factorizations. Its JVP applies the JVP of each event in
order, and its VJP applies their VJPs in reverse order. Step sizes and QR intervals are treated as
constants, so the controllers that chose them are not differentiated.

In this module "tangents" are the k vectors of the orbit, which are primal values. Perturbations of
primal values have the prefix `d_`, and cotangents have the prefix `ct_`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from lyapjax.compiler.layout import Vector, select_tree
from lyapjax.compiler.linear_map import apply_linear_map
from lyapjax.engine.autodiff.replay import RecordedRun, Replay, Visitor
from lyapjax.engine.qr.cycle import QRLoop
from lyapjax.engine.qr.factorization import Tangents
from lyapjax.engine.qr.window_loop import read_row, write_row
from lyapjax.equations.traced import TracedEquations
from lyapjax.steppers.base import AbstractStepper
from lyapjax.steppers.tape import TapeEntry, TapeEvent

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

type _StateAndTangents = tuple[Vector, Tangents]


class RunInputs(NamedTuple):
    """The differentiable inputs of a run. In a derivative, each constant leaf is None."""

    equations: TracedEquations
    y: tuple[Float[Array, " n"], Float[Array, "k n"]]
    """The initial state and tangents."""
    start_time: Float[Array, ""] | None
    window_lengths: Float[Array, " windows"] | None
    """In system time."""
    override_states: Float[Array, "windows n"] | None


class RunOutputs(NamedTuple):
    """The differentiable outputs of a run."""

    y: tuple[Float[Array, " n"], Float[Array, "k n"]]
    """The final state and tangents."""
    table: Float[Array, "windows variables+k"]
    """The final state of each window, followed by its growth."""


class _Point(NamedTuple):
    """The variables that one event passes to the next."""

    y: _StateAndTangents
    time_shift: Float[Array, ""] | None
    """The offset from the recorded time. None if the start time and window lengths are constant."""


class _WindowInputs(NamedTuple):
    """The inputs that enter at the end of a window, for one window or along a leading axis."""

    extra_length: Float[Array, "*windows"] | None
    override_state: Float[Array, "*windows n"] | None


class _JVPCarry(NamedTuple):
    d_point: _Point
    d_table: Float[Array, "windows variables+k"]


class _VJPCarry(NamedTuple):
    ct_equations: TracedEquations
    ct_point: _Point
    ct_window_inputs: _WindowInputs


def compute_run_jvp(
    loop: QRLoop, run: RecordedRun, d_inputs: RunInputs, outputs: RunOutputs
) -> RunOutputs:
    """Return the perturbation of `outputs`, as a function of `d_inputs` that JAX can transpose."""
    input_shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), d_inputs)

    def apply_jvp(member_count: int, run: RecordedRun, d_inputs: RunInputs) -> RunOutputs:
        return _LinearizedRun(Replay(loop, run, member_count), input_shapes).apply_jvp(d_inputs)

    def apply_vjp(member_count: int, run: RecordedRun, ct_outputs: RunOutputs) -> RunInputs:
        return _LinearizedRun(Replay(loop, run, member_count), input_shapes).apply_vjp(ct_outputs)

    return apply_linear_map(apply_jvp, apply_vjp, run, d_inputs, outputs)


@dataclasses.dataclass(frozen=True)
class _LinearizedRun:
    replay: Replay
    input_shapes: RunInputs
    """A `jax.ShapeDtypeStruct` for each differentiated input, and None for the others."""

    def apply_jvp(self, d_inputs: RunInputs) -> RunOutputs:
        d_window_inputs = _WindowInputs(d_inputs.window_lengths, d_inputs.override_states)

        def visit_step(carry: _JVPCarry, entry: TapeEntry) -> _JVPCarry:
            _, d_point = jax.jvp(
                functools.partial(self._apply_step, entry),
                (self._differentiated_equations, self._get_point(entry)),
                (d_inputs.equations, carry.d_point),
            )
            return carry._replace(d_point=d_point)

        def visit_qr(carry: _JVPCarry, entry: TapeEntry, window_index: Array) -> _JVPCarry:
            apply_qr = self._bind_qr(entry, window_index)
            window_inputs = self._get_window_inputs(window_index)
            primals = self._differentiated_equations, self._get_point(entry), window_inputs
            d_window = jax.tree.map(lambda x: read_row(x, window_index), d_window_inputs)
            _, (d_point, d_row) = jax.jvp(
                apply_qr, primals, (d_inputs.equations, carry.d_point, d_window)
            )
            return _JVPCarry(d_point, _add_to_row(carry.d_table, d_row, window_index))

        stepper = self._stepper
        width = stepper.traits.variable_count + stepper.layout.tangent_count
        d_table = jnp.zeros((len(self.replay.run.window_lengths), width), stepper.dtype)
        initial = _JVPCarry(self._split_point(d_inputs.y, d_inputs.start_time), d_table)
        final = self.replay.visit_forward(Visitor(visit_step, visit_qr), initial)
        return RunOutputs(self._join_point(final.d_point), final.d_table)

    def apply_vjp(self, ct_outputs: RunOutputs) -> RunInputs:
        def visit_step(carry: _VJPCarry, entry: TapeEntry) -> _VJPCarry:
            apply_step = functools.partial(self._apply_step, entry)
            _, vjp = jax.vjp(apply_step, self._differentiated_equations, self._get_point(entry))
            ct_equations, ct_point = vjp(carry.ct_point)
            ct_equations = jax.tree.map(jnp.add, carry.ct_equations, ct_equations)
            return carry._replace(ct_equations=ct_equations, ct_point=ct_point)

        def visit_qr(carry: _VJPCarry, entry: TapeEntry, window_index: Array) -> _VJPCarry:
            apply_qr = self._bind_qr(entry, window_index)
            window_inputs = self._get_window_inputs(window_index)
            _, vjp = jax.vjp(
                apply_qr, self._differentiated_equations, self._get_point(entry), window_inputs
            )
            ct_row = read_row(ct_outputs.table, window_index)
            ct_equations, ct_point, ct_window = vjp((carry.ct_point, ct_row))
            ct_window_inputs = jax.tree.map(
                functools.partial(_add_to_row, index=window_index),
                carry.ct_window_inputs,
                ct_window,
            )
            ct_equations = jax.tree.map(jnp.add, carry.ct_equations, ct_equations)
            return _VJPCarry(ct_equations, ct_point, ct_window_inputs)

        zeros = jax.tree.map(jnp.zeros_like, self.input_shapes)
        initial = _VJPCarry(
            zeros.equations,
            self._split_point(ct_outputs.y),
            _WindowInputs(zeros.window_lengths, zeros.override_states),
        )
        final = self.replay.visit_backward(Visitor(visit_step, visit_qr), initial)
        ct_inputs = RunInputs(
            equations=final.ct_equations,
            y=self._join_point(final.ct_point),
            start_time=None if zeros.start_time is None else final.ct_point.time_shift,
            window_lengths=final.ct_window_inputs.extra_length,
            override_states=final.ct_window_inputs.override_state,
        )
        return _propagate_nan(ct_outputs, ct_inputs)

    def _apply_step(self, entry: TapeEntry, equations: TracedEquations, point: _Point) -> _Point:
        y = self._replay_step(entry, equations, point)
        if self.replay.loops.axis_name:  # A waiting lane has recorded a step of size zero.
            y = select_tree(entry.step_size != 0, y, point.y)
        return point._replace(y=y)

    def _bind_qr(
        self, entry: TapeEntry, window_index: Int[Array, ""]
    ) -> Callable[[TracedEquations, _Point, _WindowInputs], tuple[_Point, Array]]:
        """Return the factorization at `entry`, as a function that also gives its table row."""
        stepper, layout = self._stepper, self._stepper.layout
        override_states = self.replay.run.override_states
        is_last = entry.event == TapeEvent.LAST_QR

        def apply_qr(
            equations: TracedEquations, point: _Point, inputs: _WindowInputs
        ) -> tuple[_Point, Float[Array, " variables+k"]]:
            (state, tangents), time_shift = point.y, point.time_shift
            if inputs.extra_length is not None:
                assert time_shift is not None
                # Lengthening a window appends a step, which is linearized at size zero.
                size = jnp.where(is_last, inputs.extra_length, 0)
                state, tangents = self._replay_step(
                    entry._replace(step_size=size), equations, point
                )
                time_shift = time_shift + size
            if override_states is not None:
                override = inputs.override_state
                if override is None:
                    override = read_row(override_states, window_index)
                state = select_tree(is_last, layout.split(override), state)
            growth = jnp.zeros(0, stepper.dtype)
            if layout.tangent_count:
                factors = self.replay.loop.factorize(layout, tangents, stepper.weights)
                tangents, growth = factors.tangents, layout.join(factors.growth)
            variables = layout.join(state)[: stepper.traits.variable_count]
            row = jnp.concatenate([jnp.where(is_last, variables, 0), growth])
            return _Point((state, tangents), time_shift), row

        return apply_qr

    def _replay_step(
        self, entry: TapeEntry, equations: TracedEquations, point: _Point
    ) -> _StateAndTangents:
        """Take the step of `entry` from `point`, with the non-None leaves of `equations`."""
        equations = jax.tree.map(
            lambda old, new: old if new is None else new, self._stepper.equations, equations
        )
        stepper = dataclasses.replace(self._stepper, equations=equations)
        time = entry.time if point.time_shift is None else entry.time + point.time_shift
        return stepper.replay_step(entry._replace(time=time, y=point.y), self.replay.loops)

    @property
    def _stepper(self) -> AbstractStepper:
        return self.replay.run.stepper

    @property
    def _differentiated_equations(self) -> TracedEquations:
        """The equations, with None in place of each constant leaf."""
        return jax.tree.map(
            lambda value, shape: None if shape is None else value,
            self._stepper.equations,
            self.input_shapes.equations,
        )

    def _get_point(self, entry: TapeEntry) -> _Point:
        """Return the primal point before the event of `entry`."""
        return _Point(entry.y, self._make_zero_shift())

    def _get_window_inputs(self, window_index: Int[Array, ""]) -> _WindowInputs:
        """Return the primal values of the differentiated inputs of one window."""
        extra_length = override_state = None
        if self.input_shapes.window_lengths is not None:
            extra_length = jnp.zeros((), self._stepper.dtype)
        if self.input_shapes.override_states is not None:
            override_state = read_row(self.replay.run.override_states, window_index)
        return _WindowInputs(extra_length, override_state)

    def _make_zero_shift(self) -> Float[Array, ""] | None:
        if self.input_shapes.start_time is None and self.input_shapes.window_lengths is None:
            return None
        return jnp.zeros((), self._stepper.dtype)

    def _split_point(
        self, y: tuple[Array, Array], time_shift: Float[Array, ""] | None = None
    ) -> _Point:
        y_in_layout = jax.tree.map(self._stepper.layout.split, y)
        return _Point(y_in_layout, self._make_zero_shift() if time_shift is None else time_shift)

    def _join_point(self, point: _Point) -> tuple[Float[Array, " n"], Float[Array, "k n"]]:
        state, tangents = (
            jnp.asarray(value, like.dtype).reshape(like.shape)
            for value, like in zip(point.y, self.input_shapes.y, strict=True)
        )
        return state, tangents


def _propagate_nan(ct_outputs: RunOutputs, ct_inputs: RunInputs) -> RunInputs:
    """Return `ct_inputs`, but NaN if `ct_outputs` has a NaN and zero if `ct_outputs` is all zero.

    A failed run replays no step, yet its NaN must reach every input unless the caller masks it.
    """
    cotangents = jnp.concatenate([x.ravel() for x in jax.tree.leaves(ct_outputs)])
    zero_or_nan, is_used = jnp.sum(0 * cotangents), jnp.any(cotangents != 0)
    return jax.tree.map(lambda x: jnp.where(is_used, x + zero_or_nan.astype(x.dtype), 0), ct_inputs)


def _add_to_row(table: Array, row: Array, index: Int[Array, ""]) -> Array:
    return write_row(table, read_row(table, index) + row, index, 0)
