import os

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
# Prevents the commands from writing to the user's cache directory.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list with one entry for each XLA compilation during the test."""
    events = []

    def record_compilation(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_compilation)
