"""From the arguments of an analysis to a `Problem`: validation, precision, device and runner."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from lyapjax.compiler.backend import get_backend
from lyapjax.compiler.layout import AbstractLayout
from lyapjax.compiler.manual_axes import erase_varying_axes
from lyapjax.core.devices import get_local_devices, has_float64_support, use_cpu
from lyapjax.core.formatting import format_value
from lyapjax.core.memory import require_memory
from lyapjax.core.progress import Progress
from lyapjax.core.status import Status
from lyapjax.core.tracers import get_namespace, is_inside_jit, is_traced, is_typed_key
from lyapjax.core.typing import AnyArray, BoolScalar, IntScalar
from lyapjax.core.validation import as_seed
from lyapjax.dynamics.system import System
from lyapjax.engine.diagnostics.derivative_check import build_checked_stepper
from lyapjax.engine.drivers.options import RunOptions, RunSpec, Tangents
from lyapjax.engine.execution.eager import EagerRunner
from lyapjax.engine.execution.runner import AbstractRunner
from lyapjax.engine.execution.traced import TracedRunner
from lyapjax.engine.qr.cycle import QRLoop
from lyapjax.engine.qr.state import (
    MAX_TOTAL_STEPS,
    Amplification,
    OrbitState,
    WindowResults,
    make_random_tangents,
)
from lyapjax.engine.qr.window_loop import MAX_WINDOW_COUNT
from lyapjax.equations.state_structure import StateStructure
from lyapjax.statistics.growth_series import BLOCK_COUNT
from lyapjax.steppers.base import AbstractStepper

_WORKING_COPY_COUNT = 24
"""Of the state and its tangents: the stages, their sums and the workspace of the QR step."""
_STATE_COPIES_PER_BLOCK = 4
_CHUNK_TABLE_ELEMENTS = 2**17
_MAX_COPIED_ELEMENTS = 2**18
"""A larger parameter stays on the device, since copying it for every chunk would be slow."""
_MAX_CPU_ROUTED_ELEMENTS = 4096
"""A smaller problem runs on a CPU, where a step is faster than an accelerator's kernel launch."""
_PARAMETERS_PER_ELEMENT = 64
"""The number of parameters that count as one element of the state for that choice."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """A stepper, an initial condition, and the runner that executes them."""

    stepper: AbstractStepper
    runner: AbstractRunner
    state_structure: StateStructure
    start: Float[AnyArray, " n"]
    t0: Float[AnyArray, ""]
    seed: IntScalar
    is_valid: BoolScalar = True
    """False if a traced argument has a value that an eager call would reject."""
    block_count: int = BLOCK_COUNT
    """The number of partial sums that an average keeps."""

    @property
    def is_batched(self) -> bool:
        return self.runner.is_batched

    @property
    def is_traced(self) -> bool:
        return self.runner.is_traced

    @property
    def eager_runner(self) -> EagerRunner | None:
        """The runner, if it can start ensembles, record tangents and write checkpoints."""
        return self.runner if isinstance(self.runner, EagerRunner) else None

    def require_eager(self, name: str, remedy: str) -> EagerRunner:
        """Return the eager runner, or raise `TypeError` for the feature `name`."""
        if self.eager_runner is None:
            raise make_tracing_error(name, remedy)
        return self.eager_runner

    def stop_gradient(self) -> Problem:
        stepper, start, t0 = jax.lax.stop_gradient((self.stepper, self.start, self.t0))
        return dataclasses.replace(self, stepper=stepper, start=start, t0=t0)

    def init_orbit(
        self, stepper: AbstractStepper, tangents: Float[AnyArray, "k n"] | None = None
    ) -> OrbitState:
        """Return the orbit at `t0`. By default the tangents are random and orthonormal."""
        if tangents is None:
            tangents = make_random_tangents(stepper, self.seed, stepper.dtype)
        orbit = self.runner.apply(OrbitState.init, stepper, self.start, self.t0, tangents)
        if not self.is_traced:
            return orbit
        if stepper.layout.tangent_count:
            zero = stepper.dtype.type(0)
            orbit = orbit._replace(amplification=Amplification(current=zero, peak=zero))
        code = jnp.where(self.is_valid, 0, Status.INVALID_INPUT.code)
        return self.runner.check_failure(stepper, orbit, code)


class _Setup(NamedTuple):
    """The parts of a `Problem` that depend on the precision."""

    stepper: AbstractStepper
    start: Float[AnyArray, " n"]
    t0: Float[AnyArray, ""]
    has_valid_jvp: BoolScalar


@contextlib.contextmanager
def prepare_problem(
    system: System, x0: PyTree, spec: RunSpec, options: RunOptions, orbit_count: int = 1
) -> Iterator[Problem]:
    """Validate the arguments, and yield the `Problem` within its precision and default device.

    The runner is traced if any input is, and otherwise eager. `orbit_count` is the number of orbits
    that will run, which decides between a CPU and an accelerator.
    """
    check_system(system)
    for name, length in spec.lengths.items():
        system.length(name, length)
    state, seed = system.start(x0), as_seed(options.seed)
    structure = StateStructure.from_state(state)
    k = 0
    if spec.tangents is not Tangents.NONE:
        k = system.count_tangents(
            structure.size, options.k if spec.tangents is Tangents.LEADING else 1
        )
    build_setup = functools.partial(_build_setup, system, state, structure, seed, k, spec, options)
    loop = QRLoop(spec.factorize)

    if not (is_traced((system, state, seed, spec.lengths, spec.other_inputs)) or is_inside_jit()):
        column_count = (options.k or structure.size) if spec.tangents is Tangents.COLUMNS else k
        with (
            _use_fastest_device(system, structure.size * (column_count + 1) * orbit_count),
            contextlib.closing(Progress(options.progress)) as progress,
        ):
            dtype = _choose_dtype(options.dtype, has_float64=has_float64_support())
            with jax.enable_x64(dtype == np.float64):
                stepper, start, t0, _ = build_setup(dtype)
                if not is_traced(stepper):  # The function may close over a tracer.
                    capacity = _choose_capacity(stepper, spec)
                    runner = EagerRunner(
                        loop, capacity, start, progress, max_steps=options.max_steps
                    )
                    stepper = _place_parameters(stepper)
                    with np.errstate(all="ignore"):  # As in JAX, unused branches may divide by 0.
                        yield Problem(
                            stepper, runner, structure, start, t0, seed, True, spec.block_count
                        )
                    return

    if options.checkpoint is not None:
        raise ValueError("Nothing can be written under jit, vmap or grad. Omit `checkpoint`.")
    has_float64 = jnp.result_type(float) == np.float64
    setup = build_setup(_choose_dtype(options.dtype, has_float64=has_float64))
    stepper = erase_varying_axes(setup.stepper)  # The function may close over a varying value.
    is_valid = _validate_traced_inputs(system, setup._replace(stepper=stepper), spec)
    traced_runner = TracedRunner(loop, setup.start, max_steps=options.max_steps)
    yield Problem(stepper, traced_runner, structure, setup.start, setup.t0, seed, is_valid)


def check_system(system: object) -> None:
    if not isinstance(system, System):
        raise TypeError(
            "`system` must be a system such as Flow(f, x0=...) or lj.systems.lorenz63(), not "
            f"{format_value(system)}."
        )


def make_tracing_error(name: str, remedy: str) -> TypeError:
    return TypeError(
        f"{name} plans its run in Python, so it cannot run under jit, vmap or grad. {remedy}"
    )


def count_working_elements(layout: AbstractLayout, block_count: int) -> int:
    """Return the number of array elements that the run of one orbit allocates."""
    copy_count = _WORKING_COPY_COUNT * (layout.tangent_count + 1)
    return layout.state_size * (copy_count + _STATE_COPIES_PER_BLOCK * block_count)


def _build_setup(
    system: System,
    state: PyTree,
    structure: StateStructure,
    seed: IntScalar,
    k: int,
    spec: RunSpec,
    options: RunOptions,
    dtype: np.dtype,
) -> _Setup:
    start = structure.flatten(state, dtype)
    t0 = get_namespace(system.t0).asarray(system.t0, dtype)
    prepared = system.prepared(state, seed, spec.accuracy, spec.lengths.get("interval"))
    build_stepper = functools.partial(prepared.stepper, structure, start, k, spec.accuracy)
    has_valid_jvp: BoolScalar = True
    if spec.tangents is Tangents.NONE:
        stepper = build_stepper()
    else:
        stepper, has_valid_jvp = build_checked_stepper(build_stepper, system, structure, start, t0)
    if spec.tangents is Tangents.COLUMNS:
        column_count = System.count_tangents(system, stepper.layout.state_size, options.k)
        stepper = stepper.with_tangent_count(column_count)

    layout = stepper.layout
    require_memory(
        count_working_elements(layout, spec.block_count),
        dtype,
        f"{layout.tangent_count} tangents of {layout.state_size} variables",
        "Pass a smaller `k`",
    )
    _check_step_counts(stepper, spec)
    return _Setup(stepper, start, t0, has_valid_jvp)


def _use_fastest_device(
    system: System, element_count: int
) -> contextlib.AbstractContextManager[object]:
    """Move a small problem from an accelerator to a CPU, unless the user has chosen a device."""
    if get_backend().is_host or jax.config.jax_default_device is not None:
        return contextlib.nullcontext()
    parameter_count = sum(map(np.size, jax.tree.leaves(system)))
    size = element_count + parameter_count / _PARAMETERS_PER_ELEMENT
    return use_cpu() if size <= _MAX_CPU_ROUTED_ELEMENTS else contextlib.nullcontext()


def _choose_capacity(stepper: AbstractStepper, spec: RunSpec) -> int:
    """Return the maximum number of windows in one chunk."""
    row_count = _CHUNK_TABLE_ELEMENTS // WindowResults.get_row_width(stepper) + 1
    return min(row_count, MAX_WINDOW_COUNT if spec.has_many_windows else BLOCK_COUNT)


def _place_parameters(stepper: AbstractStepper) -> AbstractStepper:
    """Return `stepper` with its large parameters on the device that will run it."""
    is_moved_to_cpu = get_backend().is_host and jax.default_backend() != "cpu"

    def place_leaf(leaf: AnyArray) -> AnyArray:
        if is_moved_to_cpu and is_typed_key(leaf):
            leaf = jax.device_put(leaf, get_local_devices()[0])
        elif is_moved_to_cpu:
            leaf = np.asarray(leaf)
        return jax.device_put(leaf) if np.size(leaf) > _MAX_COPIED_ELEMENTS else leaf

    return dataclasses.replace(stepper, equations=jax.tree.map(place_leaf, stepper.equations))


def _choose_dtype(requested: DTypeLike | None, *, has_float64: bool) -> np.dtype:
    if requested is None:
        return np.dtype(np.float64 if has_float64 else np.float32)
    try:
        dtype = np.dtype(requested)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"`dtype` must be 'float32' or 'float64', not {format_value(requested)}.")
    if dtype == np.float64 and not has_float64:
        raise ValueError(
            "`dtype` is float64, which is not available here. Under jit, vmap or grad, enable "
            "it with jax.config.update('jax_enable_x64', True). A TPU does not support it."
        )
    return dtype


def _validate_traced_inputs(system: System, setup: _Setup, spec: RunSpec) -> BoolScalar:
    """Return whether the traced inputs pass the checks that an eager call makes on their values."""
    is_valid = (
        jnp.all(jnp.isfinite(setup.start)) & (setup.stepper.time_unit > 0) & setup.has_valid_jvp
    )
    for length in spec.lengths.values():
        if length is not None and is_traced(length):
            is_valid &= jnp.isfinite(length) & (length >= 0)
            is_valid &= (length == jnp.round(length)) | (not system.counts_iterations)
    return is_valid


def _check_step_counts(stepper: AbstractStepper, spec: RunSpec) -> None:
    """Reject more fixed steps than floating point can count, or than any machine could take."""
    for name, length in spec.lengths.items():
        if stepper.traits.is_adaptive or length is None or is_traced((length, stepper.time_unit)):
            continue
        # Each window counts its steps in floating point.
        window_count = spec.block_count if name == "duration" else 1
        max_steps = min(2 * window_count / float(np.finfo(stepper.dtype).eps), MAX_TOTAL_STEPS)
        step_count = length / float(stepper.time_unit)
        if step_count > max_steps:
            remedy = "." if stepper.traits.is_discrete else ", or increase `dt`."
            raise ValueError(
                f"`{name}` = {length:g} is {step_count:.3g} steps, over the limit of "
                f"{max_steps:.3g} in {stepper.dtype}. Reduce it{remedy}"
            )
