"""The default projection of a set of states onto a plane."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from lyapjax.core.typing import AnyArray

_MAX_CONSTANT_RANGE = 1e-6
"""A variable is constant if its range is at most this fraction of the largest magnitude."""


def select_plot_variables(states: Float[AnyArray, "points n"]) -> list[int]:
    """Return the indices of two informative variables, or of the only one that varies.

    On a Poincaré section, one variable is often constant, and the velocity normal to the section
    has a fixed sign. Such variables have the lowest priority.
    """
    low, high = states.min(axis=0), states.max(axis=0)
    is_constant = high - low <= _MAX_CONSTANT_RANGE * np.max(np.maximum(high, -low))
    if np.sum(~is_constant) == 1:
        return [int(np.argmin(is_constant))]
    has_fixed_sign = (low * high > 0) & is_constant.any()
    return sorted(np.lexsort((has_fixed_sign, is_constant))[:2].tolist())
