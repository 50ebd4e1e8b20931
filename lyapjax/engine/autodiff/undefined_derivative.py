"""Marking of values whose derivative is undefined, so that it is NaN and not silently wrong."""

from __future__ import annotations

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.linear_map import apply_linear_map
from lyapjax.compiler.loop_context import ENCLOSING_VMAP_AXES, LoopContext
from lyapjax.core.status import ComputationError, Status
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar

_NAN = np.float32(np.nan)
"""A NaN that does not promote the dtype of the values that it replaces."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def mark_derivative_undefined(
    condition: BoolScalar, values: AnyArray, reason: str | None = None
) -> AnyArray:
    """Return `values`, with a derivative of NaN if `condition` holds.

    In reverse mode, a value whose cotangent is zero contributes no NaN, so the caller can mask it.
    If there is a `reason`, using the derivative raises a `ComputationError` with that message, or
    gives a warning where `condition` is traced.
    """
    return values


@mark_derivative_undefined.defjvp
def _compute_jvp(
    reason: str | None, primals: tuple[BoolScalar, AnyArray], tangents: tuple[AnyArray, AnyArray]
) -> tuple[AnyArray, AnyArray]:
    def apply_jvp(_member_count: int, condition: BoolScalar, tangent: AnyArray) -> AnyArray:
        return jnp.where(condition, _report_and_get_nan(condition, reason), tangent)

    def apply_vjp(_member_count: int, condition: BoolScalar, cotangent: AnyArray) -> AnyArray:
        is_used = condition & (cotangent != 0)
        return jnp.where(is_used, _report_and_get_nan(jnp.any(is_used), reason), cotangent)

    (condition, values), (_, tangent) = primals, tangents
    tangent = apply_linear_map(apply_jvp, apply_vjp, condition, tangent, values)
    return mark_derivative_undefined(condition, values, reason), tangent


def _report_and_get_nan(is_used: BoolScalar, reason: str | None) -> FloatScalar:
    """Return NaN. If it `is_used`, raise `reason`, or warn of it when the compiled code runs."""
    if reason is None:
        return _NAN
    if not is_traced(is_used) and is_used:
        raise ComputationError(reason, Status.NO_DERIVATIVE)

    def emit_warning() -> np.float32:
        warnings.warn(f"This derivative is NaN. {reason}", stacklevel=1)
        return _NAN

    return jax.lax.cond(
        LoopContext(ENCLOSING_VMAP_AXES).any(is_used),
        lambda: jax.pure_callback(emit_warning, jax.ShapeDtypeStruct((), np.float32)),
        lambda: _NAN,
    )
