"""A wrapper that converts the signature of a user's function without defeating the trace cache."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxtyping import PyTree


@dataclasses.dataclass(frozen=True)
class AdaptedFunction:
    """`functools.partial(adapter, function)`, but compared by value, so that it can key a cache."""

    adapter: Callable[..., PyTree]
    function: object
    """The user's function, or a tuple of functions and static values that `adapter` unpacks."""
    usage: str
    """The signature of the user's function for error messages, such as "f(t, x, params)"."""

    @classmethod
    def wrap(cls, function: Callable[..., PyTree], usage: str) -> AdaptedFunction:
        """Attach `usage` to a `function` whose signature needs no conversion."""
        return cls(operator.call, function, usage)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self.adapter(self.function, *args, **kwargs)
