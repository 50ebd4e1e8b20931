"""Type aliases for the equations of the catalogue."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxtyping import Array, Float

type State = Float[Array, " n"]
"""A state vector, or its time derivative."""

type Params = Mapping[str, Array]
"""The `params` of a system as its equations receive them. A multilayer network has lists."""
