"""Data sets of examples, and their division into training, validation and test sets."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Real

from lyapjax.core.formatting import format_value
from lyapjax.core.validation import (
    as_array,
    check_finite_array,
    check_flag,
    check_integer,
    check_real_array,
    check_seed,
)

_GAP_FRACTION = 0.005
"""The fraction of the examples dropped between blocks, so that the exponents decorrelate."""
_FRACTION_SUM_TOLERANCE = 1e-6


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Inputs and targets in time order. Call `dataset` to generate one, or pass your own arrays.

    Example:
        >>> import numpy as np
        >>> Dataset(np.zeros((500, 6, 3)), np.zeros((500, 2)))
        Dataset(500 examples, inputs (6, 3), 2 targets)
    """

    inputs: Float[np.ndarray, " m *input_shape"]
    """Shape (m, history, n), oldest state first, or (m, features)."""
    targets: Float[np.ndarray, "m k"]
    """Shape (m, k). Targets of shape (m,) become one column."""
    _: dataclasses.KW_ONLY
    lags: tuple[int, ...] | None = None
    """The number of steps from each state of an input to the window's end, oldest state first."""
    exponents: tuple[int, ...] | None = None
    """The zero-based exponent index of each target. Defaults to the leading k."""
    overlap: int = 0
    """The number of preceding examples whose windows an input overlaps."""
    positions: Real[np.ndarray, " m"] | None = None
    """The index of each example in the original time series. Defaults to 0, 1, 2 and so on."""

    def __post_init__(self) -> None:
        inputs, targets = (
            check_finite_array("inputs", self.inputs),
            check_finite_array("targets", self.targets),
        )
        targets = targets[:, None] if targets.ndim == 1 else targets
        _check_shapes(inputs, targets)
        example_count, target_count = targets.shape
        history = inputs.shape[1] if inputs.ndim == 3 else 1
        lags = None if self.lags is None else check_lags(self.lags)
        if lags is not None and len(lags) != history:
            raise ValueError(f"`lags` has {len(lags)} entries, but an input has {history} states.")
        exponents = check_distinct_indices(
            "exponents", range(target_count) if self.exponents is None else self.exponents
        )
        if len(exponents) != target_count:
            raise ValueError(
                f"`exponents` has {len(exponents)} entries, but `targets` has {target_count} "
                "columns."
            )
        positions = np.arange(example_count) if self.positions is None else as_array(self.positions)
        if positions.shape != (example_count,) or positions.dtype.kind not in "iuf":
            raise ValueError(
                f"`positions` must be {example_count} real numbers, one for each example, "
                f"not {format_value(self.positions)}."
            )
        vars(self).update(
            inputs=inputs,
            targets=targets,
            lags=lags,
            exponents=exponents,
            overlap=max(check_integer("overlap", self.overlap, minimum=0), history - 1),
            positions=positions,
        )

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Self:
        """Return the examples selected by an integer, a slice, a mask or an array of indices."""
        index = [index] if isinstance(index, int | np.integer) else index
        arrays = {name: getattr(self, name)[index] for name in ("inputs", "targets", "positions")}
        return dataclasses.replace(self, **arrays)

    def __repr__(self) -> str:
        shape, count = self.inputs.shape[1:], self.targets.shape[1]
        return f"Dataset({len(self):,} examples, inputs {shape}, {count} target{'s' * (count > 1)})"

    @property
    def is_consecutive(self) -> bool:
        """Whether each example directly follows the previous one in time."""
        return self.positions is None or bool(np.all(np.diff(self.positions) == 1))

    def split(
        self,
        fractions: Sequence[float] = (0.6, 0.2, 0.2),
        *,
        shuffle: bool = False,
        seed: int = 0,
        gap: int | None = None,
    ) -> tuple[Self, ...]:
        """Return training, validation and test sets, which by default are contiguous in time.

        Args:
            fractions: The fraction of the examples in each set.
            shuffle: Assign the examples at random, as Ayers et al. do. Examples that are adjacent
                in time then fall into different sets, which can inflate a test score.
            gap: The number of examples dropped at the start of each block after the first.
                Defaults to `overlap` plus 0.5% of all examples, or to 0 with `shuffle`.
        """
        shuffle, seed = check_flag("shuffle", shuffle), check_seed(seed)
        weights = check_real_array("fractions", fractions)
        if weights.ndim != 1 or not np.all(weights > 0):
            raise ValueError(
                "`fractions` must be a list of positive numbers, such as [0.8, 0.2], "
                f"not {format_value(fractions)}."
            )
        if abs(weights.sum() - 1) > _FRACTION_SUM_TOLERANCE:
            raise ValueError(f"`fractions` must add up to 1, not {weights.sum():g}.")
        if gap is None:
            gap = 0 if shuffle else self.overlap + int(_GAP_FRACTION * len(self))
        gap = check_integer("gap", gap, minimum=0)
        stops = np.rint(np.cumsum(weights) * len(self)).astype(int)
        starts = np.array([0, *(stops[:-1] + min(gap, len(self)))])
        if np.any(starts >= stops):
            raise ValueError(
                f"{len(self)} examples are too few to split with a `gap` of {gap}. "
                "Use more examples or shorter lags."
            )
        ordered = self[np.random.default_rng(seed).permutation(len(self))] if shuffle else self
        return tuple(ordered[start:stop] for start, stop in zip(starts, stops, strict=True))


def check_distinct_indices(name: str, values: Sequence[int]) -> tuple[int, ...]:
    """Return `values` as a nonempty tuple of distinct nonnegative integers."""
    if as_array(values).ndim != 1 or not len(values):
        raise TypeError(
            f"`{name}` must be a list of integers, such as [0, 1], not {format_value(values)}."
        )
    indices = tuple(
        check_integer(f"{name}[{i}]", value, minimum=0) for i, value in enumerate(values)
    )
    if len(set(indices)) < len(indices):
        raise ValueError(f"`{name}` contains a duplicate: {list(indices)}. Pass each value once.")
    return indices


def check_lags(lags: Sequence[int]) -> tuple[int, ...]:
    """Return `lags` in descending order, which puts the oldest state first."""
    return tuple(sorted(check_distinct_indices("lags", lags), reverse=True))


def _check_shapes(inputs: np.ndarray, targets: np.ndarray) -> None:
    shapes = f"{inputs.shape} and {targets.shape}"
    if inputs.ndim not in (2, 3) or targets.ndim != 2 or len(inputs) != len(targets):
        raise ValueError(
            "`inputs` must have shape (m, history, n) or (m, features), and `targets` shape "
            f"(m, k), not {shapes}."
        )
    if not (inputs.size and targets.size):
        raise ValueError(f"`inputs` and `targets` must not be empty, but have shapes {shapes}.")
