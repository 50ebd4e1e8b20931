"""Andrecut's experiment: an ensemble of random networks, each rolled out by NumPy and by Flax."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from lyapjax.core.cpu_count import count_usable_cpus
from lyapjax.core.memory import require_memory
from lyapjax.core.progress import Progress
from lyapjax.core.validation import check_finite_array, check_integer, check_seed
from lyapjax.determinism import divergence
from lyapjax.determinism.layers import Layer
from lyapjax.determinism.model import FLOAT64, validate_precision
from lyapjax.engine.execution.threads import map_parallel
from lyapjax.results.display import Displayable, Summary
from lyapjax.systems.high_dimensional import (
    sample_tanh_network,
    tanh_network,
    validate_network_shape,
)

_MAX_BATCH_ELEMENTS = 2**18
"""The weights and states of one batch of networks, so that it fits in the CPU cache."""
_MIN_MULTITHREADED_WEIGHTS = 400**2
"""The matrix size from which BLAS uses all cores for a single product."""
_BATCHES_PER_PROGRESS_UPDATE = 8
"""For each thread, if there are several."""
_EXPONENT_OPERATION_BUDGET = 5e7
"""The multiply-adds for the estimate of one network's λ₁."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlowUp(Displayable):
    """The divergence between Flax's and NumPy's rollouts of random networks."""

    error: Float[np.ndarray, "networks steps+1"]
    """The relative error of each network, as in `Report`. Shape (networks, steps + 1)."""
    size: int
    layers: int
    seed: int
    dtype: str
    progress: bool | None

    @property
    def horizons(self) -> Float[np.ndarray, " networks"]:
        """For each network, the first step at which the error reaches 10%."""
        return divergence.find_horizon(self.error)

    @functools.cached_property
    def exponents(self) -> Float[np.ndarray, " networks"]:
        """The λ₁ of each network, computed on first access."""
        exponents = np.empty(len(self.error))
        with contextlib.closing(Progress(self.progress)) as progress_bar:
            for i in range(len(exponents)):
                progress_bar.report("λ₁", i / len(exponents))
                exponents[i] = _estimate_network_exponent(self.size, self.seed + i, self.layers)
        return exponents

    @property
    def predicted_horizons(self) -> Float[np.ndarray, " networks"]:
        """The horizon of each network, predicted from its error at step 1 and its λ₁."""
        return divergence.predict_horizon(self.error[:, 1], self.exponents)

    @property
    def step_error(self) -> float:
        """The median error at step 1."""
        return float(np.median(self.error[:, 1]))

    @property
    def exponent(self) -> float:
        """The median of `exponents`."""
        return float(np.median(self.exponents))

    @property
    def horizon(self) -> float:
        """The median of `horizons`. It is infinite unless over half of the networks diverge."""
        return float(np.median(self.horizons))

    @property
    def predicted_horizon(self) -> float:
        """The median of `predicted_horizons`."""
        return float(np.median(self.predicted_horizons))

    def _format_summary(self) -> Summary:
        network_count, steps = len(self.error), self.error.shape[1] - 1
        shape = f"{self.layers} × " * (self.layers > 1) + f"{self.size:,}"
        title = f"Flax in {self.dtype} against NumPy, {network_count} networks of {shape} units"
        return f"{title}: medians", [
            ("error at step 1", f"{self.step_error:.1e}"),
            ("λ₁", f"{self.exponent:.3g}"),
            ("horizon", divergence.format_horizon(self.horizon, steps)),
            ("predicted horizon", f"{self.predicted_horizon:.4g}"),
        ]


def blow_up(
    size: int = 50,
    *,
    networks: int = 100,
    steps: int = 100,
    layers: int = 1,
    dtype: DTypeLike = "float32",
    seed: int = 0,
    progress: bool | None = None,
) -> BlowUp:
    """Roll out random networks with Flax dense layers in `dtype`, and with NumPy in float64.

    Network i is `lj.systems.tanh_network(size, seed + i, layers)`. Large networks are generated one
    at a time, so their weights take no more memory as `networks` increases.

    Example:
        >>> import lyapjax as lj
        >>> 20 < lj.determinism.blow_up(size=100, networks=10).horizon < 30
        True
    """
    precision = validate_precision(dtype)
    check_blow_up_arguments(size, networks, steps, layers, seed)
    error = np.empty((networks, steps + 1))

    def run_batch(indices: range) -> None:
        samples = [sample_tanh_network(size, seed + i, layers) for i in indices]
        weights, bias, initial_states = (
            np.stack(arrays) if len(arrays) > 1 else arrays[0][None]
            for arrays in zip(*samples, strict=True)
        )
        layer_list = _split_layers(weights, bias)
        states = _roll_out_with_flax(layer_list, initial_states, steps, precision)
        reference = _roll_out_with_numpy(layer_list, initial_states, steps)
        error[indices] = divergence.compute_relative_error(np.asarray(states), reference)

    _run_in_batches(run_batch, networks, size, steps, layers, progress)
    return BlowUp(error, size, layers, seed, precision.name, progress)


def check_blow_up_arguments(size: int, networks: int, steps: int, layers: int, seed: int) -> None:
    """Raise an error if `blow_up` would reject these arguments."""
    size, layers = validate_network_shape(size, layers)
    networks = check_integer("networks", networks, minimum=1)
    steps = check_integer("steps", steps, minimum=1)
    check_seed(seed)
    working_elements = 4 * _count_network_elements(size, steps, layers) * _count_threads(size)
    remedy = "Pass a smaller size, or fewer layers, steps or networks"
    require_memory(working_elements + networks * steps, FLOAT64, "This experiment", remedy)


def flax_rollouts(
    weights: ArrayLike,
    bias: ArrayLike,
    x0: ArrayLike,
    *,
    steps: int,
    dtype: DTypeLike = "float32",
    progress: bool | None = None,
) -> Float[np.ndarray, "networks steps+1 n"]:
    """Roll out tanh networks with Flax dense layers. The result has shape (networks, steps + 1, n).

    Args:
        weights: Shape (networks, n, n), or (networks, layers, n, n).
        bias: Shape (networks, n), or (networks, layers, n).
        x0: Shape (networks, n).
    """
    precision, steps = validate_precision(dtype), check_integer("steps", steps, minimum=0)
    weights, bias = (
        check_finite_array("The weights", weights),
        check_finite_array("The biases", bias),
    )
    x0 = check_finite_array("The initial states", x0)
    given_shapes = f"{weights.shape}, {bias.shape} and {x0.shape}"
    if weights.ndim == 3 and bias.ndim == 2:
        weights, bias = weights[:, None], bias[:, None]
    has_valid_weights = weights.shape == (*bias.shape, *x0.shape[1:]) and weights.ndim == 4
    if not (has_valid_weights and weights.size and x0.shape == bias.shape[::2]):
        raise ValueError(
            "`weights`, `bias` and `x0` must have shapes (networks, n, n), (networks, n) and "
            f"(networks, n), not {given_shapes}. The first two may have a layer axis at index 1."
        )
    network_count, layer_count, size = bias.shape
    remedy = "Pass fewer steps or networks"
    require_memory((steps + 1) * x0.size, precision, "These rollouts", remedy)
    states = np.empty((network_count, steps + 1, size), precision)

    def run_batch(indices: range) -> None:
        rows = slice(indices.start, indices.stop)
        layers = _split_layers(weights[rows], bias[rows])
        states[rows] = _roll_out_with_flax(layers, x0[rows], steps, precision)

    _run_in_batches(run_batch, network_count, size, steps, layer_count, progress)
    return states


def _count_network_elements(size: int, steps: int, layer_count: int) -> int:
    return layer_count * size**2 + (steps + 1) * size


def _count_threads(size: int) -> int:
    return count_usable_cpus() if size**2 < _MIN_MULTITHREADED_WEIGHTS else 1


def _run_in_batches(
    run_batch: Callable[[range], None],
    network_count: int,
    size: int,
    steps: int,
    layer_count: int,
    progress: bool | None,
) -> None:
    """Call `run_batch` in parallel on ranges that cover all networks.

    The last range overlaps its predecessor, so that all batches share one compiled shape.
    """
    thread_count = _count_threads(size)
    network_elements = _count_network_elements(size, steps, layer_count)
    max_batch_size = max(_MAX_BATCH_ELEMENTS // network_elements, 1)
    batch_count = math.ceil(network_count / max_batch_size / thread_count) * thread_count
    batch_size = math.ceil(network_count / batch_count)
    starts = [min(i, network_count - batch_size) for i in range(0, network_count, batch_size)]
    batches = [range(start, start + batch_size) for start in starts]
    update_interval = _BATCHES_PER_PROGRESS_UPDATE * thread_count if thread_count > 1 else 1
    with contextlib.closing(Progress(progress)) as progress_bar:
        for index in range(0, len(batches), update_interval):
            progress_bar.report(f"n = {size:,}", index / len(batches))
            map_parallel(run_batch, batches[index : index + update_interval])


def _split_layers(
    weights: Float[np.ndarray, "networks layers n n"], bias: Float[np.ndarray, "networks layers n"]
) -> list[Layer]:
    return [Layer(weights[:, i], bias[:, i]) for i in range(bias.shape[1])]


def _roll_out_with_flax(
    layers: list[Layer], x0: Float[np.ndarray, "networks n"], steps: int, dtype: np.dtype
) -> Float[Array, "networks steps+1 n"]:
    from lyapjax.determinism.flax_network import roll_out_networks  # Flax is slow to import.

    with jax.enable_x64(dtype == FLOAT64):
        return roll_out_networks(layers, x0.astype(dtype), steps)


def _roll_out_with_numpy(
    layers: list[Layer], x0: Float[np.ndarray, "networks n"], steps: int
) -> Float[np.ndarray, "networks steps+1 n"]:
    """Return rollouts that are bit-identical to a loop over `np.tanh(weights @ x + bias)`."""
    states = np.empty((len(x0), steps + 1, x0.shape[1]))
    states[:, 0] = x = x0
    for t in range(steps):
        for layer in layers:
            x = np.tanh((layer.weights @ x[..., None])[..., 0] + layer.bias)
        states[:, t + 1] = x
    return states


@functools.lru_cache(maxsize=4096)
def _estimate_network_exponent(size: int, seed: int, layer_count: int) -> float:
    steps = divergence.choose_exponent_steps(_EXPONENT_OPERATION_BUDGET, layer_count * size**2)
    network = tanh_network(size, seed, layer_count)
    return divergence.estimate_leading_exponent(network, None, steps, steps // 4).value
