"""The operations that can make the JVP of a program differ from the slope of its values."""

import enum
import itertools
import os
from collections.abc import Collection, Iterator
from types import CodeType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import closed_call_p

from lyapjax.compiler.interpreter import (
    JIT_CALLS,
    get_primitive_function,
    interpret_jaxpr,
)
from lyapjax.compiler.jaxprs import (
    JAX_DIRECTORY,
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Var,
    get_array_type,
    get_nested_jaxprs,
    get_open_jaxpr,
)

_BUILTIN_RULES = frozenset(
    "logaddexp logaddexp2 logit _logsumexp_impl relu relu6 _softmax xlog1py xlogy".split()
)
"""Common functions of JAX whose `custom_jvp` rules are correct and constant."""
_MATH_PACKAGES = frozenset({"nn", "numpy", "ops", "scipy"})
"""Subpackages of JAX that apply `stop_gradient` only where it cancels, as in `log_softmax`."""
_AFFINE_PRIMITIVES = frozenset("add convert_element_type div mul neg sub".split())


class OverrideKind(enum.Enum):
    """How an operation changes the JVP."""

    STOP_GRADIENT = enum.auto()
    CUSTOM_RULE = enum.auto()
    QUANTIZATION = enum.auto()
    """The derivative is zero, although fine quantization steps approximate a nonzero slope."""


class DerivativeOverride(NamedTuple):
    """An operation that can change the JVP, and its description for error messages."""

    kind: OverrideKind
    description: str


def has_user_rule(eqn: JaxprEqn) -> bool:
    """Return whether `eqn` has a custom derivative rule other than one of `_BUILTIN_RULES`."""
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return False
    body = get_open_jaxpr(eqn.params["call_jaxpr"])
    name, _, location = body.debug_info.func_src_info.partition(" at ")
    if name not in _BUILTIN_RULES or not location.startswith(JAX_DIRECTORY):
        return True
    # `jax.custom_jvp(jax.nn.relu)` has the name and the location of the function that it wraps.
    return any(inner.primitive is eqn.primitive for inner in body.eqns)


def trace_rule(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Return the jaxpr of the custom derivative rule of `eqn`, or None if tracing it fails."""

    def apply_rule(*operands: jax.Array) -> object:
        if eqn.primitive.name == "custom_vjp_call":
            outputs, pullback = jax.vjp(get_primitive_function(eqn), *operands)
            return pullback(list(map(_make_tangent, outputs)))
        return jax.jvp(get_primitive_function(eqn), operands, tuple(map(_make_tangent, operands)))

    try:
        return jax.make_jaxpr(apply_rule)(*(atom.aval for atom in eqn.invars))
    except Exception:  # A run without tangents needs no rule, and any other raises the error again.
        return None


def iterate_user_rules(jaxpr: ClosedJaxpr) -> Iterator[ClosedJaxpr]:
    """Yield the jaxpr of each custom derivative rule that a JVP of `jaxpr` applies."""
    for outer in get_open_jaxpr(jaxpr).eqns:
        yield from filter(None, map(trace_rule, filter(has_user_rule, _iterate_operations(outer))))


def _make_tangent(primal: jax.Array) -> jax.Array | np.ndarray:
    return primal if _is_inexact(primal.dtype) else np.zeros(primal.shape, jax.dtypes.float0)


def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _classify_operation(eqn: JaxprEqn) -> DerivativeOverride | None:
    name = eqn.primitive.name
    if name == "stop_gradient" and not _is_called_by_jax(eqn):
        return DerivativeOverride(OverrideKind.STOP_GRADIENT, "`stop_gradient`")
    if name == "custom_jvp_call" and has_user_rule(eqn):
        source = get_open_jaxpr(eqn.params["call_jaxpr"]).debug_info.func_src_info
        function, _, location = source.partition(" at ")
        description = f"the `custom_jvp` rule of `{function}` ({os.path.basename(location)})"
        return DerivativeOverride(OverrideKind.CUSTOM_RULE, description)
    if name in ("floor", "ceil", "round"):
        return DerivativeOverride(OverrideKind.QUANTIZATION, f"`{name}`")
    if name in ("convert_element_type", "bitcast_convert_type"):
        source, target = get_array_type(eqn.invars[0]).dtype, get_array_type(eqn.outvars[0]).dtype
        if _is_inexact(source) and jnp.issubdtype(target, jnp.integer):
            return DerivativeOverride(OverrideKind.QUANTIZATION, f"an integer cast to {target}")
    return None


def _is_called_by_jax(eqn: JaxprEqn) -> bool:
    """Return whether the direct caller of the `stop_gradient` in `eqn` is in `_MATH_PACKAGES`."""
    traceback = eqn.source_info.traceback
    frames: list[CodeType] = traceback.raw_frames()[0] if traceback else []
    for callee, caller in itertools.pairwise(frames):
        if callee.co_name == "stop_gradient":
            package = os.path.basename(os.path.dirname(caller.co_filename))
            return caller.co_filename.startswith(JAX_DIRECTORY) and package in _MATH_PACKAGES
    return False


class _Dependence(NamedTuple):
    """A value that depends on the state: an affine function of `source`, possibly quantized."""

    source: Var
    quantizer: JaxprEqn | None = None


def find_derivative_overrides(jaxpr: ClosedJaxpr) -> list[DerivativeOverride]:
    """Return the overrides whose operands depend on the state, the second argument of `jaxpr`.

    A quantization is omitted if it is combined with its own operand, as in `x - floor(x)`. That is
    a remainder, whose JVP is exact at every scale.
    """
    candidates: list[tuple[JaxprEqn, DerivativeOverride]] = []
    remainder_ids: set[int] = set()

    def propagate_dependence(eqn: JaxprEqn, inputs: list[object]) -> list[object]:
        operands = [value for value in inputs if isinstance(value, _Dependence)]
        if not operands:
            return [None] * len(eqn.outvars)
        overrides = list(filter(None, map(_classify_operation, _iterate_operations(eqn))))
        candidates.extend((eqn, override) for override in overrides)
        name, first, last = eqn.primitive.name, operands[0], operands[-1]
        if overrides and name in ("ceil", "convert_element_type", "floor", "round"):
            return [_Dependence(first.source, eqn)]
        if len(operands) == 1 and name in _AFFINE_PRIMITIVES:
            return [first]
        is_one_quantized = (first.quantizer is None) != (last.quantizer is None)
        if name in ("add", "sub") and first.source is last.source and is_one_quantized:
            remainder_ids.add(id(first.quantizer or last.quantizer))
        return list(map(_Dependence, eqn.outvars))

    state = _Dependence(get_open_jaxpr(jaxpr).invars[1])
    arguments = [None, state, *[None] * (len(jaxpr.in_avals) - 2)]
    interpret_jaxpr(jaxpr, jaxpr.consts, arguments, propagate_dependence, JIT_CALLS)
    return [override for eqn, override in candidates if id(eqn) not in remainder_ids]


def _iterate_operations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield `eqn` and the nested operations that JAX differentiates."""
    yield eqn
    if eqn.primitive.name != "custom_jvp_call":
        for nested in get_nested_jaxprs(eqn):
            for inner in get_open_jaxpr(nested).eqns:
                yield from _iterate_operations(inner)


def remove_overrides(jaxpr: ClosedJaxpr, overrides: Collection[DerivativeOverride]) -> ClosedJaxpr:
    """Return `jaxpr` with the same values, but with the default JVP in place of `overrides`.

    Each override is a `stop_gradient` or a custom rule.
    """

    def rewrite_parameter(value: object) -> object:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return remove_overrides(value, overrides)
        return tuple(map(rewrite_parameter, value)) if type(value) is tuple else value

    def rewrite_operation(eqn: JaxprEqn) -> JaxprEqn:
        if _classify_operation(eqn) not in overrides:
            return eqn.replace(params={k: rewrite_parameter(v) for k, v in eqn.params.items()})
        if eqn.primitive.name == "stop_gradient":
            return eqn.replace(primitive=jax.lax.copy_p)
        body = {"call_jaxpr": rewrite_parameter(eqn.params["call_jaxpr"])}
        return eqn.replace(primitive=closed_call_p, params=body)

    inner = get_open_jaxpr(jaxpr)
    rewritten = inner.replace(eqns=list(map(rewrite_operation, inner.eqns)))
    return rewritten if inner is jaxpr else ClosedJaxpr(rewritten, jaxpr.consts)
