"""Linear response: derivatives of the long-time exponents, also under chaos."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from lyapjax.analysis.grid.parameter_names import resolve_parameters
from lyapjax.analysis.response_sampling import ResponseSampler
from lyapjax.analysis.response_search import ResponseSearch
from lyapjax.analysis.spectrum import ACCURACY
from lyapjax.core.status import Status
from lyapjax.core.validation import check_positive
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.options import RunOptions, RunSpec
from lyapjax.engine.drivers.problem import check_system, prepare_problem
from lyapjax.results.response import Response

_MIN_SCALE_ULPS = 100


def response(
    system: System,
    parameters: str | Sequence[str],
    x0: PyTree = None,
    *,
    scale: float | None = None,
    duration: float | None = None,
    transient: float | None = None,
    k: int | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
) -> Response:
    """Compute the derivative of the long-time exponents with respect to each of `parameters`.

    Many orbits run at values spread evenly around the parameter's own, and a polynomial is fitted
    to their exponents. No orbit is differentiated, so the method also works under chaos.

    Args:
        parameters: A name as `sweep` takes it, or a list of them.
        scale: The half-width of the interval of parameter values. By default 3% of the parameter;
            less if the type of motion changes within that interval, and 9% if the slope is small.
        duration: The time that each orbit averages over.
        tolerance: The target standard error. With neither this nor `duration`, the target is 1%.

    The other arguments are those of `spectrum`.

    Raises:
        ComputationError: If no derivative exists, as at the edge of a periodic window.

    Example:
        >>> import lyapjax as lj
        >>> lj.response(lj.systems.logistic(2.5), "r").value.round(3)  # λ = ln(r - 2)
        array([2.])
    """
    scale, duration = check_positive("scale", scale), check_positive("duration", duration)
    tolerance = check_positive("tolerance", tolerance)
    transient = check_positive("transient", transient, allow_zero=True)
    options = RunOptions(k=k, seed=seed, dtype=dtype, progress=progress)
    check_system(system)
    system = system if x0 is None else system.replace(x0=x0)
    if system.time_left is not None:
        raise TypeError(
            "`response` needs many independent runs, and a driven system has only one input. "
            "Differentiate `spectrum` with jax.grad, or write the input as a function of time."
        )

    lengths = {"duration": duration, "transient": transient}
    spec = RunSpec(ACCURACY, lengths, other_inputs=(scale, tolerance))
    with prepare_problem(system, None, spec, options) as problem:
        problem.require_eager("`response`", "Call it outside, and pass its value to the optimizer.")
        entries, shape = resolve_parameters(system, parameters)
        eps = np.finfo(problem.stepper.dtype).eps
        min_scale = _MIN_SCALE_ULPS * eps * max(entry.magnitude for entry in entries)
        if scale and scale < min_scale:
            raise ValueError(
                f"`scale` = {scale:g} would be lost in rounding. Pass one above {min_scale:.1g}."
            )
        sampler = ResponseSampler.from_pilot_run(system, entries, problem, transient, options)
    estimates = [
        ResponseSearch(sampler, entry, scale, duration, tolerance).estimate_response()
        for entry in entries
    ]

    def stack_entries(values: list[ArrayLike]) -> np.ndarray:
        return np.stack(values, axis=-1).reshape(np.shape(values[0]) + shape)[()]

    error = stack_entries([estimate.error for estimate in estimates])
    is_smooth = stack_entries([not estimate.fit.is_rough.any() for estimate in estimates])
    status = Status.OK if np.all(is_smooth) else Status.ROUGH
    if tolerance and np.any(error > tolerance):
        status = Status.TOLERANCE_NOT_REACHED if status == Status.OK else status
        warnings.warn(f"{status}: the largest error is {np.nanmax(error):.2g}.", stacklevel=2)
    return Response(
        status_code=np.int32(status.code),
        value=stack_entries([estimate.value for estimate in estimates]),
        error=error,
        scale=stack_entries([estimate.half_width for estimate in estimates]),
        is_smooth=is_smooth,
        exponents=np.mean([estimate.exponents for estimate in estimates], axis=0),
        names=tuple(entry.name for entry in entries),
    )
