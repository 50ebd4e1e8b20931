"""The back ends choose lanes, compile the fused loop, and report a refused hint."""

import logging
import os
import subprocess
import sys

import jax
import pytest

from lyapjax.compiler import backend
from lyapjax.compiler.backend import AcceleratorBackend, CpuBackend
from lyapjax.compiler.fusion import HAS_KERNEL_FUSION
from lyapjax.compiler.hints import CompilationHints
from lyapjax.compiler.layout import ArrayLayout, ScalarLayout

HINTS = CompilationHints(is_scalarizable=True, primitives=frozenset({"add", "mul"}), cost=50.0)

requires_fusion = pytest.mark.skipif(not HAS_KERNEL_FUSION, reason="needs JAX 0.12")


@requires_fusion
def test_cpu_uses_lanes_only_for_small_fusible_systems():
    cpu = CpuBackend()
    assert cpu.choose_lanes(HINTS, ArrayLayout(5, 5), 1) == (64, ScalarLayout(5, 5))
    assert cpu.choose_lanes(HINTS, ArrayLayout(10, 10), 1) == (1, ArrayLayout(10, 10))
    with_sort = HINTS._replace(primitives=frozenset({"sort"}))
    assert cpu.choose_lanes(with_sort, ScalarLayout(3, 3), 1) == (1, ScalarLayout(3, 3))


def test_accelerator_fills_element_budget_with_power_of_two_lanes():
    lanes = AcceleratorBackend().choose_lanes(HINTS, ArrayLayout(10, 9), max_element_count=5000)
    assert lanes == (32, ArrayLayout(10, 9))


@requires_fusion
def test_refused_hint_is_logged_once_and_gives_same_result(monkeypatch, caplog):
    monkeypatch.setattr(backend, "_SINGLE_THREAD", {"xla_no_such_option": 1})

    def double(is_fused, _static, x):
        return is_fused, 2 * x

    cpu = CpuBackend()
    with caplog.at_level(logging.WARNING, "lyapjax"):
        for _ in range(2):
            assert cpu.compile_chunk(double, HINTS, ScalarLayout(3, 3))(None, 3) == (False, 6)
    assert len(caplog.records) == 1
    assert "xla_no_such_option" in caplog.text


@requires_fusion
def test_error_in_user_function_does_not_disable_fusion(caplog):
    def check_positive(x):
        if x < 0:
            raise ValueError("negative")
        return x

    def call_back(is_fused, _static, x):
        return is_fused, jax.pure_callback(check_positive, x, x)

    cpu = CpuBackend()
    with pytest.raises(jax.errors.JaxRuntimeError, match="negative"):
        jax.block_until_ready(cpu.compile_chunk(call_back, HINTS, ScalarLayout(3, 3))(None, -1.0))
    assert cpu.compile_chunk(call_back, HINTS, ScalarLayout(3, 3))(None, 1.0) == (True, 1.0)
    assert "refused" not in caplog.text


@requires_fusion
@pytest.mark.parametrize(
    "call",
    [
        "lj.spectrum(lorenz, duration=1, transient=0)",
        "lj.trajectory(lj.systems.henon(), duration=10)",
        pytest.param(
            "lj.sweep(lorenz, {'rho': range(20, 28)}, duration=1, transient=0)",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "jax.jit(lambda x0: lj.spectrum(lorenz, x0, duration=1, transient=0))(lorenz.x0)",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["eager", "map", "batched", "traced"],
)
def test_xla_emits_loop_as_one_kernel(call, tmp_path):
    """XLA may accept the hint and still ignore it, which only its dump and its log show."""
    script = f"import jax, lyapjax as lj; lorenz = lj.systems.lorenz63(); {call}"
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_FLAGS": f"--xla_dump_to={tmp_path}",
        "TF_CPP_MIN_LOG_LEVEL": "0",
        "TF_CPP_VMODULE": "thunk_emitter=3",
    }
    log = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    ).stderr
    assert "refused a compilation hint" not in log
    assert "Emitting small call" not in log  # XLA's message for a call that it could not fuse.
    # `run_as_kernel` names its function `call`, and XLA writes one object file for each kernel.
    assert list(tmp_path.glob("*.obj-file.*jit_call*_kernel_module.o"))
