"""Compiling a whole loop as one CPU kernel.

XLA runs each fused operation of a loop as a separate task, whose overhead exceeds the arithmetic
of a small system. A hint makes it compile a whole call as one function instead.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.layout import AbstractLayout, ScalarLayout
from lyapjax.compiler.numpy_primitives import SHAPE_PRIMITIVES
from lyapjax.compiler.scalarizer import ELEMENTWISE_PRIMITIVES, SCATTER_PRIMITIVES

HAS_KERNEL_FUSION = jax.__version_info__ >= (0, 12)
"""The hint can abort the process in JAX 0.11, which hosted accelerator images have."""

_FUSIBLE_PRIMITIVES = {*ELEMENTWISE_PRIMITIVES, *SHAPE_PRIMITIVES}.union(
    "cond custom_jvp_call dot_general dynamic_slice dynamic_update_slice gather iota jit".split(),
    "pad reduce_max reduce_min reduce_prod reduce_sum".split(),
    "bitcast_convert_type erf_inv nextafter reduce_and reduce_or shift_right_logical".split(),
    "random_bits random_fold_in random_seed random_split random_unwrap random_wrap".split(),
)
"""One kernel cannot contain a sort, a scatter, an FFT or a library call."""
_MAX_EQUATION_COST = 5000
"""In operations. Larger matrix products are faster in a library than in the kernel."""
_REDUCING_PREFIXES = "dot", "reduce", "gather", "random"


def is_fusible(hints: CompilationHints, layout: AbstractLayout) -> bool:
    """Return whether a CPU loop over such steps can be one kernel, and needs the hint for it."""
    # Scalarization removes scatters. For an array layout XLA fuses the loop better by itself.
    primitives = hints.primitives.difference(SCATTER_PRIMITIVES if hints.is_scalarizable else ())
    return (
        HAS_KERNEL_FUSION
        and isinstance(layout, ScalarLayout)
        and hints.equation_cost <= _MAX_EQUATION_COST
        and primitives <= _FUSIBLE_PRIMITIVES
    )


def has_reductions(hints: CompilationHints) -> bool:
    """Return whether a step has operations that XLA cannot fuse once `vmap` has enlarged them."""
    return any(name.startswith(_REDUCING_PREFIXES) for name in hints.primitives)


def run_as_kernel[Result](compute: Callable[[], Result], *, is_fused: bool) -> Result:
    """Return `compute()`, which is compiled as one kernel if `is_fused`."""
    if not is_fused:
        return compute()
    jaxpr, shapes = jax.make_jaxpr(compute, return_shape=True)()

    @jax.jit
    def call(inputs: list[jax.Array]) -> list[jax.Array]:
        return jax.lax.optimization_barrier(jax.core.eval_jaxpr(jaxpr.jaxpr, inputs))

    first, *others = call(jaxpr.consts)
    # The metadata attaches to the operation that produced `first`, which is the call.
    first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
    leaves = jax.lax.optimization_barrier([first, *others])
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
