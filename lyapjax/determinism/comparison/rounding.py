"""The test of whether rounding alone explains the difference from the reference's steps."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from lyapjax.determinism.comparison.probes import Probes
from lyapjax.determinism.comparison.reference import Reference
from lyapjax.determinism.divergence import MIN_DIVISOR, compute_norm
from lyapjax.determinism.model import FLOAT32, FLOAT64, UNSUPPORTED_ERRORS, Model
from lyapjax.determinism.numpy_evaluator import MATMUL_PRIMITIVES, MATMUL_SIGNIFICAND_BITS
from lyapjax.determinism.rollout import RolloutFunction, step_each_state

_SAFETY_FACTOR_BY_ITEMSIZE = {2: 4, 4: 16, 8: 256}
"""The factor by which the reference's rounding error may exceed the measured one.

Naive summation and inaccurate math libraries need a large factor. In half precision, a large
factor would hide real differences.
"""
_PERTURBATION_COUNT = 32
_MAX_TOLERANCE_TO_MEDIAN = 1e4
"""A variable whose tolerance exceeds the median by more does not raise those of the others."""
_MIN_EMULATION_IMPROVEMENT = 3
"""The factor by which emulating a matmul format must reduce the error to identify that format."""


class Mismatch(NamedTuple):
    """A one-step difference that rounding does not explain."""

    step: int
    """The first step at which it occurs."""
    size: float
    """The largest difference, relative to the largest magnitude of its variable."""
    excess: float
    """The largest ratio of the difference to the rounding tolerance."""


@dataclasses.dataclass(frozen=True)
class RoundingAnalysis:
    mismatch: Mismatch | None = None
    matmul_format: str | None = None
    """The reduced precision to which the reference rounds the operands of matrix products."""


def analyze_rounding(reference: Reference, model: Model, probes: Probes) -> RoundingAnalysis:
    """Compare each state of `reference` with one float64 step of `model` from its predecessor."""
    if reference.is_same_function:
        return RoundingAnalysis()
    states = reference.states
    times = model.t0 + np.arange(len(states) - 1)
    predictions = step_each_state(model.numpy_rollout, times, states[:-1])
    scale = np.maximum(np.abs(states).max(axis=0), MIN_DIVISOR)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(predictions - states[1:]) / scale, nan=np.inf, posinf=np.inf)
        error_ratios = (errors / _estimate_tolerance(reference, model, probes, scale)).max(axis=1)
    if error_ratios.max() <= 1:
        return RoundingAnalysis()
    if matmul_format := _detect_matmul_format(model, probes):
        return RoundingAnalysis(matmul_format=matmul_format)
    first_step = int((error_ratios > 1).argmax()) + 1
    return RoundingAnalysis(Mismatch(first_step, errors.max(), error_ratios.max()))


def _estimate_tolerance(
    reference: Reference, model: Model, probes: Probes, scale: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """Return the bound on each variable's rounding error in one step, relative to `scale`."""
    safety_factor = _SAFETY_FACTOR_BY_ITEMSIZE[reference.dtype.itemsize]
    expected, rounding_bound = probes.step(model.numpy_rollout), reference.rounding_bound

    # The rounding of the input state, propagated through one step, and that of the output state.
    sample = np.resize(np.arange(len(probes.indices)), _PERTURBATION_COUNT)
    states = probes.states[sample]
    signs = np.random.default_rng(0).choice([-1, 1], states.shape)
    perturbed = states + rounding_bound[probes.indices[sample]] * signs
    changes = (
        step_each_state(model.numpy_rollout, probes.times[sample], perturbed) - expected[sample]
    )
    tolerance = safety_factor * (_find_max_finite(changes) + rounding_bound.max(axis=0))

    # The rounding of intermediate values, measured in float32 and scaled by the ratio of epsilons.
    with contextlib.suppress(*UNSUPPORTED_ERRORS):
        measured_error = _find_max_finite(probes.step(model.compile_rollout(FLOAT32)) - expected)
        measured_eps = max(map(_get_epsilon, model.trace_equations(FLOAT32).program.float_types))
        # The reference may use the parameters as they were before being rounded for JAX.
        dtypes = [x.dtype for x in jax.tree.leaves(model.system.params) if hasattr(x, "dtype")]
        dtypes += [x.dtype for x in model.float64_evaluator.equations.constants]
        state_eps = min(_get_epsilon(model.dtype), _get_epsilon(FLOAT32))
        model_eps = max([state_eps, *map(_get_epsilon, dtypes)])
        total_eps = safety_factor * _get_epsilon(reference.dtype) + 2 * model_eps
        tolerance += measured_error / measured_eps * total_eps

    # A unit that is saturated at every probe may round as much as the others at other steps.
    relative = tolerance / scale
    is_typical = relative <= _MAX_TOLERANCE_TO_MEDIAN * np.median(relative)
    return np.maximum(relative, relative[is_typical].max())


def _detect_matmul_format(model: Model, probes: Probes) -> str | None:
    """Return the operand format whose emulation removes most of the one-step error, if any."""
    if not model.float64_evaluator.equations.program.primitives & MATMUL_PRIMITIVES:
        return None

    def compute_median_error(rollout: RolloutFunction) -> float:
        return np.median(compute_norm(probes.step(rollout) - probes.next_states))

    threshold = compute_median_error(model.numpy_rollout) / _MIN_EMULATION_IMPROVEMENT
    for name, bit_count in MATMUL_SIGNIFICAND_BITS.items():
        evaluator = dataclasses.replace(model.float64_evaluator, matmul_bits=bit_count)
        if compute_median_error(evaluator.make_rollout()) < threshold:
            return name
    return None


def _find_max_finite(differences: Float[np.ndarray, "probes n"]) -> Float[np.ndarray, " n"]:
    """Return the largest finite magnitude in each column."""
    return np.abs(np.where(np.isfinite(differences), differences, 0)).max(axis=0)


def _get_epsilon(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.inexact) else FLOAT64).eps)
