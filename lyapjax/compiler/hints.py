"""The description of one step's code, from which a back end decides how to compile the loop."""

from __future__ import annotations

from typing import NamedTuple


class CompilationHints(NamedTuple):
    """What the back end and the planners need to know about the code of one step."""

    is_scalarizable: bool
    """Whether the step can be rewritten as arithmetic on scalars."""
    primitives: frozenset[str]
    """The names of the JAX primitives in the step, apart from the integrator's arithmetic."""
    cost: float
    """The work of one step, in units of about 1 ns on one CPU core.

    It is computed from the traced operations and never measured. Default run lengths depend on
    it, so changing its formula changes results.
    """
    tape_extra_count: int = 0
    """The number of values that a tape stores for each step, besides the state and the tangents."""
    equation_cost: float = 0.0
    """The number of arithmetic operations in one evaluation of the equations."""
