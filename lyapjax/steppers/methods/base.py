"""The interface of a method that takes one step of a given size."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, PyTree, UInt32

type VectorField = Callable[[Float[Array, ""], Float[Array, " n"]], Float[Array, " n"]]
"""The function f(t, x) of dx/dt = f(t, x), for the flattened state."""


class StepResult(NamedTuple):
    y: PyTree[Array]
    """The pair (state, tangents) at the end of the step."""
    error: PyTree[Array]
    """The estimated local error of each element of `y`, or None if the method computes none."""
    solver_state: PyTree[Array]
    has_failed: Bool[Array, ""]
    """Whether the method could not complete the step, as when a Newton iteration diverges."""


class AbstractStepMethod(abc.ABC):
    """A one-step method for dx/dt = f(t, x) and its variational equation dv/dt = J(t, x) v.

    `y` is the pair (state, tangents) in the stepper's layout. The caller chooses the step size,
    and accepts or rejects the step.
    """

    @abc.abstractmethod
    def init(self, t: Float[Array, ""], y: PyTree[Array]) -> PyTree[Array]:
        """Return the solver state at (`t`, `y`), such as the first stage of an FSAL method.

        Call it again whenever `y` is modified between steps, as by a QR factorization.
        """

    @abc.abstractmethod
    def step(
        self,
        t: Float[Array, ""],
        h: Float[Array, ""],
        y: PyTree[Array],
        solver_state: PyTree[Array],
        step_index: UInt32[Array, ""] | None = None,
    ) -> StepResult:
        """Advance `y` from `t` to `t + h`.

        If `step_index` is not None, the method may use it as the seed with which it rounds a
        float32 state stochastically.
        """
