"""The automatic transient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import LORENZ, make_linear_system

KURAMOTO = lj.Flow(
    lambda t, x, p: p["frequency"] + p["coupling"] * jnp.sin(x[::-1] - x),
    {"frequency": np.array([1.0, 2**0.5]), "coupling": 0.0},
    x0=[0.1, 0.2],
)
SLOW_SYSTEMS = {
    "equilibrium": lj.Flow(lambda t, x, p: 0 * x, x0=1.0),
    "shear": lj.Flow(lambda t, x, p: jnp.array([x[1], 0.0]), x0=[0.0, 1.0]),
    "algebraic decay": lj.Flow(lambda t, x, p: -(x**3), x0=[1.0, 2.0]),
}


@pytest.mark.parametrize("coupling", [0.0, 1e-12])
def test_window_times_are_resolved_for_uncoupled_oscillators(coupling):
    system = KURAMOTO.replace(params=KURAMOTO.params | {"coupling": coupling})
    times = lj.local_exponents(system, duration=10, interval=1).times
    np.testing.assert_allclose(np.diff(times), 1, rtol=1e-7)


def test_transient_is_empty_for_constant_field():
    result = lj.spectrum(KURAMOTO)
    assert result.transient == 0
    np.testing.assert_allclose(result.exponents, 0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", SLOW_SYSTEMS)
def test_window_times_are_resolved_without_exponential_rates(name, dtype):
    times = lj.local_exponents(SLOW_SYSTEMS[name], duration=10, interval=1, dtype=dtype).times
    np.testing.assert_allclose(np.diff(times), 1, rtol=np.finfo(dtype).eps ** 0.4)


@pytest.mark.slow
def test_transient_is_empty_for_constant_field_in_sweep_and_under_jit():
    transients = lj.sweep(KURAMOTO, {"coupling": [0.0, 1.0]}, duration=100).transient
    assert transients[0] == 0 < transients[1]
    # Use float64: in float32, rounding limits the step size, so the transient is not empty.
    with jax.enable_x64(True):
        assert jax.jit(lambda: lj.spectrum(KURAMOTO, duration=100).transient)() == 0


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("tolerance", [None, 3e-4])
def test_automatic_transient_discards_transient_chaos(seed, tolerance):
    result = lj.spectrum(lj.systems.lorenz63(rho=23), [1, 5, 10], seed=seed, tolerance=tolerance)
    jacobian = [[-10, 10, 0], [1, -1, -(c := (8 / 3 * 22) ** 0.5)], [c, c, -8 / 3]]
    assert_exponents_agree(result, np.sort(np.linalg.eigvals(jacobian).real)[::-1], max_error=2e-3)
    assert result.verdict == "fixed point"


def test_regime_change_within_explicit_duration_is_not_settled():
    # The end of transient chaos depends on rounding, so switch the regime at a fixed time.
    def vector_field(t, x, p):
        return LORENZ.function(t, x, p | {"rho": jnp.where(t < 400, 28, 10)})

    result = lj.spectrum(LORENZ.replace(function=vector_field, dt=0.01), duration=2000, transient=0)
    assert (result.verdict, result.status, result.ok) == ("undecided", "not settled", True)
    assert result.exponents[0] == pytest.approx(0.2 * 0.906 - 0.8 * 0.5955, abs=0.02)
    assert abs(result.exponents[0] + 0.5955) < 2 * result.error[0]


def test_automatic_transient_aligns_tangents():
    first, second = (
        lj.local_exponents(lj.systems.van_der_pol().replace(dt=0.01), duration=5, seed=s)
        for s in (0, 1)
    )
    np.testing.assert_allclose(first.exponents, second.exponents, atol=1e-6)
    stiff_system = make_linear_system([[-0.01, 5], [0, -1000]], [1.0, 1.0])
    np.testing.assert_allclose(
        lj.spectrum(stiff_system, duration=100).exponents, [-0.01, -1000], rtol=1e-3
    )
