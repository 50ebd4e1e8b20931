"""Type aliases. Array shapes are written with jaxtyping, and are not checked at run time.

Axis names: `n` state variables, `k` tangent vectors, `windows`, `steps`, `members` of an ensemble,
`cells` of a grid, and `*lanes` for the optional trailing axis of a vectorized batch.

A length of time that `check_positive` has validated has the type `float`, even if it is traced.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

AnyArray: TypeAlias = jax.Array | np.ndarray
"""A JAX array under a transformation, and often a NumPy array in a direct call."""

FloatScalar: TypeAlias = "Float[AnyArray, ''] | np.floating | float"
IntScalar: TypeAlias = "Int[AnyArray, ''] | np.integer | int"
BoolScalar: TypeAlias = "Bool[AnyArray, ''] | np.bool_ | bool"

Codes: TypeAlias = "Int[AnyArray, '*batch'] | np.integer"
"""The code of a status, a verdict or a reason, for one run or for each run of a batch."""

type Json = bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None
