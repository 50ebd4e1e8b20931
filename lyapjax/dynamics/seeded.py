"""The base class of systems with noise."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import FloatScalar, IntScalar
from lyapjax.core.validation import (
    as_seed,
)
from lyapjax.dynamics.system import System
from lyapjax.steppers.base import Accuracy

if TYPE_CHECKING:
    from jaxtyping import PyTree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AbstractSeededSystem(System):
    """A system whose noise is a function of the time, and of its `seed` plus that of the call."""

    _: dataclasses.KW_ONLY
    seed: IntScalar = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        # Unlike a Python integer, an array keeps its integer dtype in a trace and in a grid.
        self._set_fields(seed=get_namespace(self.seed).asarray(as_seed(self.seed)))

    def prepared(
        self, x0: PyTree, seed: IntScalar, accuracy: Accuracy, interval: FloatScalar | None
    ) -> System:
        return self.replace(seed=get_namespace(self.seed, seed).add(self.seed, seed))
