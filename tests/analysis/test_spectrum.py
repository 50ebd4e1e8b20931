"""Full and partial spectra. Published spectra are tested in `tests/accuracy`."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lyapjax as lj
from tests.support.systems import make_linear_system

SEEDS = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize(("size", "k"), [(3, 3), (3, 2), (7, 7), (7, 1), (36, 36), (36, 4)])
@given(seed=SEEDS)
def test_spectrum_of_linear_map_is_log_moduli_of_eigenvalues(size, k, seed):
    rng = np.random.default_rng(seed)
    rates = np.cumsum(rng.uniform(0.05, 0.3, size))[::-1] - 2
    basis = np.linalg.qr(rng.normal(size=(size, size)))[0] * rng.uniform(0.5, 2, (size, 1))
    system = make_linear_system(basis * np.exp(rates) @ np.linalg.inv(basis), system_class=lj.Map)
    result = lj.spectrum(system, k=k, duration=100, transient=600, seed=seed)
    np.testing.assert_allclose(result.exponents, rates[:k], atol=1e-6)


def test_partial_spectrum_forms_no_square_matrix():
    system = lj.systems.lorenz96(size=2003)
    program = jax.make_jaxpr(lambda x: lj.spectrum(system, x, k=4, duration=1).exponents)(system.x0)
    assert "2003,2003" not in str(program)
    assert "4,2003" in str(program)
