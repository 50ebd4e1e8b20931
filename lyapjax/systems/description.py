"""Text that describes a catalogue entry, for the command line and the gallery."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import numpy as np

from lyapjax.dynamics.system import System

if TYPE_CHECKING:
    from jaxtyping import Float

_MAX_LISTED_STATE_SIZE = 8
"""A larger initial state is summarized instead of listed."""


@dataclasses.dataclass(frozen=True)
class Description:
    name: str
    type_name: str
    summary: str
    details: list[str]
    """The equations and then any notes, each on one line."""
    defaults: list[str]
    """One `name=value` string per argument of the factory."""
    initial_state: str

    @classmethod
    def from_factory(cls, factory: Callable[..., System]) -> Self:
        """Describe a catalogue function by its docstring, its signature and its default system."""
        system = factory()
        paragraphs = (factory.__doc__ or "").split("\n\n")
        summary, *details = (" ".join(paragraph.split()) for paragraph in paragraphs)
        defaults = [
            f"{name}={'auto' if parameter.default is None else format(parameter.default, 'g')}"
            for name, parameter in inspect.signature(factory).parameters.items()
        ]
        return cls(
            name=factory.__name__,
            type_name=type(system).__name__,
            summary=summary,
            details=details,
            defaults=defaults,
            initial_state=_format_state(np.ravel(system.x0)),
        )


def _format_state(state: Float[np.ndarray, " n"]) -> str:
    if len(state) > _MAX_LISTED_STATE_SIZE:
        return f"{len(state)} {'seeded random values' if state.any() else 'zeros'}"
    return ", ".join(format(value, ".4g") for value in state)
