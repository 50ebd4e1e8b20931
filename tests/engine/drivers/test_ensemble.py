"""Ensembles of orbits, which a small `tolerance` activates."""

import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.engine.drivers.ensemble import Ensemble
from tests.support.assertions import assert_exponents_agree
from tests.support.systems import (
    FIXED_STEP_LORENZ,
    LORENZ,
    LORENZ_EXPONENTS,
    LORENZ_UNCERTAINTY,
    SKEW_TENT,
    SKEW_TENT_EXPONENT,
    make_map,
)


@pytest.mark.slow
@pytest.mark.parametrize("system", [LORENZ, FIXED_STEP_LORENZ], ids=["adaptive", "fixed"])
def test_small_tolerance_switches_to_reproducible_ensemble(system):
    result = lj.spectrum(system, tolerance=3e-4)
    assert_exponents_agree(result, LORENZ_EXPONENTS, LORENZ_UNCERTAINTY, max_error=3e-4)
    assert result.members > 1
    assert result.status == "ok"
    np.testing.assert_array_equal(lj.spectrum(system, tolerance=3e-4).exponents, result.exponents)


@pytest.mark.parametrize(("x0", "expected"), [(0.3, np.log(2)), (1.41, SKEW_TENT_EXPONENT)])
def test_ensemble_stays_on_attractor_of_x0(x0, expected):
    def iterate_bistable_map(x):
        return jnp.where(x <= 1, 4 * x * (1 - x), 1 + SKEW_TENT.function(0, x - 1, None))

    assert_exponents_agree(
        lj.spectrum(make_map(iterate_bistable_map, x0), tolerance=3e-5), [expected], max_error=3e-5
    )


@pytest.mark.parametrize("system", [SKEW_TENT, lj.systems.henon()], ids=["tent", "henon"])
def test_ensemble_is_dithered_only_if_rounding_would_merge_members(system, monkeypatch):
    # The bias appears only after billions of steps, so check the dither amplitude instead.
    dither_flags, advance = set(), Ensemble.advance

    def record_dither(ensemble, stepper, *arguments):
        dither_flags.add(bool(stepper.solver_settings > 0))
        return advance(ensemble, stepper, *arguments)

    monkeypatch.setattr(Ensemble, "advance", record_dither)
    assert lj.spectrum(system, tolerance=4e-5).status == "ok"
    assert dither_flags == {system is SKEW_TENT}


def test_ensemble_stays_on_unstable_invariant_subspace():
    def iterate_coupled_tents(x):
        image = jnp.where(x < 0.3, x / 0.3, (1 - x) / 0.7)
        return image + 0.1 * (image[::-1] - image)

    result = lj.spectrum(make_map(iterate_coupled_tents, [0.41, 0.41]), tolerance=4e-5)
    assert result.members > 1
    assert_exponents_agree(result, SKEW_TENT_EXPONENT + np.log([1, 0.8]), max_error=4e-5)


def test_ensemble_discards_transient_chaos_if_one_member_escapes():
    # The skew tent map with a hole of 3e-8, through which it falls to a fixed point of slope 1/2.
    def iterate_leaky_tent(x):
        inside = jnp.where(jnp.abs(x - 0.6) < 1.5e-8, -1.0, SKEW_TENT.function(0, x, None))
        return jnp.where(x < -0.5, (x - 2) / 2, inside)

    result = lj.spectrum(make_map(iterate_leaky_tent, 0.41), tolerance=2e-5)
    assert_exponents_agree(result, [np.log(0.5)], max_error=2e-5)
    assert result.verdict == "fixed point"


@pytest.mark.slow
def test_ensemble_step_size_resolves_rare_spikes():
    # With k=1 the step error monitor has little signal. At the mean step size, λ₁ is 0.7% too high.
    result = lj.spectrum(lj.systems.rossler(), k=1, tolerance=7e-5)
    assert result.members > 1
    assert abs(result.exponents[0] - 0.0714) < 3 * np.hypot(result.error[0], 5e-5)
