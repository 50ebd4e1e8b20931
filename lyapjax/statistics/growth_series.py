"""The cumulative logarithmic growth of the tangent vectors, from which exponents are estimated."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import jax
import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, FloatScalar

if TYPE_CHECKING:
    from jaxtyping import Float

BLOCK_COUNT = 128
"""The number of blocks into which a run is summed, whatever its duration."""
MAX_NEUTRAL_GROWTH = 20.0
"""The e-folds by which a direction with a zero exponent may fluctuate, or grow by shear."""


class WindowIncrements(Protocol):
    """The totals over each of a sequence of consecutive windows."""

    @property
    def elapsed(self) -> Float[AnyArray, " windows"]: ...
    @property
    def step_count(self) -> Float[AnyArray, " windows"]: ...
    @property
    def growth(self) -> Float[AnyArray, "windows k"]: ...
    @property
    def rank_deficient_count(self) -> Float[AnyArray, "windows k"]: ...


class GrowthSeries(NamedTuple):
    """The cumulative growth G(t) of each tangent, at t = 0 and at the end of each block.

    Blocks of zero length at the end are padding, which keeps shapes static. For an ensemble,
    `times` and `growth` are means over the members, and the counts are sums.
    """

    times: Float[AnyArray, " blocks+1"]
    growth: Float[AnyArray, "blocks+1 k"]
    """In e-folds: the sum of log Rᵢᵢ over the QR factorizations up to each time."""
    rank_deficient_count: Float[AnyArray, " k"]
    """The number of QR factorizations in which each tangent was reduced to rounding error."""
    step_count: Float[AnyArray, ""]

    @classmethod
    def from_windows(cls, windows: WindowIncrements, time_unit: FloatScalar) -> Self:
        """Return one block for each window. `windows.elapsed` is in multiples of `time_unit`."""
        xp = get_namespace(windows.elapsed, windows.growth, time_unit)

        def accumulate(increments: AnyArray) -> AnyArray:
            sums = xp.cumsum(increments, axis=0, dtype=float if xp is np else None)
            return xp.concatenate([xp.zeros_like(increments[:1]), sums.astype(increments.dtype)])

        return cls(
            times=accumulate(windows.elapsed) * time_unit,
            growth=accumulate(windows.growth),
            rank_deficient_count=xp.sum(windows.rank_deficient_count, axis=0),
            step_count=xp.sum(windows.step_count),
        )

    @classmethod
    def empty(cls, tangent_count: int, dtype: np.dtype, block_count: int) -> Self:
        """Return a series of zero duration."""
        zeros = np.zeros((block_count + 1, tangent_count), dtype)
        return cls(
            times=zeros[:, 0], growth=zeros, rank_deficient_count=zeros[0], step_count=dtype.type(0)
        )

    @property
    def block_count(self) -> int:
        """The number of blocks, including padding."""
        return len(self.times) - 1

    @property
    def duration(self) -> Float[AnyArray, ""]:
        return self.times[-1]

    @property
    def mean(self) -> Float[AnyArray, " k"]:
        """The mean growth rates G(T) / T over the duration T, which estimate the exponents."""
        return self.growth[-1] / self.duration

    def make_empty(self) -> GrowthSeries:
        """Return a series of zero duration with the same shapes and dtypes."""
        return jax.tree.map(get_namespace(self).zeros_like, self)

    def pad(self, block_count: int) -> GrowthSeries:
        """Append blocks of zero length until there are `block_count`."""
        if block_count == self.block_count:
            return self
        indices = np.minimum(np.arange(block_count + 1), self.block_count)
        return self._replace(times=self.times[indices], growth=self.growth[indices])

    def concatenate(self, later: GrowthSeries) -> GrowthSeries:
        """Return this series followed by `later`, downsampled to the shape of `later`."""
        xp = get_namespace(self, later)
        combined = GrowthSeries(
            times=xp.concatenate([self.times, self.duration + later.times[1:]]),
            growth=xp.concatenate([self.growth, self.growth[-1] + later.growth[1:]]),
            rank_deficient_count=self.rank_deficient_count + later.rank_deficient_count,
            step_count=self.step_count + later.step_count,
        )
        return combined.downsample(later.block_count)

    def downsample(self, block_count: int) -> GrowthSeries:
        """Merge into at most `block_count` blocks of about equal length, and pad to that count."""
        xp = get_namespace(self)
        used_count = xp.clip(xp.sum(xp.diff(self.times) > 0), 1, block_count)
        targets = xp.minimum(np.arange(block_count + 1), used_count) / used_count * self.duration
        midpoints = (self.times[:-1] + self.times[1:]) / 2
        nearest = xp.searchsorted(midpoints, targets.astype(self.times.dtype))
        return self._replace(times=self.times[nearest], growth=self.growth[nearest])
