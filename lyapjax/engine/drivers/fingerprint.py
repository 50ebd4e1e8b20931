"""Describing a problem, so that another process can tell whether it has the same one."""

from __future__ import annotations

import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from lyapjax.core.devices import get_platform
from lyapjax.core.hash_random import derive_key, hash_to_uniform
from lyapjax.core.typing import Json
from lyapjax.dynamics.system import System
from lyapjax.engine.drivers.problem import Problem
from lyapjax.equations.base import AbstractEquations, EquationsFingerprint
from lyapjax.storage.digest import compute_digest
from lyapjax.storage.fingerprint import Fingerprint
from lyapjax.version import __version__

_PROBE_COUNT = 8
_LATE_TIMES = 3.0 ** np.arange(_PROBE_COUNT)
"""After `t0`. They reach entries of a time-indexed table that the first iterations do not."""
_ROUNDING_EXPONENT = 0.6
"""Probes are equal if they agree to eps to this power, whatever processor computed them."""


def compute_fingerprint(
    system: System, problem: Problem, analysis: str, settings: Mapping[str, Json]
) -> Fingerprint:
    """Return values that JSON preserves exactly. The keys are part of the stored format."""
    stepper, content = problem.stepper, problem.stepper.equations.fingerprint()
    definition = _remove_addresses(f"{content.definition} {getattr(system, 'solver', None)!r}")
    probes = _compute_probes(
        stepper.equations, problem.t0, problem.start, stepper.forcing.is_random
    )
    probe, part_probes = jax.tree.map(
        lambda x: np.nan_to_num(x, posinf=0, neginf=0).tolist(), probes
    )
    return {
        "kind": type(system).__name__,
        "function": {
            "traced by": f"lyapjax {__version__}, JAX {jax.__version__}, {get_platform()}",
            "digest": compute_digest(definition, *content.constants),
            "probe": probe,
            "nested digest": _compute_nested_digest(system, content),
            "part probes": part_probes,
            "rounding": float(np.finfo(stepper.dtype).eps ** _ROUNDING_EXPONENT),
        },
        "params": compute_digest(*content.parameters),
        "x0": compute_digest(problem.start),
        **system.stepping(),
        "k": stepper.layout.tangent_count,
        "seed": int(problem.seed),
        "dtype": stepper.dtype.name,
        "verb": analysis,
        **settings,
    }


def _remove_addresses(text: str) -> str:
    return re.sub(r"0x[0-9a-f]+", "", text)


def _compute_nested_digest(system: System, content: EquationsFingerprint) -> str:
    """Return a digest of what the definition omits: nested constants, rules and solver values."""
    solver = getattr(getattr(system, "flow", system), "solver", None)
    return compute_digest(
        content.nested_constants,
        _remove_addresses(" ".join([*content.derivative_rules, repr(solver)])),
        [leaf for leaf in jax.tree.leaves(solver) if isinstance(leaf, np.ndarray | jax.Array)],
    )


@jax.jit(static_argnums=3)
def _compute_probes(
    equations: AbstractEquations, t0: jax.Array, start: jax.Array, is_random: bool
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Return the probe of the main function, and those of all the parts at later times."""
    early_times = t0 + jnp.arange(_PROBE_COUNT, dtype=start.dtype)
    late_times = t0 + _LATE_TIMES.astype(start.dtype)
    early, late = _probe_function(equations, jnp.stack([early_times, late_times]), start)
    part_probes = {"function": late} | {
        name: _probe_function(part, late_times[None], start)[0]
        for name, part in equations.parts.items()
    }
    if is_random:  # Settings of JAX such as `threefry_partitionable` change what a seed gives.
        part_probes["noise"] = jax.random.normal(derive_key(0, np.int32(0)), (3,), start.dtype)
    return early, part_probes


def _probe_function(
    equations: AbstractEquations, times: Float[jax.Array, "rows 8"], start: Float[jax.Array, " n"]
) -> Float[jax.Array, "rows 8 2"]:
    """Return weighted sums of the function's values and JVP, at eight states near `start`."""
    dtype, size = start.dtype, equations.properties.input_size
    counters = jnp.arange(1, _PROBE_COUNT * size + 1, dtype=np.uint32)
    noise = hash_to_uniform(counters, dtype).reshape(_PROBE_COUNT, size)
    # The further inputs of a part are past states, or flags that are true above 0.5.
    center = jnp.concatenate([start, jnp.full(max(size - start.size, 0), 0.25, dtype)])[:size]

    def evaluate_probe(index: jax.Array) -> jax.Array:
        time, column = times.ravel()[index], index % _PROBE_COUNT
        weights = noise[column]
        x = center * (0.5 + weights) + weights * column.astype(dtype) / _PROBE_COUNT

        def compute_values(x: jax.Array) -> jax.Array:
            return equations(time, x).astype(dtype).ravel()

        try:
            results = jnp.stack(jax.jvp(compute_values, (x,), (weights,)))
        except (NotImplementedError, TypeError, ValueError):  # `trajectory` needs no JVP.
            results = jnp.stack([compute_values(x)] * 2)
        return jnp.sum(results * jnp.resize(weights, results.shape[1:]), axis=1)

    return jax.lax.map(evaluate_probe, jnp.arange(times.size)).reshape(*times.shape, 2)
