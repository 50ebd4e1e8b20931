"""Ablations, which change one numerical setting at a time and measure the effect on a rollout."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lyapjax.compiler.jaxprs import get_array_type, get_open_jaxpr
from lyapjax.core.devices import has_float64_support
from lyapjax.core.typing import AnyArray, IntScalar
from lyapjax.determinism.comparison.probes import Probes
from lyapjax.determinism.divergence import (
    compute_relative_error,
    find_first_nonzero_error,
    find_horizon,
)
from lyapjax.determinism.model import FLOAT32, FLOAT64, PRECISIONS, UNSUPPORTED_ERRORS, Model
from lyapjax.determinism.numpy_evaluator import (
    ELEMENTARY_FUNCTIONS,
    MATMUL_PRIMITIVES,
    MATMUL_SIGNIFICAND_BITS,
    SUMMATIONS,
    NumpyEvaluator,
)
from lyapjax.determinism.rollout import RolloutFunction, make_compiled_rollout, make_python_rollout
from lyapjax.equations.traced import TracedEquations

MAX_EAGER_STEPS = 2000
"""The step limit for experiments that dispatch one operation at a time from Python."""
_BATCH_SIZE = 8
_FIRST_CHUNK_STEPS = 16


class Cause(NamedTuple):
    """The effect of one change in isolation."""

    change: str
    step_error: float
    """The root-mean-square relative difference after one step. It is 0 if no bit changed."""
    horizon: float


class _Ablation(NamedTuple):
    name: str
    description: str
    baseline: RolloutFunction
    make_variant: Callable[[], RolloutFunction]


def run_ablations(
    model: Model, rollout: RolloutFunction, probes: Probes, steps: int
) -> dict[str, Cause]:
    """Return the effect of each ablation that applies to the map and that the map supports."""
    causes = {}
    for ablation in _generate_ablations(model, rollout):
        with contextlib.suppress(*UNSUPPORTED_ERRORS):
            variant, baseline = ablation.make_variant(), ablation.baseline
            step_error = probes.compute_rms_error(probes.step(variant), probes.step(baseline))
            errors = _compute_errors_to_horizon(model, variant, baseline, steps)
            causes[ablation.name] = Cause(
                change=ablation.description,
                step_error=step_error or find_first_nonzero_error(errors),
                horizon=float(find_horizon(errors)),
            )
    return causes


def _generate_ablations(model: Model, rollout: RolloutFunction) -> Iterator[_Ablation]:
    for dtype in PRECISIONS:
        if dtype != FLOAT64 or has_float64_support():
            yield _Ablation(
                f"precision {dtype}",
                "JAX against NumPy in float64",
                model.numpy_rollout,
                functools.partial(model.compile_rollout, dtype),
            )

    equations = model.trace_equations(model.dtype, use_caller_settings=True)
    primitives = equations.program.primitives
    numpy_rollout = NumpyEvaluator(equations).make_rollout()
    if primitives & MATMUL_PRIMITIVES:
        yield _Ablation(
            "product precision",
            "'highest' against the current setting",
            rollout,
            functools.partial(_compile_with_highest_precision, model),
        )
        for name, bit_count in MATMUL_SIGNIFICAND_BITS.items() if model.dtype == FLOAT32 else ():
            yield _Ablation(
                f"{name} products",
                "emulated against float32",
                numpy_rollout,
                NumpyEvaluator(equations, matmul_bits=bit_count).make_rollout,
            )
    if summations := primitives & SUMMATIONS.keys():
        yield _Ablation(
            "summation order",
            "XLA's against NumPy's",
            numpy_rollout,
            NumpyEvaluator(equations, jax_primitives=frozenset(summations)).make_rollout,
        )
    if functions := primitives & ELEMENTARY_FUNCTIONS.keys():
        yield _Ablation(
            "maths library",
            f"XLA's {', '.join(sorted(functions))} against NumPy's",
            numpy_rollout,
            NumpyEvaluator(equations, jax_primitives=frozenset(functions)).make_rollout,
        )
    yield _Ablation(
        "jit",
        "eager against compiled",
        rollout,
        functools.partial(_make_eager_rollout, equations, model.dtype),
    )
    yield _Ablation(
        "batching",
        f"vmap over {_BATCH_SIZE} against unbatched",
        rollout,
        functools.partial(_make_batched_rollout, equations, model.dtype),
    )


def _compile_with_highest_precision(model: Model) -> RolloutFunction:
    with jax.default_matmul_precision("highest"):
        return model.compile_rollout(model.dtype, use_caller_settings=True)


def _make_eager_rollout(equations: TracedEquations, dtype: np.dtype) -> RolloutFunction:
    with jax.enable_x64(dtype == FLOAT64):
        constants, parameters = jax.device_put((equations.constants, equations.parameters))
    jaxpr = get_open_jaxpr(equations.program.jaxpr)

    def step(t: int, x: Float[AnyArray, " n"]) -> Float[Array, " n"]:
        with jax.enable_x64(dtype == FLOAT64):
            time = np.asarray(t, get_array_type(jaxpr.invars[0]).dtype)
            return jax.core.eval_jaxpr(jaxpr, constants, time, jnp.asarray(x), *parameters)[0]

    return make_python_rollout(step, dtype)


def _make_batched_rollout(equations: TracedEquations, dtype: np.dtype) -> RolloutFunction:
    rollout = make_compiled_rollout(_step_batch, equations, dtype)
    return lambda t, x, steps: rollout(t, np.tile(x, (_BATCH_SIZE, 1)), steps)[:, -1]


def _step_batch(
    equations: TracedEquations, t: IntScalar, states: Float[Array, "batch n"]
) -> Float[Array, "batch n"]:
    return jax.vmap(lambda x: equations(t, x))(states)


def _compute_errors_to_horizon(
    model: Model, variant: RolloutFunction, baseline: RolloutFunction, steps: int
) -> Float[np.ndarray, " rows"]:
    """Return the relative errors. Chunks double in length, to stop soon after the horizon."""
    rollouts = variant, baseline
    orbits = [model.roll_out(rollout, 0) for rollout in rollouts]
    errors, completed_steps, steps = np.zeros(1), 0, min(steps, MAX_EAGER_STEPS)
    while completed_steps < steps and find_horizon(errors) == math.inf:
        chunk_steps = min(max(completed_steps, _FIRST_CHUNK_STEPS), steps - completed_steps)
        t = model.t0 + completed_steps
        orbits = [
            np.concatenate([states, rollout(t, states[-1], chunk_steps)[1:]])
            for rollout, states in zip(rollouts, orbits, strict=True)
        ]
        errors = compute_relative_error(*orbits)
        completed_steps += chunk_steps
    return errors
