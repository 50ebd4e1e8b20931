"""Lowering for CUDA and TPU, which needs no accelerator, and execution on a GPU."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import lyapjax as lj
from tests.support.assertions import assert_exponents_agree
from tests.support.paths import REPOSITORY_ROOT
from tests.support.systems import FIXED_STEP_LORENZ, LORENZ, LORENZ_EXPONENTS, make_linear_system

requires_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
ALLOWED_CUSTOM_CALLS = {
    "cuda": {"cusolver_geqrf_ffi", "cusolver_orgqr_ffi"},
    "tpu": {"Qr", "ProductOfElementaryHouseholderReflectors"},
}


@pytest.mark.slow
def test_every_program_lowers_for_cuda_and_tpu():
    script = REPOSITORY_ROOT / "tests/support/simulated_accelerator.py"
    report = json.loads(subprocess.check_output([sys.executable, script]))
    for platform, programs in report["programs"].items():
        names = {program["name"].rpartition(".")[2] for program in programs}
        assert names > {
            "advance_batch_chunk",
            "_advance_eager_chunk",
            "run_epoch",
            "_run_growth_loop",
            "_run_round",
        }
        assert sum(program["product_count"] for program in programs) > 20
        for program in programs:
            assert platform == "cuda" or not program["has_float64"], program
            assert set(program["custom_calls"]) <= ALLOWED_CUSTOM_CALLS[platform], program
            assert not program["has_cpu_hint"], program
            assert not program["has_host_transfer"], program
            assert not program["low_precision_product_count"], program

    results = report["results"]
    assert results["small run"] == "float64"  # A small problem runs on the CPU.
    assert (results["sweep"]["dtype"], results["gpu sweep"]["dtype"]) == ("float32", "float64")
    np.testing.assert_allclose(results["sweep"]["exponents"][1], LORENZ_EXPONENTS, atol=0.1)
    assert results["gpu sweep"]["status"] == ["ok", "diverged"]
    np.testing.assert_allclose(*results["vmap"], atol=1e-3)
    assert results["network"]["exponents"][0] == pytest.approx(0.356, abs=0.06)
    assert all(results[name] for name in ("MLP", "CNN", "LSTM", "RegressionTree", "BoostedTrees"))


@requires_gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
class TestOnGpu:
    @pytest.fixture(autouse=True)
    def force_gpu(self):
        with jax.default_device("gpu"):
            yield

    def test_spectrum_matches_reference(self, dtype):
        result = lj.spectrum(LORENZ, duration=200, dtype=dtype)
        assert_exponents_agree(result, LORENZ_EXPONENTS, max_error=0.05)

    def test_sweep_isolates_failed_cells(self, dtype, tmp_path):
        grid = {"x0[0]": np.linspace(1, 9, 10_000), "rho": [28, 1e7]}
        result = lj.sweep(FIXED_STEP_LORENZ, grid, duration=200, dtype=dtype, checkpoint=tmp_path)
        assert result.ok.tolist() == 10_000 * [[True, False]]
        np.testing.assert_allclose(result.exponents[:, 0].mean(0), LORENZ_EXPONENTS, atol=0.01)

    def test_matrix_products_use_full_precision(self, dtype):
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(256, 256)))[0]
        result = lj.spectrum(
            make_linear_system(rotation, system_class=lj.Map),
            duration=200,
            transient=0,
            dtype=dtype,
        )
        np.testing.assert_allclose(result.exponents, 0, atol=2e-6)


@requires_gpu
@pytest.mark.parametrize("model_name", ["MLP", "CNN", "LSTM", "RegressionTree", "BoostedTrees"])
def test_surrogates_fit_on_gpu(model_name):
    data = lj.surrogates.dataset(FIXED_STEP_LORENZ, examples=10_000, interval=0.04, history=3)
    train, valid, test = data.split()
    assert (
        lj.surrogates.fit(getattr(lj.surrogates, model_name)(), train, valid).score(test)[2] > 0.9
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_spectrum_and_gradient_lower_without_float64_or_host_calls(platform):
    def compute_exponents(system):
        return lj.spectrum(system, duration=10).exponents

    def compute_first_window(system):
        return lj.local_exponents(system, duration=1, interval=1, transient=0).exponents[0, 0]

    jitted = jax.jit(lambda s: (compute_exponents(s), jax.grad(compute_first_window)(s)))
    text = jax.export.export(jitted, platforms=[platform])(lj.systems.lorenz96(8)).mlir_module()
    assert "f64" not in text
    assert "callback" not in text
