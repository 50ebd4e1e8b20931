"""The back ends: how each type of device compiles the QR loop and runs orbits side by side."""

from __future__ import annotations

import abc
import enum
import functools
import logging
import math
from collections.abc import Callable, Hashable, Mapping
from typing import ClassVar, NamedTuple

import jax

from lyapjax.compiler.fusion import HAS_KERNEL_FUSION, has_reductions, is_fusible, run_as_kernel
from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.interpreter import Replacements
from lyapjax.compiler.layout import AbstractLayout, ScalarLayout
from lyapjax.compiler.polynomials import FLOW_REPLACEMENTS
from lyapjax.core.devices import is_cpu

_LOGGER = logging.getLogger(__name__)

_CPU_LANE_COUNT = 64
"""XLA unrolls a shorter loop instead of vectorizing it, and a longer one exceeds the L1 cache."""
_MAX_SCALARIZED_ELEMENTS = 42
"""In the state and the tangents of one orbit. More scalars take too long to compile."""

type CompilerOptions = Mapping[str, str | int]
type ChunkFunction[Result] = Callable[..., Result]
"""Takes `is_fused`, then one hashable static argument, and then pytrees of arrays."""

_WIDE_VECTORS: CompilerOptions = {"xla_cpu_prefer_vector_width": 512}
_NO_LIBRARY_CALLS: CompilerOptions = {"xla_cpu_experimental_ynn_fusion_type": ""}
_SINGLE_THREAD: CompilerOptions = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_NO_OPTIMIZATION: CompilerOptions = {"xla_backend_optimization_level": 0}


class Workload(enum.Enum):
    """A type of code outside the QR loop, which selects the options of the CPU compiler."""

    THROUGHPUT = enum.auto()
    """Long loops over arrays, which gain from the widest vector registers."""
    POSTPROCESSING = enum.auto()
    """Hundreds of small kernels, for which library calls only lengthen the compilation."""
    ONE_OFF = enum.auto()
    """The same for so little data that LLVM's optimization takes longer than the run."""


class LaneGroup(NamedTuple):
    """`lane_count` orbits that take their steps together, each stored in `layout`."""

    lane_count: int
    layout: AbstractLayout


class AbstractBackend(abc.ABC):
    """The decisions that depend on the type of device."""

    is_host: ClassVar[bool]
    """Whether arrays are in host memory, and parallel work needs threads."""
    has_cheap_branches: ClassVar[bool]
    """Whether a `lax.cond` that skips a short vector operation saves time."""
    has_exact_matmul: ClassVar[bool]
    """Whether a matrix product keeps every bit of its factors at the default precision."""
    needs_stage_barriers: ClassVar[bool]
    """Whether XLA would recompute a Runge-Kutta stage in each of its uses, without a barrier."""
    prefers_small_blocks: ClassVar[bool]
    """Whether a loop over blocks that fit the cache is faster than one large operation."""
    flow_replacements: ClassVar[Replacements]
    """Faster versions of primitives, for a vector field. They may differ in the last bit."""

    @abc.abstractmethod
    def can_fuse(self, hints: CompilationHints, layout: AbstractLayout) -> bool:
        """Return whether a loop over such steps is to be compiled as one kernel."""

    @abc.abstractmethod
    def choose_lanes(
        self, hints: CompilationHints, layout: AbstractLayout, max_element_count: int
    ) -> LaneGroup:
        """Return the fastest group of lanes.

        On an accelerator, their states and tangents total at most `max_element_count` elements.
        """

    @abc.abstractmethod
    def compile_chunk[Result](
        self, function: ChunkFunction[Result], hints: CompilationHints, layout: AbstractLayout
    ) -> Callable[..., Result]:
        """Return `function` compiled for eager calls, with `is_fused` supplied."""

    @abc.abstractmethod
    def get_compiler_options(self, workload: Workload) -> CompilerOptions:
        """Return the options for `jax.jit`, which accepts them only outside any transformation."""


class CpuBackend(AbstractBackend):
    """Compiles a small system's loop as one kernel, and vectorizes it across orbits."""

    is_host = True
    has_cheap_branches = True
    has_exact_matmul = True
    needs_stage_barriers = True
    prefers_small_blocks = True
    flow_replacements = FLOW_REPLACEMENTS

    def __init__(self) -> None:
        self._refused: set[Hashable] = set()

    def can_fuse(self, hints: CompilationHints, layout: AbstractLayout) -> bool:
        return is_fusible(hints, layout)

    def choose_lanes(
        self, hints: CompilationHints, layout: AbstractLayout, max_element_count: int
    ) -> LaneGroup:
        lane_layout = _choose_lane_layout(hints, layout)
        if lane_layout and self.can_fuse(hints, lane_layout):
            return LaneGroup(_CPU_LANE_COUNT, lane_layout)
        return LaneGroup(1, layout)

    def compile_chunk[Result](
        self, function: ChunkFunction[Result], hints: CompilationHints, layout: AbstractLayout
    ) -> Callable[..., Result]:
        """XLA may refuse the hints. The fallback gives the same result up to 25 times slower."""
        key = function, hints, layout
        if key in self._refused:
            return _jit_chunk(function, is_fused=False, is_tuned=False)
        is_fused = self.can_fuse(hints, layout)

        def call(*arguments: object) -> Result:
            try:
                return _jit_chunk(function, is_fused=is_fused, is_tuned=True)(*arguments)
            except jax.errors.JaxRuntimeError as error:
                # If this raises too, the cause is the user's function and not the hints.
                result = _jit_chunk(function, is_fused=False, is_tuned=False)(*arguments)
                self._refused.add(key)
                _LOGGER.warning(
                    "XLA refused a compilation hint, so this system runs more slowly: %s", error
                )
                return result

        return call

    def get_compiler_options(self, workload: Workload) -> CompilerOptions:
        if workload is Workload.THROUGHPUT:
            return _WIDE_VECTORS
        options = _NO_LIBRARY_CALLS if HAS_KERNEL_FUSION else {}
        return {**options, **_NO_OPTIMIZATION} if workload is Workload.ONE_OFF else options


class AcceleratorBackend(AbstractBackend):
    """Compiles with XLA's defaults, and gives each orbit a thread of a GPU or a lane of a TPU."""

    is_host = False
    has_cheap_branches = False
    has_exact_matmul = False
    needs_stage_barriers = False
    prefers_small_blocks = False
    flow_replacements: ClassVar[Replacements] = {}

    def can_fuse(self, hints: CompilationHints, layout: AbstractLayout) -> bool:
        return False

    def choose_lanes(
        self, hints: CompilationHints, layout: AbstractLayout, max_element_count: int
    ) -> LaneGroup:
        max_lane_count = max(max_element_count / _count_elements(layout), 1)
        lane_count = 2 ** math.floor(math.log2(max_lane_count))
        return LaneGroup(lane_count, _choose_lane_layout(hints, layout) or layout)

    def compile_chunk[Result](
        self, function: ChunkFunction[Result], hints: CompilationHints, layout: AbstractLayout
    ) -> Callable[..., Result]:
        return _jit_chunk(function, is_fused=False, is_tuned=False)

    def get_compiler_options(self, workload: Workload) -> CompilerOptions:
        return {}


_CPU_BACKEND, _ACCELERATOR_BACKEND = CpuBackend(), AcceleratorBackend()


def get_backend() -> AbstractBackend:
    """Return the back end of the calling thread's default device."""
    return _CPU_BACKEND if is_cpu() else _ACCELERATOR_BACKEND


def jit_for_workload[Result](
    function: Callable[..., Result], workload: Workload, **jit_options: object
) -> Callable[..., Result]:
    """Return `jax.jit(function)`, with the compiler options of each call's back end."""

    @functools.cache
    def jit_for_backend(backend: AbstractBackend) -> Callable[..., Result]:
        options = dict(backend.get_compiler_options(workload)) or None
        return jax.jit(function, compiler_options=options, **jit_options)  # type: ignore[call-overload]

    return lambda *arguments: jit_for_backend(get_backend())(*arguments)


def jit_with_wide_vectors[Result](
    function: Callable[..., Result], **jit_options: object
) -> Callable[..., Result]:
    return jit_for_workload(function, Workload.THROUGHPUT, **jit_options)


def run_traced_loop[Result](
    compute: Callable[[], Result], hints: CompilationHints, layout: AbstractLayout
) -> Result:
    """Return `compute()` inside a user's transformation, as one kernel if that is safe."""
    is_fused = get_backend().can_fuse(hints, layout) and not has_reductions(hints)
    return run_as_kernel(compute, is_fused=is_fused)


@functools.cache
def _jit_chunk[Result](
    function: ChunkFunction[Result], *, is_fused: bool, is_tuned: bool
) -> Callable[..., Result]:
    options = dict(_WIDE_VECTORS) if is_tuned else {}
    if is_fused:  # One kernel can neither call a library nor be divided among threads.
        options |= {**_NO_LIBRARY_CALLS, **_SINGLE_THREAD}
    bound = functools.partial(function, is_fused)
    return jax.jit(bound, static_argnums=0, compiler_options=options or None)


def _count_elements(layout: AbstractLayout) -> int:
    return layout.state_size * (layout.tangent_count + 1)


def _choose_lane_layout(hints: CompilationHints, layout: AbstractLayout) -> ScalarLayout | None:
    """Return the scalar form of `layout`, or None if the system is too large for one."""
    if _count_elements(layout) > _MAX_SCALARIZED_ELEMENTS or not hints.is_scalarizable:
        return None
    return ScalarLayout(layout.state_size, layout.tangent_count)
