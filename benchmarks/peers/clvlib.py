"""clvlib, with Numba vector fields and Jacobians. It is not charged for computing the orbit."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable

import clvlib

import lyapjax as lj
from benchmarks.peers.shared import compile_with_jacobian
from benchmarks.problems.models import Model


def build_vectors_call(model: Model, duration: float, qr_interval: int, margin: float) -> Callable:
    functions = compile_with_jacobian(model, "t, u")
    orbit = lj.trajectory(model.build_system(dt=model.dt), duration=duration + 2 * margin)

    def run() -> object:
        with contextlib.redirect_stderr(io.StringIO()):  # Hides its progress bar.
            return clvlib.lyap_analysis(*functions, orbit.states, orbit.times, k_step=qr_interval)

    return run
