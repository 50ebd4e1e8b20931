"""The shared thread pool. NumPy and XLA release the GIL, so threads use all the cores."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from lyapjax.compiler.jax_settings import apply_jax_settings, get_current_mesh, get_jax_settings
from lyapjax.core.cpu_count import count_usable_cpus


def count_workers(job_count: int) -> int:
    """Return the number of jobs to run at once.

    Up to twice the core count all run together, since a queue would leave cores idle at its end.
    """
    cpu_count = count_usable_cpus()
    return job_count if job_count < 2 * cpu_count else cpu_count


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function` of each item, in order.

    The calling thread takes items too, so nested calls cannot deadlock on the pool.
    """
    queue = collections.deque(enumerate(items))
    results: dict[int, Result] = {}

    def process_queue() -> None:
        try:
            while job := _pop_job(queue):
                index, item = job
                results[index] = function(item)
        finally:
            queue.clear()  # After an error or Ctrl-C, the other threads start no further item.

    pool = _get_pool(os.getpid())
    futures = [
        pool.submit(bind_context(process_queue)) for _ in range(count_workers(len(items)) - 1)
    ]
    process_queue()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[index] for index in range(len(items))]


def submit_task[Result](
    function: Callable[..., Result], *arguments: object
) -> Callable[[], Result]:
    """Start `function` in the pool, and return a function that waits for its result."""
    return _get_pool(os.getpid()).submit(bind_context(function), *arguments).result


def bind_context[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Return `function` for one other thread, with the JAX and NumPy settings of this one."""
    settings, mesh, context = get_jax_settings(), get_current_mesh(), contextvars.copy_context()

    def call(*arguments: object) -> Result:
        with apply_jax_settings(settings, mesh):
            return context.run(function, *arguments)

    return call


def _pop_job[Job](queue: collections.deque[Job]) -> Job | None:
    with contextlib.suppress(IndexError):
        return queue.popleft()
    return None


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of this process. A forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(2 * count_usable_cpus(), thread_name_prefix="lyapjax")
