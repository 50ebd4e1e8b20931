"""What the user and an analysis function each ask of a run."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Callable, Mapping

from jax.typing import DTypeLike

from lyapjax.core.progress import check_progress
from lyapjax.core.tracers import is_traced
from lyapjax.core.validation import check_flag, check_integer, check_positive
from lyapjax.engine.qr.factorization import QRFactors, orthonormalize
from lyapjax.statistics.growth_series import BLOCK_COUNT
from lyapjax.steppers.base import Accuracy
from lyapjax.storage.files import as_path


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The arguments that the analysis functions share. See `spectrum` and `sweep`."""

    k: int | None = None
    seed: int = 0
    dtype: DTypeLike | None = None
    progress: bool | None = None
    checkpoint: str | os.PathLike[str] | None = None
    max_steps: float | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        if is_traced(self.max_steps):
            raise TypeError(
                "`max_steps` is traced. Pass a Python number, or make it a static argument."
            )
        if self.checkpoint is not None:
            as_path("checkpoint", self.checkpoint)
        vars(self).update(
            k=None if self.k is None else check_integer("k", self.k, minimum=1),
            progress=check_progress(self.progress),
            max_steps=check_positive("max_steps", self.max_steps),
            distributed=check_flag("distributed", self.distributed),
        )


class Tangents(enum.Enum):
    """The tangent vectors that a run carries."""

    NONE = enum.auto()
    LEADING = enum.auto()
    """One for each of the leading `k` exponents."""
    COLUMNS = enum.auto()
    """The first `k` columns of the fundamental matrix, over every element that is stepped."""


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """What an analysis needs of the engine."""

    accuracy: Accuracy
    lengths: Mapping[str, float | None]
    """The analysis's arguments that are lengths of time, by name."""
    tangents: Tangents = Tangents.LEADING
    has_many_windows: bool = False
    """Whether a chunk should hold as many windows as fit, instead of `BLOCK_COUNT`."""
    block_count: int = BLOCK_COUNT
    """The number of partial sums that an average keeps."""
    factorize: Callable[..., QRFactors] = orthonormalize
    other_inputs: object = None
    """A pytree of further arguments. If any is traced, so is the run."""
