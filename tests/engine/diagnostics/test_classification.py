"""Classification of the motion: a verdict requires evidence, and "undecided" has a reason."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.engine.diagnostics.boundedness import Magnitudes, assess_boundedness
from tests.support.systems import LORENZ, make_flow, make_henon_heiles, make_linear_system, make_map

systems = lj.systems


def compute_coupled_lorenz_rate(t, x, coupling):
    rates = jnp.stack([LORENZ.function(t, each, LORENZ.params) for each in x])
    return rates + coupling * (x[::-1] - x)


@pytest.mark.filterwarnings("ignore:not settled")
@pytest.mark.parametrize("r", [3.0, 1 + 6**0.5, 1 + 8**0.5, 3.5440903595519228])
@pytest.mark.parametrize("options", [{}, {"duration": 10_000}], ids=str)
def test_bifurcation_point_of_a_map_is_not_a_torus(r, options):
    result = lj.spectrum(lj.systems.logistic(r=r), **options)
    assert result.verdict in ("undecided", "periodic", "fixed point")
    assert result.verdict != "undecided" or result.reason


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:not settled")
def test_marginally_stable_cycle_of_a_flow_is_not_a_torus():
    def compute_rate(x):
        damping = 1 - x[0] ** 2 - x[1] ** 2
        return jnp.array([damping * x[0] - x[1], damping * x[1] + x[0], -(x[2] ** 3)])

    for options in ({}, {"duration": 5000}):
        result = lj.spectrum(make_flow(compute_rate, [1.0, 0.0, 0.5]), **options)
        assert result.verdict in ("undecided", "periodic")


@pytest.mark.slow
@pytest.mark.parametrize("run_sweep", [lj.sweep, jax.jit(lj.sweep, static_argnames="duration")])
def test_sweep_distinguishes_torus_from_resonance(run_sweep, x64):
    def compute_rate(t, z, ratio):
        return z * (1 + 1j * jnp.array([1, ratio]) - z * z.conj())

    system = lj.Flow(compute_rate, 1.0, [0.5 + 0j, 0.5j])
    result = run_sweep(system, {"params": np.array([2**0.5, 1.5])}, duration=10_000)
    assert result.verdict.tolist() == ["quasi-periodic", "undecided"]
    assert result.reason.tolist() == ["", "marginal stability"]


@pytest.mark.parametrize(("angle", "verdict"), [(0.25, "periodic"), (0.618034, "quasi-periodic")])
def test_rotation_is_periodic_only_if_it_returns(angle, verdict):
    rotation = lj.Map(lambda t, x, angle: (x + angle) % 1, angle, 0.125)
    assert lj.spectrum(rotation).verdict == verdict


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:not settled")
@pytest.mark.parametrize("options", [{}, {"duration": 20_000}], ids=str)
def test_resonant_oscillator_is_unbounded(options):
    system = lj.Flow(lambda t, x, p: jnp.array([x[1], jnp.cos(t) - x[0]]), x0=[1.0, 0.0])
    result = lj.spectrum(system, **options)
    assert (result.verdict, result.reason) == ("undecided", "unbounded orbit")


@pytest.mark.slow
@pytest.mark.parametrize(("delay", "verdict"), [(1.0, "fixed point"), (2.0, "unstable")])
def test_linear_delay_equation_is_classified_by_its_leading_exponent(delay, verdict):
    assert (
        lj.spectrum(lj.DelayFlow(lambda t, x, past, p: -past, x0=1.0, delay=delay)).verdict
        == verdict
    )


def test_transversely_unstable_cycle_is_not_chaos():
    system = make_map(
        lambda x: jnp.array([3.2 * x[0] * (1 - x[0]), 2 * x[0] * jnp.sin(x[1])]), [0.3, 0]
    )
    result = lj.spectrum(system)
    cycle = (4.2 + np.array([1, -1]) * (4.2 * 0.2) ** 0.5) / 6.4
    assert result.exponents[0] == pytest.approx(np.mean(np.log(2 * cycle)), abs=1e-3)
    assert (result.verdict, result.reason) == ("unstable", "transversely unstable")
    assert "Perturb `x0`" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize(("coupling", "reason"), [(0.1, "transversely unstable"), (2.0, "")])
def test_synchronous_chaos_reports_its_transverse_stability(coupling, reason):
    system = lj.Flow(compute_coupled_lorenz_rate, coupling, np.stack([LORENZ.x0] * 2))
    result = lj.spectrum(system, duration=500)
    assert (result.verdict, result.reason) == ("chaotic", reason)


def test_unstable_equilibrium_is_a_fixed_point_but_no_attractor():
    result = lj.spectrum(LORENZ, [0.0, 0.0, 1.0], duration=100)
    assert (result.verdict, result.reason) == ("fixed point", "transversely unstable")


@pytest.mark.slow
def test_growing_phase_variable_does_not_hide_chaos():
    def compute_rate(x):
        return jnp.array([x[1], x[0] - x[0] ** 3 - 0.1 * x[1] + 0.35 * jnp.cos(x[2]), 1.4])

    for seed in range(8):
        result = lj.spectrum(make_flow(compute_rate, [0.1 * seed, 0.1, 0.0]), duration=1500)
        assert (result.verdict, result.status) == ("chaotic", "ok")


def test_undecided_verdict_names_its_cause():
    assert lj.spectrum(LORENZ, duration=3).reason == "run too short"
    result = lj.spectrum(make_linear_system([[0, 1], [-1, 0]], [1, 0]), duration=500, k=1)
    assert (result.verdict, result.reason) == ("undecided", "k too small")
    assert "Increase `k`" in str(result)


SLOWLY_FORCED_SYSTEMS = {
    "time": lj.Flow(lambda t, x, w: -(1 + 0.9 * jnp.cos(w * t)) * (x - 1), 3e-5, 0.0),
    "clock variable": lj.Flow(
        lambda t, x, w: jnp.array([-(1 + 0.9 * jnp.cos(x[1])) * (x[0] - 1), w]), 3e-5, [0.0, 0.0]
    ),
    "beat": lj.Map(
        lambda t, x, w: jnp.exp(-1 - 1.8 * jnp.cos(t) * jnp.cos((1 + w) * t)) * x, 3e-6, 0.0
    ),
    "square wave": lj.Map(
        lambda t, x, period: jnp.exp(jnp.where(t % period < period / 2, -1.9, -0.1)) * x, 4e5, 0.0
    ),
}


@pytest.mark.filterwarnings("ignore:not settled")
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x != "time")) for x in SLOWLY_FORCED_SYSTEMS],
)
def test_slow_forcing_is_averaged_over_its_period(name):
    system = SLOWLY_FORCED_SYSTEMS[name]
    result = lj.spectrum(system)
    assert result.error[-1] < 0.05
    assert abs(result.exponents[-1] + 1) < 3 * result.error[-1]
    short = lj.spectrum(system, duration=1000)
    assert (short.status, short.reason) == ("not settled", "slow forcing")


@pytest.mark.slow
def test_short_sweep_of_rossler_agrees_with_long_runs():
    grid = {"a": np.linspace(0.1, 0.3, 12), "c": np.linspace(3, 9, 12)}
    short = lj.sweep(lj.systems.rossler(), grid, duration=500, k=2)
    long = lj.sweep(lj.systems.rossler().replace(dt=0.02), grid, duration=8000, transient=2000, k=1)
    is_decided = short.verdict != "undecided"
    assert np.mean(is_decided) >= 0.95
    expected = np.where(long.exponents[..., 0] > 2e-3, "chaotic", "periodic")
    assert np.array_equal(short.verdict[is_decided], expected[is_decided])


@pytest.mark.slow
def test_hyperchaos_is_detected_before_second_exponent_is_significant():
    def compute_rate(t, state, params):  # Rössler's (1979) flow, with λ₂ near 0.02.
        x, y, z, w = state
        return jnp.array([-y - z, x + 0.25 * y + w, 3 + x * z, 0.05 * w - 0.5 * z])

    result = lj.spectrum(lj.Flow(compute_rate, x0=[-10.0, -6.0, 0.0, 10.0]), duration=600, k=3)
    assert result.exponents[1] < 3 * result.error[1]
    assert result.verdict == "hyperchaotic"


def test_diffusing_angle_with_heavy_tailed_speed_is_rarely_classified_as_escaping():
    rng, start = np.random.default_rng(0), Magnitudes(1.0, 1.0, 1.0)

    def assess_random_orbit():
        speeds = rng.pareto(0.7, 128) + 1
        samples = Magnitudes(np.abs(np.cumsum(rng.normal(0, 50, 128))), speeds, speeds**2)
        return assess_boundedness(samples, start, np.float64(100), speeds)

    results = [assess_random_orbit() for _ in range(5000)]
    assert not any(result.is_running_away for result in results)
    assert np.mean([result.is_escaping for result in results]) < 0.002


def compute_torus_rate(z):
    return z * (1 + 1j * jnp.array([1, 2**0.5]) - z * z.conj())


@pytest.mark.parametrize(
    ("system", "verdict", "dimension"),
    [
        (systems.lorenz63(rho=10), "fixed point", 0),
        (systems.logistic(r=2.8), "fixed point", 0),
        (systems.lorenz63(rho=160), "periodic", 1),
        (systems.logistic(r=3.2), "periodic", 0),
        (systems.duffing(gamma=0.1), "periodic", 0),
        (make_linear_system([[0, 1], [-1, 0]], [1, 0]), "periodic", 2),
        (make_flow(compute_torus_rate, [0.5 + 0j, 0.5j]), "quasi-periodic", 2),
        (
            make_map(lambda x: (x + 0.618 + 0.05 * jnp.sin(2 * jnp.pi * x)) % 1, 0.1),
            "quasi-periodic",
            1,
        ),
        (systems.standard_map(kick=0.5).replace(x0=[3, 0.2]), "quasi-periodic", 2),
        (make_henon_heiles([0, 0.1, 0.3, 0]), "quasi-periodic", 4),
        (make_map(lambda x: 4 * x * (1 - x), [0.3, 0.6]), "hyperchaotic", 2),
    ],
)
def test_verdict_and_dimension_match_known_motion(system, verdict, dimension):
    result = lj.spectrum(system)
    assert (result.verdict, result.kaplan_yorke) == (verdict, dimension)
    assert (result.lyapunov_time == np.inf) == (result.entropy == 0) == ("chaotic" not in verdict)


@pytest.mark.parametrize(
    ("system", "settings"),
    [
        (LORENZ, {"duration": 3}),
        (systems.rossler(), {"duration": 60}),
        (systems.van_der_pol(), {"duration": 500, "k": 1}),
        (systems.kuramoto_sivashinsky(), {"duration": 50, "transient": 50, "k": 6}),
    ],
)
def test_verdict_is_undecided_without_evidence(system, settings):
    assert lj.spectrum(system, **settings).verdict == "undecided"


@pytest.mark.slow
def test_slow_or_large_offset_motion_is_not_fixed_point():
    for seed in range(4):  # Each seed samples the fast transitions differently.
        relaxation = lj.spectrum(
            systems.van_der_pol(mu=100), duration=1000, dtype="float32", seed=seed
        )
        assert relaxation.verdict == "periodic"

    def compute_pendulum_rate(t, x, p):
        return jnp.array([x[1], 1.5 * jnp.cos(2 / 3 * t) - jnp.sin(x[0]) - x[1] / 2])

    large_angle = lj.spectrum(lj.Flow(compute_pendulum_rate, x0=[1e9, 0], dt=0.05), duration=2000)
    assert large_angle.verdict == "chaotic"


def test_algebraic_decay_is_fixed_point_with_zero_exponent():
    result = lj.spectrum(make_flow(lambda x: -(x**3), 1.0))
    assert result.verdict == "fixed point"
    assert abs(result.exponents[0]) <= 3 * result.error[0] < 1e-6


@pytest.mark.parametrize("x0", [[1e8] * 3, [1e9, 0, 1e9]])
def test_distant_x0_warns_not_settled(x0):
    with pytest.warns(UserWarning, match="not settled"):
        assert lj.spectrum(LORENZ, x0).verdict == "undecided"


def test_weakly_damped_orbit_is_not_periodic():
    pendulum = lj.Flow(lambda t, x, g: jnp.array([x[1], -jnp.sin(x[0]) - g * x[1]]), x0=[2.0, 0])
    results = [lj.spectrum(pendulum.replace(params=g), duration=3e4) for g in (0.0, 1e-5)]
    assert [(result.status, result.verdict) for result in results] == [
        ("ok", "periodic"),
        ("not settled", "undecided"),
    ]
