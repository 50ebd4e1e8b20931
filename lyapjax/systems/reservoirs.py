"""Random recurrent networks that are driven by an input signal."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

from lyapjax.core.validation import check_integer, check_seed
from lyapjax.dynamics.driven import DrivenFlow, DrivenMap

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from lyapjax.core.typing import FloatScalar
    from lyapjax.systems.typing import Params, State

_MAX_UNIT_COUNT = 5000
_MAX_SAMPLE_COUNT = 10**8


class _Reservoir(NamedTuple):
    weights: Float[np.ndarray, "n n"]
    """Normal, with variance 1/n."""
    input_weights: Float[np.ndarray, " n"]
    inputs: Float[np.ndarray, " samples"]


def echo_state_network(
    size: int = 20,
    radius: FloatScalar = 0.9,
    strength: FloatScalar = 1.0,
    samples: int = 100_000,
    seed: int = 0,
) -> DrivenMap:
    """Jaeger's reservoir, which is useful only if its state becomes independent of the initial one.

    x ← tanh(radius Wx + strength wu), with W normal and scaled to a spectral radius of 1, and w
    and each sample of the input u uniform on (−1, 1)
    """
    weights, input_weights, inputs = _sample_reservoir(size, samples, seed)
    weights /= np.abs(np.linalg.eigvals(weights)).max()
    params = {"radius": radius, "strength": strength, "weights": weights, "feed": input_weights}
    return DrivenMap(
        _iterate_echo_state_network, params, x0=np.zeros_like(input_weights), inputs=inputs
    )


def _iterate_echo_state_network(t: FloatScalar, x: State, u: Float[Array, ""], p: Params) -> State:
    return jnp.tanh(p["radius"] * (p["weights"] @ x) + p["strength"] * u * p["feed"])


def rate_network(
    size: int = 10,
    gain: FloatScalar = 1.5,
    strength: FloatScalar = 2.0,
    samples: int = 20_000,
    seed: int = 0,
) -> DrivenFlow:
    """Sompolinsky, Crisanti and Sommers's random network of firing rates, driven by an input.

    x' = gain W tanh x − x + strength wu(t), with W normal of variance 1/size, and w and the
    samples of u, one per unit of time, uniform on (−1, 1)
    """
    weights, input_weights, inputs = _sample_reservoir(size, samples, seed)
    params = {"gain": gain, "strength": strength, "weights": weights, "feed": input_weights}
    return DrivenFlow(
        _compute_network_rate, params, x0=np.zeros_like(input_weights), inputs=inputs, spacing=1.0
    )


def _compute_network_rate(t: FloatScalar, x: State, u: Float[Array, ""], p: Params) -> State:
    return p["gain"] * (p["weights"] @ jnp.tanh(x)) - x + p["strength"] * u * p["feed"]


def _sample_reservoir(size: int, samples: int, seed: int) -> _Reservoir:
    size = check_integer("size", size, minimum=1, maximum=_MAX_UNIT_COUNT)
    samples = check_integer("samples", samples, minimum=2, maximum=_MAX_SAMPLE_COUNT)
    rng = np.random.default_rng(check_seed(seed))
    weights = rng.normal(size=(size, size)) / np.sqrt(size)
    return _Reservoir(weights, rng.uniform(-1, 1, size), rng.uniform(-1, 1, samples))
