"""Local Lyapunov exponents along an orbit."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.typing import DTypeLike

from lyapjax.analysis.window_plan import WindowPlan, make_measurement
from lyapjax.analysis.windows import make_window_lengths, make_window_times
from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.tracers import is_traced
from lyapjax.core.typing import AnyArray, FloatScalar, Json
from lyapjax.dynamics.system import System
from lyapjax.engine.diagnostics.failures import is_singular
from lyapjax.engine.drivers.checkpointing import checkpoint_windows
from lyapjax.engine.drivers.measurement import (
    CheckedMeasurement,
    Measurement,
    mask_with_nan,
    run_measurement,
)
from lyapjax.engine.drivers.options import RunOptions, RunSpec
from lyapjax.engine.drivers.problem import Problem, prepare_problem
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.results.local_exponents import LocalExponents
from lyapjax.steppers.base import AbstractStepper, Accuracy
from lyapjax.storage.digest import compute_digest

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree

_ACCURACY = Accuracy(short_run=1e-9, long_run=1e-5)


@support_shard_map
def local_exponents(
    system: System,
    x0: PyTree = None,
    *,
    duration: float | None = None,
    interval: float | None = None,
    transient: float | None = None,
    k: int | None = None,
    along: PyTree = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> LocalExponents:
    """Compute the growth rate ln Rᵢᵢ / interval of each tangent vector in consecutive windows.

    The rates are measured in the Euclidean norm. The mean of column i converges to the i-th
    Lyapunov exponent (Ayers et al., QJRMS 149, 2023).

    Args:
        duration: The time to cover. A remainder shorter than `interval` is omitted.
        interval: The length of a window. The default is one iteration, or one step `dt`.
        along: A trajectory to follow instead of a free run: an array of states with time as its
            leading axis, or an object with `.times` and `.states`. Its first windows serve as the
            transient.

    The other arguments are those of `spectrum`.

    Example:
        >>> import lyapjax as lj
        >>> lorenz = lj.systems.lorenz63().replace(dt=0.01)
        >>> lj.local_exponents(lorenz, duration=40, interval=0.04).exponents.shape
        (1000, 3)
    """
    options = RunOptions(k=k, seed=seed, dtype=dtype, progress=progress, checkpoint=checkpoint)
    return compute_local_exponents(
        system, x0, duration, interval, transient, options, sort_by_mean=True, along=along
    )


def compute_local_exponents(
    system: System,
    x0: PyTree,
    duration: float | None,
    interval: float | None,
    transient: float | None,
    options: RunOptions,
    *,
    sort_by_mean: bool,
    along: PyTree = None,
) -> LocalExponents:
    """Compute `local_exponents`, with the columns sorted by their means only if `sort_by_mean`.

    Otherwise they are in the order of the tangents, which does not depend on the length of the run.
    """
    plan = WindowPlan.from_arguments(
        system, x0, duration=duration, interval=interval, transient=transient, along=along
    )
    spec = RunSpec(_ACCURACY, plan.named_lengths, has_many_windows=True)
    with prepare_problem(plan.system, x0, spec, options) as problem:
        measurement = _measure_windows(problem, plan, options.checkpoint)
        windows, failure = measurement.result, measurement.failure

        selection = plan.select_windows(plan.count_transient_windows(windows.growth), 0)
        if plan.supplied is not None:
            windows = jax.tree.map(lambda x: x[selection], windows)
        times = _compute_end_times(problem, plan, problem.t0 + measurement.transient, selection)
        lengths = plan.get_window_lengths(selection)
        exponents = _compute_exponents(problem, windows, lengths, sort_by_mean=sort_by_mean)
        return LocalExponents(
            times=times,
            states=problem.state_structure.unflatten(mask_with_nan(failure, windows.states)),
            exponents=mask_with_nan(failure, exponents),
            status_code=failure,
        )


def _measure_windows(
    problem: Problem, plan: WindowPlan, checkpoint: str | os.PathLike[str] | None
) -> CheckedMeasurement[WindowResults]:
    # These keys are stored in checkpoints.
    settings: dict[str, Json] = {"interval": plan.interval, "transient": plan.transient}
    if plan.supplied is None:
        assert plan.interval is not None
        window_lengths = make_window_lengths(problem, plan.interval, plan.window_count)
        override_states, transient = None, plan.transient
    else:
        window_lengths, override_states = plan.supplied.encode_windows(problem)
        transient = 0.0  # The transient is among the supplied windows.
        is_static = plan.transient is not None and not is_traced((plan.transient, plan.duration))
        if problem.is_traced and not is_static:
            raise TypeError(
                "With `along`, `transient` and `duration` set the shape of the result. Under jit, "
                "vmap or grad, pass `transient`, and pass both as plain numbers."
            )
        if checkpoint:
            settings["along"] = compute_digest(window_lengths, override_states)

    def measure(stepper: AbstractStepper, orbit: OrbitState) -> Measurement[WindowResults]:
        orbit, windows = problem.runner.advance(
            stepper, orbit, window_lengths, label="local exponents", override_states=override_states
        )
        return make_measurement(problem, stepper, orbit, windows, result=windows)

    with checkpoint_windows(checkpoint, plan.system, problem, "local_exponents", settings):
        return run_measurement(
            problem, measure, transient=transient, duration=plan.duration, allow_rescaling=False
        )


def _compute_end_times(
    problem: Problem, plan: WindowPlan, start_time: FloatScalar, selection: slice
) -> Float[AnyArray, " windows"]:
    if plan.supplied is not None:
        end_times = np.cumsum(plan.supplied.window_lengths)[selection]
        return start_time + end_times.astype(problem.start.dtype)
    assert plan.interval is not None
    return make_window_times(problem, start_time, plan.interval, range(1, plan.window_count + 1))


def _compute_exponents(
    problem: Problem,
    windows: WindowResults,
    lengths: Float[np.ndarray, "windows 1"] | float,
    *,
    sort_by_mean: bool,
) -> Float[AnyArray, "windows k"]:
    """Return the growth rates, with −∞ in the windows where the Jacobian is singular."""
    xp, stepper, dtype = problem.runner.xp, problem.stepper, problem.start.dtype
    exponents = (windows.growth / lengths).astype(dtype, copy=False)
    # The order uses the finite rates. A matrix product is faster than NumPy's sum over the rows.
    order = xp.argsort(-(xp.ones(len(exponents), dtype) @ exponents), stable=True)
    if stepper.traits.is_discrete or stepper.traits.can_collapse:
        is_collapsed = is_singular(stepper, windows.rank_deficient_count, lengths)
        exponents = xp.where(is_collapsed, -np.inf, exponents)
    if sort_by_mean and (is_traced(order) or np.any(np.diff(order) < 0)):
        exponents = exponents[:, order]
    return exponents
