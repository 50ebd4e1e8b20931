"""The interface between an analysis and the grid driver."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from lyapjax.analysis.grid.batch_problem import Batch
from lyapjax.core.cpu_count import count_usable_cpus
from lyapjax.core.memory import require_memory
from lyapjax.core.run_length import RunLength
from lyapjax.core.typing import AnyArray, Codes, FloatScalar, Json
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.checkpointing import checkpoint_windows
from lyapjax.engine.drivers.options import RunOptions, RunSpec
from lyapjax.engine.drivers.problem import Problem, prepare_problem
from lyapjax.engine.execution.batch_plan import BatchPlan
from lyapjax.engine.qr.state import WindowResults
from lyapjax.engine.qr.window_loop import MAX_WINDOW_COUNT
from lyapjax.steppers.base import AbstractStepper
from lyapjax.storage.checkpoint import Part

_TABLE_ELEMENTS = 2**19
"""In the window results of one batch. A larger table does not fit the cache."""
_MIN_ADAPTIVE_STEPS = 30
"""The assumed step count of a short adaptive run."""


class CellOutput(NamedTuple):
    """The result of one cell, for every task but the spectrum."""

    values: Float[AnyArray, ...]
    status_code: Codes
    time: FloatScalar | None = None
    """A time that the task reports besides its values."""

    @classmethod
    def make_template(
        cls, shape: tuple[int, ...], dtype: np.dtype, time_dtype: np.dtype | None = None
    ) -> CellOutput:
        time = None if time_dtype is None else time_dtype.type(0)
        return cls(np.broadcast_to(dtype.type(0), shape), np.int32(0), time)


class AbstractGridTask[Output](abc.ABC):
    """The measurement that `run_grid` makes in every cell.

    A subclass implements `spec`, `settings`, `make_template` and `measure`. It then gets
    batching, checkpoints, `max_steps`, several hosts and JAX's transformations from the driver.
    """

    name: str
    """Labels the progress bar, and identifies the analysis in a checkpoint."""
    has_costly_postprocessing: ClassVar[bool] = False
    """Whether the code around the QR loop takes long enough to be compiled on another core."""

    @property
    @abc.abstractmethod
    def spec(self) -> RunSpec: ...

    @property
    @abc.abstractmethod
    def settings(self) -> Mapping[str, Json]:
        """The arguments, other than the duration, that a checkpoint must match."""

    @abc.abstractmethod
    def make_template(self, problem: Problem) -> Output:
        """Return a pytree with the shapes and dtypes of one cell's output."""

    @abc.abstractmethod
    def measure(self, problem: Problem) -> Output:
        """Return the output of one orbit or of a batch, by means of `problem.runner`."""

    @property
    def window_count(self) -> int:
        """The largest number of windows in one call of `AbstractRunner.advance`."""
        return 1

    @property
    def length(self) -> RunLength | None:
        """The length of the run, if a checkpoint of a grid can be extended to a longer one."""
        return None

    def measure_system(self, system: System, options: RunOptions, orbit_count: int = 1) -> Output:
        """Return the output of one `system`, which may be one of `orbit_count` under `vmap`."""
        with prepare_problem(system, None, self.spec, options) as problem:
            _require_table_memory(problem.stepper, self.window_count, orbit_count)
            with checkpoint_windows(options.checkpoint, system, problem, self.name, self.settings):
                return self.measure(problem)

    def measure_batch(self, batch: Batch, earlier: Part | None) -> tuple[Output, np.ndarray | None]:
        """Return the output of a batch, and the records from which a longer run could continue."""
        return self.measure(batch.problem), None

    def plan_batches(
        self, plan: BatchPlan, stepper: AbstractStepper, cell_count: int
    ) -> tuple[BatchPlan, int]:
        """Return `plan` adapted to this task, and the number of windows in one schedule."""
        total_time = sum(self.spec.lengths.get(name) or 0 for name in ("duration", "transient"))
        step_count = max(
            _MIN_ADAPTIVE_STEPS * stepper.traits.is_adaptive,
            float(total_time) / float(stepper.time_unit),
            self.window_count,
        )
        # Powers of two let runs of similar length share a compilation.
        capacity = min(2 ** math.ceil(math.log2(self.window_count)), MAX_WINDOW_COUNT)
        row_count = _TABLE_ELEMENTS // WindowResults.get_row_width(stepper)
        max_size = min(cell_count, row_count / capacity) / 2
        plan = plan.amortize_overhead(step_count * stepper.hints.cost, max_size)
        capacity = min(capacity, 2 ** math.floor(math.log2(max(row_count // plan.size, 1))))
        orbit_count = min(count_usable_cpus() * plan.size, max(cell_count, plan.size))
        _require_table_memory(stepper, self.window_count, orbit_count)
        return plan, capacity


def _require_table_memory(stepper: AbstractStepper, window_count: int, orbit_count: int) -> None:
    """Check the memory of the window results, which hold more than the output does."""
    n, k = stepper.layout.state_size, stepper.layout.tangent_count
    row_width = WindowResults.get_row_width(stepper) + k * (n + k)
    copy_count = 3 if k or orbit_count > 1 else 1.5
    description = f"{window_count:,} values"
    if orbit_count > 1:
        description += f" for each of {orbit_count:,} orbits at once"
    remedy = "Pass a longer `interval` or a shorter `duration`"
    require_memory(
        copy_count * orbit_count * window_count * row_width, stepper.dtype, description, remedy
    )
