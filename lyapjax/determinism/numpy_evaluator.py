"""Evaluation of a traced map with NumPy.

Selected primitives can be evaluated by JAX instead, which isolates their effect on rounding.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.interpreter import get_primitive_function
from lyapjax.compiler.jaxprs import JaxprEqn, Literal, Var, get_array_type
from lyapjax.compiler.numpy_primitives import (
    ARITHMETIC,
    SHAPE_PRIMITIVES,
    has_numpy_semantics,
    ignore_parameters,
)
from lyapjax.core.typing import AnyArray
from lyapjax.determinism.operations import (
    STATE,
    TIME,
    Operand,
    Operation,
    Variable,
    list_operations,
)
from lyapjax.determinism.rollout import RolloutFunction, make_python_rollout
from lyapjax.equations.traced import TracedEquations

type _Evaluator = Callable[..., list[AnyArray]]


def _dot_general(
    left: np.ndarray,
    right: np.ndarray,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    **_: object,
) -> np.ndarray:
    (left_contracted, right_contracted), (left_batch, right_batch) = dimension_numbers
    is_matmul = left_contracted == (left.ndim - 1,) and right_contracted == (0,)
    if is_matmul and not left_batch and right.ndim <= 2:
        return left @ right  # A NumPy program makes the same call, so the bits are identical.
    left_axes, right_axes = list(range(left.ndim)), list(range(left.ndim, left.ndim + right.ndim))
    for left_axis, right_axis in zip(
        (*left_contracted, *left_batch), (*right_contracted, *right_batch), strict=True
    ):
        right_axes[right_axis] = left_axis
    free_axes = [i for i in left_axes + right_axes if (i in left_axes) != (i in right_axes)]
    return np.einsum(left, left_axes, right, right_axes, [*left_batch, *free_axes], optimize=True)


_UFUNC_NAMES = """
    acos acosh asin asinh atan atan2 atanh cbrt cos cosh exp exp2 expm1 log log1p pow sin sinh tan
    tanh
""".split()
ELEMENTARY_FUNCTIONS = ignore_parameters(
    {name: getattr(np, name) for name in _UFUNC_NAMES}
    | {"logistic": lambda x: 1 / (1 + np.exp(-x)), "rsqrt": lambda x: 1 / np.sqrt(x)}
)
"""Primitives whose approximation depends on the math library."""
SUMMATIONS = {"dot_general": _dot_general, "reduce_sum": lambda x, axes, **_: np.sum(x, axes)}
"""Primitives whose summation order depends on the library."""
MATMUL_PRIMITIVES = frozenset({"dot_general", "conv_general_dilated"})
"""Primitives whose operands an accelerator may round to a reduced precision."""
MATMUL_SIGNIFICAND_BITS = {"TF32": 11, "bfloat16": 8}
"""The bits of a float32 operand that recent GPUs and TPUs, respectively, keep by default."""
_NUMPY_RULES: dict[str, Any] = ELEMENTARY_FUNCTIONS | SUMMATIONS | ARITHMETIC | SHAPE_PRIMITIVES
_EXACT_PRIMITIVES = frozenset(
    """
    argmax argmin clamp custom_jvp_call dynamic_slice dynamic_update_slice gather iota jit pad
    reduce_max reduce_min round scatter sort
    """.split()
)


@dataclasses.dataclass(frozen=True)
class NumpyEvaluator:
    """Evaluates `equations` with NumPy, and falls back to JAX for unsupported primitives."""

    equations: TracedEquations
    promote_to_float64: bool = False
    """Whether to compute in float64 throughout, ignoring the function's own casts."""
    jax_primitives: frozenset[str] = frozenset()
    """Primitives that JAX evaluates although NumPy supports them."""
    matmul_bits: int | None = None
    """The number of significant bits to which the operands of matrix products are rounded."""

    def make_rollout(self) -> RolloutFunction:
        operations, result = list_operations(self.equations, self.fold_constants)
        instructions = [(*self._lower_operation(op), op.outputs) for op in operations]
        time_aval, state_aval = self.equations.program.jaxpr.in_avals[:2]

        def step(t: int, x: np.ndarray) -> AnyArray:
            values: dict[Variable, AnyArray] = {TIME: np.asarray(t, time_aval.dtype), STATE: x}
            for evaluate, inputs, outputs in instructions:
                arguments = [values[v] if isinstance(v, Variable) else v for v in inputs]
                values.update(zip(outputs, evaluate(*arguments), strict=True))
            return values[result] if isinstance(result, Variable) else np.asarray(result)

        return make_python_rollout(step, self._promote_dtype(state_aval.dtype))

    @property
    def fallback_primitives(self) -> list[str]:
        """The primitives that JAX evaluates for lack of a NumPy rule, and that can round."""
        return sorted(self.equations.program.primitives - _NUMPY_RULES.keys() - _EXACT_PRIMITIVES)

    def fold_constants(self, eqn: JaxprEqn, inputs: Sequence[Operand]) -> list[AnyArray]:
        """Evaluate `eqn`, none of whose `inputs` is a `Variable`."""
        with np.errstate(all="ignore"):
            evaluate, inputs = self._lower_operation(Operation(eqn, inputs, []))
            return evaluate(*inputs)

    def _lower_operation(self, op: Operation) -> tuple[_Evaluator, list[Operand]]:
        """Return the function for `op`, and its inputs with the constants cast and rounded once."""
        uses_jax = op.name in self.jax_primitives or not self._is_supported(op.eqn)
        bit_count = self.matmul_bits if op.name in MATMUL_PRIMITIVES else None
        evaluate = self._lower_to_jax(op.eqn) if uses_jax else self._lower_to_numpy(op.eqn)
        inputs = [
            x if isinstance(x, Variable) else _cast_value(x, self._get_atom_dtype(atom))
            for x, atom in zip(op.inputs, op.eqn.invars, strict=True)
        ]
        if bit_count is None:
            return evaluate, inputs

        def round_and_evaluate(*arguments: AnyArray) -> list[AnyArray]:
            pairs = zip(arguments, op.inputs, strict=True)
            return evaluate(
                *(_round_to_bits(x, bit_count) if isinstance(v, Variable) else x for x, v in pairs)
            )

        return round_and_evaluate, [
            x if isinstance(x, Variable) else _round_to_bits(x, bit_count) for x in inputs
        ]

    def _is_supported(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive.name not in _NUMPY_RULES:
            return False
        dtypes = [get_array_type(atom).dtype for atom in [*eqn.invars, *eqn.outvars]]
        is_inexact = all(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)
        return (self.promote_to_float64 and is_inexact) or has_numpy_semantics(eqn)

    def _lower_to_numpy(self, eqn: JaxprEqn) -> _Evaluator:
        rule = functools.partial(_NUMPY_RULES[eqn.primitive.name], **eqn.params)
        dtype = self._get_atom_dtype(eqn.outvars[0])
        if eqn.primitive.multiple_results:
            return rule
        return lambda *inputs: [np.asarray(rule(*inputs), dtype)]

    def _lower_to_jax(self, eqn: JaxprEqn) -> _Evaluator:
        bind = get_primitive_function(eqn)
        needs_x64 = self.equations.program.jaxpr.in_avals[1].dtype == np.float64

        def evaluate(*inputs: AnyArray) -> list[AnyArray]:
            with jax.enable_x64(needs_x64):
                pairs = zip(inputs, eqn.invars, strict=True)
                outputs = bind(*(_cast_value(x, get_array_type(atom).dtype) for x, atom in pairs))
            results = zip(jax.tree.leaves(outputs), eqn.outvars, strict=True)
            return [_cast_value(x, self._get_atom_dtype(atom)) for x, atom in results]

        return evaluate

    def _get_atom_dtype(self, atom: Var | Literal) -> np.dtype:
        return self._promote_dtype(get_array_type(atom).dtype)

    def _promote_dtype(self, dtype: np.dtype) -> np.dtype:
        if self.promote_to_float64 and jnp.issubdtype(dtype, jnp.inexact):
            return np.dtype(complex if dtype.kind == "c" else float)
        return dtype


def _cast_value(value: AnyArray, dtype: object) -> AnyArray:
    """Cast `value` to `dtype`, unless that is the extended dtype of a PRNG key."""
    return np.asarray(value, dtype) if isinstance(dtype, np.dtype) else value


def _round_to_bits(x: AnyArray, bit_count: int) -> AnyArray:
    """Round `x` to `bit_count` significant bits by Veltkamp splitting."""
    scaled = x * x.dtype.type(2 ** max(jnp.finfo(x.dtype).nmant + 1 - bit_count, 0) + 1)
    return scaled - (scaled - x)
