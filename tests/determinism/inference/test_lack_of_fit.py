"""`infer` does not report identified weights for data that no tanh layer generates."""

import numpy as np
import pytest

import lyapjax as lj

pytestmark = pytest.mark.filterwarnings("ignore:The data do not identify")

WRONG_MODELS = {
    "two layers": lambda x, weights: np.tanh(np.tanh(x @ weights) @ weights.T),
    "leak": lambda x, weights: 0.1 * x + 0.9 * np.tanh(x @ weights),
    "hard tanh": lambda x, weights: np.clip(x @ weights, -1, 1),
    "sine": lambda x, weights: np.sin(x @ weights),
}


def simulate_orbits(step, seed, noise):
    generator = np.random.default_rng(seed)
    weights, states = generator.uniform(-1.2, 1.2, (6, 6)), [generator.uniform(-1, 1, (200, 6))]
    for _ in range(10):
        states.append(step(states[-1], weights))
    return np.stack(states, axis=1) + generator.normal(0, noise, (200, 11, 6))


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("name", WRONG_MODELS)
def test_wrong_model_is_not_identified(name, noise):
    assert not lj.determinism.infer(simulate_orbits(WRONG_MODELS[name], 0, noise)).identified


def test_quadratic_map_is_not_identified():
    series = [0.1, 0.1]
    for _ in range(5000):
        series.append(1 - 1.4 * series[-1] ** 2 + 0.3 * series[-2])
    states = np.column_stack([series[100:-1], series[101:]]) / 1.5
    assert not lj.determinism.infer(states).identified


@pytest.mark.parametrize(("noise", "decimals"), [(0.001, 16), (0.05, 16), (0, 3)])
def test_noise_and_rounding_rarely_cause_false_positives(noise, decimals):
    samples = [simulate_orbits(lambda x, w: np.tanh(x @ w), seed, noise) for seed in range(10)]
    assert sum(lj.determinism.infer(orbits.round(decimals)).identified for orbits in samples) >= 9
