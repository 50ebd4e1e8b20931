"""`lyapjax sweep` over a factory's arguments gives each cell the system that the factory builds."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import lyapjax as lj
from lyapjax.cli import factory_sweep, main
from lyapjax.cli.system_builder import load_builder

# Each map is linear, so its leading exponent is the logarithm of its multiplier.
MODEL = """
import math
import numpy as np
import lyapjax as lj

def step(t, x, p):
    return p["multiplier"] * p["scale"] * x

def derived(gain=1.0, power=2):
    return lj.Map(step, {"gain": gain, "multiplier": gain**power, "scale": 1.0}, x0=0.0)

def untraceable(gain):
    return derived(math.sqrt(gain), 4)

def closure(gain=1.0):
    return lj.Map(lambda t, x, p: p["gain"] * gain * x, {"gain": gain}, x0=0.0)

def with_global(gain=1.0):
    global WEIGHTS
    WEIGHTS = np.ones(1) * gain
    return lj.Map(lambda t, x, p: p["gain"] * WEIGHTS * x, {"gain": gain}, x0=[0.0])

def keywords(**arguments):
    return derived(**arguments)

def entries(gain=(1.0, 1.0)):
    return derived(gain[1])

def resized(size=1):
    return lj.Map(lambda t, x, p: p * x, 1 / (1 + size), x0=np.zeros(size))

def converted(multiplier=0.5):
    return derived().replace(multiplier=float(multiplier))
"""
GAINS = np.array([0.5, 1.3])


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("model.py").write_text(MODEL)

    def run(line):
        code = main([*line.split(), "--duration", "100", "--transient", "0", "--json"])
        stdout, stderr = capsys.readouterr()
        assert code == 0, stderr
        return np.array(json.loads(stdout)["exponents"])[..., 0]

    return run


@pytest.mark.parametrize(
    ("command_arguments", "multipliers"),
    [
        ("derived gain=0.5,1.3", GAINS**2),
        ("untraceable gain=0.5,1.3", GAINS**2),
        ("keywords gain=0.5,1.3 scale=2", 2 * GAINS**2),
        ("entries gain[1]=0.5,1.3", GAINS**2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("closure gain=0.5,1.3", GAINS**2),
                ("with_global gain=0.5,1.3", GAINS**2),
                ("resized size=1,2", [1 / 2, 1 / 3]),
                (
                    "derived power=1,3,2 scale=1,2 gain=0.5,1.3",
                    [np.outer([1, 2], GAINS**power) for power in (1, 3, 2)],
                ),
            ]
        ),
    ],
)
def test_sweep_has_exact_exponents(run_command, command_arguments, multipliers):
    exponents = run_command(f"sweep model.py:{command_arguments}")
    np.testing.assert_allclose(exponents, np.log(multipliers), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("command_arguments", ["keywords gain=1.3", "entries gain[1]=1.3"])
def test_spectrum_passes_overrides_to_factory(run_command, command_arguments):
    assert run_command(f"spectrum model.py:{command_arguments}") == pytest.approx(2 * np.log(1.3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["derived", "closure"])
def test_checkpoint_resumes_and_rejects_other_values(run_command, name):
    command = f"sweep model.py:{name} --checkpoint state gain=0.5,"
    np.testing.assert_array_equal(run_command(command + "1.3"), run_command(command + "1.3"))
    with pytest.raises(AssertionError, match="different problem"):
        run_command(command + "1.2")


@pytest.mark.slow
def test_forwarded_argument_resumes_checkpoint_of_plain_sweep(run_command):
    system = load_builder("model.py:converted", [], {}, {}, None).build_system({})
    lj.sweep(system, {"multiplier": GAINS}, duration=100, transient=0, checkpoint="state")
    exponents = run_command("sweep model.py:converted multiplier=0.5,1.3 --checkpoint state")
    np.testing.assert_allclose(exponents, np.log(GAINS))


@pytest.mark.parametrize(
    ("source", "name", "is_forwarded"),
    [
        ("henon", "a", True),
        ("lorenz63", "rho", True),
        ("kuramoto_sivashinsky", "length", False),
        ("henon_heiles", "energy", False),
        ("tanh_network", "size", False),
    ],
)
def test_catalogue_is_rebuilt_only_for_arguments_with_other_effects(source, name, is_forwarded):
    default = inspect.signature(lj.systems.CATALOGUE[source]).parameters[name].default
    axes = {name: np.array([default, 2 * default])}
    builder = load_builder(source, [], axes, {}, None)
    assert factory_sweep._only_forwards_arguments(builder, axes) == is_forwarded
