"""Quantities that the study's figures show."""

import numpy as np
import pytest

from lyapjax.surrogates.replication.figures import compute_roughness


def test_roughness_is_the_standard_deviation_among_neighbors():
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (2000, 2))
    roughness = compute_roughness(
        states, np.where(states[:, :1] > 0, rng.normal(0, 3, (2000, 1)), 5)
    )
    assert np.all(roughness[states[:, 0] < -0.3] == 0)
    assert roughness[states[:, 0] > 0.3].mean() == pytest.approx(3, rel=0.1)
