"""Spatially extended systems and networks, whose state size is an argument."""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

from lyapjax.core.tracers import is_traced
from lyapjax.core.validation import check_integer, check_positive, check_seed
from lyapjax.dynamics.flow import Flow
from lyapjax.dynamics.map import Map

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State

_MAX_STATE_SIZE = 10**7
_MAX_UNIT_COUNT = 30_000
"""Its square also limits the number of weights in all layers together: 7.2 GB in float64."""
_MAX_LAYER_COUNT = 100
_MAX_DENSE_MODE_COUNT = 48
"""Up to this number of modes, a dense matrix product replaces the FFT."""
_MODES_PER_UNIT_LENGTH = 0.63
"""Puts the largest wavenumber, 2π modes / length, at about 4, where damping is strong."""


class TanhNetworkSample(NamedTuple):
    """The random arrays that define a `tanh_network`."""

    weights: Float[np.ndarray, "layers n n"]
    bias: Float[np.ndarray, "layers n"]
    x0: Float[np.ndarray, " n"]


def lorenz96(size: int = 40, forcing: FloatScalar = 8.0) -> Flow:
    """Lorenz's 1996 model of an atmospheric variable on a ring of sites.

    xᵢ' = (xᵢ₊₁ − xᵢ₋₂) xᵢ₋₁ − xᵢ + F
    """
    size = check_integer("size", size, minimum=4, maximum=_MAX_STATE_SIZE)
    # Every site is perturbed, because a local perturbation spreads slowly around a large ring.
    x0 = np.random.default_rng(0).normal(2, 3, size)
    return Flow(_compute_lorenz96_rate, {"forcing": forcing}, x0=x0)


def _compute_lorenz96_rate(t: FloatScalar, x: State, p: Params) -> State:
    return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + p["forcing"]


def kuramoto_sivashinsky(length: FloatScalar = 22.0, modes: int | None = None) -> Flow:
    """The Kuramoto-Sivashinsky equation on a periodic interval, with zero mean.

    uₜ + uuₓ + uₓₓ + uₓₓₓₓ = 0

    The state has shape (2, modes): the coefficients of the cosines, then of the sines, from the
    first harmonic on. By default the largest wavenumber is about 4. Pass `k` to compute only the
    leading exponents: the last ones depend on the truncation, and take most of the run time.
    """
    length = check_positive("length", length, required=True)
    if modes is None and is_traced(length):
        raise TypeError("`modes` sets the size of the state. Pass `modes` when `length` is traced.")
    if modes is None and _MODES_PER_UNIT_LENGTH * length > _MAX_STATE_SIZE:
        raise ValueError(
            f"`length` = {length:g} needs too many modes: the limit is {_MAX_STATE_SIZE:,}. "
            "Reduce `length`, or pass `modes`."
        )
    modes = max(4, math.ceil(_MODES_PER_UNIT_LENGTH * length)) if modes is None else modes
    modes = check_integer("modes", modes, minimum=2, maximum=_MAX_STATE_SIZE)
    x0 = np.random.default_rng(0).normal(0, 0.1, (2, modes)) / np.arange(1, modes + 1)
    return Flow(_compute_kuramoto_sivashinsky_rate, {"length": length}, x0=x0)


def _compute_kuramoto_sivashinsky_rate(
    t: FloatScalar, state: Float[Array, "2 modes"], p: Params
) -> Float[Array, "2 modes"]:
    modes = state.shape[1]
    # u² is evaluated on a grid. With at least 3 * modes + 1 points it has no aliasing error.
    point_count = 2 ** math.ceil(math.log2(3 * modes + 1))
    if modes <= _MAX_DENSE_MODE_COUNT:
        basis = _build_fourier_basis(modes, 3 * modes + 1).astype(state.dtype)
        square = (state.reshape(-1) @ basis) ** 2 @ (basis.T * (2 / basis.shape[1]))
        cosines, sines = square.reshape(2, modes)
    else:
        coefficients = jnp.pad(state[0] - 1j * state[1], (1, 0)) / 2
        u = jnp.fft.irfft(coefficients, point_count, norm="forward")
        square = 2 * jnp.fft.rfft(u**2, norm="forward")[1 : modes + 1]
        cosines, sines = square.real, -square.imag
    q = 2 * jnp.pi / p["length"] * np.arange(1, modes + 1)
    return (q**2 - q**4) * state + q / 2 * jnp.stack([-sines, cosines])


@functools.cache
def _build_fourier_basis(mode_count: int, point_count: int) -> Float[np.ndarray, "2*modes points"]:
    """Return the cosines and then the sines of harmonics 1 to `mode_count`, on a uniform grid."""
    harmonics = np.arange(1, mode_count + 1)
    phases = 2 * np.pi / point_count * np.outer(harmonics, np.arange(point_count))
    return np.concatenate([np.cos(phases), np.sin(phases)])


def tanh_network(size: int = 50, seed: int = 0, layers: int = 1) -> Map:
    """A random recurrent network.

    x ← tanh(Wx + b), with the weights, the bias and the initial state uniform on (−1, 1)

    With several layers, "weights" and "bias" are lists, and one step passes through them in order.
    """
    weights, bias, x0 = sample_tanh_network(size, seed, layers)
    select_layers = list if layers > 1 else operator.itemgetter(0)
    params = {"weights": select_layers(weights), "bias": select_layers(bias)}
    return Map(iterate_tanh_network, params, x0=x0)


def sample_tanh_network(size: int, seed: int, layers: int) -> TanhNetworkSample:
    """Return the weights, biases and initial state of `tanh_network(size, seed, layers)`."""
    size, layers = validate_network_shape(size, layers)
    rng = np.random.default_rng(check_seed(seed))
    shapes = (layers, size, size), (layers, size), size
    return TanhNetworkSample(*(rng.uniform(-1, 1, shape) for shape in shapes))


def validate_network_shape(size: int, layers: int) -> tuple[int, int]:
    """Return `size` and `layers` as integers, or raise if the network would be too large."""
    size = check_integer("size", size, minimum=1, maximum=_MAX_UNIT_COUNT)
    max_layer_count = min(_MAX_LAYER_COUNT, _MAX_UNIT_COUNT**2 // size**2)
    return size, check_integer("layers", layers, minimum=1, maximum=max_layer_count)


def iterate_tanh_network(t: FloatScalar, x: State, p: Params) -> State:
    """Apply `x = tanh(weights @ x + bias)` for one layer, or for each in a list of layers."""
    weights, bias = p["weights"], p["bias"]
    is_multilayer = isinstance(weights, list | tuple)
    for matrix, offset in zip(weights, bias, strict=True) if is_multilayer else [(weights, bias)]:
        x = jnp.tanh(matrix @ x + offset)
    return x
