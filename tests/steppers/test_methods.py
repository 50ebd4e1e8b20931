"""Single steps of `DiffraxMethod`, compared with exact solutions."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

from lyapjax.compiler.layout import ArrayLayout, ScalarLayout
from lyapjax.steppers.methods.diffrax_method import DiffraxMethod
from lyapjax.steppers.methods.solvers import RK4, get_solver_by_name
from lyapjax.steppers.methods.symplectic import GaussLegendre, Splitting

OSCILLATOR = np.array([[0.0, 1.0], [-2.0, 0.0]])
X0 = np.array([1.0, 0.5])


def take_step(solver, field, h, *, t=0.0, layout_class=ArrayLayout, is_adaptive=False):
    """Return the state, the tangents (initially the identity) and the `StepResult`."""
    layout = layout_class(2, 2)
    method = DiffraxMethod(solver, layout, field, is_adaptive, has_barriers=False)
    t, y = jnp.asarray(t), (layout.split(jnp.asarray(X0)), layout.split(jnp.eye(2)))
    result = method.step(t, jnp.asarray(h), y, method.init(t, y))
    return *map(layout.join, result.y), result


def compute_oscillator_field(t, x):
    return OSCILLATOR @ x


@pytest.mark.parametrize(
    ("solver", "order"),
    [(diffrax.Euler(), 1), (diffrax.Heun(), 2), (RK4(), 4), (Splitting(), 4), (GaussLegendre(), 4)],
    ids=lambda value: type(value).__name__,
)
def test_local_error_has_the_order_of_the_solver(x64, solver, order):
    def compute_error(h):
        state, _, _ = take_step(solver, compute_oscillator_field, h)
        return np.linalg.norm(state - expm(h * OSCILLATOR) @ X0)

    assert np.log2(compute_error(0.1) / compute_error(0.05)) == pytest.approx(order + 1, abs=0.15)


@pytest.mark.parametrize(
    ("solver", "layout_class"),
    [(RK4(), ArrayLayout), (diffrax.Tsit5(), ScalarLayout), (diffrax.Kvaerno3(), ScalarLayout)],
    ids=lambda value: type(value).__name__,
)
def test_tangents_match_the_matrix_exponential(x64, solver, layout_class):
    _, tangents, result = take_step(
        solver, compute_oscillator_field, 0.01, layout_class=layout_class
    )
    np.testing.assert_allclose(tangents.T, expm(0.01 * OSCILLATOR), atol=1e-8)
    assert not result.has_failed


def test_field_is_evaluated_at_the_absolute_time(x64):
    state, _, _ = take_step(RK4(), lambda t, x: jnp.full_like(x, 3 * t**2), 0.5, t=2.0)
    np.testing.assert_allclose(state, X0 + 2.5**3 - 2.0**3, rtol=1e-14)


def test_adaptive_step_returns_an_error_estimate_and_the_last_slope(x64):
    state, _, result = take_step(diffrax.Tsit5(), compute_oscillator_field, 0.1, is_adaptive=True)
    assert jax.tree.structure(result.error) == jax.tree.structure(result.y)
    state_error, _ = result.error
    assert np.linalg.norm(state - expm(0.1 * OSCILLATOR) @ X0) < np.linalg.norm(state_error) < 1e-6
    np.testing.assert_allclose(result.solver_state[0], OSCILLATOR @ state, rtol=1e-14)


def test_solver_names_are_case_insensitive():
    assert isinstance(get_solver_by_name("rk4"), RK4)
    assert isinstance(get_solver_by_name("TSIT5"), diffrax.Tsit5)
