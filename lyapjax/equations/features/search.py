"""Finding the features of a traced vector field."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.control_flow import (
    LOOP_PRIMITIVES,
    collect_from_loop,
    get_called_jaxpr,
    get_loop_body,
    propagate_flags,
    split_loop_inputs,
)
from lyapjax.compiler.interpreter import apply_primitive, interpret_jaxpr
from lyapjax.compiler.jaxprs import (
    ClosedJaxpr,
    JaxprEqn,
    Var,
    get_constants,
    get_open_jaxpr,
    select_output,
)
from lyapjax.compiler.logistic import find_logistic_exponentials
from lyapjax.compiler.numpy_primitives import SHAPE_PRIMITIVES
from lyapjax.compiler.program import Program
from lyapjax.equations.features.dependence import (
    EXPONENTIALS,
    AnnotatedArray,
    annotate_linear,
    annotate_output,
)
from lyapjax.equations.features.groups import FeatureGroup, FeatureKind, Features

_MIN_SHARP_POWER = 8
"""The smallest exponent at which a power, as in a Hill function, is treated like `exp`."""
_POWER_BASE_OFFSET = 0.01
"""Keeps the logarithm of a power's base finite at zero, where the power is flat."""
_MAX_LOCATED_KINKS = 8
"""A larger array of state-dependent kinks, such as a ReLU layer, has several in every step."""

_SIGMOIDS = frozenset({"tanh", "logistic", "atan"})
_SHARP_AT_ZERO = frozenset({"asinh", "bessel_i0e", "bessel_i1e"})
_SINGULAR_AT_ZERO = frozenset({"sqrt", "cbrt", "log"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge"})
_MAXIMA = frozenset({"argmax", "reduce_max"})
_MINIMA = frozenset({"argmin", "reduce_min"})
_SMOOTH = frozenset(SHAPE_PRIMITIVES).union("add sub mul neg sin cos jit dot_general".split())
_OPAQUE = LOOP_PRIMITIVES | {"sort", "top_k", "atan2"}
"""A jump in the state that these make may not be located."""


@functools.lru_cache(maxsize=256)
def find_features(program: Program) -> Features:
    """Return the features of `program`, whose first two arguments are the time and the state."""
    if program.primitives <= _SMOOTH:
        return Features({}, has_unlocated_switch=False)
    jaxpr = get_open_jaxpr(program.jaxpr)
    finder = _FeatureFinder(frozenset(find_logistic_exponentials(jaxpr)))
    constant_count = len(program.jaxpr.consts)
    groups: list[FeatureGroup] = []

    def compute_features(*arguments: jax.Array) -> list[jax.Array]:
        values = list(map(AnnotatedArray, arguments))
        values[constant_count] = AnnotatedArray(arguments[constant_count], reads_time=True)
        values[constant_count + 1] = AnnotatedArray(arguments[constant_count + 1], reads_state=True)
        interpret_jaxpr(
            jaxpr, values[:constant_count], values[constant_count:], finder.apply_eqn, {}
        )
        groups.extend(finder.arrays)
        dtype = arguments[constant_count].dtype
        return [
            jnp.concatenate([jnp.ravel(array).astype(dtype) for array in arrays])
            for arrays in finder.arrays.values()
        ]

    types = [atom.aval for atom in [*jaxpr.constvars, *jaxpr.invars]]
    traced = jax.make_jaxpr(compute_features)(*types)
    jaxprs = {group: select_output(traced, index) for index, group in enumerate(groups)}
    return Features(jaxprs, finder.has_unlocated_switch)


class _FeatureFinder:
    """Evaluates a jaxpr on `AnnotatedArray`s, and collects the features of each operation."""

    def __init__(self, logistic_exponentials: frozenset[Var]) -> None:
        self._logistic_exponentials = logistic_exponentials
        self.arrays: dict[FeatureGroup, list[jax.Array]] = {}
        self.has_unlocated_switch = False
        self._recorded: set[tuple[FeatureKind, AnnotatedArray]] = set()

    def apply_eqn(
        self, eqn: JaxprEqn, operands: list[AnnotatedArray | jax.Array]
    ) -> list[AnnotatedArray]:
        inputs = list(map(_ensure_annotated, operands))
        name, arrays = eqn.primitive.name, [value.array for value in inputs]
        if not eqn.outvars:
            return []
        function_name = eqn.params["name"].lstrip("_") if name == "jit" else None
        if function_name == "remainder":  # Its sign tests would only duplicate the wrap.
            name = "rem"
        elif function_name in ("interp", "searchsorted"):
            name = function_name
        elif name != "custom_jvp_call" and (called := get_called_jaxpr(eqn)):
            return self._visit_jaxpr(called, inputs)
        reads_state = any(value.reads_state for value in inputs)
        self.has_unlocated_switch |= reads_state and (name in _OPAQUE or "callback" in name)
        if "callback" in name:  # It has no derivative with respect to the time.
            return list(map(AnnotatedArray, apply_primitive(eqn, jax.lax.stop_gradient(arrays))))
        if any(value.varies for value in inputs):
            is_logistic = eqn.outvars[0] in self._logistic_exponentials
            self._record_operation("logistic" if is_logistic else name, eqn, inputs)
        return [annotate_output(name, array, inputs) for array in apply_primitive(eqn, arrays)]

    def _visit_jaxpr(
        self, jaxpr: ClosedJaxpr, inputs: Sequence[AnnotatedArray]
    ) -> list[AnnotatedArray]:
        outputs = interpret_jaxpr(jaxpr, get_constants(jaxpr), inputs, self.apply_eqn, {})
        return list(map(_ensure_annotated, outputs))

    def _visit_loop(self, eqn: JaxprEqn, inputs: list[AnnotatedArray]) -> None:
        """Record the features of all iterations, by running the loop again to collect them."""
        constants = split_loop_inputs(eqn, inputs).constants
        reads_time = propagate_flags(eqn, [value.reads_time for value in inputs])
        reads_state = propagate_flags(eqn, [value.reads_state for value in inputs])
        is_costly = propagate_flags(eqn, [value.is_costly for value in inputs])
        groups: list[FeatureGroup] = []

        def run_body(arrays: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            varying = [
                AnnotatedArray(
                    arrays[i],
                    reads_time=reads_time[i],
                    reads_state=reads_state[i],
                    is_linear=not (reads_time[i] or reads_state[i]),
                    is_costly=is_costly[i],
                )
                for i in range(len(constants), len(arrays))
            ]
            inner = _FeatureFinder(self._logistic_exponentials)
            results = inner._visit_jaxpr(get_loop_body(eqn), [*constants, *varying])
            groups[:] = [group for group, features in inner.arrays.items() for _ in features]
            features = [array for features in inner.arrays.values() for array in features]
            return [result.array for result in results], features

        tables = collect_from_loop(eqn, [value.array for value in inputs], run_body)
        for group, table in zip(groups, tables, strict=True):
            self._store(group, table)

    def _record_operation(self, name: str, eqn: JaxprEqn, inputs: list[AnnotatedArray]) -> None:
        first, params = inputs[0], eqn.params
        if name == "custom_jvp_call":  # Outside it, the user's rule gives the rates of features.
            self._visit_jaxpr(params["call_jaxpr"], inputs)
        elif name == "cond":
            for branch in params["branches"]:
                self._visit_jaxpr(branch, inputs[1:])
        elif name in LOOP_PRIMITIVES:
            self._visit_loop(eqn, inputs)
        elif name in ("div", "rsqrt"):
            self._record_poles(inputs[-1])
        elif not first.is_real:
            return
        elif name in ("pow", "integer_pow"):
            self._record_power(first, inputs[1] if name == "pow" else AnnotatedArray(params["y"]))
        elif name in ("interp", "searchsorted"):
            self._record_table(name, inputs)
        elif name in _SIGMOIDS or name in _SHARP_AT_ZERO:
            self._record(FeatureKind.SWITCH, first)
        elif name in ("erf", "erfc"):  # Their tails are much shorter than those of tanh.
            self._record(FeatureKind.SWITCH, annotate_linear(2 * first.array, inputs))
        elif name in EXPONENTIALS:
            self._record(FeatureKind.PEAK, first)
        elif name in ("cosh", "sinh"):
            self._record(FeatureKind.PEAK, annotate_linear(-jnp.abs(first.array), inputs))
        elif name == "atan2":
            squared_radius = first.array**2 + inputs[1].array ** 2
            self._record(FeatureKind.POLE, annotate_linear(squared_radius, inputs))
        elif name in _SINGULAR_AT_ZERO and not first.reads_state:
            self._record_poles(first)  # A smoothed modulus. Of the state, this is usually a norm.
        else:
            self._record_piecewise(name, params, inputs)

    def _record_piecewise(
        self, name: str, params: dict[str, Any], inputs: list[AnnotatedArray]
    ) -> None:
        first = inputs[0]

        def record(kind: FeatureKind, array: jax.Array) -> None:
            self._record(kind, annotate_linear(array, inputs))

        if name in ("abs", "sign"):
            self._record(FeatureKind.KINK if name == "abs" else FeatureKind.JUMP, first)
        elif name in _COMPARISONS:
            record(FeatureKind.JUMP, first.array - inputs[1].array)
        elif name in ("min", "max"):
            varying, limit = inputs if first.varies else inputs[::-1]
            if varying.clipped and not limit.varies:
                self._record_clip(*varying.clipped, limit)
                varying = varying.clipped[0]
            distance = annotate_linear(varying.array - limit.array, [varying, limit])
            self._record(FeatureKind.KINK, distance)
        elif name == "clamp":
            self._record_clip(inputs[1], first, inputs[2])
            for limit in (first, inputs[2]):
                record(FeatureKind.KINK, inputs[1].array - limit.array)
        elif name in _MAXIMA | _MINIMA:
            reduce = jnp.max if name in _MAXIMA else jnp.min
            distances = first.array - reduce(first.array, params["axes"], keepdims=True)
            record(FeatureKind.JUMP if name.startswith("arg") else FeatureKind.KINK, distances)
        elif name == "sort":
            axis = params["dimension"]
            record(FeatureKind.KINK, jnp.diff(jnp.sort(first.array, axis), axis=axis))
        elif name == "rem":
            record(FeatureKind.WRAP, first.array / inputs[1].array)
        elif name in ("floor", "ceil", "round"):
            record(FeatureKind.WRAP, first.array + (0.5 if name == "round" else 0))
        elif name == "convert_element_type" and jnp.issubdtype(params["new_dtype"], jnp.integer):
            self._record(FeatureKind.WRAP, first)

    def _record_clip(
        self, value: AnnotatedArray, one_bound: AnnotatedArray, other_bound: AnnotatedArray
    ) -> None:
        low, high = one_bound.array, other_bound.array
        position = (2 * value.array - low - high) / (high - low)
        self._record(FeatureKind.SWITCH, annotate_linear(position, [value, one_bound, other_bound]))

    def _record_poles(self, denominator: AnnotatedArray) -> None:
        for factor in denominator.sums:
            self._record(FeatureKind.POLE, factor)

    def _record_power(self, base: AnnotatedArray, exponent: AnnotatedArray) -> None:
        power = exponent.array
        is_known = not isinstance(power, jax.Array)
        if not is_known or np.any(np.asarray(power) < 0):
            self._record_poles(base)
        if is_known and np.all(np.abs(power) < _MIN_SHARP_POWER):
            return
        offset = _POWER_BASE_OFFSET if base.varies else 0
        logarithm = power * jnp.log(jnp.abs(base.array) + offset)
        is_sharp = exponent.varies | (jnp.abs(power) >= _MIN_SHARP_POWER)
        feature = jnp.where(is_sharp, logarithm, 0)
        self._record(FeatureKind.PEAK, annotate_linear(feature, [base, exponent]))

    def _record_table(self, name: str, inputs: list[AnnotatedArray]) -> None:
        """Record the knots on both sides of the query of `jnp.interp` or `jnp.searchsorted`."""
        query, table = inputs[:2] if name == "interp" else inputs[1::-1]
        knots, position = jnp.asarray(table.array), query.array
        index = jnp.searchsorted(knots, position, side="right", method="scan_unrolled")

        def read_knot(column: AnnotatedArray, offset: int) -> jax.Array:
            return jnp.asarray(column.array)[jnp.clip(index + offset, 0, len(knots) - 1)]

        def compute_slope(offset: int) -> jax.Array:
            rise, run = (
                read_knot(column, offset + 1) - read_knot(column, offset)
                for column in inputs[2:0:-1]
            )
            return jnp.where(run == 0, 0, rise / run)

        def record(kind: FeatureKind, array: jax.Array) -> None:
            self._record(kind, annotate_linear(array, [query, table]))

        for offset, outer_offset in ((-1, -2), (0, 1)):
            distance = position - read_knot(table, offset)
            if name == "searchsorted" or not query.reads_state:
                record(FeatureKind.JUMP if name == "searchsorted" else FeatureKind.KINK, distance)
                continue
            # Locating a knot takes several steps, so only the sharp corners are located.
            width = jnp.abs(read_knot(table, outer_offset) - read_knot(table, offset))
            record(FeatureKind.SWITCH, 2 * distance / width)
            left, right = compute_slope(offset - 1), compute_slope(offset)
            is_corner = jnp.abs(right - left) > (jnp.abs(left) + jnp.abs(right)) / 2
            record(FeatureKind.KINK, jnp.where(is_corner, distance, np.nan))

    def _record(self, kind: FeatureKind, value: AnnotatedArray) -> None:
        if not (value.varies and value.is_real) or (kind, value) in self._recorded:
            return
        self._recorded.add((kind, value))
        is_linear = value.is_linear and kind.is_piecewise
        group = FeatureGroup(kind, value.reads_state, is_linear, value.is_costly)
        if self._store(group, value.array):
            for phase in value.phases:
                self._record(FeatureKind.PHASE, phase)

    def _store(self, group: FeatureGroup, array: jax.Array) -> bool:
        """Add `array` to `group`, unless it is empty or too large, and return whether it was."""
        size = math.prod(jnp.shape(array))
        is_too_large = group.kind.is_piecewise and group.reads_state and size > _MAX_LOCATED_KINKS
        self.has_unlocated_switch |= is_too_large or group.is_costly
        if is_too_large or not size:
            return False
        self.arrays.setdefault(group, []).append(array)
        return True


def _ensure_annotated(operand: AnnotatedArray | jax.Array) -> AnnotatedArray:
    return operand if isinstance(operand, AnnotatedArray) else AnnotatedArray(operand)
