"""Repetition of a rollout, in this process and in subprocesses."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from lyapjax.compiler.jax_settings import get_jax_settings
from lyapjax.determinism.model import FLOAT64, Model
from lyapjax.determinism.rollout import RolloutFunction
from lyapjax.dynamics.map import Map

# The keys of `Report.repeats`, which also appear in its JSON.
SAME_EXECUTABLE = "the same compiled code"
RETRACED = "traced again"
SUBPROCESSES = "fresh processes"
CARRIED_STATE = "with its state carried"
REFERENCE_RERUN = "the reference, run again"

_CHILD_ENVIRONMENT_VARIABLE = "LYAPJAX_FRESH_PROCESS"
_CHILD_PROGRAM = f"from {__name__} import run_child; run_child()"
_PROCESS_LOCAL_SETTINGS = "jax_default_device", "jax_enable_compilation_cache"
"""Not sent to a child: a device cannot be serialized, and the child must compile."""
_BASE_TIMEOUT_SECONDS = 120.0
_TIMEOUT_FACTOR = 10
"""The multiple of this process's elapsed time that is added to the base timeout."""


class SubprocessRolloutError(Exception):
    """The rollout could not be repeated in a subprocess."""


class Repetition(NamedTuple):
    name: str
    states: Float[np.ndarray, "steps+1 n"]


class _Request(NamedTuple):
    backend: str
    system: Map
    x0: PyTree
    dtype: str
    steps: int


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    output: Future[tuple[bytes, bytes]]
    """The contents of its standard output and standard error."""


def repeat_in_process(model: Model, rollout: RolloutFunction, steps: int) -> Iterator[Repetition]:
    for _ in range(2):
        yield Repetition(SAME_EXECUTABLE, model.roll_out(rollout, steps))
    retraced = model.compile_rollout(model.dtype, use_caller_settings=True)
    yield Repetition(RETRACED, model.roll_out(retraced, steps))


@contextlib.contextmanager
def start_subprocess_rollouts(
    model: Model, steps: int, process_count: int
) -> Iterator[Callable[[], list[Repetition]]]:
    """Start `process_count` subprocesses, and yield a function that waits for their rollouts.

    Each child traces and compiles the Python function itself. The function is pickled through a
    pipe, as in `multiprocessing`. No file is written, and a child returns only raw floats.
    """
    start_time, failure_reason = time.monotonic(), ""
    children: list[_Child] = []

    def collect_rollouts() -> list[Repetition]:
        if failure_reason:
            raise SubprocessRolloutError(failure_reason)
        timeout = _BASE_TIMEOUT_SECONDS + _TIMEOUT_FACTOR * (time.monotonic() - start_time)
        shape = steps + 1, model.structure.size
        return [Repetition(SUBPROCESSES, _read_states(child, shape, timeout)) for child in children]

    with ThreadPoolExecutor(max(process_count, 1)) as pool, contextlib.ExitStack() as cleanup:
        try:
            # A module that calls `compare` on import would otherwise start processes recursively.
            if not process_count or _CHILD_ENVIRONMENT_VARIABLE in os.environ:
                raise SubprocessRolloutError("processes=0")
            request = _serialize_request(model, steps)
            for _ in range(process_count):
                process = _start_process()
                cleanup.callback(process.kill)
                children.append(_Child(process, pool.submit(process.communicate, request)))
        except (SubprocessRolloutError, OSError) as error:
            failure_reason = str(error)
        yield collect_rollouts


def _serialize_request(model: Model, steps: int) -> bytes:
    """Return two consecutive pickles: the JAX settings, and a `_Request`."""
    settings = {k: v for k, v in get_jax_settings().items() if k not in _PROCESS_LOCAL_SETTINGS}
    x0 = model.structure.unflatten(model.initial_state)
    request = _Request(jax.default_backend(), model.system, x0, model.dtype.name, steps)
    try:
        import cloudpickle  # `lyapjax.plot` imports this module, and must not require cloudpickle.

        return cloudpickle.dumps(settings) + cloudpickle.dumps(request)
    except Exception as error:  # An object's `__reduce__` may raise any exception.
        raise SubprocessRolloutError(_summarize_error(error)) from error


def run_child() -> None:
    """Read a request from the standard input, and write its rollout to the standard output."""
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # Anything that the function prints would corrupt the binary output.
        try:
            import cloudpickle

            # Some settings are immutable once unpickling an array has initialized a back end.
            settings = cloudpickle.load(sys.stdin.buffer)
            for name, value in get_jax_settings().items():
                if settings.get(name, value) != value:
                    jax.config.update(name, settings[name])
            with jax.enable_x64(True):  # Otherwise float64 JAX arrays are unpickled as float32.
                request: _Request = cloudpickle.load(sys.stdin.buffer)
            if jax.default_backend() != request.backend:
                sys.exit(f"they cannot use the {request.backend}")
            model = Model.from_system(request.system, request.x0, np.dtype(request.dtype))
            rollout = model.compile_rollout(model.dtype, use_caller_settings=True)
            output.write(model.roll_out(rollout, request.steps).data)
        except Exception as error:
            sys.exit(_summarize_error(error))


def _summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _start_process() -> subprocess.Popen[bytes]:
    environment = os.environ | {
        _CHILD_ENVIRONMENT_VARIABLE: "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "JAX_ENABLE_X64": str(int(jax.config.jax_enable_x64)),
        "JAX_ENABLE_COMPILATION_CACHE": "0",  # GPU autotuning may differ between compilations.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-c", _CHILD_PROGRAM]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)


def _read_states(
    child: _Child, shape: tuple[int, int], timeout: float
) -> Float[np.ndarray, "steps+1 n"]:
    try:
        stdout, stderr = child.output.result(timeout)
    except TimeoutError:
        raise SubprocessRolloutError(f"timed out after {timeout:.0f} s") from None
    exit_status = child.process.returncode
    if exit_status or len(stdout) != FLOAT64.itemsize * math.prod(shape):
        lines = stderr.decode(errors="replace").strip().splitlines()
        raise SubprocessRolloutError(lines[-1] if lines else f"exit status {exit_status}")
    return np.frombuffer(stdout).reshape(shape)
