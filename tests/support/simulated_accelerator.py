"""Simulate an accelerator back end, and lower every program that lyapjax compiles.

    python tests/support/simulated_accelerator.py

The programs execute on the CPU, so their results can be checked too. The script needs a separate
process because `jax.jit` must be wrapped before lyapjax is imported. It prints a JSON report.
"""

import functools
import json
import re

import jax
import numpy as np
import pytest

PROGRAMS = {}
original_jit = jax.jit


def summarize_module(text):
    """Return the properties of the StableHLO module `text` that matter on an accelerator."""
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*f32>", text)
    return {
        "has_float64": "f64" in text,
        "custom_calls": sorted(set(re.findall(r"custom_call @([\w.]+)", text))),
        "has_cpu_hint": "xla_cpu" in text,
        "has_host_transfer": bool(
            re.search(r"callback|stablehlo\.(infeed|outfeed|send|recv)", text)
        ),
        "low_precision_product_count": sum("HIGHEST" not in product for product in products),
        "product_count": len(products),
    }


def jit_and_lower(function=None, **options):
    """Replace `jax.jit`, and record in `PROGRAMS` the lowering of each function of lyapjax."""
    if function is None:
        return functools.partial(jit_and_lower, **options)
    jitted = original_jit(function, **options)
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    if not getattr(inner, "__module__", "").startswith("lyapjax"):
        return jitted
    lowered_keys = set()

    def lower_and_call(*arguments):
        from lyapjax.core.devices import get_platform, is_cpu
        from lyapjax.core.tracers import is_inside_jit, is_traced

        key = get_platform(), jax.tree.structure(arguments)
        if not (key in lowered_keys or is_cpu() or is_traced(arguments) or is_inside_jit()):
            lowered_keys.add(key)
            for target in ["cuda", "tpu"] if get_platform() == "tpu" else ["cuda"]:
                text = jax.export.export(jitted, platforms=[target])(*arguments).mlir_module()
                name = f"{inner.__module__}.{inner.__name__}"
                PROGRAMS.setdefault(target, []).append({"name": name, **summarize_module(text)})
        return jitted(*arguments)

    return lower_and_call


def main():
    jax.jit = jit_and_lower
    jax.default_backend = lambda: "tpu"
    import lyapjax as lj
    from lyapjax.engine.drivers import problem

    lorenz, results = lj.systems.lorenz63(), {}
    results["small run"] = lj.spectrum(lj.systems.logistic(), duration=100).exponents.dtype.name
    data = lj.surrogates.dataset(lorenz.replace(dt=0.01), examples=600, interval=0.04, history=3)
    # Unlike an assignment, `setattr` raises if the attribute does not exist.
    pytest.MonkeyPatch().setattr(problem, "_MAX_CPU_ROUTED_ELEMENTS", 0)

    sweep_result = lj.sweep(lorenz, {"rho": [0.5, 28.0, 40.0]}, tolerance=0.03)
    results["sweep"] = sweep_result.to_dict() | {"dtype": sweep_result.exponents.dtype.name}
    results["network"] = lj.spectrum(
        lj.systems.tanh_network(size=50, seed=0), duration=500
    ).to_dict()
    lj.spectrum(lj.systems.lorenz96(8).replace(dt=0.02), duration=5)

    train, valid, test = data.split()
    models = lj.surrogates
    networks = [model_class(epochs=1) for model_class in (models.MLP, models.CNN, models.LSTM)]
    for model in [
        *networks,
        models.RegressionTree(max_leaf_nodes=8),
        models.BoostedTrees(max_iter=3),
    ]:
        surrogate = models.fit(model, train, valid)
        jax.jit(surrogate.predict)(test.inputs)
        results[type(model).__name__] = bool(np.isfinite(surrogate.predict(test.inputs)).all())

    jax.default_backend = lambda: "gpu"
    sweep_result = lj.sweep(lj.systems.henon(), {"a": [1.4, 3.0]}, duration=5000)
    results["gpu sweep"] = sweep_result.to_dict() | {"dtype": sweep_result.exponents.dtype.name}

    def compute_first_window(x0):
        return lj.local_exponents(lorenz, x0, duration=0.5, interval=0.5, transient=0).exponents

    initial_states = lorenz.x0 + np.arange(3.0)[:, None]
    results["vmap"] = (
        jax.vmap(compute_first_window)(initial_states)[-1].tolist(),
        compute_first_window(initial_states[-1]).tolist(),
    )
    print(json.dumps({"programs": PROGRAMS, "results": results}))


if __name__ == "__main__":
    main()
