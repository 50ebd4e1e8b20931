"""The named axes of a grid."""

from __future__ import annotations

import numpy as np

from lyapjax.core.formatting import format_value

type AxisIndex = int | np.integer | slice
type GridIndex = AxisIndex | tuple[AxisIndex, ...]


class Axes(dict[str, np.ndarray]):
    """The values along each axis, by name.

    This is a static field of a result, so it must be hashable and comparable for JAX.
    """

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, dict)
            and list(self) == list(other)
            and all(map(np.array_equal, self.values(), other.values()))
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def expand_index(self, index: GridIndex) -> tuple[AxisIndex, ...]:
        """Validate `index`, and pad it with full slices to one entry for each axis."""
        indices = index if isinstance(index, tuple) else (index,)
        if not self:
            raise IndexError("This result is one orbit, not a grid. Index its arrays instead.")
        is_basic = all(isinstance(entry, slice | int | np.integer) for entry in indices)
        if len(indices) > len(self) or not is_basic:
            raise IndexError(
                f"The index {format_value(index)} is invalid. Pass an integer or a slice for each "
                f"of: {', '.join(self)}."
            )
        return indices + (slice(None),) * (len(self) - len(indices))

    def select(self, indices: tuple[AxisIndex, ...]) -> Axes:
        """Return the axes that remain after indexing with the result of `expand_index`."""
        return Axes(
            (name, values[index])
            for (name, values), index in zip(self.items(), indices, strict=True)
            if isinstance(index, slice)
        )
