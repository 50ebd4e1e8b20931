"""Type aliases that the steppers share."""

from __future__ import annotations

import jax

from lyapjax.compiler.layout import Vector

type Tangents = jax.Array | tuple[Vector, ...]
"""The k tangent vectors: the rows of an array in `ArrayLayout`, and a tuple in `ScalarLayout`."""

type StateAndTangents = tuple[Vector, Tangents]
"""The variable `y` that a step advances. It is a plain tuple, like the output of a JVP."""
