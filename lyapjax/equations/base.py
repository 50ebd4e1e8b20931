"""The interface through which the engine sees the functions of a system."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
from jax.typing import ArrayLike

from lyapjax.compiler.program import FunctionProperties
from lyapjax.core.typing import AnyArray

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped


class EquationsFingerprint(NamedTuple):
    """The content that identifies equations across processes, from which digests are computed.

    `constants` and `parameters` have one list for each item of `iterate_parts`. The strings may
    contain memory addresses, which the caller removes.
    """

    definition: str
    """The operations of all the parts."""
    constants: list[list[AnyArray]]
    """The arrays that the functions close over."""
    parameters: list[list[AnyArray]]
    derivative_rules: list[str]
    """The operations of each custom derivative rule, which `definition` only names."""
    nested_constants: list[list[object]]
    """The constants and literals at any depth of each part, and then of each derivative rule."""


class AbstractEquations(abc.ABC):
    """A function f(t, x) of the time and one real vector, with its parameters bound.

    It is the vector field of a flow or the update of a map. An implementation must be a pytree
    whose leaves are the numbers that can change without a recompilation.
    """

    if TYPE_CHECKING:  # At run time, a property here would hide the field of a dataclass.

        @property
        def parts(self) -> Mapping[str, Self]:
            """The system's auxiliary functions by name, such as "diffusion" or "guard"."""

    @abc.abstractmethod
    def evaluate(
        self, t: ArrayLike, x: Float[AnyArray, " n"], *, scalarize: bool = False
    ) -> Shaped[Array, "*output"]:
        """Return f(t, x). `scalarize` is a hint to compute on scalars instead of small arrays."""

    @property
    @abc.abstractmethod
    def properties(self) -> FunctionProperties:
        """The static properties of this function, without its `parts`. Cheap to read."""

    @property
    @abc.abstractmethod
    def cost(self) -> float:
        """The approximate number of arithmetic operations in one call of `evaluate`."""

    @abc.abstractmethod
    def fingerprint(self) -> EquationsFingerprint:
        """Return the content that identifies this function and its `parts`."""

    def __call__(
        self, t: ArrayLike, x: Float[AnyArray, " n"], *, scalarize: bool = False
    ) -> Shaped[Array, "*output"]:
        return self.evaluate(t, x, scalarize=scalarize)

    def jvp(
        self, t: ArrayLike, x: Float[AnyArray, " n"], v: Float[AnyArray, " n"]
    ) -> tuple[Shaped[Array, "*output"], Shaped[Array, "*output"]]:
        """Return f(t, x) and (∂f/∂x) v."""
        return jax.jvp(lambda x: self.evaluate(t, x), (x,), (v,))

    def iterate_parts(self) -> Iterator[Self]:
        """Yield this function, and then each of its `parts`."""
        yield self
        yield from self.parts.values()

    @property
    def is_autonomous(self) -> bool:
        """Whether neither this function nor any of its `parts` reads the time."""
        return not any(part.properties.reads_time for part in self.iterate_parts())

    @property
    def is_linear(self) -> bool:
        """Whether ∂f/∂x is known not to depend on `x`. This may be expensive to determine."""
        return False
