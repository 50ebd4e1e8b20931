"""SALI and GALI."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.engine.qr.factorization import make_generic_frame
from tests.support.systems import HENON, make_linear_system


def propagate_normalized_tangents(jacobians, k):
    """Yield the tangents after each step, normalized but never orthogonalized."""
    tangents = make_generic_frame(0, k, len(jacobians[0]), np.dtype(float)).T
    for jacobian in jacobians:
        tangents = jacobian @ tangents
        yield (tangents := tangents / np.linalg.norm(tangents, axis=0))


def test_sali_matches_definition_and_decays_below_machine_epsilon():
    (x, y), jacobians = HENON.x0, []
    for _ in range(8):
        jacobians.append(np.array([[-2.8 * x, 1], [0.3, 0]]))
        x, y = 1 - 1.4 * x * x + y, 0.3 * x
    pairs = [tangents.T for tangents in propagate_normalized_tangents(jacobians, 2)]
    exact = [min(np.linalg.norm(a + b), np.linalg.norm(a - b)) for a, b in pairs]
    np.testing.assert_allclose(lj.sali(HENON, duration=8).values, exact, rtol=1e-6)
    decay_rate = lj.sali(HENON, duration=100_000).log10[-1] * np.log(10) / 100_000
    assert decay_rate == pytest.approx(-(0.41922 + 1.62319), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "has_grid"), [(3, True), (6, False)])
def test_gali_matches_definition_at_every_order(size, has_grid):
    matrix, k = (
        np.eye(size) + 0.2 * np.random.default_rng(0).normal(size=(size, size)),
        size // 2 + 2,
    )
    grid = {"x0[0]": np.arange(6.0)} if has_grid else None
    result = lj.gali(
        make_linear_system(matrix, system_class=lj.Map), duration=12, interval=3, k=k, grid=grid
    )
    exact = [
        [np.log10(np.linalg.svdvals(tangents[:, :order])).sum() for order in range(2, k + 1)]
        for tangents in propagate_normalized_tangents(12 * [matrix], k)
    ]
    cell = result[5] if has_grid else result
    np.testing.assert_allclose(cell.log10_by_order, exact[2::3], atol=1e-9)
    assert cell.times.tolist() == [3, 6, 9, 12]


@pytest.mark.slow
def test_gali_decays_as_power_law_on_torus_and_exponentially_in_chaos():
    torus = lj.gali(lj.systems.henon_heiles(0.01), duration=1e5, k=4)
    slopes = np.polyfit(np.log10(torus.times[100:]), torus.log10_by_order[100:], 1)[0]
    np.testing.assert_allclose(slopes, [0, -2, -4], atol=0.1)
    chaos = lj.gali(lj.systems.henon_heiles(), duration=1e4, k=4).log10_by_order[-1]
    np.testing.assert_allclose(chaos / chaos[0], [1, 2, 4], rtol=0.02)
    assert chaos[0] * np.log(10) / 1e4 == pytest.approx(-0.125, abs=0.02)


@pytest.mark.slow
def test_gali_under_jit_matches_eager_call(x64):
    def compute_log_gali(a):
        return lj.gali(HENON.replace(a=a), duration=10).log10

    np.testing.assert_allclose(
        jax.jit(compute_log_gali)(jnp.array(1.4)), compute_log_gali(1.4), rtol=1e-9
    )


@pytest.mark.parametrize(
    ("system", "settings", "message"),
    [
        (HENON, {"k": 1}, "at least 2"),
        (HENON, {"k": 3}, "more than the 2 variables"),
        (HENON, {"interval": 200}, "longer than `duration`"),
        (HENON, {"duration": 1e10, "interval": 1}, "GiB"),
        (HENON, {"duration": 1e8, "interval": 1}, "GiB"),
    ],
)
def test_gali_rejects_invalid_arguments_before_compiling(system, settings, message, compilations):
    with pytest.raises(ValueError, match=message):
        lj.gali(system, **{"duration": 100} | settings)
    assert not compilations
