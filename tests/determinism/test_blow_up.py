"""Growth of rounding errors in ensembles of tanh networks, and the `determinism` command."""

import json

import matplotlib.pyplot as plt
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.cli import main
from lyapjax.determinism import blow_up, flax_rollouts
from tests.support.numpy_reference import compute_numpy_rollout


@pytest.mark.parametrize(
    ("size", "dtype", "exponent", "horizon"),
    [(50, "float32", 0.36, 37.5), (100, "float32", 0.55, 25), (100, "float64", 0.55, 63.5)],
)
def test_leading_exponent_predicts_horizon(size, dtype, exponent, horizon):
    result = blow_up(size, networks=40, dtype=dtype)
    assert result.error.shape == (40, 101)
    assert result.exponent == pytest.approx(exponent, abs=0.03)
    assert result.horizon == pytest.approx(horizon, rel=0.1)
    assert result.predicted_horizon == pytest.approx(result.horizon, rel=0.1)
    assert result.error[:, -1].mean() == pytest.approx(2**0.5, rel=0.15)  # Uncorrelated states.
    assert f"{result.horizon:g}" in repr(result)


@pytest.mark.parametrize(
    ("size", "layer_count", "network_count"), [(30, 1, 7), (30, 3, 2), (450, 1, 2)]
)
def test_error_is_distance_between_flax_and_numpy_rollouts(size, layer_count, network_count):
    result = blow_up(size, networks=network_count, steps=4, layers=layer_count, seed=5)
    assert len(result.error) == network_count
    last_network = lj.systems.tanh_network(size, 5 + network_count - 1, layer_count)
    weights, bias = (
        np.array([last_network.params["weights"]]),
        np.array([last_network.params["bias"]]),
    )
    (flax_states,) = flax_rollouts(weights, bias, [last_network.x0], steps=4)
    reference = compute_numpy_rollout(last_network, 4)
    error = np.linalg.norm(flax_states - reference, axis=1) / np.linalg.norm(reference, axis=1)
    assert (flax_states.dtype, error[1] < 1e-5) == (np.float32, True)
    np.testing.assert_allclose(result.error[-1], error, rtol=1e-9)


def test_plots_show_rollouts_and_error_growth():
    report = lj.determinism.compare(lj.systems.tanh_network(), processes=0)
    panels = [ax.images[0].get_array().T for ax in lj.plot.rollouts(report)]
    assert np.array_equal(panels[0], report.reference)
    assert np.array_equal(panels[2], report.states - report.reference)
    measured, predicted, *_ = lj.plot.error_growth(report).lines
    assert np.array_equal(measured.get_ydata(), report.error[1:])
    step, final_error = predicted.get_xydata()[-1]
    assert step == report.predicted_horizon
    assert 0.1 <= final_error < 0.1 * np.exp(report.exponent)
    ensemble = blow_up(30, networks=7, steps=4, seed=5)
    mean = lj.plot.error_growth([ensemble], scale="linear").lines[0].get_ydata()
    assert np.array_equal(mean, ensemble.error.mean(axis=0)[1:])
    plt.close("all")


@pytest.mark.slow
def test_command_writes_figures_and_json(tmp_path, capsys):
    directory = tmp_path / "new" / "figures"
    arguments = [
        "determinism",
        str(directory),
        *"--sizes 50 --layers 2 --networks 5 --steps 60".split(),
    ]
    assert main(arguments) == 0
    assert "0 bits differ" in capsys.readouterr().out
    names = {path.name for path in directory.iterdir()}
    assert names == {"rollouts.png", "learnt.png", "errors.png", "results.json"}
    results = json.loads((directory / "results.json").read_bytes())
    assert (results["format"], results["comparison"]["verdict"]) == (1, "amplified rounding")
    assert results["inference"]["least_squares"]["weights_percent"] < 1e-9
    rows = [(row["layers"], row["dtype"], len(row["horizons"])) for row in results["blow_ups"]]
    assert rows == [(1, "float32", 5), (2, "float32", 5), (1, "float64", 5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "holds other files"),
        ("--sizes 50 25000", "smaller size"),
        ("--networks 0", "`networks` must be at least 1"),
        ("--layers 5000 --sizes 5", "`layers` must be at most"),
    ],
)
def test_command_rejects_invalid_arguments_without_writing(tmp_path, capsys, options, message):
    (tmp_path / "results.json").write_text("mine")
    assert main(["determinism", str(tmp_path), *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


INVALID_CALLS = {
    r"must have shapes": lambda: flax_rollouts(np.ones((3, 3)), np.ones(3), np.ones(3), steps=1),
    r"smaller size": lambda: blow_up(30_000),
    r"result of lj.determinism.compare": lambda: lj.plot.rollouts(None),
    r"compare or blow_up": lambda: lj.plot.error_growth([]),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_arguments_are_rejected(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()
