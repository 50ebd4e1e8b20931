"""Time lyapjax on JAX's default back end, and write the results as JSON and as a plot.

    python benchmarks/accelerator.py [OUTPUT_DIRECTORY] [--small] [--dtype float32]

This is a script so that it runs from a clone on a hosted image, without installation, Optuna or any
peer. If lyapax is installed, its sweep is timed too.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lyapjax as lj
from benchmarks.harness.environment import describe_machine
from benchmarks.harness.results import write_json
from benchmarks.harness.timing import SamplingPolicy, sample_alternately, time_call

FORMAT_VERSION = 1
LORENZ = lj.systems.lorenz63().replace(dt=0.01)
PANELS = {
    "sweep": ("Lorenz 63, all tangents", "orbits", "RK4 steps per second"),
    "lorenz96": ("Lorenz 96, 32 tangents", "variables", "RK4 steps per second"),
    "network": ("tanh network, 32 tangents", "units", "iterations per second"),
    "training": ("Training, 3 epochs", "model", "examples per second"),
}


SAMPLING = SamplingPolicy(min_count=1, max_count=3, target_seconds=2)


class Workload(NamedTuple):
    panel: str
    size: int | str
    work: int
    """The amount of work, in the unit of the panel's vertical axis."""
    run: Callable[[], object]


def list_workloads(is_small, dtype):
    """Yield the workloads of every panel, in increasing size."""
    is_cpu = jax.default_backend() == "cpu"
    shared = {"transient": 0, "dtype": dtype, "progress": False}
    step_count = 200 if is_small else 2000 if is_cpu else 20_000
    for orbit_count in [1, 100] if is_small else [10**power for power in range(7)]:
        grid = {"rho": np.linspace(28, 45, orbit_count)}
        yield Workload(
            "sweep",
            orbit_count,
            orbit_count * step_count,
            functools.partial(lj.sweep, LORENZ, grid, duration=step_count * 0.01, **shared),
        )
    if importlib.util.find_spec("lyapax") and not is_small:
        orbit_count = 10_000 if is_cpu else orbit_count
        run = build_lyapax_sweep(orbit_count, step_count, dtype)
        yield Workload("sweep, lyapax", orbit_count, orbit_count * step_count, run)

    step_count = 50 if is_small else 500
    for size in [40] if is_small else [400, 4000, 40_000]:
        system = lj.systems.lorenz96(size).replace(dt=0.01)
        yield Workload(
            "lorenz96",
            size,
            step_count,
            functools.partial(lj.spectrum, system, duration=step_count * 0.01, k=32, **shared),
        )
    for size in [50] if is_small else [100, 1000, 4000]:
        system = lj.systems.tanh_network(size=size, seed=0)
        run = functools.partial(lj.spectrum, system, duration=step_count, k=32, **shared)
        yield Workload("network", size, step_count, run)

    models, examples = lj.surrogates, 1000 if is_small else 100_000
    train, valid, _ = models.dataset(LORENZ, examples=examples, interval=0.04, history=6).split()
    for model_type in [models.MLP] if is_small else [models.MLP, models.CNN, models.LSTM]:
        yield Workload(
            "training",
            model_type.__name__,
            3 * len(train.inputs),
            functools.partial(models.fit, model_type(epochs=3), train, valid),
        )


def build_lyapax_sweep(orbit_count, step_count, dtype):
    """Return lyapax's fastest form: `jit` and `vmap`, with the longest accurate QR interval."""
    import lyapax

    def compute_exponents(rho):
        step = lyapax.ode_step(lambda x: LORENZ.function(0, x, LORENZ.params | {"rho": rho}), 0.01)
        qr_interval = 50 if dtype == "float64" else 25
        return lyapax.lyapunov_spectrum(
            step, LORENZ.x0.astype(dtype), 0.01, step_count, renorm_every=qr_interval
        ).exponents

    compiled = jax.jit(jax.vmap(compute_exponents))

    def run():
        with jax.enable_x64(dtype == "float64"):
            return np.asarray(compiled(np.linspace(28, 45, orbit_count, dtype=dtype)))

    return run


def time_cold_and_warm(run):
    """Return the seconds of the first call, and the minimum over up to three more."""
    cold, result = time_call(run)
    if not np.all(getattr(result, "ok", True)):
        raise RuntimeError(f"A timed run failed:\n{result}")
    (samples,) = sample_alternately([lambda: time_call(run)[0]], SAMPLING)
    return cold.wall_seconds, min(sample.wall_seconds for sample in samples)


def describe_environment(dtype):
    devices = jax.local_devices()
    installed = {
        package.name.lower(): package.version for package in importlib.metadata.distributions()
    }
    prefixes = ("jax", "libtpu", "diffrax", "flax", "optax", "numpy", "lyapax")
    machine = describe_machine()
    return {
        "hardware": {
            "platform": devices[0].platform,
            "device": devices[0].device_kind,
            "devices": len(devices),
            "runtime": devices[0].client.platform_version,
            "processor": machine["processor"],
            "cores": machine["core_count"],
        },
        "versions": {"python": platform.python_version(), "lyapjax": lj.__version__}
        | {name: installed[name] for name in sorted(installed) if name.startswith(prefixes)},
        "dtype": dtype,
    }


def plot_report(report):
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    for ax, (panel, (title, x_label, y_label)) in zip(
        figure.subplots(1, 4), PANELS.items(), strict=True
    ):
        for series, label in [(panel, "lyapjax"), (f"{panel}, lyapax", "lyapax under jit")]:
            rows = [row for row in report["results"] if row["job"] == series]
            points = [row["size"] for row in rows], [row["rate"] for row in rows]
            if rows:
                ax.bar(*points) if panel == "training" else ax.loglog(*points, "o-", label=label)
        ax.set(title=title, xlabel=x_label, ylabel=y_label)
        if len(ax.lines) > 1:
            ax.legend()
    hardware, versions = report["hardware"], report["versions"]
    device = f"{hardware['devices']} × {hardware['device']}"
    if hardware["platform"] == "cpu":
        device = f"{hardware['cores']} cores of {hardware['processor']}"
    software = f"lyapjax {versions['lyapjax']}, JAX {jax.__version__}, Python {versions['python']}"
    figure.suptitle(f"{device}, {report['dtype']}, warm; {software}")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", nargs="?", type=Path, default="accelerator-results")
    parser.add_argument("--small", action="store_true", help="only check that everything runs")
    parser.add_argument(
        "--dtype", choices=["float32", "float64"], help="default: float64, or float32 on a TPU"
    )
    arguments = parser.parse_args(argv)
    dtype = arguments.dtype or ("float32" if jax.default_backend() == "tpu" else "float64")
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    report = {"format": FORMAT_VERSION, **describe_environment(dtype), "results": []}
    print(report["hardware"])
    # An explicit default device keeps lyapjax from running small workloads on the CPU.
    with jax.default_device(None if jax.default_backend() == "cpu" else jax.default_backend()):
        for series, size, work, run in list_workloads(arguments.small, dtype):
            cold, warm = time_cold_and_warm(run)
            row = {"job": series, "size": size, "work": work, "cold": cold, "warm": warm}
            report["results"].append(row | {"rate": work / warm})
            print(
                f"{series:14}{size:>8} {cold:7.2f} s cold {warm:8.3f} s warm {work / warm:9.3g} / s"
            )
            write_json(arguments.output_directory / "accelerator.json", report)
    plot_report(report).savefig(arguments.output_directory / "accelerator.png", dpi=150)
    print(f"Wrote accelerator.json and accelerator.png in {arguments.output_directory}.")


if __name__ == "__main__":
    main()
