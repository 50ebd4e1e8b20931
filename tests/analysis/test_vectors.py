"""Lyapunov vectors, compared with their definitions, exact solutions and clvlib."""

import types
from decimal import Decimal, getcontext

import clvlib
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lyapjax as lj
from lyapjax.engine.vectors import recording
from tests.support.systems import FIXED_STEP_LORENZ, HENON, LORENZ, make_linear_system, make_map

LORENZ96 = lj.systems.lorenz96(6).replace(dt=0.01)
MATRIX = np.array([[0.5, 2, 1], [0.2, -1, 3], [0.1, 0.3, -3]])


def normalize_columns(columns):
    return columns / np.linalg.norm(columns, axis=-2, keepdims=True)


def assert_parallel(actual, expected, atol):
    actual, expected = normalize_columns(actual), normalize_columns(expected)
    signs = np.sign(np.sum(actual * expected, axis=-2, keepdims=True))
    np.testing.assert_allclose(actual, signs * expected, atol=atol)


def compute_propagators(system, result, duration):
    pairs = zip(result.times, result.states, strict=True)
    return np.array(
        [lj.fundamental_matrix(system.replace(t0=t), x, duration=duration) for t, x in pairs]
    )


SYSTEMS = {
    "adaptive": (LORENZ, 0.25, 1e-4),
    "forced": (lj.systems.duffing().replace(dt=0.05), 0.5, 1e-9),
    "short windows": (LORENZ96, 0.01, 1e-9),
    "long windows": (LORENZ96, 2.0, 1e-7),
    "map": (HENON, 3, 1e-9),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_covariant_vectors_are_invariant_under_tangent_flow(name):
    system, interval, atol = SYSTEMS[name]
    result = lj.vectors(system, duration=60 * interval, interval=interval)
    propagated = compute_propagators(system, result, interval) @ result.vectors
    np.testing.assert_allclose(normalize_columns(propagated)[:-1], result.vectors[1:], atol=atol)
    growth = np.log(np.linalg.norm(propagated, axis=1))
    np.testing.assert_allclose(growth, result.exponents * interval, atol=atol)


@pytest.mark.parametrize("name", ["short windows", "map"])
def test_backward_forward_and_adjoint_vectors_match_definitions(name):
    system, interval, _ = SYSTEMS[name]
    kinds = "covariant", "backward", "forward", "adjoint"
    results = [lj.vectors(system, kind=x, duration=40 * interval, interval=interval) for x in kinds]
    covariant, backward, forward, adjoint = (result.vectors for result in results)
    matrices = compute_propagators(system, results[0], interval)[:-1]
    assert_parallel(backward, np.linalg.qr(covariant)[0], 1e-9)
    assert_parallel(forward, np.linalg.qr(adjoint)[0], 1e-6)
    overlaps = adjoint.mT @ covariant
    np.testing.assert_allclose(overlaps * (1 - np.eye(overlaps.shape[1])), 0, atol=1e-9)
    pulled_back = matrices.mT @ adjoint[1:]
    np.testing.assert_allclose(normalize_columns(pulled_back), adjoint[:-1], atol=1e-7)
    for orthonormal_result, propagated in [
        (results[1], matrices @ backward[:-1]),
        (results[2], matrices.mT @ forward[1:]),
    ]:
        diagonal = np.abs(np.diagonal(np.linalg.qr(propagated)[1], axis1=1, axis2=2))
        np.testing.assert_allclose(
            orthonormal_result.exponents[:-1] * interval, np.log(diagonal), atol=1e-8
        )
    growth = np.log(np.linalg.norm(pulled_back, axis=1))
    np.testing.assert_allclose(results[3].exponents[:-1] * interval, growth, atol=1e-7)


def test_neutral_vector_is_parallel_to_vector_field():
    result = lj.vectors(LORENZ, duration=50, interval=0.25)
    x, y, z = result.states.T
    vector_field = np.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=1)
    assert_parallel(result.vectors[..., 1:2], vector_field[..., None], 1e-4)
    assert result.error.max() < 1e-8


@pytest.mark.parametrize("k", [1, 3])
def test_vectors_of_linear_system_are_eigenvectors(k):
    values, right = np.linalg.eig(MATRIX)
    order = np.argsort(-values)[:k]
    for kind, expected in [("covariant", right), ("adjoint", np.linalg.inv(right).T)]:
        result = lj.vectors(
            make_linear_system(MATRIX, dt=0.01), kind=kind, duration=2, interval=1, k=k
        )
        assert_parallel(result.vectors, expected[:, order], 1e-8)
        np.testing.assert_allclose(result.exponents, [values[order]] * 2, atol=1e-6)


@pytest.mark.slow
def test_covariant_vectors_match_clvlib():
    def vector_field(t, x):
        return np.array([10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]])

    def compute_jacobian(t, x):
        return np.array([[-10, 10, 0], [28 - x[2], -1, -x[0]], [x[1], x[0], -8 / 3]])

    orbit = lj.trajectory(FIXED_STEP_LORENZ, duration=65, transient=20)
    _, _, Q, R, reference, _ = clvlib.lyap_analysis(
        vector_field, compute_jacobian, orbit.states, orbit.times
    )
    result = lj.vectors(FIXED_STEP_LORENZ, along=orbit, transient=30, horizon=30)
    np.testing.assert_allclose(result.times, orbit.times[3000:3500])
    assert_parallel(result.vectors[..., :1], reference[3000:3500, :, :1], 1e-7)
    # The backward pass of clvlib 0.1.5 uses the R of the previous step, which gives an O(dt) error.
    # Repeat it with the correct R.
    assert_parallel(result.vectors, reference[3000:3500], 0.15)
    coefficients = np.eye(3)
    for step in reversed(range(3000, len(Q) - 1)):
        coefficients = normalize_columns(np.linalg.solve(R[step + 1], coefficients))
        reference[step] = Q[step] @ coefficients
    assert_parallel(result.vectors, reference[3000:3500], 1e-7)


@pytest.mark.slow
def test_recomputed_segments_give_same_vectors(monkeypatch):
    def compute_vectors(kind):
        return lj.vectors(
            HENON, kind=kind, duration=100, transient=60, horizon=3 if kind == "singular" else 60
        )

    expected = [compute_vectors(kind) for kind in ("adjoint", "singular")]
    monkeypatch.setattr(recording, "_SEGMENT_WINDOW_RANGE", (16, 16))
    monkeypatch.setattr(recording, "_MAX_CACHED_ELEMENTS", 400)
    for unsegmented in expected:
        result = compute_vectors(unsegmented.kind)
        np.testing.assert_allclose(result.vectors, unsegmented.vectors, atol=1e-10)
        np.testing.assert_allclose(result.exponents, unsegmented.exponents, atol=1e-10)


@given(st.integers(0, 1000), st.integers(1, 4))
def test_singular_vectors_match_svd_in_given_norm(seed, window_count):
    root = np.random.default_rng(seed).normal(size=(3, 3)) + 3 * np.eye(3)
    horizon = 0.1 * window_count
    settings = {"duration": 0.3, "interval": 0.1, "horizon": horizon, "transient": 1 + seed / 100}
    result = lj.vectors(FIXED_STEP_LORENZ, kind="singular", norm=root.T @ root, k=2, **settings)
    inverse = np.linalg.inv(root)
    _, values, right = np.linalg.svd(
        root @ compute_propagators(FIXED_STEP_LORENZ, result, horizon) @ inverse
    )
    np.testing.assert_allclose(result.exponents, np.log(values[:, :2]) / horizon, atol=1e-7)
    assert_parallel(result.vectors, inverse @ right.mT[..., :2], 1e-7)
    np.testing.assert_allclose(np.linalg.norm(root @ result.vectors, axis=1), 1)


def test_singular_values_beyond_float64_range_are_accurate():
    getcontext().prec = 50
    result = lj.vectors(
        make_linear_system([[3, 1], [0, 0.25]], system_class=lj.Map),
        kind="singular",
        duration=2000,
        interval=2000,
    )
    a, d = Decimal(3) ** 2000, Decimal("0.25") ** 2000
    largest = (a**2 + ((a - d) / Decimal("2.75")) ** 2).sqrt()
    expected = [float(x.ln()) / 2000 for x in (largest, a * d / largest)]
    np.testing.assert_allclose(result.exponents[0], expected, rtol=1e-10)
    assert_parallel(result.vectors[0], np.array([[2.75, -1], [1, 2.75]]), 1e-10)


def test_angles_are_accurate_near_zero():
    small_angle = 1e-10
    columns = np.array([[1, np.cos(small_angle), 0], [0, np.sin(small_angle), 0.6], [0, 0, 0.8]])
    result = lj.Vectors(
        np.int32(0), [0], None, columns[None], np.array([[1.0, -4, 0]]), 0, "covariant"
    )
    np.testing.assert_allclose(result.angles(0, 1), [small_angle], rtol=1e-6)
    np.testing.assert_allclose(result.angles([0, 1], 2), np.arccos([0.6]), rtol=1e-5)
    np.testing.assert_allclose(
        result.principal_angles([0, 1], [0, 2]), [[0, np.arccos(0.6)]], atol=1e-5
    )
    assert result.kaplan_yorke.tolist() == [2.25]


def test_complex_pair_is_reported_as_unresolved(tmp_path):
    system = make_linear_system([[1, 1, 1], [0, -1, 5], [0, -1, -1]], dt=0.01)
    result = lj.vectors(system, duration=1, interval=0.5, k=2)
    assert result.error[0] < 1e-8 < 1e-3 < result.error[1]
    assert "columns [1]" in str(result)
    result.save(tmp_path / "vectors.npz")
    assert str(lj.load(tmp_path / "vectors.npz")) == str(result)


def test_last_vector_of_singular_map_spans_kernel():
    result = lj.vectors(lj.systems.henon(b=0.0), duration=20)
    kernel = np.stack([np.ones(20), 2.8 * result.states[:, 0]], axis=1)
    assert_parallel(result.vectors[..., 1:], kernel[..., None], 1e-9)
    assert np.all(result.exponents[:, 1] == -np.inf)


@pytest.mark.slow
def test_along_states_need_not_be_orbit():
    states = np.random.default_rng(0).uniform(0.1, 0.9, 41)
    logistic = lj.systems.logistic(3.7).replace(x0=None)
    expected = np.log(np.abs(3.7 * (1 - 2 * states[:-1])))
    local_result = lj.local_exponents(logistic, along=states, transient=0)
    np.testing.assert_allclose(local_result.exponents[:, 0], expected)
    np.testing.assert_array_equal(local_result.states, states[1:])
    result = lj.vectors(logistic, along=states, transient=5, horizon=5, duration=20)
    np.testing.assert_allclose(result.exponents[:, 0], expected[5:25])
    np.testing.assert_array_equal(result.states, states[5:25])

    def sum_exponents(states):
        return lj.local_exponents(logistic, along=states, transient=0).exponents.sum()

    gradient = jax.jit(jax.grad(sum_exponents))(states)
    np.testing.assert_allclose(gradient, [*(-2 / (1 - 2 * states[:-1])), 0], rtol=1e-3)


def test_along_times_may_be_nonuniform():
    times = np.cumsum(np.random.default_rng(0).uniform(0.1, 1, 20))
    along = types.SimpleNamespace(times=times, states=np.ones(20))
    system = lj.Flow(lambda t, x, p: jax.numpy.cos(t) * x, dt=0.01)
    result = lj.local_exponents(system, along=along, transient=0)
    np.testing.assert_allclose(result.times, times[1:])
    np.testing.assert_allclose(
        result.exponents[:, 0], np.diff(np.sin(times)) / np.diff(times), atol=1e-8
    )


def test_ends_of_along_trajectory_are_reserved_for_alignment():
    reference = lj.vectors(HENON, duration=400)
    result = lj.vectors(HENON, along=reference)
    rows = np.searchsorted(reference.times, result.times)
    assert 360 < len(rows) < 390
    assert_parallel(result.vectors, reference.vectors[rows], 1e-6)
    local_result = lj.local_exponents(HENON, along=reference)
    backward = lj.vectors(HENON, kind="backward", along=reference)
    np.testing.assert_allclose(local_result.exponents, backward.exponents, atol=1e-9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"duration": 5, "kind": "covarient"}, "Did you mean covariant"),
        ({"duration": 5, "norm": [1, 2]}, "Only singular"),
        ({"duration": 5, "kind": "singular", "norm": [1, -2]}, "positive weights"),
        ({"duration": 5, "kind": "singular", "norm": [1, 2, 3]}, "2 weights"),
        ({"duration": 8, "interval": 2, "kind": "singular", "horizon": 3}, "integer multiple"),
        ({"duration": 1e10}, "GiB"),
        ({"along": np.zeros((2, 50))}, "leading axis"),
        ({"along": np.full((9, 2), np.nan)}, "`along` contains NaN"),
        ({"along": np.zeros((9, 2)), "transient": 6, "horizon": 6}, "too few windows"),
        ({"along": np.zeros((9, 2)), "x0": [0, 0]}, "Omit `x0`"),
    ],
)
def test_vectors_rejects_invalid_arguments(settings, message):
    with pytest.raises(ValueError, match=message):
        lj.vectors(HENON, **settings)


def test_divergence_raises():
    for settings in [{}, {"transient": 0}, {"transient": 0, "kind": "singular"}]:
        with pytest.raises(lj.ComputationError, match="diverged"):
            lj.vectors(make_map(lambda x: x * x, 2.0), duration=50, **settings)


def test_plots_show_angles_and_vector_components():
    result = lj.vectors(LORENZ96, duration=5)
    assert "$v_{1}$ and ($v_{2}$, …" in lj.plot.angles(result, second=range(1, 6)).get_xlabel()
    line = lj.plot.angles(result, over_time=True).lines[0]
    np.testing.assert_allclose(line.get_ydata(), np.degrees(result.angles()))
    mesh = lj.plot.vectors(result, vector=2).collections[0]
    np.testing.assert_allclose(mesh.get_array(), result.vectors[..., 2].T)
    assert len(lj.plot.vectors(lj.vectors(HENON, duration=400)).lines) == 2
