"""Detection of the variables in which a vector field is exactly periodic."""

import jax.numpy as jnp
import numpy as np
import pytest

from lyapjax.equations.periods import find_periods
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import trace_equations

TWO_PI = 2 * np.pi
# Each entry is a vector field in (t, y, z) and its period in z, or 0 if it has none.
FIELDS = {
    "harmonics": (lambda t, y, z: y * jnp.sin(2 * z) + jnp.cos(6 * z - y), np.pi),
    "steep": (lambda t, y, z: jnp.tanh(50 * jnp.sin(z / 3 + t)) - y, 3 * TWO_PI),
    "complex": (lambda t, y, z: jnp.real(y * jnp.exp(2j * z)), np.pi),
    "remainder": (lambda t, y, z: jnp.cos(z % TWO_PI) - y, TWO_PI),
    "damped complex": (lambda t, y, z: jnp.real(jnp.exp((2j - 1e-9) * z)) - y, 0),
    "incommensurate": (lambda t, y, z: jnp.sin(z) + jnp.sin(2**0.5 * z) - y, 0),
    "weak ramp": (lambda t, y, z: jnp.sin(z) + 1e-12 * z - y, 0),
    "late switch": (lambda t, y, z: jnp.where(z > 1e4, 1, 2) * jnp.sin(z) - y, 0),
    "late pulse": (lambda t, y, z: jnp.sin(z) + jnp.exp(-((t - 500) ** 2)) * z - y, 0),
    "chirp": (lambda t, y, z: jnp.sin(z * z) - y, 0),
    "modulated frequency": (lambda t, y, z: jnp.sin(y * z) - y, 0),
}


def compute_periods(function, size, *, is_discrete=False):
    x = np.zeros(size, np.float32)
    equations = trace_equations(
        function, None, StateStructure.from_state(x), x.dtype, int if is_discrete else float
    )
    return np.asarray(find_periods(equations, x, is_discrete=is_discrete))


@pytest.mark.parametrize("name", FIELDS)
def test_only_exactly_periodic_variable_has_period(name):
    vector_field, period = FIELDS[name]
    periods = compute_periods(lambda t, x, p: jnp.array([vector_field(t, *x), 1]), 2)
    np.testing.assert_allclose(periods, [0, period], rtol=1e-6)


def test_large_state_is_periodic_only_in_all_variables_jointly():
    def compute_coupling(t, x, params):
        return jnp.mean(jnp.sin(x - x[:, None]), axis=1)

    np.testing.assert_allclose(compute_periods(compute_coupling, 100), TWO_PI, rtol=1e-6)
    assert not compute_periods(lambda t, x, p: compute_coupling(t, x, p) - 1e-9 * x[7], 100).any()
    for index in range(3):

        def add_subharmonic(t, x, params, index=index):
            return compute_coupling(t, x, params) + jnp.sin(x[index] / 2)

        assert not compute_periods(add_subharmonic, 100).any()


def test_angle_scaled_by_map_has_no_period():
    assert not compute_periods(lambda t, x, p: 0.999 * x + jnp.sin(x), 1, is_discrete=True).any()
