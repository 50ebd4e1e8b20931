"""Invalid input raises a clear error."""

import math

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.systems import FIXED_STEP_LORENZ, HENON, LORENZ, make_flow

KEY = jax.random.key(0)


def trace_function(function):
    return jax.make_jaxpr(function)(0)


INVALID_CALLS = {
    r"shape \(3,\), but `x0` is an array of shape \(2,\)": lambda: lj.spectrum(
        make_flow(lambda x: jnp.ones(3), [1, 2])
    ),
    r"returned a scalar, but `x0`": lambda: lj.spectrum(make_flow(lambda x: x.sum(), [1, 2])),
    r"returned None": lambda: lj.spectrum(make_flow(lambda x: None, 1.0)),
    r"raised ValueError.*Check its signature, `x0` and `params`": lambda: lj.spectrum(
        LORENZ, [1, 2]
    ),
    r"raised KeyError: 'sigma'": lambda: lj.spectrum(LORENZ.replace(params={"rho": 1})),
    r"f\(t, x, params\) raised TypeError": lambda: lj.spectrum(lj.Flow(lambda x: x, x0=1)),
    r"index 2.*size 2": lambda: lj.spectrum(make_flow(lambda x: jnp.array([x[1], x[2]]), [1, 2])),
    r"NumPy.*jax.numpy": lambda: lj.spectrum(make_flow(np.sin, 1.0)),
    r"`math`": lambda: lj.spectrum(make_flow(math.sin, 1.0)),
    r"jnp.where": lambda: lj.spectrum(make_flow(lambda x: x if x > 0 else -x, 1.0)),
    r"complex `x0`": lambda: lj.spectrum(make_flow(lambda x: 1j * x, 1.0)),
    r"`x0` contains NaN": lambda: lj.spectrum(LORENZ, [1, np.nan, 1]),
    r"`x0` must contain numbers": lambda: lj.spectrum(LORENZ, "start"),
    r"`x0` is empty": lambda: lj.spectrum(LORENZ, []),
    r"no initial state": lambda: lj.spectrum(lj.Flow(LORENZ.function)),
    r"`params` contains NaN": lambda: lj.spectrum(LORENZ.replace(rho=np.nan)),
    r"`system` must be a system": lambda: lj.spectrum(lj.systems.lorenz63),
    r"Expected a function": lambda: lj.Map(3),
    r"`k` = 4 is more than the 3": lambda: lj.spectrum(LORENZ, k=4),
    r"`k` must be at least 1": lambda: lj.spectrum(LORENZ, k=0),
    r"`k` must be a plain integer": lambda: lj.spectrum(LORENZ, k=1.5),
    r"not a key of jax.random": lambda: lj.spectrum(LORENZ, seed=KEY),
    r"`distributed` must be True or False": lambda: lj.sweep(HENON, {"a": [1]}, distributed="no"),
    r"values of a would need.*GiB": lambda: lj.sweep(HENON, {"a": range(10**12)}),
    r"surface.* returned None": lambda: lj.section(LORENZ, surface=lambda t, x, p: None),
    r"lost in rounding": lambda: lj.response(HENON, "a", scale=1e-16),
    r"cannot be counted": lambda: HENON.replace(t0=1e300),
    r"Save it outside": lambda: trace_function(
        lambda code: lj.Trajectory(code, 0, 0).save("orbit.npz")
    ),
    r"Plot it outside": lambda: trace_function(lambda code: lj.plot.ftle(lj.FTLE(code, {}, 0, 0))),
    r"Call this outside": lambda: trace_function(lambda _: lj.surrogates.dataset(HENON)),
    r"`seed` must be": lambda: lj.spectrum(LORENZ, seed=-1),
    r"`duration` must be positive": lambda: lj.spectrum(LORENZ, duration=-1),
    r"`duration` must be finite": lambda: lj.spectrum(LORENZ, duration=np.inf),
    r"`duration` must be one real number": lambda: lj.spectrum(LORENZ, duration="long"),
    r"`transient` must be zero or positive": lambda: lj.spectrum(LORENZ, transient=-1),
    r"`tolerance` must be positive": lambda: lj.spectrum(LORENZ, tolerance=0),
    r"`dtype` must be": lambda: lj.spectrum(LORENZ, dtype="half"),
    r"whole iterations": lambda: lj.spectrum(HENON, duration=2.5),
    r"steps, over the limit": lambda: lj.spectrum(HENON, duration=1e20),
    r"`dt` must be positive": lambda: LORENZ.replace(dt=0),
    r"`rtol` is a relative error": lambda: LORENZ.replace(rtol=2),
    r"Did you mean rho": lambda: LORENZ.replace(rh=1),
    r"must be a Diffrax solver": lambda: LORENZ.replace(solver=diffrax.Tsit5),
    r"Pass `dt` as well": lambda: LORENZ.replace(solver=diffrax.Euler()),
    r"several terms": lambda: FIXED_STEP_LORENZ.replace(solver=diffrax.SemiImplicitEuler()),
    r"Pass `interval`": lambda: lj.trajectory(LORENZ, duration=1),
    r"longer than `duration`": lambda: lj.local_exponents(LORENZ, duration=1, interval=2),
    r"GiB.*Increase `interval`": lambda: lj.local_exponents(LORENZ, duration=1e9, interval=0.01),
    r"GiB.*shorter `duration`": lambda: lj.trajectory(HENON, duration=1e11),
    r"GiB.*smaller `k`": lambda: lj.spectrum(lj.systems.lorenz96(100_000)),
    r"`size` must be at least 4": lambda: lj.systems.lorenz96(2),
    r"`size` must be at most": lambda: lj.systems.tanh_network(10**6),
    r"Pass plain numbers": lambda: jax.make_jaxpr(lambda d: lj.trajectory(HENON, duration=d))(5),
    r"jax_enable_x64": lambda: jax.make_jaxpr(lambda: lj.spectrum(HENON, dtype="float64"))(),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_is_rejected_with_short_message_before_compiling(message, compilations):
    with pytest.raises((ValueError, TypeError), match=message) as exc_info:
        INVALID_CALLS[message]()
    assert len(str(exc_info.value)) < 300
    assert not compilations


def test_environment_variable_sets_memory_limit(monkeypatch):
    monkeypatch.setenv("LYAPJAX_MEMORY_GIB", "0.001")
    with pytest.raises(ValueError, match=r"limit of 0\.001 GiB"):
        lj.trajectory(HENON, duration=10**6)


def test_adaptive_run_over_step_limit_is_rejected():
    with pytest.raises(ValueError, match="over 1e\\+13 steps"):
        lj.spectrum(lj.systems.lorenz63(), duration=1e15)
