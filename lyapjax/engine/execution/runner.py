"""The interface between the drivers and the three modes of execution.

A driver is written once, against `AbstractRunner`:

- `EagerRunner` runs it in Python and NumPy, between compiled chunks of the QR loop.
- `TracedRunner` makes it part of the user's program under `jit`, `vmap` or `grad`.
- `BatchedRunner` runs it for a batch of the cells of a grid at once.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import ClassVar

from jaxtyping import Float, PyTree

from lyapjax.compiler.layout import select_tree
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray, BoolScalar, IntScalar
from lyapjax.engine.qr.state import UNLIMITED_STEPS, OrbitState, WindowResults
from lyapjax.steppers.base import AbstractStepper

type LoopBody[Carry, Output] = Callable[[Carry], tuple[Carry, Output, BoolScalar]]
"""Returns the next carry, an output, and whether to run again."""


class AbstractRunner(abc.ABC):
    """The control flow and the QR loop, in one mode of execution."""

    is_traced: ClassVar[bool] = False
    """Whether values are tracers, which Python code cannot read."""
    is_batched: ClassVar[bool] = False
    """Whether values may be `Batched`, so that all arithmetic must go through `apply`."""

    max_steps: float | None
    """The total step count beyond which an orbit fails as `Status.TOO_SLOW`, if the user set one.

    It does not apply to windows that end after a given number of steps.
    """

    @property
    @abc.abstractmethod
    def xp(self) -> ModuleType:
        """`numpy` or `jax.numpy`."""

    @abc.abstractmethod
    def advance(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        window_lengths: Float[AnyArray, " windows"],
        max_steps: IntScalar = UNLIMITED_STEPS,
        *,
        label: str,
        override_states: Float[AnyArray, "windows n"] | None = None,
    ) -> tuple[OrbitState, WindowResults]:
        """Run the QR loop over consecutive windows.

        An orbit that fails stops where it is, and the results of its later windows are undefined.

        Args:
            window_lengths: In the stepper's time units.
            max_steps: A window also ends after this many steps.
            label: The text of the progress bar.
            override_states: States that replace the orbit's own at the end of each window. A
                batched run does not support them.
        """

    @abc.abstractmethod
    def repeat[Carry, Output](
        self, body: LoopBody[Carry, Output], carry: Carry, max_count: int
    ) -> Output:
        """Call `body` until it is done or has run `max_count` times, and return its last output."""

    @abc.abstractmethod
    def check_failure(
        self, stepper: AbstractStepper, orbit: OrbitState, code: IntScalar
    ) -> OrbitState:
        """Return `orbit` with its failure recorded. An eager run raises `ComputationError` instead.

        `code` is a further `Status` code, or zero. An earlier failure of `orbit` takes precedence.
        """

    def apply[Result](
        self, function: Callable[..., Result], *arguments: PyTree, **static: Hashable
    ) -> Result:
        """Return `function(*arguments, **static)` for each orbit.

        `function` is written for one orbit. A batched run compiles it, so it must not be a closure.
        """
        return function(*arguments, **static)

    def run_where[Output](
        self, condition: BoolScalar, compute: Callable[[], Output], default: Output
    ) -> Output:
        """Return `compute()` for the orbits at which `condition` holds, and otherwise `default`."""
        if is_traced(condition):
            return select_tree(condition, compute(), default)
        return compute() if condition else default
