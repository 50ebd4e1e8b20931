"""An unreliable run raises an error that states the cause, the time and the remedy."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.systems import LORENZ, make_flow, make_linear_system, make_map

ANALYSES = {
    "spectrum": lambda system: lj.spectrum(system, duration=20, transient=0),
    "local": lambda system: lj.local_exponents(system, duration=20, interval=1, transient=0),
    "fundamental": lambda system: lj.fundamental_matrix(system, duration=20),
    "trajectory": lambda system: lj.trajectory(system, duration=20, interval=1),
}


@pytest.mark.parametrize("analysis_name", ANALYSES)
def test_finite_time_divergence_reports_its_time(analysis_name):
    with pytest.raises(lj.ComputationError, match=r"diverged near t = .*Check") as exc_info:
        ANALYSES[analysis_name](make_flow(lambda x: x**2, 0.5))
    assert exc_info.value.status == "diverged"
    assert exc_info.value.time == pytest.approx(2, abs=1e-3)


def test_map_divergence_reports_exact_iteration():
    with pytest.raises(lj.ComputationError) as exc_info:
        lj.trajectory(make_map(lambda x: 2 * x, 1.0), duration=5000)
    assert exc_info.value.time == 1023


@pytest.mark.parametrize("analysis_name", ["spectrum", "local", "fundamental"])
def test_coarse_dt_raises(analysis_name):
    with pytest.raises(lj.ComputationError, match=r"dt is too coarse.*t = 20.*smaller `dt`"):
        ANALYSES[analysis_name](LORENZ.replace(dt=0.1))


def test_coarse_dt_raises_for_partial_spectrum():
    with pytest.raises(lj.ComputationError, match="too coarse"):
        lj.spectrum(make_linear_system(np.diag([-25, -26]), dt=0.1), k=1, duration=100)


def test_unstable_dt_raises_and_suggests_smaller_dt():
    with pytest.raises(lj.ComputationError, match="smaller `dt`"):
        lj.spectrum(LORENZ.replace(dt=0.5))


def test_nan_in_vector_field_raises_solver_failed():
    with pytest.raises(lj.ComputationError, match=r"solver failed near t = 2\b"):
        lj.spectrum(make_flow(lambda x: -jnp.sqrt(x), 1.0), duration=5, transient=0)


def test_sliding_on_discontinuity_raises():
    with pytest.raises(lj.ComputationError, match="slides"):
        lj.spectrum(make_flow(lambda x: 0.5 - jnp.sign(x), 1.0))


def test_newton_failure_at_fixed_dt_raises_solver_failed():
    system = make_flow(lambda x: 1 + x**2, 1.0, dt=1.0, solver=diffrax.ImplicitEuler())
    with pytest.raises(lj.ComputationError, match=r"solver failed near t = 0.*smaller `dt`"):
        lj.trajectory(system, duration=3)


def test_precision_loss_at_minimum_qr_interval_raises():
    system = make_linear_system([[-1, 1e30], [-1e-30, -1]], [1, 1e-30], dt=0.01)
    with pytest.raises(lj.ComputationError, match=r"Precision was lost.*Rescale"):
        lj.local_exponents(system, duration=5, interval=1, transient=0)


def test_fundamental_matrix_overflow_raises():
    with pytest.raises(lj.ComputationError, match="Reduce `duration`"):
        lj.fundamental_matrix(lj.systems.henon(), duration=5000)


def test_vector_field_passed_as_map_raises_and_suggests_flow():
    with pytest.raises(lj.ComputationError, match=r"diverged near t = \d+.*needs `Flow`"):
        lj.spectrum(lj.Map(LORENZ.function, LORENZ.params, LORENZ.x0))


def test_orbit_with_unbounded_jacobian_raises_ran_away():
    with pytest.raises(lj.ComputationError, match="unbounded") as exc_info:
        lj.spectrum(lj.systems.rossler(a=0.38, c=12.1053))
    assert exc_info.value.status == "ran away"


@pytest.mark.slow
def test_runaway_orbit_raises_with_explicit_duration():
    with pytest.raises(lj.ComputationError) as exc_info:
        lj.spectrum(lj.systems.rossler(a=0.38, c=12.1053), duration=5000, transient=0, k=1)
    assert exc_info.value.status == "ran away"


@pytest.mark.slow
def test_flow_without_zero_exponent_raises_flow_direction_lost():
    def compute_sign(v):  # The loop hides the jump from the search for switches.
        return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (1, jnp.sign(c[1])), (0, v))[1]

    relay = make_flow(
        lambda x: jnp.array([x[1], compute_sign(x[1]) - x[0] - 0.2 * x[1]]), [1.0, 0.5]
    )
    with pytest.raises(lj.ComputationError, match="no exponent is zero") as exc_info:
        lj.spectrum(relay.replace(dt=0.01), duration=1000)
    assert exc_info.value.status == "flow direction lost"
