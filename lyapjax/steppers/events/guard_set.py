"""The static structure of the functions whose zeros end a step."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from jaxtyping import Array, Bool, Shaped

from lyapjax.compiler.program import Program
from lyapjax.equations.discontinuities.frozen_field import Discontinuities


@dataclasses.dataclass(frozen=True, eq=False)
class GuardSet:
    """The user's guards, followed by the switches: the guards of the field's discontinuities."""

    user_program: Program | None
    """The part "guard" of the equations, if they have one."""
    discontinuities: Discontinuities | None

    @property
    def programs(self) -> list[Program]:
        programs = [self.user_program] if self.user_program else []
        return [*programs, self.discontinuities.guard_program] if self.discontinuities else programs

    @property
    def shape(self) -> tuple[int, ...]:
        """It is () for a single scalar guard, which keeps the whole step in scalars."""
        shapes = [program.jaxpr.out_avals[0].shape for program in self.programs]
        return shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_scalar(self) -> bool:
        return not self.shape

    @property
    def user_count(self) -> int:
        return self.user_program.jaxpr.out_avals[0].size if self.user_program else 0

    @property
    def reads_time(self) -> bool:
        return any(program.reads[0] for program in self.programs)

    @property
    def is_linear(self) -> bool:
        """Whether every guard is a linear function of the state alone."""
        return all(program.is_linear for program in self.programs) and not self.reads_time

    @property
    def is_switch(self) -> Bool[np.ndarray, "*guards"]:
        return np.arange(self.size).reshape(self.shape) >= self.user_count

    def get_switch_entries(self, values: Shaped[Array, "*guards"]) -> Shaped[Array, "*switches"]:
        if self.discontinuities and self.user_count:
            return values[self.user_count :].reshape(self.discontinuities.shape)
        return values
