"""Catalogue entries, and their default spectra compared with the reference values."""

import inspect
import numbers

import numpy as np
import pytest

import lyapjax as lj
from lyapjax.cli import main
from lyapjax.systems import CATALOGUE, REFERENCES
from tests.support.assertions import assert_exponents_agree

# Bound on the standard error, relative to the larger of the exponent's magnitude and that of the
# first nonzero exponent.
DEFAULT_MAX_RELATIVE_ERROR = 0.02
MAX_RELATIVE_ERRORS = {
    # Long laminar phases or noise slow the convergence of these averages.
    **dict.fromkeys(["lorenz84", "double_gyre", "geometric_brownian", "noisy_hopf"], 0.05),
    # Orbits stick near islands of regular motion.
    **dict.fromkeys(["henon_heiles", "fermi_pasta_ulam"], 0.1),
    "abc_flow": 0.25,
    # The strongly negative exponents take most of the step budget.
    "kuramoto_sivashinsky": 0.5,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
def test_default_spectrum_matches_reference(name):
    reference, result = REFERENCES[name], lj.spectrum(CATALOGUE[name]())
    magnitudes = np.abs(reference.exponents)
    scale = np.maximum(magnitudes, next(iter(magnitudes[magnitudes > 0]), 1))
    max_error = MAX_RELATIVE_ERRORS.get(name, DEFAULT_MAX_RELATIVE_ERROR) * scale
    assert np.all(reference.uncertainty < max_error)
    assert_exponents_agree(result, reference.exponents, reference.uncertainty, max_error=max_error)
    assert result.status == "ok"
    assert result.verdict != "undecided"
    is_unstable = result.verdict in ("chaotic", "hyperchaotic", "unstable")
    assert is_unstable == (reference.exponents[0] > 0)


def test_every_system_is_exported_and_has_a_reference():
    assert len(CATALOGUE) >= 40
    assert set(CATALOGUE) == set(REFERENCES) == set(filter(str.islower, lj.systems.__all__))


@pytest.mark.parametrize("name", CATALOGUE)
def test_entry_has_parameters_equations_and_reference(name):
    factory, reference = CATALOGUE[name], REFERENCES[name]
    system = factory()
    assert isinstance(system, lj.System)
    assert isinstance(system.params, dict)
    assert np.all(np.isfinite(system.x0))

    summary, equations, *_ = inspect.getdoc(factory).split("\n\n")
    assert "\n" not in summary
    assert "=" in equations or "←" in equations
    for parameter in inspect.signature(factory).parameters.values():
        assert parameter.default is None or isinstance(parameter.default, numbers.Real)

    assert list(reference.exponents) == sorted(reference.exponents, reverse=True)
    assert len(reference.uncertainty) == len(reference.exponents)
    assert reference.origin


@pytest.mark.parametrize("name", CATALOGUE)
def test_factory_argument_sets_parameter_of_same_name(name):
    factory = CATALOGUE[name]
    params = factory().params
    for key in params.keys() & inspect.signature(factory).parameters.keys():
        changed = factory(**{key: params[key] + 1}).params
        np.testing.assert_equal(changed, params | {key: params[key] + 1})


@pytest.mark.parametrize("energy", [1 / 12, 1 / 8, 1 / 6])
def test_henon_heiles_initial_state_has_requested_energy(energy):
    x, y, u, v = lj.systems.henon_heiles(energy).x0
    assert (u**2 + v**2 + x**2 + y**2) / 2 + x**2 * y - y**3 / 3 == pytest.approx(energy)


@pytest.mark.parametrize(("size", "energy"), [(1, 0.5), (32, 10)])
def test_fermi_pasta_ulam_initial_state_has_requested_energy(size, energy):
    chain = lj.systems.fermi_pasta_ulam(size, energy=energy)
    total_energy = chain.function(0, *np.split(chain.x0, 2), chain.params)
    assert total_energy / size == pytest.approx(energy)


def test_command_describes_every_system(capsys):
    assert main(["systems", *CATALOGUE]) == 0
    assert capsys.readouterr().out.count("\n  origin") == len(CATALOGUE)


def test_command_describes_one_system_and_suggests_names(capsys):
    assert main(["systems", "henon"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ["1 − ax² + y", "a=1.4", "0.41922 ± 0.00001", "Sprott"])
    assert main(["systems", "hennon"]) == 2
    assert "Did you mean henon?" in capsys.readouterr().err
