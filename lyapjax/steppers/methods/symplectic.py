"""Symplectic Diffrax solvers of order 4, for a state that holds the positions, then the momenta."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.steppers.methods.unrolled import DiffraxStep

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree

type _SlopeFunction = Callable[[Float[Array, ""], PyTree[Array]], PyTree[Array]]
"""Takes the time since the start of the step, and `y`."""

_POSITIONS, _MOMENTA = 0, 1
"""The indices of the two halves of a vector."""

# Blanes and Moan's six-stage method, which is far more accurate than a three-stage composition.
_A = 0.0792036964311957, 0.353172906049774, -0.0420650803577195
_B = 0.209515106613362, -0.143851773179818
_DRIFT_WEIGHTS = (*_A, 1 - 2 * sum(_A), *_A[::-1])
_KICK_WEIGHTS = (*_B, *[0.5 - sum(_B)] * 2, *_B[::-1])

_GAUSS_OFFSET = 3**0.5 / 6
_GAUSS_NODES = 0.5 - _GAUSS_OFFSET, 0.5 + _GAUSS_OFFSET
_GAUSS_MATRIX = (0.25, 0.25 - _GAUSS_OFFSET), (0.25 + _GAUSS_OFFSET, 0.25)
_GAUSS_WEIGHTS = 0.5, 0.5
_FIXED_POINT_ITERATION_COUNT = 16
"""Each iteration multiplies the error by 0.3 `dt` times the fastest rate of the system, so this
many reach rounding error at any useful `dt`."""


class Symplectic(diffrax.AbstractSolver):
    """A fixed-step symplectic method of order 4, with no solver state and no error estimate."""

    term_structure: ClassVar[type] = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., diffrax.AbstractLocalInterpolation]] = (
        diffrax.LocalLinearInterpolation
    )
    evaluation_count: ClassVar[int]
    """The cost of one step, in evaluations of the whole vector field."""

    def order(self, terms: PyTree) -> int:
        return 4

    def func(self, terms: PyTree, t0: PyTree, y0: PyTree, args: PyTree) -> PyTree:
        return terms.vf(t0, y0, args)

    def init(self, terms: PyTree, t0: PyTree, t1: PyTree, y0: PyTree, args: PyTree) -> None:
        return None

    def step(
        self,
        terms: PyTree,
        t0: PyTree,
        t1: PyTree,
        y0: PyTree,
        args: PyTree,
        solver_state: None,
        made_jump: object,
    ) -> DiffraxStep:
        y1 = self._take_step(lambda offset, y: terms.vf(t0 + offset, y, args), t1 - t0, y0)
        return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful

    @abc.abstractmethod
    def _take_step(self, compute_slope: _SlopeFunction, h: Array, y: PyTree) -> PyTree: ...


class Splitting(Symplectic):
    """Alternating drifts of q and kicks of p, for a separable H = T(p) + V(t, q)."""

    evaluation_count: ClassVar[int] = 7

    def _take_step(self, compute_slope: _SlopeFunction, h: Array, y: PyTree) -> PyTree:
        step_fraction = 0.0
        for drift, kick in zip(_DRIFT_WEIGHTS, (*_KICK_WEIGHTS, 0), strict=True):
            y = _advance_half(_POSITIONS, drift * h, y, compute_slope(step_fraction * h, y))
            step_fraction += drift
            if kick:
                y = _advance_half(_MOMENTA, kick * h, y, compute_slope(step_fraction * h, y))
        return y


def _advance_half(half: int, h: Array, y: PyTree[Array], slope: PyTree[Array]) -> PyTree[Array]:
    """Return `y`, with `h * slope` added to one `half` of the state and of each tangent."""
    if not isinstance(y, tuple):  # An array, with the variables on its last axis.
        size = y.shape[-1]
        return jnp.where(np.arange(size) // (size // 2) == half, y + h * slope, y)
    if any(isinstance(child, tuple) or child.ndim for child in y):  # A tuple of vectors.
        return tuple(map(functools.partial(_advance_half, half, h), y, slope))
    half_size = len(y) // 2
    return tuple(
        x + h * rate if i // half_size == half else x
        for i, (x, rate) in enumerate(zip(y, slope, strict=True))
    )


class GaussLegendre(Symplectic):
    """Two-stage Gauss-Legendre collocation by fixed-point iteration, for any Hamiltonian."""

    evaluation_count: ClassVar[int] = 2 * _FIXED_POINT_ITERATION_COUNT

    def _take_step(self, compute_slope: _SlopeFunction, h: Array, y: PyTree) -> PyTree:
        def add_slopes(weights: tuple[float, float], slopes: tuple[PyTree, ...]) -> PyTree:
            return jax.tree.map(
                lambda x, first, second: x + h * (weights[0] * first + weights[1] * second),
                y,
                *slopes,
            )

        def update_slopes(_: Array, slopes: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
            return tuple(
                compute_slope(node * h, add_slopes(weights, slopes))
                for node, weights in zip(_GAUSS_NODES, _GAUSS_MATRIX, strict=True)
            )

        initial_slopes = (jax.tree.map(jnp.zeros_like, y),) * 2
        slopes = jax.lax.fori_loop(0, _FIXED_POINT_ITERATION_COUNT, update_slopes, initial_slopes)
        return add_slopes(_GAUSS_WEIGHTS, slopes)
