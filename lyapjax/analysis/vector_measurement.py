"""The computation of `Vectors`: a recorded forward run, followed by a second pass over it.

The forward run has margins around the reported windows. The vectors converge over the *transient*
before those windows, and over the *horizon* after them.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from lyapjax.analysis.supplied_trajectory import SuppliedTrajectory
from lyapjax.analysis.window_plan import WindowPlan, make_measurement
from lyapjax.core.memory import require_memory
from lyapjax.core.status import ComputationError, Status
from lyapjax.core.typing import AnyArray
from lyapjax.engine.diagnostics.failures import is_singular
from lyapjax.engine.drivers.measurement import Measurement, run_measurement
from lyapjax.engine.drivers.problem import Problem
from lyapjax.engine.drivers.transient import run_transient
from lyapjax.engine.execution.threads import submit_task
from lyapjax.engine.qr.alignment import estimate_misalignment
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.engine.vectors.alignment import count_alignment_windows, run_until_aligned
from lyapjax.engine.vectors.kinds import VECTOR_KINDS, VectorKind
from lyapjax.engine.vectors.recording import (
    DeferredVectors,
    ForwardRecording,
    RecordedSegment,
    SegmentVectors,
)
from lyapjax.engine.vectors.singular import factorize_norm, generate_singular_vectors
from lyapjax.results.vectors import Vectors
from lyapjax.steppers.base import AbstractStepper

if TYPE_CHECKING:
    from jaxtyping import Float

_MAX_PENDING_SEGMENTS = 3
"""The segments that other threads may be processing while the backward pass continues."""
_HORIZON_TOLERANCE = 1e-6
"""The relative difference that is allowed between `horizon` and a multiple of the interval."""


class VectorRequest(NamedTuple):
    """The validated arguments of `vectors`."""

    problem: Problem
    plan: WindowPlan
    k: int
    """The number of vectors to report. The stepper may have one more tangent."""
    horizon: float | None


class _Margins(NamedTuple):
    """The parts of the orbit that are needed outside the reported windows."""

    needs_past: bool = False
    needs_future: bool = False
    extra_window_count: int = 0
    """The number of ordinary windows after the last reported one."""


class _ForwardRun(NamedTuple):
    recording: ForwardRecording
    windows: WindowResults
    """The results of all recorded windows."""
    selection: slice
    """The windows to report."""
    past_growth: Float[np.ndarray, " k"]
    """The growth of the tangents before those windows."""
    future_growth: Float[np.ndarray, " k"]
    """The growth after them, which is meaningful only for margins that need the future."""


def compute_asymptotic_vectors(request: VectorRequest, kind_name: str) -> Vectors:
    """Return the vectors of one of the `VECTOR_KINDS`."""
    kind, k = VECTOR_KINDS[kind_name], request.k
    run = _run_forward(request, _Margins(kind.needs_past, kind.needs_future))
    output = _run_backward(request, run, kind)

    error = np.zeros(k)
    if kind.needs_past:
        error = np.maximum(error, estimate_misalignment(run.past_growth)[:k])
    if kind.needs_future:
        error = np.maximum(error, estimate_misalignment(run.future_growth)[:k])

    stepper, windows = run.recording.stepper, run.windows
    if stepper.traits.is_discrete or stepper.traits.can_collapse:
        is_collapsed = is_singular(
            stepper,
            windows.rank_deficient_count[run.selection],
            windows.elapsed[run.selection, None],
        )
        output.growth[is_collapsed[:, :k]] = -np.inf
    return _make_result(request, run, kind_name, output, error, windows_per_growth=1)


def compute_singular_vectors(request: VectorRequest, norm: ArrayLike | None) -> Vectors:
    """Return the right singular vectors of the propagator over `request.horizon`."""
    problem, k, n = request.problem, request.k, request.problem.state_structure.size
    if problem.stepper.traits.dimension != n:
        raise TypeError(
            "Singular vectors need one tangent for each variable, which a delay equation or a "
            "Poincaré map does not have. Pass `kind='forward'`."
        )
    horizon_window_count = _count_horizon_windows(request)
    require_memory(
        (3 * horizon_window_count + 200) * n**2,  # Matrices over the horizon, and the workspace.
        np.dtype(float),
        f"Singular vectors of {n} variables",
        "Pass `kind='forward'`",
    )
    norm_factor = factorize_norm(norm, n)
    run = _run_forward(request, _Margins(extra_window_count=horizon_window_count - 1))

    # A second run follows the same states, with n tangents that are factorized in every window.
    first_window = run.selection.start
    restarted = dataclasses.replace(
        problem,
        start=_get_boundary_states(run)[first_window],
        t0=_compute_boundary_times(request.plan, run)[first_window],
    )
    stepper = run.recording.stepper.with_tangent_count(n)
    recording = ForwardRecording(
        run.recording.runner, stepper, restarted.init_orbit(stepper), allow_deferral=False
    )
    covered = slice(first_window, run.selection.stop + horizon_window_count - 1)
    lengths, states = run.windows.elapsed[covered], run.windows.states[covered]

    output, start = _allocate_output(request, run), 0
    for batch in generate_singular_vectors(
        recording, lengths, states, horizon_window_count, norm_factor
    ):
        rows = slice(start, start + len(batch.vectors))
        output.vectors[rows], output.growth[rows] = batch.vectors[..., :k], batch.growth[:, :k]
        start = rows.stop
    return _make_result(request, run, "singular", output, np.zeros(k), horizon_window_count)


def _count_horizon_windows(request: VectorRequest) -> int:
    if request.horizon is None:
        return 1
    ratios = request.horizon / request.plan.get_window_lengths(slice(None))
    window_count = round(float(np.max(ratios)))
    if not np.allclose(ratios, window_count, rtol=_HORIZON_TOLERANCE, atol=0):
        raise ValueError(
            f"`horizon` = {request.horizon:g} must be an integer multiple of the interval, and all "
            "intervals must be equal."
        )
    return window_count


def _run_forward(request: VectorRequest, margins: _Margins) -> _ForwardRun:
    """Record the orbit with its margins, and apply the self-checks to it."""
    problem, supplied = request.problem, request.plan.supplied

    def measure(stepper: AbstractStepper, orbit: OrbitState) -> Measurement:
        assert problem.eager_runner
        recording = ForwardRecording(problem.eager_runner, stepper, orbit)
        if supplied is None:
            run = _record_free_run(request, recording, margins)
        else:
            run = _record_supplied_run(request, supplied, recording, margins)
        return make_measurement(problem, stepper, recording.orbit, run.windows, result=run)

    return run_measurement(
        problem, measure, transient=0.0, duration=None, allow_rescaling=False
    ).result


def _record_free_run(
    request: VectorRequest, recording: ForwardRecording, margins: _Margins
) -> _ForwardRun:
    """Record a free run. All kinds take the same transient, and so report the same orbit."""
    plan, stepper = request.plan, recording.stepper

    def run_margin(length: float | None, *, discard: bool) -> Float[np.ndarray, " k"]:
        if length is None:
            return run_until_aligned(recording, discard=discard)
        return recording.extend(np.full(int(length > 0), stepper.to_time_units(length)))

    if plan.transient is None:  # The state must reach its attractor before the alignment counts.
        problem = dataclasses.replace(request.problem, runner=recording.runner)
        recording.orbit = run_transient(problem, stepper, recording.orbit, None, plan.duration)
    past_growth = run_margin(plan.transient, discard=True)
    recording.discard_segments()

    selection = plan.select_windows(0, margins.extra_window_count)
    window_length = stepper.to_time_units(plan.get_window_lengths(selection))
    recording.extend(np.broadcast_to(window_length, plan.window_count + margins.extra_window_count))
    future_growth = run_margin(request.horizon if margins.needs_future else 0, discard=False)
    windows = recording.concatenate_windows()
    return _ForwardRun(recording, windows, selection, past_growth, future_growth)


def _record_supplied_run(
    request: VectorRequest,
    supplied: SuppliedTrajectory,
    recording: ForwardRecording,
    margins: _Margins,
) -> _ForwardRun:
    """Record the whole supplied trajectory, and take the margins from its two ends."""
    window_lengths, override_states = supplied.encode_windows(request.problem)
    recording.extend(window_lengths, override_states=override_states)
    plan, windows = request.plan, recording.concatenate_windows()

    has_transient = margins.needs_past or plan.transient is not None
    leading_count = plan.count_transient_windows(windows.growth) if has_transient else 0
    if not margins.needs_future:
        trailing_count = margins.extra_window_count
    elif request.horizon is None:
        trailing_count = count_alignment_windows(windows.growth[::-1])
    else:
        trailing_count = supplied.count_covering_windows(request.horizon, from_end=True)

    selection = plan.select_windows(leading_count, trailing_count)
    past_growth = np.sum(windows.growth[: selection.start], axis=0)
    future_growth = np.sum(windows.growth[selection.stop :], axis=0)
    return _ForwardRun(recording, windows, selection, past_growth, future_growth)


def _run_backward(request: VectorRequest, run: _ForwardRun, kind: VectorKind) -> SegmentVectors:
    """Return the vectors at the start of each reported window, and their growth over it."""
    k, selection = request.k, run.selection
    output = _allocate_output(request, run)
    backward_pass = kind.make_pass(run.recording, k, request.problem.seed)

    def store_vectors(segment: RecordedSegment, compute_vectors: DeferredVectors) -> None:
        result = compute_vectors()
        bounds = np.array([segment.first_window, segment.end_window])
        bounds = np.clip(bounds, selection.start, selection.stop)
        output_rows = slice(*(bounds - selection.start))
        segment_rows = slice(*np.maximum(bounds - segment.first_window, 0))
        output.vectors[output_rows] = result.vectors[segment_rows, :, :k]
        output.growth[output_rows] = result.growth[segment_rows, :k]

    pending_tasks: collections.deque[Callable[[], None]] = collections.deque()
    for segment in run.recording.iterate_backward(selection.start):
        pending_tasks.append(submit_task(store_vectors, segment, backward_pass(segment)))
        if len(pending_tasks) > _MAX_PENDING_SEGMENTS:
            wait_for_task = pending_tasks.popleft()
            wait_for_task()
    for wait_for_task in pending_tasks:
        wait_for_task()

    if not np.isfinite(output.growth).all():
        raise ComputationError(
            "The vectors have become parallel to within rounding error, or one has vanished. "
            f"Reduce `k`, which is {k}, or pass `kind='backward'`.",
            Status.PRECISION_LOST,
        )
    return output


def _allocate_output(request: VectorRequest, run: _ForwardRun) -> SegmentVectors:
    window_count = run.selection.stop - run.selection.start
    n, k, dtype = request.problem.stepper.layout.state_size, request.k, request.problem.start.dtype
    return SegmentVectors(np.empty((window_count, n, k), dtype), np.empty((window_count, k), dtype))


def _make_result(
    request: VectorRequest,
    run: _ForwardRun,
    kind_name: str,
    output: SegmentVectors,
    error: Float[np.ndarray, " k"],
    windows_per_growth: int,
) -> Vectors:
    """Return the `Vectors` of `output`, whose growth is converted to rates in place."""
    exponents = output.growth
    exponents /= request.plan.get_window_lengths(run.selection) * windows_per_growth
    states = _get_boundary_states(run)[run.selection]
    return Vectors(
        status_code=np.int32(Status.OK.code),
        times=_compute_boundary_times(request.plan, run)[run.selection],
        states=request.problem.state_structure.unflatten(states),
        vectors=output.vectors,
        exponents=exponents,
        error=error,
        kind=kind_name,
    )


def _compute_boundary_times(plan: WindowPlan, run: _ForwardRun) -> Float[AnyArray, " windows+1"]:
    recording = run.recording
    start_time = recording.segments[0].orbit.get_time(recording.stepper)
    if plan.supplied is not None:
        return start_time + np.cumsum([0, *plan.supplied.window_lengths])
    interval = plan.get_window_lengths(run.selection)
    return start_time + interval * np.arange(recording.window_count + 1)


def _get_boundary_states(run: _ForwardRun) -> Float[np.ndarray, "windows+1 variables"]:
    variable_count = run.recording.stepper.traits.variable_count
    first_state = run.recording.segments[0].orbit.point.state[:variable_count]
    return np.concatenate([first_state[None], run.windows.states])
