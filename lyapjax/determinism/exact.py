"""Rollouts of a tanh network that are bit-identical on every platform."""

from __future__ import annotations

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from lyapjax.compiler.manual_axes import support_shard_map
from lyapjax.core.devices import has_float64_support
from lyapjax.core.formatting import format_value
from lyapjax.core.memory import require_memory
from lyapjax.core.progress import Progress
from lyapjax.core.tracers import get_namespace, is_inside_jit, is_traced
from lyapjax.core.typing import AnyArray, BoolScalar
from lyapjax.core.validation import check_choice, check_integer
from lyapjax.determinism import fixed_point
from lyapjax.determinism.fixed_point import MAX_PREACTIVATION_TERM, STATE_UNIT, QuantizedNetwork
from lyapjax.determinism.layers import Layer, extract_tanh_layers
from lyapjax.determinism.model import check_map
from lyapjax.determinism.rollout import RolloutFunction, make_compiled_rollout, make_python_rollout
from lyapjax.dynamics.map import Map

_BACKENDS = ["jax", "numpy"]


@support_shard_map
def exact_rollout(
    network: Map,
    x0: ArrayLike | None = None,
    *,
    steps: int,
    backend: str = "jax",
    progress: bool | None = None,
) -> Float[AnyArray, "*batch steps+1 n"]:
    """Return the initial state and the next `steps` states, bit-identical on every platform.

    The result is a reproducible orbit of a quantized network. If the network is chaotic, it
    diverges from the true orbit, as every computed orbit does.

    Args:
        network: Any `Map` that computes tanh(Wx + b), in one or more layers. The absolute sum of a
            unit's weights and the magnitude of its bias must each be at most 16,384.
        x0: An initial state in [−1, 1], by default `network.x0`. Leading axes are batch axes.
        backend: "jax" or "numpy". The results are bit-identical.
        progress: Whether to show a progress bar. By default, only long runs show one.

    Returns:
        A float64 array of shape (steps + 1, n), after any batch axes. Its first row is the initial
        state, rounded like every state to a multiple of 2⁻²⁸.

    Example:
        >>> import lyapjax as lj
        >>> network, exact = lj.systems.tanh_network(size=50), lj.determinism.exact_rollout
        >>> in_jax = exact(network, steps=1000)
        >>> in_jax.tobytes() == exact(network, steps=1000, backend="numpy").tobytes()
        True
    """
    check_map(network)
    steps = check_integer("steps", steps, minimum=0)
    check_choice("backend", backend, _BACKENDS)
    state = network.start(x0)
    if not hasattr(state, "shape") or not state.shape or state.dtype.kind == "c":
        raise TypeError(
            "`x0` must be a real array with the network's units along its last axis, not "
            f"{format_value(state)}."
        )
    is_eager = not (is_traced((network, state)) or (backend == "jax" and is_inside_jit()))
    if not is_eager:
        _check_traceable(backend)
    layers = extract_tanh_layers(network, state.shape[-1])
    if is_traced(layers):  # The function may have closed over a tracer.
        _check_traceable(backend)
        is_eager = False
    element_count = (steps + 1) * state.size + 3 * sum(layer.weights.size for layer in layers)
    remedy = "Pass fewer steps, initial states or units"
    require_memory(element_count, np.dtype(float), "This rollout", remedy)

    with np.errstate(over="ignore"):
        row_bounds = [fixed_point.compute_row_bounds(layer.weights) for layer in layers]
    is_in_range = _check_ranges(layers, row_bounds, state)
    layers = list(map(fixed_point.quantize_layer, layers, row_bounds))
    integer_state = get_namespace(state).rint(state.astype(float) / STATE_UNIT).astype(np.int64)
    if integer_state.ndim > 1:
        integer_state = integer_state.reshape(-1, integer_state.shape[-1]).T
        layers = [Layer(layer.weights, layer.bias[:, None]) for layer in layers]
    states: AnyArray
    if is_eager:
        with contextlib.closing(Progress(progress)) as progress_bar:
            states = _make_eager_rollout(layers, backend, progress_bar)(0, integer_state, steps)
        states *= STATE_UNIT
    else:
        states = _scan_states(layers, integer_state, steps) * STATE_UNIT
        states = jnp.where(is_in_range, states, np.nan)
    return states.T.swapaxes(-1, -2).reshape(*state.shape[:-1], steps + 1, state.shape[-1])


def _make_eager_rollout(layers: list[Layer], backend: str, progress: Progress) -> RolloutFunction:
    if backend == "numpy":
        network = QuantizedNetwork(layers, fixed_point.build_tanh_table())
        return make_python_rollout(functools.partial(fixed_point.step, network), np.int64, progress)
    device = None if has_float64_support() else jax.devices("cpu")[0]
    with jax.enable_x64(True):
        network = QuantizedNetwork(layers, _transfer_tanh_table(device))
    return make_compiled_rollout(fixed_point.step, network, np.int64, progress, device=device)


@functools.cache
def _transfer_tanh_table(device: jax.Device | None) -> Int[Array, " knots"]:
    return jax.device_put(fixed_point.build_tanh_table(), device)


def _scan_states(
    layers: list[Layer], initial_state: Int[AnyArray, " n *batch"], steps: int
) -> Int[AnyArray, "steps+1 n *batch"]:
    network = jax.tree.map(jnp.asarray, QuantizedNetwork(layers, fixed_point.build_tanh_table()))
    _, states = jax.lax.scan(
        lambda x, _: (fixed_point.step(network, 0, x), x), initial_state, length=steps + 1
    )
    return states


def _check_traceable(backend: str) -> None:
    if backend == "numpy":
        raise TypeError("`backend` is 'numpy', but NumPy cannot take tracers. Pass backend='jax'.")
    if jnp.result_type(float) != np.float64 or not has_float64_support():
        raise ValueError(
            "Under jit or vmap an exact rollout needs float64, which a TPU lacks. Enable it with "
            "jax.config.update('jax_enable_x64', True), or call directly with a batch as `x0`."
        )


def _check_ranges(layers: list[Layer], row_bounds: list[AnyArray], state: AnyArray) -> BoolScalar:
    """Raise `ValueError` for a concrete value out of range. Return whether tracers are in range."""
    is_in_range: BoolScalar = True

    def check_range(name: str, values: AnyArray, limit: int, remedy: str) -> None:
        nonlocal is_in_range
        magnitude = get_namespace(values).abs(values).max()
        if not is_traced(magnitude) and not magnitude <= limit:
            raise ValueError(
                f"{name} reaches {magnitude:.6g}, over the limit of {limit:,} for exact rollouts. "
                f"{remedy}."
            )
        is_in_range &= magnitude <= limit

    check_range("`x0`", state, 1, "Scale it into [−1, 1]")
    for bounds in row_bounds:
        name = "A unit's sum of absolute weights"
        check_range(name, bounds, MAX_PREACTIVATION_TERM, "Reduce the weights")
    for layer in layers:
        check_range("A bias", layer.bias, MAX_PREACTIVATION_TERM, "Reduce the bias")
    return is_in_range
