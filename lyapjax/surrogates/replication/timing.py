"""The run time of a surrogate's predictions, and that of computing the exponents directly."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from typing import Any

from lyapjax.analysis.local_exponents import local_exponents
from lyapjax.analysis.trajectory import trajectory
from lyapjax.surrogates.replication.experiments import generate_dataset
from lyapjax.surrogates.replication.protocol import EXPONENT_COUNT, INTERVAL, STUDY_SYSTEMS
from lyapjax.surrogates.replication.records import EngineCost, PredictionCost
from lyapjax.surrogates.surrogate import Surrogate

TIMED_WINDOW_COUNT = 20_000
TIMED_CALL_COUNT = 6


def measure_prediction_cost(surrogate: Surrogate, system_name: str) -> PredictionCost:
    inputs = generate_dataset(system_name, TIMED_WINDOW_COUNT, 0, lags=surrogate.lags).inputs
    return {"microseconds": _measure_microseconds_per_window(lambda: surrogate.predict(inputs))}


def measure_engine_cost(system_name: str) -> EngineCost:
    """Time the integration with and without tangents. A surrogate can save only the difference."""
    system = STUDY_SYSTEMS[system_name].system
    x0 = generate_dataset(system_name, 1, 0).inputs[0, 0]
    options: dict[str, Any] = {
        "duration": TIMED_WINDOW_COUNT * INTERVAL,
        "interval": INTERVAL,
        "transient": 0,
        "progress": False,
    }
    return {
        "exponents": _measure_microseconds_per_window(
            lambda: local_exponents(system, x0, k=EXPONENT_COUNT, **options)
        ),
        "states": _measure_microseconds_per_window(lambda: trajectory(system, x0, **options)),
    }


def _measure_microseconds_per_window(function: Callable[[], object]) -> float:
    """Return the minimum over several calls, which excludes the compilation in the first."""
    seconds = min(timeit.repeat(function, number=1, repeat=TIMED_CALL_COUNT))
    return seconds * 1e6 / TIMED_WINDOW_COUNT
