"""Clocks and the sampling policy."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax


class Sample(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    """Summed over the threads of the process."""


class SamplingPolicy(NamedTuple):
    """Sample for `target_seconds` and at least `min_count` times, within two upper limits."""

    min_count: int = 3
    max_count: int = 15
    target_seconds: float = 1.5
    max_seconds: float = 10.0

    def is_complete(self, samples: Sequence[Sample]) -> bool:
        elapsed = sum(sample.wall_seconds for sample in samples)
        if len(samples) >= self.max_count or elapsed >= self.max_seconds:
            return True
        return len(samples) >= self.min_count and elapsed >= self.target_seconds


SINGLE_SAMPLE = SamplingPolicy(max_count=1)


def time_call[T](call: Callable[[], T]) -> tuple[Sample, T]:
    """Return the time until the result of `call` is ready, and that result."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(call())
    return Sample(time.perf_counter() - wall_start, time.process_time() - cpu_start), result


def sample_alternately(
    samplers: Sequence[Callable[[], Sample]], policy: SamplingPolicy
) -> list[list[Sample]]:
    """Call `samplers` round-robin, so that drift in the machine's speed affects all equally."""
    samples: list[list[Sample]] = [[] for _ in samplers]
    while not all(map(policy.is_complete, samples)):
        for take_sample, series in zip(samplers, samples, strict=True):
            if not policy.is_complete(series):
                series.append(take_sample())
    return samples


def with_x64[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Return `function` with float64 enabled, which `jit` otherwise truncates to float32."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return call
