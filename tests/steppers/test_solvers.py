"""The default solver and Diffrax solvers, with fixed and adaptive steps."""

import diffrax
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.steppers.methods.solvers import RK4
from tests.support.systems import make_flow, make_linear_system


@pytest.mark.parametrize(
    "solver", [diffrax.LeapfrogMidpoint(), diffrax.HalfSolver(diffrax.LeapfrogMidpoint())]
)
def test_multistep_solver_is_rejected(solver):
    with pytest.raises(ValueError, match="multistep"):
        lj.Flow(lambda t, x, p: -x, x0=1.0, dt=0.1, solver=solver)


def test_solver_without_error_estimate_requires_dt():
    with pytest.raises(ValueError, match="RK4 has no error estimate"):
        lj.Flow(lambda t, x, p: -x, x0=1.0, solver=RK4())


def test_interval_need_not_be_multiple_of_dt():
    orbit = lj.trajectory(make_flow(lambda x: -x, 1.0, dt=0.01), duration=1.01, interval=0.025)
    np.testing.assert_allclose(orbit.times, 0.025 * np.arange(41))
    np.testing.assert_allclose(orbit.states, np.exp(-orbit.times), rtol=1e-9)


@pytest.mark.parametrize(
    ("solver", "order"),
    [
        (None, 4),
        (diffrax.Heun(), 2),
        (diffrax.Bosh3(), 3),
        (diffrax.Dopri5(), 5),
        (diffrax.Euler(), 1),
        (diffrax.ImplicitEuler(), 1),
        (diffrax.Kvaerno3(), 3),
        (diffrax.KenCarp4(), 4),
    ],
    ids=lambda value: type(value).__name__,
)
def test_solver_converges_at_its_order(solver, order):
    # x' = -t x² with x0 = 1 has the solution x = 1 / (1 + t² / 2), and dx/dx0 = x².
    system = lj.Flow(lambda t, x, p: -t * x**2, x0=1.0, dt=1, solver=solver)
    errors = [
        abs(lj.fundamental_matrix(system.replace(dt=dt), duration=2)[0, 0] - 1 / 9)
        for dt in (0.04, 0.02)
    ]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.35)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver",
    [diffrax.Dopri8(), diffrax.Kvaerno5(), diffrax.HalfSolver(diffrax.Midpoint())],
    ids=lambda s: type(s).__name__,
)
def test_diffrax_solvers_support_adaptive_steps(solver):
    result = lj.spectrum(lj.systems.van_der_pol().replace(solver=solver), duration=100 * 6.66328686)
    np.testing.assert_allclose(result.exponents, [0, -1.05938], atol=2e-3)


def test_implicit_solver_takes_large_steps_in_stiff_system():
    # An explicit solver would need 1e9 steps.
    system = make_linear_system([[-1, 1], [0, -1e8]], [1, 1], solver=diffrax.Kvaerno5())
    assert lj.spectrum(system, k=1, duration=20, transient=10).exponents[0] == pytest.approx(
        -1, abs=1e-4
    )
