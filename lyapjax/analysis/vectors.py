"""Lyapunov vectors along an orbit."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from jax.typing import ArrayLike, DTypeLike

from lyapjax.analysis.vector_measurement import (
    VectorRequest,
    compute_asymptotic_vectors,
    compute_singular_vectors,
)
from lyapjax.analysis.window_plan import WindowPlan
from lyapjax.core.memory import require_memory
from lyapjax.core.validation import check_choice, check_positive
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.options import RunOptions, RunSpec
from lyapjax.engine.drivers.problem import Problem, prepare_problem
from lyapjax.engine.vectors.kinds import VECTOR_KINDS
from lyapjax.results.vectors import Vectors
from lyapjax.steppers.base import Accuracy

if TYPE_CHECKING:
    from jaxtyping import PyTree

_ACCURACY = Accuracy(short_run=1e-9, long_run=1e-6)


def vectors(
    system: System,
    x0: PyTree = None,
    *,
    kind: str = "covariant",
    duration: float | None = None,
    interval: float | None = None,
    transient: float | None = None,
    horizon: float | None = None,
    k: int | None = None,
    norm: ArrayLike | None = None,
    along: PyTree = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
) -> Vectors:
    """Compute the leading `k` Lyapunov vectors and their growth rates, once per `interval`.

    Args:
        kind: "covariant" vectors are mapped to each other by the tangent dynamics (Ginelli's
            algorithm), and "adjoint" vectors by its transpose. "backward" and "forward" vectors
            are the orthonormal bases determined by the past and by the future of the orbit.
            "singular" vectors maximize the growth over `horizon`.
        horizon: The time for which the orbit continues after the last vector. By default it
            continues until the vectors have converged, or for one interval if they are singular.
        norm: For singular vectors, the weights or the matrix N of the squared length vᵀNv.
        along: A trajectory to follow instead of a free run: an array of states with time as its
            leading axis, or an object with `.times` and `.states`. Its first and last windows
            serve as the transient and the horizon.

    The other arguments are those of `local_exponents`.

    Example:
        >>> import lyapjax as lj
        >>> result = lj.vectors(lj.systems.lorenz63(), duration=10, interval=0.01)
        >>> result.vectors.shape, result.angles(0, [1, 2]).shape
        ((1000, 3, 3), (1000,))
    """
    check_choice("kind", kind, [*VECTOR_KINDS, "singular"])
    is_singular = kind == "singular"
    if norm is not None and not is_singular:
        raise ValueError(
            f"Only singular vectors use `norm`, but `kind` is {kind!r}. Pass `kind='singular'`, "
            "or omit `norm`."
        )
    horizon = check_positive("horizon", horizon, allow_zero=not is_singular)
    plan = WindowPlan.from_arguments(
        system, x0, duration=duration, interval=interval, transient=transient, along=along
    )
    if horizon is None and not is_singular:
        horizon = _get_default_horizon(plan)

    lengths = plan.named_lengths | {"horizon": horizon}
    options = RunOptions(k=k, seed=seed, dtype=dtype, progress=progress)
    with prepare_problem(plan.system, x0, RunSpec(_ACCURACY, lengths), options) as problem:
        problem.require_eager("vectors", "Use `local_exponents` instead.")
        request = _make_request(problem, plan, horizon)
        if is_singular:
            return compute_singular_vectors(request, norm)
        return compute_asymptotic_vectors(request, kind)


def _get_default_horizon(plan: WindowPlan) -> float | None:
    """Return None, to run until convergence, unless a free run would outlast the system's input.

    The horizon is then as long as the transient, or what remains of the input if that is less.
    """
    input_length = plan.system.time_left
    if plan.supplied is not None or input_length is None:
        return None
    assert plan.transient is not None
    assert plan.duration is not None
    return max(min(input_length - plan.transient - plan.duration, plan.transient), 0)


def _make_request(problem: Problem, plan: WindowPlan, horizon: float | None) -> VectorRequest:
    stepper = problem.stepper
    n, k = stepper.layout.state_size, stepper.layout.tangent_count
    require_memory(
        plan.window_count * (n + 4) * (k + 3),  # The result, and the recorded window results.
        problem.start.dtype,
        f"{plan.window_count:.3g} sets of vectors",
        "Increase `interval`, or reduce `duration` or `k`",
    )
    # One more tangent measures the gap below the last vector, and so whether it has converged.
    stepper = stepper.with_tangent_count(min(k + 1, stepper.traits.dimension))
    return VectorRequest(dataclasses.replace(problem, stepper=stepper), plan, k, horizon)
