"""The piecewise operations of a function whose operands vary with the state."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.interpreter import Environment, apply_primitive
from lyapjax.compiler.jaxprs import (
    Atom,
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    Var,
    get_array_type,
    get_input_variables,
    get_open_jaxpr,
    get_variables,
)
from lyapjax.compiler.numpy_primitives import SHAPE_PRIMITIVES
from lyapjax.equations.discontinuities import branches
from lyapjax.equations.discontinuities.branches import AbstractBranches, Operands
from lyapjax.equations.discontinuities.inlining import (
    get_library_function,
    inline_calls,
    is_integer_cast,
)

type ModeChooser = Callable[["Switch", Operands], jax.Array]

PARTIAL_PRIMITIVES = frozenset(["log", "pow", "rsqrt", "sqrt"])
"""Undefined for a negative operand, which a branch may reach beyond its domain."""
_MAX_SINGULARITY_RADIUS = 1e-3
"""A test `norm < r` with a smaller `r` is taken to select a series near a singularity."""
_SHAPE_ONLY = frozenset(["broadcast_in_dim", "convert_element_type"])
_POLE_PRESERVING = frozenset(["add", "div", "mul", "neg", "sub"])
_NONNEGATIVE = frozenset(["abs", "exp", "sqrt", "square"])
_SIGN_PRESERVING = frozenset([*SHAPE_PRIMITIVES, *_SHAPE_ONLY, "add", "mul", "reduce_sum"])


@dataclasses.dataclass(frozen=True, eq=False)
class Switch:
    """One piecewise operation of a flattened jaxpr."""

    eqn_index: int
    branches: AbstractBranches
    operands: tuple[Atom, ...]
    shape: tuple[int, ...]
    upstream: frozenset["Switch"]
    """The switches on which the operands depend."""
    is_singularity_guard: bool
    """Whether it has the form `abs(x) < 1e-6`."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class PiecewiseFunction(NamedTuple):
    """A function of (t, x, *parameters, *constants), and its switches in order of evaluation."""

    jaxpr: ClosedJaxpr
    switches: tuple[Switch, ...]
    jump_candidates: frozenset[Switch]
    """The switches that can make the result jump. An `abs` can only do so in a denominator."""

    def evaluate(
        self,
        arguments: Sequence[jax.Array],
        switches: Sequence[Switch],
        choose_mode: ModeChooser,
        *,
        extends_domain: bool = False,
    ) -> jax.Array:
        """Return the result with each of `switches` on the branch that `choose_mode` returns.

        With `extends_domain`, the `PARTIAL_PRIMITIVES` take the absolute value of their operand.
        """
        jaxpr = get_open_jaxpr(self.jaxpr)
        environment: Environment[jax.Array]
        environment = Environment(get_input_variables(jaxpr), [*self.jaxpr.consts, *arguments])
        switch_by_eqn_id = {id(jaxpr.eqns[switch.eqn_index]): switch for switch in switches}

        def evaluate_eqn(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
            if switch := switch_by_eqn_id.get(id(eqn)):
                # The operands of a switch may include values that `eqn` does not read.
                operands = list(map(jnp.asarray, environment.read(switch.operands)))
                result = switch.branches.evaluate(operands, choose_mode(switch, operands))
                return [result.astype(get_array_type(eqn.outvars[0]).dtype)]
            if extends_domain and eqn.primitive.name in PARTIAL_PRIMITIVES:
                inputs[0] = _reflect_into_domain(*inputs)
            return apply_primitive(eqn, inputs)

        environment.evaluate(jaxpr.eqns, evaluate_eqn)
        (result,) = environment.read(jaxpr.outvars)
        return jnp.asarray(result)


def _reflect_into_domain(base: jax.Array, exponent: jax.typing.ArrayLike = 0.5) -> jax.Array:
    if jnp.iscomplexobj(base) or jnp.iscomplexobj(exponent):
        return base
    return jnp.where((base < 0) & (jnp.floor(exponent) != exponent), -base, base)


def find_switches(original: ClosedJaxpr) -> PiecewiseFunction:
    """Find the piecewise operations through which the result depends on the second argument."""
    closed = inline_calls(original)
    jaxpr = get_open_jaxpr(closed)
    producers = {atom: eqn for eqn in jaxpr.eqns for atom in eqn.outvars}
    varying = {jaxpr.invars[1]}  # Depends on the state, and is not piecewise constant.
    nonnegative: set[Var] = set()
    sources: dict[Var, frozenset[Switch]] = {}
    poles: dict[Var, tuple[Var, ...]] = {}  # Denominators that may change sign.
    jump_candidates: set[Switch] = set()

    for index, eqn in enumerate(jaxpr.eqns):
        upstream = _collect_union(sources, eqn.invars)
        is_varying = any(atom in varying for atom in get_variables(eqn.invars))
        if _is_nonnegative(eqn, nonnegative):
            nonnegative.update(eqn.outvars)
        if is_varying and eqn.primitive.name in _POLE_PRESERVING:
            denominators = get_variables(eqn.invars[1:] if eqn.primitive.name == "div" else [])
            new_poles = [
                atom for atom in denominators if atom in varying and atom not in nonnegative
            ]
            poles[eqn.outvars[0]] = (*new_poles, *_get_poles(poles, eqn.invars))
        if is_varying and (classification := _classify_eqn(eqn, producers, nonnegative)):
            family, operands = classification
            family, operands = _cancel_poles(family, operands, _get_poles(poles, operands))
            threshold = _get_norm_threshold(eqn, producers, nonnegative)
            switch = Switch(
                eqn_index=index,
                branches=family,
                operands=operands,
                shape=get_array_type(eqn.outvars[0]).shape,
                upstream=upstream,
                is_singularity_guard=0 < threshold <= _MAX_SINGULARITY_RADIUS,
            )
            upstream |= {switch} if switch.size else set()
            if switch.branches is not branches.ABSOLUTE_VALUE:
                jump_candidates.add(switch)
            is_varying = eqn.primitive.name not in ("sign", "floor", "ceil", "round")
        jump_candidates |= _collect_union(sources, _get_denominators(eqn))
        for atom in eqn.outvars:
            sources[atom] = upstream
            if is_varying and jnp.issubdtype(get_array_type(atom).dtype, jnp.inexact):
                varying.add(atom)

    live_candidates = _collect_union(sources, jaxpr.outvars) & jump_candidates
    return PiecewiseFunction(closed, add_upstream(live_candidates), live_candidates)


def add_upstream(switches: frozenset[Switch]) -> tuple[Switch, ...]:
    """Return `switches` and those on which they depend, in order of evaluation."""
    closure = switches.union(*(switch.upstream for switch in switches))
    return tuple(sorted(closure, key=lambda switch: switch.eqn_index))


def _collect_union[T](table: Mapping[Var, frozenset[T]], atoms: Sequence[Atom]) -> frozenset[T]:
    return frozenset().union(*(table.get(atom, ()) for atom in get_variables(atoms)))


def _get_poles(poles: Mapping[Var, tuple[Var, ...]], atoms: Sequence[Atom]) -> tuple[Var, ...]:
    return tuple(dict.fromkeys(x for atom in get_variables(atoms) for x in poles.get(atom, ())))


def _cancel_poles(
    inner: AbstractBranches, operands: tuple[Atom, ...], denominators: tuple[Var, ...]
) -> tuple[AbstractBranches, tuple[Atom, ...]]:
    if denominators and inner.is_signed and inner is not branches.ABSOLUTE_VALUE:
        return branches.PoleBranches(inner, len(operands)), (*operands, *denominators)
    return inner, operands


def _classify_eqn(
    eqn: JaxprEqn, producers: Mapping[Var, JaxprEqn], nonnegative: set[Var]
) -> tuple[AbstractBranches, tuple[Atom, ...]] | None:
    """Return the branches of `eqn` and their operands, or None if it has no known switch."""
    name, operands = eqn.primitive.name, tuple(eqn.invars)
    if any(jnp.issubdtype(get_array_type(atom).dtype, jnp.complexfloating) for atom in operands):
        return None
    if _get_norm_threshold(eqn, producers, nonnegative) <= 0:
        return None  # The guard of a safe division, such as `norm > 0`, is never crossed.
    if name in branches.PRIMITIVES:
        return branches.PRIMITIVES[name], operands
    if name == "round":
        return branches.make_round_branches(eqn), operands
    if name in ("argmax", "argmin"):
        axis_size = get_array_type(operands[0]).shape[eqn.params["axes"][0]]
        return (branches.ExtremumBranches(eqn), operands) if axis_size > 1 else None
    if is_integer_cast(eqn):
        return branches.TRUNCATION, operands
    square = producers.get(operands[0]) if operands and isinstance(operands[0], Var) else None
    if name == "sqrt" and square and _is_square(square):
        return branches.ABSOLUTE_VALUE, (square.invars[0],)
    if name == "eq":
        return _classify_extremum_test(operands, producers)
    function = get_library_function(eqn)
    if function == "searchsorted":
        return branches.BinBranches(eqn), operands
    return (branches.FUNCTIONS[function], operands) if function in branches.FUNCTIONS else None


def _classify_extremum_test(
    operands: tuple[Atom, ...], producers: Mapping[Var, JaxprEqn]
) -> tuple[AbstractBranches, tuple[Atom, ...]] | None:
    """Read `a == max(a, b)` as `a >= b`. JAX 0.11 writes the derivative of `max` in that way."""
    for tested, extremum in (operands, operands[::-1]):
        eqn = _get_producer(extremum, producers)
        if eqn and eqn.primitive.name in ("max", "min"):
            for operand, other in (eqn.invars, eqn.invars[::-1]):
                if _is_same_atom(operand, tested):
                    comparison = "ge" if eqn.primitive.name == "max" else "le"
                    return branches.COMPARISONS[comparison], (operand, other)
    return None


def _get_producer(atom: Atom, producers: Mapping[Var, JaxprEqn]) -> JaxprEqn | None:
    """Return the equation that computes the values of `atom`, before any broadcast or cast."""
    eqn = producers.get(atom) if isinstance(atom, Var) else None
    is_shape_only = eqn and eqn.primitive.name in (*_SHAPE_ONLY, "reshape")
    return _get_producer(eqn.invars[0], producers) if eqn and is_shape_only else eqn


def _is_same_atom(left: Atom, right: Atom) -> bool:
    if isinstance(left, Literal) and isinstance(right, Literal):
        return bool(np.array_equal(left.val, right.val))
    return left is right


def _get_norm_threshold(
    eqn: JaxprEqn, producers: Mapping[Var, JaxprEqn], nonnegative: set[Var]
) -> float:
    """Return the literal with which `eqn` compares a nonnegative value, or NaN."""
    if eqn.primitive.name in branches.COMPARISONS:
        for norm, threshold in (eqn.invars, eqn.invars[::-1]):
            if isinstance(norm, Var) and norm in nonnegative:
                return _get_literal(threshold, producers)
    return math.nan


def _get_literal(atom: Atom, producers: Mapping[Var, JaxprEqn]) -> float:
    """Return the scalar of which `atom` is a broadcast, or NaN."""
    if isinstance(atom, Literal):
        return math.nan if np.ndim(atom.val) else float(atom.val)
    eqn = producers.get(atom)
    is_shape_only = eqn and eqn.primitive.name in _SHAPE_ONLY
    return _get_literal(eqn.invars[0], producers) if eqn and is_shape_only else math.nan


def _is_square(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "mul":
        return eqn.invars[0] is eqn.invars[1]
    return bool(name == "square" or (name == "integer_pow" and eqn.params["y"] == 2))


def _is_nonnegative(eqn: JaxprEqn, nonnegative: set[Var]) -> bool:
    if eqn.primitive.name in _NONNEGATIVE or _is_square(eqn):
        return True
    if eqn.primitive.name == "dot_general":
        return eqn.invars[0] is eqn.invars[1] and get_array_type(eqn.invars[0]).ndim == 1
    return eqn.primitive.name in _SIGN_PRESERVING and all(
        np.all(np.real(atom.val) >= 0) if isinstance(atom, Literal) else atom in nonnegative
        for atom in eqn.invars
    )


def _get_denominators(eqn: JaxprEqn) -> Sequence[Atom]:
    name = eqn.primitive.name
    if name == "div":
        return eqn.invars[1:]
    is_power = name in ("pow", "rsqrt") or (name == "integer_pow" and eqn.params["y"] < 0)
    return eqn.invars[:1] if is_power else []
