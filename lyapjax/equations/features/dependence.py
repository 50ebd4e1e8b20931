"""What is statically known of how a field's intermediate arrays depend on time and state."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from lyapjax.compiler.numpy_primitives import SHAPE_PRIMITIVES

EXPONENTIALS = frozenset({"exp", "exp2", "expm1"})
_LINEAR = frozenset(SHAPE_PRIMITIVES).union(
    "add add_any sub neg copy convert_element_type reduce_sum select_n".split(),
    "dynamic_slice gather rem floor ceil round abs min max interp".split(),
)
_MULTIPLICATIVE = frozenset(SHAPE_PRIMITIVES).union(
    "mul div neg sqrt rsqrt pow integer_pow square copy convert_element_type select_n".split()
)
_MAX_MATRIX_SIZE = 1024
"""Repeating a larger matrix product for its features would cost over 10% of a step."""


@dataclasses.dataclass(frozen=True, eq=False)
class AnnotatedArray:
    """An intermediate array, with what is statically known of its dependence on (t, x)."""

    array: jax.Array
    reads_time: bool = False
    reads_state: bool = False
    is_linear: bool = True
    is_exponential: bool = False
    is_costly: bool = False
    """Whether it is computed from a product with a large matrix."""
    phases: tuple["AnnotatedArray", ...] = ()
    """The arguments of the sines and cosines that it depends on."""
    sums: tuple["AnnotatedArray", ...] = ()
    """Its factors that are sums with a nonlinear term, such as v² + ε²."""
    clipped: tuple["AnnotatedArray", "AnnotatedArray"] | None = None
    """The operand and the constant bound, if it is their minimum or maximum."""

    @property
    def varies(self) -> bool:
        return self.reads_time or self.reads_state

    @property
    def is_real(self) -> bool:
        return bool(jnp.issubdtype(jax.typeof(self.array).dtype, jnp.floating))


def annotate_linear(array: jax.Array, inputs: Sequence[AnnotatedArray]) -> AnnotatedArray:
    """Return `array` as a linear function of `inputs`."""
    return AnnotatedArray(
        array,
        reads_time=any(value.reads_time for value in inputs),
        reads_state=any(value.reads_state for value in inputs),
        is_linear=all(value.is_linear for value in inputs),
        is_exponential=any(value.is_exponential for value in inputs),
        is_costly=any(value.is_costly for value in inputs),
        phases=tuple(dict.fromkeys(phase for value in inputs for phase in value.phases)),
    )


def annotate_output(
    name: str, array: jax.Array, inputs: Sequence[AnnotatedArray]
) -> AnnotatedArray:
    """Return `array`, an output of the primitive `name`, with its dependence through `inputs`."""
    output, varying = annotate_linear(array, inputs), [value for value in inputs if value.varies]
    if not varying:
        return output
    is_scaling = name in ("mul", "dot_general") or (name == "div" and inputs[0].varies)
    is_linear = output.is_linear and (name in _LINEAR or (is_scaling and len(varying) == 1))
    annotate = functools.partial(dataclasses.replace, output, is_linear=is_linear)
    if name in EXPONENTIALS | {"cosh", "sinh"}:
        return annotate(is_exponential=True)
    if name in ("sin", "cos"):
        return annotate(phases=(*output.phases, inputs[0]))
    if name == "dot_general" and output.reads_state:
        size = max(math.prod(jnp.shape(value.array)) for value in inputs)
        return annotate(is_costly=output.is_costly or size > _MAX_MATRIX_SIZE)
    if name in ("min", "max") and len(varying) == 1:
        bound = inputs[1] if inputs[0].varies else inputs[0]
        return annotate(clipped=(varying[0], bound))
    if name in _MULTIPLICATIVE:
        factors = inputs[:1] if name in ("div", "pow") else inputs
        sums = dict.fromkeys(each for factor in factors for each in factor.sums)
        return annotate(sums=tuple(sums))
    if name in ("add", "sub", "reduce_sum") and not (output.is_linear or output.is_exponential):
        # Other denominators are omitted: an exponential one is covered by its exponent, and a
        # monomial is zero at a removable singularity, where steps must not be concentrated.
        return annotate(sums=(output,))
    return annotate()
