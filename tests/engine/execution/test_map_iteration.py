"""Iteration of a map without tangents, which bypasses the QR loop."""

import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from tests.support.systems import make_map

MAPS = {
    "one variable": lj.systems.logistic(3.9),
    "scalars": lj.systems.ikeda(),
    "row": lj.systems.tanh_network(size=12, seed=0),
    "random": lj.systems.random_logistic(),
}


@pytest.mark.parametrize("name", MAPS)
def test_trajectory_with_checkpoint_is_bit_identical(name, tmp_path):
    lengths = {"duration": 210_000, "interval": 3, "transient": 7}
    without_checkpoint = lj.trajectory(MAPS[name], **lengths)
    with_checkpoint = lj.trajectory(MAPS[name], **lengths, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(without_checkpoint.states, with_checkpoint.states)
    np.testing.assert_array_equal(without_checkpoint.times, np.arange(7, 210_008, 3))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_time_is_continuous_across_chunks(dtype):
    clock = lj.Map(lambda t, x, p: jnp.array([t + 1.0, x[0]]), x0=[0.0, 0.0], t0=-5)
    orbit = lj.trajectory(clock, duration=400_000, interval=4, transient=2, dtype=dtype)
    np.testing.assert_array_equal(orbit.states, orbit.times[:, None] - [0, 1])
    assert orbit.states.dtype == dtype


def test_late_divergence_reports_exact_iteration():
    counter = make_map(lambda x: jnp.array([x[0] + 1, 1 / (100_003 - x[0])]), [0.0, 0.0])
    for analysis in (lj.trajectory, lj.section):
        with pytest.raises(lj.ComputationError) as exc_info:
            analysis(counter, duration=150_000)
        assert (exc_info.value.status, exc_info.value.time) == ("diverged", 100_003)


@pytest.mark.parametrize("analysis_name", ["trajectory", "section"])
def test_map_iteration_reports_progress(analysis_name, capsys):
    getattr(lj, analysis_name)(MAPS["scalars"], duration=100_000, progress=True)
    assert f"{analysis_name}:" in capsys.readouterr().err
