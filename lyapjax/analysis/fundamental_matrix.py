"""The fundamental matrix of the tangent dynamics."""

from __future__ import annotations

import dataclasses

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from lyapjax.analysis.windows import check_transient
from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.status import Status
from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.core.validation import (
    check_positive,
)
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.finite_time import AbstractFiniteTimeQuantity, measure_finite_time
from lyapjax.engine.drivers.measurement import mask_with_nan
from lyapjax.engine.drivers.options import RunOptions, RunSpec, Tangents
from lyapjax.engine.drivers.problem import prepare_problem
from lyapjax.engine.qr.factorization import normalize_tangents
from lyapjax.engine.qr.state import OrbitState, WindowResults
from lyapjax.steppers.base import AbstractStepper, Accuracy

_ACCURACY = Accuracy(short_run=1e-10, long_run=1e-9)


@support_shard_map
def fundamental_matrix(
    system: System,
    x0: PyTree = None,
    *,
    duration: float,
    transient: float = 0,
    k: int | None = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    progress: bool | None = None,
) -> Float[AnyArray, "n k"]:
    """Compute the derivative of the state after `duration` with respect to the state before it.

    This is the solution of M' = J M from M = I. The result is n × n, or its first `k` columns, with
    the variables in the order of the flattened state. The other arguments are those of
    `trajectory`. Under a transformation, a failed run gives a matrix of NaN.

    Example:
        >>> import lyapjax as lj
        >>> lj.fundamental_matrix(lj.systems.henon(), [1.0, 0.0], duration=1)
        array([[-2.8,  1. ],
               [ 0.3,  0. ]])
    """
    if duration is None:
        raise TypeError("`duration` is None, but the matrix has no limit in time. Pass a duration.")
    duration = check_positive("duration", duration, allow_zero=True)
    transient = check_transient(transient)
    lengths = {"duration": duration, "transient": transient}
    spec = RunSpec(_ACCURACY, lengths, Tangents.COLUMNS, factorize=normalize_tangents)
    options = RunOptions(k=k, seed=seed, dtype=dtype, progress=progress)
    with prepare_problem(system, x0, spec, options) as problem:
        runner, stepper = problem.runner, problem.stepper
        matrix, orbit, code = measure_finite_time(
            problem,
            _FundamentalMatrix(),
            np.eye(stepper.layout.tangent_count, stepper.layout.state_size, dtype=stepper.dtype),
            transient=transient,
            interval=duration,
            window_count=1,
            label="fundamental matrix",
        )
        code = runner.xp.where(runner.xp.isfinite(matrix).all(), code, Status.OVERFLOWED.code)
        return mask_with_nan(runner.check_failure(stepper, orbit, code).failure, matrix)


@dataclasses.dataclass(frozen=True)
class _FundamentalMatrix(AbstractFiniteTimeQuantity):
    def compute_values(
        self,
        stepper: AbstractStepper,
        orbit: OrbitState,
        windows: WindowResults,
        interval: FloatScalar,
    ) -> Float[AnyArray, "n k"]:
        return orbit.point.tangents.T * get_namespace(windows).exp(windows.growth[0])
