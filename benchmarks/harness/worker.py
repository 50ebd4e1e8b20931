"""A fresh process that times one benchmark against the lyapjax of a given source tree.

The benchmark's code always comes from this checkout, so the tree needs only `lyapjax/`. The worker
writes one JSON line when it is ready, and then one sample for each line that it reads.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp

from benchmarks import suites
from benchmarks.harness.benchmark import Options
from benchmarks.harness.environment import REPOSITORY_ROOT
from benchmarks.harness.timing import Sample, time_call


class WorkerError(RuntimeError):
    """The worker exited early. It has printed its traceback to standard error."""


class Worker:
    def __init__(self, process: subprocess.Popen[str], directory: Path) -> None:
        self._process = process
        self._directory = directory

    def wait_until_ready(self) -> str:
        """Block until the imports and the setup have finished, and return the tool's name."""
        return json.loads(self._read_line())

    def take_sample(self) -> Sample:
        with contextlib.suppress(BrokenPipeError):  # `_read_line` reports the exit.
            print(file=self._process.stdin, flush=True)
        return Sample(*json.loads(self._read_line()))

    def _read_line(self) -> str:
        if line := self._process.stdout.readline():
            return line
        exit_code = self._process.wait()
        raise WorkerError(f"The worker for {self._directory} exited with code {exit_code}.")


@contextlib.contextmanager
def start_worker(directory: Path, suite: str, name: str, options: Options) -> Iterator[Worker]:
    request = json.dumps([str(directory), suite, name, options.is_quick])
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.harness.worker", request],
        cwd=REPOSITORY_ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield Worker(process, directory)
        finally:
            process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()


def _serve_samples(directory: str, suite: str, name: str, is_quick: bool) -> None:
    # Replies keep the original standard output; whatever a benchmark prints goes to standard error.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # The `benchmarks` package is already imported, so these settings select only lyapjax.
    sys.path.insert(0, directory)
    os.environ["PYTHONPATH"] = directory
    os.chdir(directory)
    import lyapjax

    if not Path(lyapjax.__file__).is_relative_to(directory):
        raise ImportError(f"Imported {lyapjax.__file__}, expected the package in {directory}.")
    benchmark = next(item for item in suites.load_suite(suite) if item.name == name)
    variants = iter(benchmark.build_variants(Options(is_quick=is_quick)))
    variant = next(variants)
    jnp.ones(1).block_until_ready()  # Excludes JAX's back-end initialization from the cold time.
    print(json.dumps(variant.tool), file=replies)
    for _ in sys.stdin:
        sample, _ = time_call(variant.call)
        print(json.dumps(sample), file=replies)


if __name__ == "__main__":
    _serve_samples(*json.loads(sys.argv[1]))
