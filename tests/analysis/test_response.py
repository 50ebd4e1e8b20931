"""Derivatives of the asymptotic exponents with respect to parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.systems import LORENZ


@pytest.mark.slow
def test_lorenz_response_matches_reference():
    result = lj.response(LORENZ, ["rho", "sigma", "beta"])
    assert (result.status, result.value.shape) == ("ok", (3, 3))
    assert result.error[0, 0] < 4e-4
    assert result.value[0, 0] == pytest.approx(0.0244, abs=3 * result.error[0, 0])
    assert np.all(np.abs(result.value[1]) < 4 * result.error[1])
    np.testing.assert_allclose(result.value.sum(axis=0), [0, -1, -1], atol=5e-4)
    np.testing.assert_allclose(result.exponents, [0.9057, 0, -14.5724], atol=2e-3)


@pytest.mark.slow
def test_henon_response_is_rough_with_exact_sum(tmp_path):
    result = lj.response(lj.systems.henon(), "b", duration=50_000)
    assert result.value.sum() == pytest.approx(1 / 0.3, rel=1e-3)
    assert (result.status, result.ok, result.is_smooth) == ("rough", True, False)
    result.save(tmp_path / "response.npz")
    assert "rough" in str(result) == str(lj.load(tmp_path / "response.npz"))


@pytest.mark.slow
def test_skew_tent_response_includes_change_of_invariant_measure():
    # Its exponent is the entropy of (a, 1 - a). Along an orbit the derivative averages to zero.
    tent = lj.Map(
        lambda t, x, p: jnp.where(x < p["a"], x / p["a"], (1 - x) / (1 - p["a"])), {"a": 0.3}, 0.123
    )
    result = lj.response(tent, "a", tolerance=0.01)
    assert result.error[0] <= 0.01
    assert result.value[0] == pytest.approx(np.log(0.7 / 0.3), abs=4 * result.error[0])


@pytest.mark.parametrize("r", [3.05, 3.2, 3.44])
def test_stable_cycle_response_is_accurate_near_bifurcations(r):
    result, exact = lj.response(lj.systems.logistic(r), "r"), (1 - r) / (4 + 2 * r - r**2)
    assert result.value[0] == pytest.approx(exact, abs=min(3 * result.error[0], 1e-3 * abs(exact)))


@pytest.mark.parametrize(
    ("r", "reason"),
    [(1 + 8**0.5, "chaos and regular motion meet"), (3.0, "kink"), (4.0, "diverged")],
)
def test_nondifferentiable_point_raises(r, reason):
    with pytest.raises(lj.ComputationError, match=reason) as exc_info:
        lj.response(lj.systems.logistic(r), "r")
    assert exc_info.value.status == "no derivative"


def test_explicit_scale_gives_mean_slope_across_bifurcation():
    result = lj.response(lj.systems.logistic(1 + 8**0.5), "r", scale=0.01, duration=5000)
    assert (result.status, result.scale) == ("rough", 0.01)
    assert result.value[0] < -20


@pytest.mark.slow
def test_response_includes_shift_along_line_of_equilibria():
    # x[1] converges to 0.2 / (1 - a), which is then the multiplier of x[2].
    def update(t, x, p):
        return jnp.array([p["a"] * x[0], x[1] + x[0], x[1] * x[2]])

    result = lj.response(lj.Map(update, {"a": 0.6}, [0.2, 0, 1]), "a")
    np.testing.assert_allclose(result.value, [0, 1 / 0.6, 1 / 0.4], atol=2e-3)


@pytest.mark.slow
def test_array_parameter_gives_one_column_per_entry():
    rates = np.array([0.5, 0.2])
    result = lj.response(lj.Map(lambda t, x, p: p["rates"] * x, {"rates": rates}, [1, 1]), "rates")
    np.testing.assert_allclose(result.value, np.diag(1 / rates), atol=1e-6)
    assert result.names == ("rates[0]", "rates[1]")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("rh", "Did you mean rho"),
        ("x0", "not a real number"),
        (["rho", "rho"], "mean the same"),
        ([], r"`parameters` must be .* not \[\]"),
    ],
)
def test_invalid_parameter_names_are_rejected(names, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lj.response(LORENZ, names)


def test_response_rejects_tracing_and_too_many_parameters():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda: lj.response(LORENZ, "rho"))()
    with pytest.raises(ValueError, match="local_exponents"):
        lj.response(lj.systems.tanh_network(50), "weights")
