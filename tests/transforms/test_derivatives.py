"""Derivatives of the analysis functions, compared with finite differences and exact values."""

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.engine.autodiff import replay
from tests.support.systems import FIXED_STEP_LORENZ, LORENZ, make_linear_system

pytestmark = pytest.mark.usefixtures("x64")


def compute_local_outputs(system, duration=2, interval=0.5, **settings):
    result = lj.local_exponents(system, duration=duration, interval=interval, **settings)
    return jnp.concatenate([result.exponents.ravel(), result.states.ravel()])


def assert_matches_finite_differences(function, point, *, rtol=1e-6, modes=("forward", "reverse")):
    """Compare derivatives along one random direction, with one random cotangent."""
    rng, jitted = np.random.default_rng(0), jax.jit(function)
    point = jax.tree.map(lambda x: jnp.asarray(x, float), point)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), point)
    above, below = (
        jitted(jax.tree.map(lambda x, d, h=h: x + h * d, point, direction)) for h in (1e-6, -1e-6)
    )
    expected, weights = (above - below) / 2e-6, rng.normal(size=above.shape)
    assert np.abs(expected).max() > 1e-3
    if "forward" in modes:
        actual = jax.jit(lambda x: jax.jvp(function, [x], [direction])[1])(point)
        np.testing.assert_allclose(actual, expected, atol=rtol * np.abs(expected).max())
    if "reverse" in modes:
        gradient = jax.jit(jax.grad(lambda x: jnp.sum(weights * function(x))))(point)
        actual = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, direction)))
        assert actual == pytest.approx(
            np.sum(weights * expected), abs=rtol * np.abs(expected).sum()
        )


def make_function_of_params_and_x0(analysis, system):
    return lambda x: analysis(system.replace(params=x[0], x0=x[1])), (system.params, system.x0)


CASES = {
    "local, map": (lambda s: compute_local_outputs(s, 8, 2, transient=3), lj.systems.henon()),
    "local, rows": (
        lambda s: compute_local_outputs(s, 1, transient=0.1, k=5),
        lj.systems.lorenz96(6).replace(dt=0.02),
    ),
    "trajectory": (
        lambda s: lj.trajectory(s, duration=1, interval=0.125).states,
        FIXED_STEP_LORENZ,
    ),
    "fundamental": (lambda s: lj.fundamental_matrix(s, duration=3), lj.systems.van_der_pol()),
}
SLOW_CASES = {
    "local, adaptive": (lambda s: compute_local_outputs(s, transient=0.5), LORENZ),
    "local, LAPACK": (
        lambda s: compute_local_outputs(s, 4, 2, transient=0),
        make_linear_system(np.eye(36), np.cos(np.arange(36)), lj.Map).replace(
            function=lambda t, x, p: p @ jnp.sin(x)
        ),
    ),
    "trajectory, map": (lambda s: lj.trajectory(s, duration=9).states, lj.systems.henon()),
    "fundamental, map": (
        lambda s: lj.fundamental_matrix(s, duration=5),
        lj.systems.tanh_network(5),
    ),
    "implicit": (
        lambda s: compute_local_outputs(s, transient=0),
        lj.systems.van_der_pol().replace(dt=0.05, solver=diffrax.Kvaerno3()),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES)]
)
def test_derivatives_in_params_and_x0_match_finite_differences(case):
    assert_matches_finite_differences(
        *make_function_of_params_and_x0(*(CASES | SLOW_CASES)[case]), rtol=1e-5
    )


@pytest.mark.slow
def test_gradient_in_flax_weights_matches_finite_differences():
    cell = nn.GRUCell(6, param_dtype=float)
    weights = cell.init(jax.random.key(0), jnp.zeros(6), jnp.ones(1))
    system = lj.Map(lambda t, h, p: cell.apply(p, h, jnp.sin(t)[None])[0], weights, np.ones(6))
    analysis = lambda s: compute_local_outputs(s, 6, 3, transient=2, k=2)  # noqa: E731
    assert_matches_finite_differences(
        *make_function_of_params_and_x0(analysis, system), modes=["reverse"]
    )


@pytest.mark.slow
def test_derivatives_in_t0_transient_and_duration_are_exact():
    # x' = cos(t) x has the fundamental matrix exp(sin(t_end) - sin(t_start)).
    def compute_matrix(times):
        system = lj.Flow(lambda t, x, p: jnp.cos(t) * x, x0=1.0, t0=times[0], dt=0.01)
        return lj.fundamental_matrix(system, transient=times[1], duration=times[2])[0, 0]

    def compute_expected(times):
        return jnp.exp(jnp.sin(times.sum()) - jnp.sin(times[:2].sum()))

    times = jnp.array([0.3, 1.0, 2.0])
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(
            jacobian(compute_matrix)(times), jax.grad(compute_expected)(times), rtol=1e-7
        )


def test_long_window_is_replayed_through_every_cache_level(monkeypatch):
    monkeypatch.setattr(replay, "_SEGMENT_ROW_RANGE", (64, 64))
    monkeypatch.setattr(replay, "_RECENT_SLOT_RANGE", (2, 2))
    step_count = 200_000

    def compute_final_state(gain):  # The sum of t * gain, which counts every step once.
        system = lj.Map(lambda t, x, p: x + p * t, gain, 0.0)
        return lj.trajectory(system, duration=step_count, interval=step_count).states[-1]

    assert jax.grad(compute_final_state)(1.0) == step_count * (step_count - 1) / 2


@pytest.mark.slow
def test_reverse_mode_memory_is_independent_of_duration():
    def measure_memory(duration):
        def compute_loss(params):
            system = lj.systems.tanh_network(20).replace(params=params)
            return compute_local_outputs(system, duration, duration // 100, transient=0, k=2).sum()

        program = (
            jax.jit(jax.grad(compute_loss)).lower(lj.systems.tanh_network(20).params).compile()
        )
        return program.memory_analysis().temp_size_in_bytes

    assert measure_memory(10_000_000) <= 1.1 * measure_memory(1000)


@pytest.mark.slow
def test_failed_member_does_not_affect_gradients_of_other_members():
    def compute_leading_exponent(a, x0):
        system = lj.systems.henon(a=a)
        return (
            lj.local_exponents(system, x0, duration=12, interval=4, transient=0)
            .exponents[:, 0]
            .sum()
        )

    initial_states = jnp.array([[0.1, 0.1], [0.5, 0.2], [50.0, 0.0]])
    expected = [
        (compute_leading_exponent(1.4 + 1e-7, x) - compute_leading_exponent(1.4 - 1e-7, x)) / 2e-7
        for x in np.array(initial_states[:2])
    ]
    member_gradients = jax.jit(jax.vmap(jax.grad(compute_leading_exponent), (None, 0)))(
        1.4, initial_states
    )
    np.testing.assert_allclose(member_gradients, [*expected, np.nan], rtol=1e-5)
    total_gradient = jax.jit(
        jax.grad(
            lambda a: jnp.nansum(jax.vmap(compute_leading_exponent, (None, 0))(a, initial_states))
        )
    )(1.4)
    assert total_gradient == pytest.approx(sum(expected), rel=1e-5)


@pytest.mark.slow
def test_batched_adaptive_gradients_match_unbatched():
    def compute_loss(mu):
        return compute_local_outputs(lj.systems.van_der_pol(mu), transient=1).sum()

    mus, compute_gradient = jnp.array([0.2, 1.0, 6.0]), jax.jit(jax.grad(compute_loss))
    np.testing.assert_allclose(
        jax.vmap(compute_gradient)(mus), [compute_gradient(mu) for mu in mus], rtol=1e-6
    )


@pytest.mark.slow
def test_hessian_matches_exact_value():
    def compute_exponent(r):  # The logistic map's 2-cycle has the exponent ln|4 + 2r - r²| / 2.
        result = lj.local_exponents(lj.systems.logistic(r), duration=4, interval=2, transient=400)
        return result.exponents.mean()

    exact = jax.hessian(lambda r: jnp.log(jnp.abs(4 + 2 * r - r**2)) / 2)(3.2)
    assert jax.jit(jax.hessian(compute_exponent))(3.2) == pytest.approx(float(exact), rel=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"duration": 100, "transient": 200}, {}], ids=str)
def test_gradient_of_stable_cycle_exponent_is_exact(settings):
    compute_gradient = jax.grad(
        lambda r: lj.spectrum(lj.systems.logistic(r), **settings).exponents[0]
    )
    assert jax.jit(compute_gradient)(3.2) == pytest.approx((1 - 3.2) / (4 + 6.4 - 3.2**2), rel=1e-8)


@pytest.mark.slow
def test_jacobian_of_unstable_linear_spectrum_is_exact():
    def compute_exponents(matrix):
        system = lj.Map(lambda t, x, p: p @ x, matrix, np.zeros(2))
        return lj.spectrum(system, duration=100, transient=100).exponents

    matrix = jnp.array([[2.0, 1.0], [0.5, 0.7]])
    exact = jax.jacfwd(lambda m: jnp.log(jnp.sort(jnp.linalg.eigvals(m).real)[::-1]))(matrix)
    np.testing.assert_allclose(jax.jit(jax.jacrev(compute_exponents))(matrix), exact, atol=1e-9)


@pytest.mark.slow
def test_gradient_with_automatic_duration_is_unaffected_by_phase_drift():
    def compute_exponents(mu):
        return lj.spectrum(lj.systems.van_der_pol(mu).replace(dt=0.02)).exponents

    def compute_floquet_exponents(
        mu,
    ):  # A smooth window makes the mean of a periodic rate converge fast.
        system = lj.systems.van_der_pol(mu).replace(dt=0.02)
        rates = lj.local_exponents(system, duration=2000, interval=0.1, transient=100).exponents
        return np.average(rates, axis=0, weights=np.hanning(len(rates)) ** 4)

    expected = (compute_floquet_exponents(1.001) - compute_floquet_exponents(0.999)) / 0.002
    np.testing.assert_allclose(jax.jit(jax.jacrev(compute_exponents))(1.0), expected, atol=1e-4)


@pytest.mark.slow
def test_gradient_with_automatic_duration_at_focus_and_line_of_equilibria():
    def compute_focus_exponents(damping):
        system = make_linear_system(np.zeros((2, 2))).replace(
            params=jnp.array([[0, 1], [-4, -damping]])
        )
        return lj.spectrum(system).exponents

    np.testing.assert_allclose(
        jax.jit(jax.jacfwd(compute_focus_exponents))(0.5), [-0.5, -0.5], atol=1e-4
    )

    def compute_relaxation_exponent(
        x0,
    ):  # Both variables end at their mean m, and their difference decays by 1 - m.
        update = lambda t, x, p: x + (x[::-1] - x) * x.mean() / 2  # noqa: E731
        return lj.spectrum(lj.Map(update, x0=x0)).exponents[1]

    gradient = jax.jit(jax.grad(compute_relaxation_exponent))(jnp.array([0.2, 0.6]))
    np.testing.assert_allclose(gradient, [-0.5 / 0.6] * 2, rtol=1e-6)


def test_tape_over_memory_limit_is_rejected(monkeypatch):
    monkeypatch.setenv("LYAPJAX_MEMORY_GIB", "0.01")
    system = lj.systems.lorenz96(100).replace(dt=0.01)
    compute_gradient = jax.grad(
        lambda f: compute_local_outputs(system.replace(forcing=f), transient=0).sum()
    )
    with pytest.raises(ValueError, match="Replaying the steps would need"):
        jax.jit(compute_gradient).lower(8.0)


def compute_henon_exponent(a, **settings):
    return lj.spectrum(lj.systems.henon(a=a), **settings).exponents[0]


@pytest.mark.slow
def test_gradient_of_chaotic_spectrum_raises_and_suggests_response():
    with pytest.raises(lj.ComputationError, match=r"lj\.response"):
        jax.grad(compute_henon_exponent)(1.4, duration=60, transient=0)


@pytest.mark.parametrize(
    "settings", [{"duration": 1000}, pytest.param({}, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.slow
def test_only_chaotic_member_of_batch_has_nan_gradient(settings):
    batch = jax.jit(jax.vmap(jax.value_and_grad(lambda a: compute_henon_exponent(a, **settings))))
    with pytest.warns(UserWarning, match=r"lj\.response"):
        values, gradients = jax.block_until_ready(batch(jnp.array([1.4, 0.2])))
    assert values[0] == pytest.approx(0.42, abs=0.03)
    assert np.isnan(gradients[0])

    def compute_fixed_point_exponent(a):
        x = (jnp.sqrt(0.49 + 4 * a) - 0.7) / (2 * a)
        return jnp.log(a * x + jnp.sqrt((a * x) ** 2 + 0.3))

    assert gradients[1] == pytest.approx(
        float(jax.grad(compute_fixed_point_exponent)(0.2)), rel=1e-6
    )


@pytest.mark.slow
def test_gradient_of_bifurcation_without_tangents_matches_finite_difference():
    def sum_points(b):
        system = lj.systems.henon(b=b)
        return lj.bifurcation(system, {"a": [0.1, 0.2]}, points=3, k=0).points.sum()

    expected = (sum_points(0.3 + 1e-6) - sum_points(0.3 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(sum_points))(0.3) == pytest.approx(expected, rel=1e-6)
