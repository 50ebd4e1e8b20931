"""Write the fixtures of the imported release to `tests/stored/VERSION`, and define their cases.

    PYTHONPATH=RELEASE_CHECKOUT python tests/compatibility/write_fixtures.py [REGEX]

An existing fixture is never overwritten. The script uses only the public API and the documented
file format, so that it runs with every release. The tests import the cases from here.
"""

from __future__ import annotations

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import lyapjax as lj

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
GROWTH_RATE_OFFSET = 0.02
"""Added to the stored growth rates, in nats per unit of time. A recomputed run would lack it."""

SPECTRUM_ATTRIBUTES = (
    *("exponents", "error", "running", "running_times", "duration", "transient", "members"),
    *("verdict", "variables"),
)
PUBLIC_ATTRIBUTES = {
    "Spectrum": SPECTRUM_ATTRIBUTES,
    "Sweep": (*SPECTRUM_ATTRIBUTES, "axes"),
    "LocalExponents": ("times", "states", "exponents"),
    "Trajectory": ("times", "states"),
    "Vectors": ("kind", "times", "states", "vectors", "exponents", "error"),
    "Response": ("names", "value", "error", "scale", "is_smooth", "exponents"),
    "AlignmentIndex": ("name", "times", "log10"),
    "FTLE": ("exponents", "duration"),
    "Section": ("states",),
}


def describe_value(value: object) -> object:
    """Return the public content of a result as JSON data, with the dtype of each array."""
    if attributes := PUBLIC_ATTRIBUTES.get(type(value).__name__):
        content = {name: describe_value(getattr(value, name)) for name in ("status", *attributes)}
        return {"type": type(value).__name__} | content
    if value is None or isinstance(value, str):
        return value and str(value)
    if isinstance(value, dict):
        return {key: describe_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [describe_value(item) for item in value]}
    array = np.asarray(value)
    if array.dtype.kind in "OU":
        return array.astype(str).tolist()
    return {"dtype": str(array.dtype), "values": array.tolist()}


def compute_pytree_step(t, x, p):
    u, (v,) = x["u"], x["v"]
    return {"u": 1 - p["a"] * u**2 + v, "v": (0.3 * u,)}


def compute_driven_field(t, x, u, gain):
    return gain * np.array([[-0.5, 1.0], [-1.0, -0.3]]) @ jnp.tanh(x + u)


def compute_relay_field(t, x, p):
    return jnp.array([x[1], -x[0] - 0.2 * x[1] + jnp.sign(x[1])])


HENON, LORENZ = lj.systems.henon(), lj.systems.lorenz63()
FIXED_STEP_LORENZ = LORENZ.replace(dt=0.01)
PYTREE_MAP = lj.Map(compute_pytree_step, {"a": 1.4}, x0={"u": 0.1, "v": (0.1,)})
DRIVE = {"params": 1.5, "x0": [0.1, 0.2], "inputs": np.arange(400) * 7 % 11 / 11}
HENON_GRID = {"a": [0.2, 1.0, 1.2, 1.3, 1.4, 3.0]}
WINDOWS = {"duration": 8, "transient": 50}

RESULT_CASES: dict[str, Callable[[], object]] = {
    "spectrum-tolerance": partial(lj.spectrum, HENON, tolerance=4e-5),
    "spectrum-float32": partial(lj.spectrum, HENON, duration=100, dtype="float32"),
    "sweep-two-axes": partial(
        lj.sweep, HENON, {"a": [1.4, 3.0], "x0": [[0.0, 0.0], [0.1, 0.1]]}, duration=100
    ),
    "local-exponents": partial(lj.local_exponents, LORENZ, duration=2, interval=0.25, transient=5),
    "local-exponents-pytree": partial(lj.local_exponents, PYTREE_MAP, **WINDOWS),
    "trajectory": partial(lj.trajectory, HENON, **WINDOWS),
    "trajectory-float32": partial(lj.trajectory, HENON, **WINDOWS, dtype="float32"),
    "trajectory-pytree": partial(lj.trajectory, PYTREE_MAP, **WINDOWS),
    **{
        f"vectors-{kind}": partial(lj.vectors, HENON, kind=kind, **WINDOWS)
        for kind in ("covariant", "adjoint", "backward", "forward", "singular")
    },
    "response": partial(lj.response, lj.systems.henon(a=0.2), "a", duration=500),
    "response-two-parameters": partial(
        lj.response, lj.systems.henon(a=0.2), ["a", "b"], duration=500
    ),
    "sali": partial(lj.sali, HENON, duration=8),
    "ftle-single": partial(lj.ftle, HENON, duration=8),
    "section-pytree": partial(lj.section, PYTREE_MAP, duration=8),
}


class CheckpointCase(NamedTuple):
    run: Callable[..., lj.Spectrum]
    """Takes `checkpoint` and the keywords of either length."""
    stored_length: dict[str, float]
    extended_length: dict[str, float]
    part_size: int | None = None
    """If set, a sweep has this many cells per part and is interrupted: its part 1 is missing."""


def build_duration_case(
    system: lj.System, duration: int, *, part_size: int | None = None, **settings: object
) -> CheckpointCase:
    """Return a case that is extended by 2%, too little for chaos to amplify rounding errors."""
    analysis = lj.sweep if "grid" in settings else lj.spectrum
    run = partial(analysis, system, transient=duration // 5, **settings)
    return CheckpointCase(run, {"duration": duration}, {"duration": duration * 51 // 50}, part_size)


CHECKPOINT_CASES = {
    "map": build_duration_case(HENON, 200),
    "map-float32": build_duration_case(HENON, 200, dtype="float32"),
    "map-pytree": build_duration_case(PYTREE_MAP, 200),
    "map-network": build_duration_case(lj.systems.tanh_network(40), 100, k=3),
    "flow-float32": build_duration_case(FIXED_STEP_LORENZ, 50, dtype="float32"),
    "flow-adaptive": build_duration_case(LORENZ, 50),
    "flow-adaptive-float32": build_duration_case(LORENZ, 50, dtype="float32"),
    "flow-implicit": build_duration_case(
        lj.systems.van_der_pol(5.0).replace(solver=diffrax.Kvaerno3(), rtol=1e-5), 50
    ),
    "flow-sign": build_duration_case(lj.Flow(compute_relay_field, x0=[1.0, 0.5]), 50),
    "hamiltonian": build_duration_case(lj.systems.henon_heiles().replace(dt=0.1), 50),
    "reset": build_duration_case(lj.systems.impact_oscillator(), 50),
    "switched": build_duration_case(lj.systems.switched_scroll(), 50),
    "delay": build_duration_case(lj.systems.ikeda_delay(), 50, k=2),
    "delay-float32": build_duration_case(lj.systems.ikeda_delay(), 50, k=2, dtype="float32"),
    "stochastic": build_duration_case(lj.systems.noisy_double_well(), 50, seed=3),
    "random-map": build_duration_case(lj.systems.random_logistic(), 200, seed=3),
    "driven-map": build_duration_case(lj.DrivenMap(compute_driven_field, **DRIVE), 200),
    "driven-flow": build_duration_case(
        lj.DrivenFlow(compute_driven_field, **DRIVE, spacing=0.5), 50
    ),
    "stroboscopic": build_duration_case(lj.systems.duffing_stroboscopic(), 50),
    "poincare": build_duration_case(lj.systems.lorenz_section(), 50),
    "sweep-interrupted": build_duration_case(HENON, 200, grid=HENON_GRID, part_size=2),
    "sweep-flow": build_duration_case(LORENZ, 50, grid={"rho": [10.0, 28.0]}),
    "tolerance": CheckpointCase(
        partial(lj.spectrum, HENON), {"tolerance": 1e-2}, {"tolerance": 5e-3}
    ),
    "tolerance-ensemble": CheckpointCase(
        partial(lj.spectrum, HENON), {"tolerance": 4e-5}, {"tolerance": 3.9e-5}
    ),
    "tolerance-sweep": CheckpointCase(
        partial(lj.sweep, HENON, HENON_GRID), {"tolerance": 1e-2}, {"tolerance": 5e-3}
    ),
    # Without `duration`, a stiff flow restarts with the Rosenbrock method.
    "tolerance-stiff": CheckpointCase(
        partial(lj.spectrum, lj.systems.van_der_pol(1000.0)), {}, {"tolerance": 50.0}
    ),
}

WINDOW_CASES = {
    "local-exponents": partial(lj.local_exponents, HENON, duration=8, transient=5),
    "trajectory": partial(lj.trajectory, HENON, duration=8, transient=5),
}
"""Checkpoints that hold only work in progress, which another release computes again."""

LATER_RELEASE_CASES = (
    *("map", "flow-float32", "flow-adaptive", "reset", "delay-float32", "stochastic"),
    *("sweep-interrupted", "tolerance"),
)
"""The checkpoints that are stored for each release after 0.1.0."""


def list_parts(checkpoint: Path) -> list[Path]:
    return sorted(checkpoint.glob("part-*.npz"))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as archive:
        return dict(archive)


def offset_stored_growth(checkpoint: Path) -> None:
    """Add `GROWTH_RATE_OFFSET` to each stored growth rate, which is growth / time."""
    for path in list_parts(checkpoint):
        arrays = read_arrays(path)
        endings = arrays["endings"]
        endings["series.growth"] += GROWTH_RATE_OFFSET * endings["series.times"][..., None]
        np.savez(path, **arrays)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, separators=(",", ":")) + "\n")


def write_result(directory: Path, run: Callable[[], object]) -> None:
    result = run()
    result.save(directory / "result.npz")
    write_json(directory / "expected.json", describe_value(result))


def write_window_checkpoint(directory: Path, run: Callable[..., object]) -> None:
    result = run(checkpoint=directory / "checkpoint")
    write_json(directory / "expected.json", describe_value(result))


def write_checkpoint(directory: Path, case: CheckpointCase) -> None:
    """Write the checkpoint, its result, and the outcome of extending it after the offset."""
    checkpoint = directory / "checkpoint"
    result = case.run(checkpoint=checkpoint, **case.stored_length)
    if case.part_size:
        # An existing checkpoint keeps its `part_size`, so a small grid can have several parts.
        manifest = checkpoint / "checkpoint.json"
        write_json(manifest, json.loads(manifest.read_text()) | {"part_size": case.part_size})
        for path in list_parts(checkpoint):
            path.unlink()
        result = case.run(checkpoint=checkpoint, **case.stored_length)
        list_parts(checkpoint)[1].unlink()
    write_json(directory / "expected.json", describe_value(result))
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy = Path(shutil.copytree(checkpoint, Path(temporary_directory) / "checkpoint"))
        if "duration" in case.stored_length:
            offset_stored_growth(copy)
        case.run(checkpoint=copy, **case.extended_length)
        arrays = read_arrays(list_parts(copy)[0])
    np.savez_compressed(directory / "extended.npz", **arrays)


def main() -> None:
    writers = {
        f"checkpoints/{name}": partial(write_checkpoint, case=case)
        for name, case in CHECKPOINT_CASES.items()
        if lj.__version__ == "0.1.0" or name in LATER_RELEASE_CASES
    }
    for name, run in RESULT_CASES.items():
        if lj.__version__ == "0.1.0" or name == "spectrum-float32":
            writers[f"results/{name}"] = partial(write_result, run=run)
    if lj.__version__ == "0.1.0":
        for name, run in WINDOW_CASES.items():
            writers[f"windows/{name}"] = partial(write_window_checkpoint, run=run)
    print(f"Writing with lyapjax {lj.__version__} from {lj.__file__}, JAX {jax.__version__}.")
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    for name, write in writers.items():
        directory = STORED_DIRECTORY / lj.__version__ / name
        if re.search(pattern, name) and not directory.exists():
            print(name, flush=True)
            with tempfile.TemporaryDirectory() as temporary_directory:
                write(Path(temporary_directory))
                shutil.copytree(temporary_directory, directory)


if __name__ == "__main__":
    main()
