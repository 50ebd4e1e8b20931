"""Static descriptions of a stepper: its mathematical properties, and the cost of a step."""

from __future__ import annotations

import math
from typing import NamedTuple

from lyapjax.compiler.layout import AbstractLayout


class SystemTraits(NamedTuple):
    """The properties that decide which checks and estimators apply to a system."""

    variable_count: int
    """The leading entries of the stepped vector that are the user's state."""
    dimension: int
    """The length of the full spectrum."""
    is_driven: bool
    """Whether an input or noise drives the system, so that its exponents are conditional."""
    has_neutral_direction: bool
    """Whether a shift along an orbit gives another orbit, so that one exponent is zero."""
    follows_divergence: bool
    """Whether volumes change at the divergence of the equations (Liouville's theorem)."""
    has_history: bool = False
    """Whether the stepped vector also holds past states, as for a delay equation."""
    is_discrete: bool = False
    """Whether the equations are a map, with an integer time."""
    is_adaptive: bool = False
    """Whether the step size varies, so that the time unit is not one step."""
    is_stiff: bool = False
    """Whether the stepper keeps the tangents orthonormal, and returns their growth separately."""
    is_sampled: bool = False
    """Whether a flow is viewed as a map. Its windows then end only at integer times."""
    has_spikes: bool = False
    """Whether the state may change by its own size in less than the clock's resolution."""
    has_layers: bool = False
    """Whether the Jacobian may be large in a layer or a pulse that every sample misses."""
    locates_jumps: bool = False
    """Whether steps end at the field's discontinuities, and apply saltation matrices there."""
    can_collapse: bool = False
    """Whether a flow may lose a direction exactly, whose exponent is then minus infinity."""
    is_monitored: bool = True
    """Whether the QR loop's monitor of step errors or of spurious cycles applies."""
    has_derived_time_unit: bool = False
    """Whether the time unit depends on parameters, and must be recomputed when they change."""
    max_steps: float = math.inf
    """The number of steps that the floating-point clock can distinguish."""

    @property
    def is_ordinary(self) -> bool:
        """Whether the user's state determines the future, with no input, noise or history."""
        return not (self.is_driven or self.has_history)

    @property
    def has_integer_windows(self) -> bool:
        """Whether windows that the engine chooses must span an integer number of time units."""
        return self.is_sampled or not self.is_adaptive


def estimate_step_cost(
    layout: AbstractLayout, traits: SystemTraits, evaluation_cost: float, evaluation_count: int
) -> float:
    """Return `CompilationHints.cost`: loop overhead, stages, and the amortized factorization.

    `evaluation_cost` is the number of arithmetic operations in one evaluation of the equations.
    """
    n, k = layout.state_size, layout.tangent_count
    overhead = 60 if traits.is_adaptive else 5
    operation_count = evaluation_count * (k + 1) * (evaluation_cost + 3 * n)
    # A map may need a QR factorization after every step.
    factorization_cost = n * k**2 / (4 if traits.is_discrete else 40)
    return overhead + operation_count / estimate_throughput(n) + factorization_cost


def estimate_throughput(vector_length: int) -> float:
    """Return the operations per unit of cost. Short vectors run at the speed of scalar code."""
    return min(5 + vector_length / 4, 10)
