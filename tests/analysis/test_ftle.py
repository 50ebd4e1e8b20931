"""Finite-time Lyapunov exponents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import lyapjax as lj
from tests.support.systems import make_flow, make_linear_system, make_map

SHEAR = np.array([[-0.1, 5.0, 0.0], [0.0, -0.3, 1.0], [0.2, 0.0, -1.0]])


def compute_ftle_by_complex_step(vector_field, x0, t0, t1):
    def compute_flow_map(x):
        return solve_ivp(vector_field, (t0, t1), x, "DOP853", rtol=1e-11, atol=1e-12).y[:, -1]

    matrix = np.imag([compute_flow_map(x) for x in x0 + 1e-30j * np.eye(len(x0))]) * 1e30
    return np.log(np.linalg.norm(matrix, 2)) / abs(t1 - t0)


def compute_gyre_velocity(t, state):
    x, y = state
    amplitude = 0.25 * np.sin(np.pi / 5 * t)
    f, slope, y_phase = (
        np.pi * (x + amplitude * x * (x - 2)),
        1 + 2 * amplitude * (x - 1),
        np.pi * y,
    )
    return (
        np.pi / 10 * np.array([-np.sin(f) * np.cos(y_phase), slope * np.cos(f) * np.sin(y_phase)])
    )


@pytest.mark.parametrize("sign", [1, pytest.param(-1, marks=pytest.mark.slow)])
def test_double_gyre_matches_scipy(sign):
    xs, ys = [0.3, 1.1, 1.7], [0.2, 0.6]
    system, grid = lj.systems.double_gyre().replace(t0=3), {"x0[0]": xs, "x0[1]": ys}
    result = lj.ftle(system, grid=grid, duration=10, backward=sign < 0)
    exact = [
        [compute_ftle_by_complex_step(compute_gyre_velocity, [x, y], 3, 3 + 10 * sign) for y in ys]
        for x in xs
    ]
    np.testing.assert_allclose(result.exponents, exact, atol=2e-5)
    assert result.duration == 10 * sign
    assert result[1, 0].exponents == result.exponents[1, 0]


@pytest.mark.slow
def test_long_duration_does_not_overflow_with_singular_jacobian():
    result = lj.ftle(make_linear_system([[3, 0], [4, 0]], system_class=lj.Map), duration=5000)
    assert result.exponents == pytest.approx(np.log(3) + np.log(5 / 3) / 5000, rel=1e-12)
    assert (
        lj.ftle(make_linear_system([[0, 0], [4, 0]], system_class=lj.Map), duration=5).exponents
        == -np.inf
    )


@pytest.mark.slow
def test_shear_flow_value_and_derivative_match_matrix_exponential(x64):
    def compute_expected(scale):
        return np.log(np.linalg.norm(expm(2 * scale * SHEAR), 2)) / 2

    def compute_ftle(scale):
        system = lj.Flow(lambda t, x, p: p * SHEAR @ x, scale, np.ones(3), dt=0.01)
        return lj.ftle(system, duration=2).exponents

    value, derivative = jax.jvp(compute_ftle, (1.0,), (1.0,))
    assert value == pytest.approx(compute_expected(1), rel=1e-8)
    assert derivative == pytest.approx(
        (compute_expected(1.0001) - compute_expected(0.9999)) / 2e-4, rel=1e-6
    )


@pytest.mark.slow
def test_driven_flow_reads_inputs_in_reverse_if_backward():
    ramp = lj.DrivenFlow(lambda t, x, u, p: -u * t * x, x0=1.0, inputs=np.arange(11.0), spacing=0.1)
    result = lj.ftle(ramp, grid={"t0": [0.5, 1.0]}, duration=0.5, backward=True)
    np.testing.assert_allclose(result.exponents, 20 / 3 * np.array([0.125, 0.875]), rtol=1e-4)
    with pytest.raises(ValueError, match=r"inputs last for 0\.2"):
        lj.ftle(ramp.replace(t0=0.2), duration=0.5, backward=True)


@pytest.mark.slow
def test_divergence_fails_only_its_own_cell():
    result = lj.ftle(make_flow(jnp.square, 0.0), grid={"x0": np.linspace(-1, 2, 7)}, duration=0.8)
    initial_states = result.axes["x0"][:5]
    assert result.ok.tolist() == 5 * [True] + 2 * [False]
    np.testing.assert_allclose(
        result.exponents[:5], -2.5 * np.log(1 - 0.8 * initial_states), atol=1e-4
    )
    assert np.isnan(result.exponents[5:]).all()


@pytest.mark.parametrize(
    ("system", "settings", "message"),
    [
        (lj.systems.double_gyre(), {"duration": -5}, "backward=True"),
        (make_map(jnp.sin, 0.5), {"backward": True}, "cannot be run backward"),
        (make_map(jnp.sin, 0.5), {"duration": 2.5}, "whole iterations"),
        (lj.DelayFlow(lambda t, x, y, p: -y, x0=1.0, delay=1), {}, "segment of its history"),
        (lj.systems.double_gyre(), {"x0": {"x0[0]": [0, 1]}}, "grid="),
        (lj.systems.double_gyre(), {"x0": np.ones((5, 2))}, "Pass many as `grid"),
        (
            lj.systems.double_gyre(),
            {"grid": dict.fromkeys(["x0[0]", "x0[1]"], np.ones(10**5))},
            "GiB",
        ),
    ],
)
def test_ftle_rejects_invalid_arguments_before_compiling(system, settings, message, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        lj.ftle(system, **{"duration": 5} | settings)
    assert not compilations
