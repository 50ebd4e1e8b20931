"""A map and its initial state, which either JAX or NumPy can roll out in any precision."""

from __future__ import annotations

import dataclasses
import functools
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from lyapjax.core.devices import has_float64_support
from lyapjax.core.tracers import is_inside_jit, is_traced
from lyapjax.core.validation import check_choice
from lyapjax.determinism.numpy_evaluator import NumpyEvaluator
from lyapjax.determinism.rollout import RolloutFunction, make_compiled_rollout
from lyapjax.dynamics.map import Map
from lyapjax.equations.purity import allow_impure_functions
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.traced import TracedEquations
from lyapjax.equations.tracing import trace_equations

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
PRECISIONS: tuple[np.dtype, ...] = np.dtype(jnp.bfloat16), np.dtype(np.float16), FLOAT32, FLOAT64
"""In order of increasing precision."""
UNSUPPORTED_ERRORS = TypeError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError
"""The exceptions of a function that does not support a dtype or a transformation."""


def check_map(system: object) -> None:
    if not isinstance(system, Map):
        raise TypeError(
            f"Expected a Map, such as lj.systems.tanh_network(), not {type(system).__name__}. "
            "Wrap the step function in lj.Map(function, params, x0)."
        )


def validate_precision(dtype: DTypeLike | None) -> np.dtype:
    """Return `dtype` as one of `PRECISIONS` that the device supports, or raise `ValueError`."""
    try:
        name = np.dtype(dtype).name if dtype is not None else "None"
    except (TypeError, ValueError):
        name = str(dtype)
    check_choice("dtype", name, [precision.name for precision in PRECISIONS])
    if name == "float64" and not has_float64_support():
        raise ValueError("`dtype` is float64, but this device has no float64. Pass 'float32'.")
    return np.dtype(name)


@dataclasses.dataclass(frozen=True)
class Model:
    system: Map
    structure: StateStructure
    initial_state: Float[np.ndarray, " n"]
    dtype: np.dtype
    """The precision of the JAX rollout."""

    @classmethod
    def from_system(cls, system: Map, x0: PyTree, dtype: np.dtype) -> Self:
        check_map(system)
        if is_traced((system, x0)) or is_inside_jit():
            raise TypeError(
                "Rollouts are compared in NumPy, which cannot take tracers. Call this function "
                "outside jit, vmap and grad."
            )
        state = system.start(x0)
        structure = StateStructure.from_state(state)
        return cls(system, structure, cast(np.ndarray, structure.flatten(state, FLOAT64)), dtype)

    @property
    def t0(self) -> int:
        return int(self.system.t0)

    def trace_equations(
        self, dtype: np.dtype, *, use_caller_settings: bool = False
    ) -> TracedEquations:
        """Trace the map with the state and `params` in `dtype`.

        Matrix products use the highest precision, unless `use_caller_settings` is set.
        """
        function, params = self.system.function, self.system.params
        with jax.enable_x64(dtype == FLOAT64), np.errstate(over="ignore"), allow_impure_functions():
            return trace_equations(
                function,
                params,
                self.structure,
                dtype,
                time_type=int,
                use_caller_settings=use_caller_settings,
            )

    def compile_rollout(
        self, dtype: np.dtype, *, use_caller_settings: bool = False
    ) -> RolloutFunction:
        equations = self.trace_equations(dtype, use_caller_settings=use_caller_settings)
        return make_compiled_rollout(TracedEquations.__call__, equations, dtype)

    def roll_out(self, rollout: RolloutFunction, steps: int) -> Float[np.ndarray, "steps+1 n"]:
        """Apply `rollout` to the initial time and state."""
        return rollout(self.t0, self.initial_state, steps)

    @functools.cached_property
    def float64_evaluator(self) -> NumpyEvaluator:
        """The most accurate evaluation of the map that NumPy offers."""
        try:
            equations = self.trace_equations(FLOAT64)
        except UNSUPPORTED_ERRORS:
            equations = self.trace_equations(self.dtype)
        if "random_bits" in equations.program.primitives:  # Random samples depend on the dtype.
            equations = self.trace_equations(self.dtype)
        return NumpyEvaluator(equations, promote_to_float64=True)

    @functools.cached_property
    def numpy_rollout(self) -> RolloutFunction:
        return self.float64_evaluator.make_rollout()
