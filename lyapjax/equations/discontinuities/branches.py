"""The piecewise operations of JAX, each as a family of smooth branches.

A branch is identified by its *mode*: a floating-point array of integers, with one value for each
element of the operation's result. While the mode is frozen, the result is smooth in the operands.
"""

import abc
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp

from lyapjax.compiler.interpreter import apply_primitive, get_primitive_function
from lyapjax.compiler.jaxprs import (
    JaxprEqn,
)

type Operands = Sequence[jax.Array]

_MODE_PERTURBATION = 0.37
"""Any value that is far from a simple fraction, so that no periodic function cancels it."""


class AbstractBranches(abc.ABC):
    """The branches of one operation."""

    is_signed: ClassVar[bool] = False
    """Whether the mode is a sign. Mode 0 then means that the state lies on the surface."""

    @abc.abstractmethod
    def select_mode(self, operands: Operands) -> jax.Array:
        """Return the mode that the operation itself takes at `operands`."""

    @abc.abstractmethod
    def compute_guard(self, operands: Operands, mode: jax.Array) -> jax.Array:
        """Return values that are positive where `operands` have left the domain of `mode`."""

    @abc.abstractmethod
    def evaluate(self, operands: Operands, mode: jax.Array) -> jax.Array:
        """Return the result on the branch `mode`, extended smoothly beyond its domain."""

    def perturb_mode(self, mode: jax.Array) -> jax.Array:
        """Return a mode that changes the result, even through a function of period 1."""
        return mode + _MODE_PERTURBATION


@dataclasses.dataclass(frozen=True)
class SignBranches(AbstractBranches):
    """An operation that switches with the sign of `argument(*operands)`."""

    argument: Callable[..., jax.Array]
    result: Callable[..., jax.Array]
    """A function of the mode and the operands."""

    is_signed: ClassVar[bool] = True

    def select_mode(self, operands: Operands) -> jax.Array:
        argument = self.argument(*operands)
        return jnp.where(jnp.isnan(argument), 0, jnp.sign(argument))

    def compute_guard(self, operands: Operands, mode: jax.Array) -> jax.Array:
        # The caller takes the absolute value for mode 0, so that this stays linear in the state.
        return jnp.where(mode == 0, 1, -mode) * self.argument(*operands)

    def evaluate(self, operands: Operands, mode: jax.Array) -> jax.Array:
        return self.result(mode, *operands)

    def perturb_mode(self, mode: jax.Array) -> jax.Array:
        return -mode


@dataclasses.dataclass(frozen=True)
class PoleBranches(AbstractBranches):
    """`inner`, for an argument n / d that also changes sign at its poles.

    The last operands are the denominators. The guard n d has the same sign, and is smooth.
    """

    inner: AbstractBranches
    operand_count: int
    """The number of operands that `inner` takes."""

    is_signed: ClassVar[bool] = True

    def select_mode(self, operands: Operands) -> jax.Array:
        return self.inner.select_mode(operands[: self.operand_count])

    def compute_guard(self, operands: Operands, mode: jax.Array) -> jax.Array:
        guard = self.inner.compute_guard(operands[: self.operand_count], mode)
        for denominator in operands[self.operand_count :]:
            # At the pole the product is NaN, though its limit is 0.
            guard = jnp.where(denominator == 0, 0, guard * denominator * denominator)
        return guard

    def evaluate(self, operands: Operands, mode: jax.Array) -> jax.Array:
        return self.inner.evaluate(operands[: self.operand_count], mode)

    def perturb_mode(self, mode: jax.Array) -> jax.Array:
        return self.inner.perturb_mode(mode)


@dataclasses.dataclass(frozen=True)
class RoundingBranches(AbstractBranches):
    """An operation that rounds its operand, or the quotient of its two, to an integer."""

    rounding: Callable[[jax.Array], jax.Array]
    bounds: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    """The interval that is rounded to a mode."""
    is_remainder: bool = False

    def select_mode(self, operands: Operands) -> jax.Array:
        mode = self.rounding(_compute_quotient(operands))
        return jnp.where(jnp.isfinite(mode), mode, 0)

    def compute_guard(self, operands: Operands, mode: jax.Array) -> jax.Array:
        lower, upper = self.bounds(mode)
        quotient = _compute_quotient(operands)
        return (quotient - lower) * (quotient - upper)

    def evaluate(self, operands: Operands, mode: jax.Array) -> jax.Array:
        return operands[0] - mode * operands[1] if self.is_remainder else mode


@dataclasses.dataclass(frozen=True)
class _AbstractIndexBranches(AbstractBranches):
    """An operation whose result is an index, which serves as the mode."""

    eqn: JaxprEqn

    def select_mode(self, operands: Operands) -> jax.Array:
        (index,) = apply_primitive(self.eqn, operands)
        return index.astype(jnp.result_type(*operands))

    def evaluate(self, operands: Operands, mode: jax.Array) -> jax.Array:
        return mode

    def perturb_mode(self, mode: jax.Array) -> jax.Array:
        return jnp.where(mode == 0, 1, mode - 1)


class ExtremumBranches(_AbstractIndexBranches):
    """The branches of `argmax` or `argmin`: one for each index along the reduced axis."""

    def compute_guard(self, operands: Operands, mode: jax.Array) -> jax.Array:
        values = jnp.moveaxis(operands[0], self.eqn.params["axes"][0], -1)
        values = values if self.eqn.primitive.name == "argmax" else -values
        is_selected = jnp.arange(values.shape[-1]) == mode[..., None]
        max_of_others = jnp.max(jnp.where(is_selected, -jnp.inf, values), axis=-1)
        return max_of_others - jnp.sum(jnp.where(is_selected, values, 0), axis=-1)


class BinBranches(_AbstractIndexBranches):
    """The branches of `searchsorted`: one for each interval between the sorted edges."""

    def compute_guard(self, operands: Operands, mode: jax.Array) -> jax.Array:
        edges, values = map(jnp.asarray, operands)
        index = mode.astype(jnp.int32)
        above_lower = jnp.where(index > 0, values - edges[index - 1], 1)
        return above_lower * jnp.where(index < len(edges), values - edges[index], -1)


def _compute_quotient(operands: Operands) -> jax.Array:
    return jnp.divide(*operands) if len(operands) == 2 else operands[0]


def _truncate(value: jax.Array) -> jax.Array:
    return jnp.sign(value) * jnp.floor(jnp.abs(value))


def _continue_angle(mode: jax.Array, y: jax.Array, x: jax.Array) -> jax.Array:
    """Return `atan2(y, x)`, continued across the negative x axis from the side `mode`."""
    angle = jnp.arctan2(y, x)
    return jnp.where((x < 0) & (mode * angle < 0), angle + 2 * jnp.pi * mode, angle)


class _AngleBranches(SignBranches):
    """The branches of `atan2`: one for each side of the cut along the negative x axis."""

    def perturb_mode(self, mode: jax.Array) -> jax.Array:
        return (_MODE_PERTURBATION - 1) * mode


def _make_comparison_branches(comparison: Callable[[jax.Array, int], jax.Array]) -> SignBranches:
    """Return the branches of `comparison(left, right)`."""
    return SignBranches(jnp.subtract, lambda mode, *_: comparison(mode, 0))


def make_round_branches(eqn: JaxprEqn) -> RoundingBranches:
    """Return the branches of the primitive `round`, whose `eqn` has a rule for ties."""
    return RoundingBranches(get_primitive_function(eqn), lambda mode: (mode - 0.5, mode + 0.5))


ABSOLUTE_VALUE = SignBranches(operator.pos, lambda mode, x: jnp.where(mode < 0, -x, x))
FLOOR = RoundingBranches(jnp.floor, lambda mode: (mode, mode + 1))
TRUNCATION = RoundingBranches(_truncate, lambda mode: (mode - (mode <= 0), mode + (mode >= 0)))

COMPARISONS = {
    "lt": _make_comparison_branches(operator.lt),
    "le": _make_comparison_branches(operator.le),
    "gt": _make_comparison_branches(operator.gt),
    "ge": _make_comparison_branches(operator.ge),
    "lt_to": _make_comparison_branches(operator.lt),
    "le_to": _make_comparison_branches(operator.le),
}
PRIMITIVES: dict[str, AbstractBranches] = {
    **COMPARISONS,
    "abs": ABSOLUTE_VALUE,
    "atan2": _AngleBranches(lambda y, x: y + jnp.zeros_like(x), _continue_angle),
    "ceil": RoundingBranches(jnp.ceil, lambda mode: (mode - 1, mode)),
    "floor": FLOOR,
    "rem": dataclasses.replace(TRUNCATION, is_remainder=True),
    "sign": SignBranches(operator.pos, lambda mode, _: mode),
}
FUNCTIONS: dict[str, AbstractBranches] = {
    "floor_divide": FLOOR,
    "remainder": dataclasses.replace(FLOOR, is_remainder=True),
    "signbit": SignBranches(operator.pos, lambda mode, _: mode < 0),
}
"""Functions of `jax.numpy` that are treated as one operation, by the name of their `jit`."""
