"""Record the exact bits of many results, and check that a refactoring leaves them unchanged.

    python -m benchmarks.validation.bit_record write FILE [--match REGEX]
    python -m benchmarks.validation.bit_record check FILE [--match REGEX]

Run `write` before the change and `check` after it, on the same machine: the bits depend on the
processor, the core count and the library versions. Cases are named SYSTEM/ANALYSIS/MODE and use
only the public API. Compilation dominates the run time, so set JAX_COMPILATION_CACHE_DIR.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib.metadata
import json
import platform
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import lyapjax as lj

FORMAT_VERSION = 1
LEADING_VALUE_COUNT = 8
"""Values stored per array, from which `check` reports the size of a difference."""

SPECTRUM_ATTRIBUTES = (
    *("exponents", "error", "running", "running_times", "duration", "transient", "members"),
    *("verdict", "reason", "kaplan_yorke_error"),
)
RECORDED_ATTRIBUTES = {
    "Spectrum": SPECTRUM_ATTRIBUTES,
    "Sweep": SPECTRUM_ATTRIBUTES,
    "LocalExponents": ("times", "states", "exponents"),
    "Trajectory": ("times", "states"),
    "Vectors": ("times", "states", "vectors", "exponents", "error"),
    "FTLE": ("exponents", "duration"),
    "AlignmentIndex": ("times", "log10"),
    "Section": ("states",),
    "Bifurcation": ("points", "sweep"),
    "Response": ("value", "error", "scale", "is_smooth", "exponents"),
}

type Case = Callable[[], object]


class ArrayRecord(TypedDict):
    dtype: str
    shape: list[int]
    digest: str
    leading_values: list[str]
    """The `str` of each value, because JSON has no NaN or infinity."""


class Model(NamedTuple):
    """A system, the parameter that traced and swept cases vary, and a short run length."""

    build: Callable[..., lj.System]
    parameter: str
    value: float
    duration: float
    k: int | None = None

    def build_at(self, value: jax.typing.ArrayLike) -> lj.System:
        return self.build().replace(**{self.parameter: value})

    def build_values(self, count: int) -> np.ndarray:
        """Return `count` parameter values from `value` down to 98% of it."""
        return self.value * np.linspace(1, 0.98, count)

    def build_grid(self, cell_count: int) -> dict[str, np.ndarray]:
        return {self.parameter: self.build_values(cell_count)}

    @property
    def settings(self) -> dict[str, float | None]:
        return {"duration": self.duration, "transient": self.duration // 5, "k": self.k}


def compute_relay_field(t, x, p):
    return jnp.array([x[1], -x[0] - p["damping"] * x[1] + jnp.sign(x[1])])


def compute_piecewise_field(t, x, p):
    return jnp.array([x[1], -x[0] - p["damping"] * x[1] + jnp.where(x[1] > 0, 1.0, -0.5)])


def compute_network_field(t, x, p):
    weights = np.random.default_rng(0).normal(size=(len(x), len(x))) / np.sqrt(len(x))
    return jnp.tanh(p["gain"] * jnp.asarray(weights, x.dtype) @ x)


def compute_driven_field(t, x, u, p):
    return compute_network_field(t, x + u, p) - 0.5 * x


def compute_pytree_step(t, x, p):
    return {"u": 1 - p["a"] * x["u"] ** 2 + x["v"], "v": 0.3 * x["u"]}


def build_lorenz(**settings: object) -> lj.System:
    return lj.systems.lorenz63().replace(**settings)


def build_driven(system_type: type[lj.System], **settings: float) -> lj.System:
    inputs = np.sin(0.7 * np.arange(600.0))
    x0 = [0.1, 0.2, 0.3]
    return system_type(compute_driven_field, {"gain": 1.5}, x0=x0, inputs=inputs, **settings)


def build_discontinuous(field: Callable[..., jax.Array]) -> lj.System:
    return lj.Flow(field, {"damping": 0.2}, x0=[1.0, 0.5])


def build_network() -> lj.System:
    return lj.Map(compute_network_field, {"gain": 2.0}, x0=np.linspace(-1, 1, 40))


def build_pytree_map() -> lj.System:
    return lj.Map(compute_pytree_step, {"a": 1.4}, x0={"u": 0.1, "v": 0.1})


def build_implicit() -> lj.System:
    return lj.systems.van_der_pol().replace(solver=diffrax.Kvaerno3(), rtol=1e-4)


MODELS = {
    "map": Model(lj.systems.henon, "a", 1.4, 500),
    "map-network": Model(build_network, "gain", 2.0, 200),
    "map-pytree": Model(build_pytree_map, "a", 1.4, 200),
    "flow-fixed": Model(partial(build_lorenz, dt=0.01), "rho", 28.0, 20),
    "flow-adaptive": Model(build_lorenz, "rho", 28.0, 20),
    "flow-stiff": Model(lj.systems.stiff_van_der_pol, "mu", 100.0, 10),
    "flow-implicit": Model(build_implicit, "mu", 5.0, 10),
    "flow-lorenz96": Model(partial(lj.systems.lorenz96, 10), "forcing", 8.0, 10),
    "flow-sign": Model(partial(build_discontinuous, compute_relay_field), "damping", 0.2, 30),
    "hamiltonian": Model(lj.systems.double_pendulum, "gravity", 1.0, 20),
    "delay": Model(lj.systems.ikeda_delay, "mu", 6.0, 50, k=2),
    "stochastic": Model(lj.systems.noisy_double_well, "sigma", 0.7, 20),
    "random-map": Model(lj.systems.random_logistic, "high", 4.0, 500),
    "driven-map": Model(partial(build_driven, lj.DrivenMap), "gain", 1.5, 300),
    "driven-flow": Model(partial(build_driven, lj.DrivenFlow, spacing=0.5), "gain", 1.5, 30),
    "reset": Model(lj.systems.impact_oscillator, "omega", 2.8, 30),
    "switched": Model(lj.systems.switched_scroll, "a", 0.8, 30),
    "stroboscopic": Model(lj.systems.duffing_stroboscopic, "delta", 0.25, 20),
    "poincare": Model(lj.systems.lorenz_section, "rho", 28.0, 20),
}


def run_eager(model: Model, **settings: object) -> lj.Spectrum:
    return lj.spectrum(model.build_at(model.value), **model.settings | settings)


def run_sweep(model: Model, cell_count: int, **settings: object) -> lj.Sweep:
    grid = model.build_grid(cell_count)
    return run_analysis(model, lj.sweep, grid=grid, **model.settings | settings)


def run_jit(
    model: Model, analysis: Callable[..., object], *, x64: bool = True, **settings: object
) -> object:
    with jax.enable_x64(x64):
        return jax.jit(lambda value: analysis(model.build_at(value), **settings))(model.value)


def run_vmap(model: Model, member_count: int) -> lj.Spectrum:
    with jax.enable_x64(True):
        batched = jax.vmap(lambda value: lj.spectrum(model.build_at(value), **model.settings))
        return jax.jit(batched)(model.build_values(member_count))


def run_derivative(model: Model, mode: str) -> object:
    """Differentiate the leading exponent. The derivative is NaN if the orbit is too unstable."""

    def compute_exponent(value: jax.Array) -> jax.Array:
        return lj.spectrum(model.build_at(value), duration=5, transient=0).exponents[0]

    with jax.enable_x64(True):
        if mode == "grad":
            return jax.jit(jax.value_and_grad(compute_exponent))(model.value)
        return jax.jit(lambda value: jax.jvp(compute_exponent, (value,), (1.0,)))(model.value)


def run_analysis(model: Model, analysis: Callable[..., object], **settings: object) -> object:
    return analysis(model.build(), progress=False, **settings)


def generate_spectrum_cases() -> Iterator[tuple[str, Case]]:
    for name, model in MODELS.items():
        yield f"{name}/spectrum/eager", partial(run_eager, model)
        yield f"{name}/spectrum/jit", partial(run_jit, model, lj.spectrum, **model.settings)
        yield f"{name}/spectrum/sweep", partial(run_sweep, model, 3)
    for name in ("map", "flow-fixed", "flow-adaptive", "delay", "stochastic"):
        yield f"{name}/spectrum-float32/eager", partial(run_eager, MODELS[name], dtype="float32")
    for name, tolerance in (("map", 2e-4), ("flow-adaptive", 2e-3)):
        model = MODELS[name]
        run = partial(run_analysis, model, lj.spectrum)
        yield f"{name}/spectrum-default/eager", run
        yield f"{name}/spectrum-tolerance/eager", partial(run, tolerance=tolerance)
        yield (
            f"{name}/spectrum-tolerance/sweep",
            partial(run_analysis, model, lj.sweep, grid=model.build_grid(3), tolerance=0.02),
        )
        yield (
            f"{name}/spectrum-float32/jit",
            partial(run_jit, model, lj.spectrum, x64=False, **model.settings),
        )
    yield "map/spectrum-default/jit", partial(run_jit, MODELS["map"], lj.spectrum)
    for name in ("map", "flow-fixed", "flow-adaptive"):
        model = MODELS[name]
        yield f"{name}/spectrum/sweep-96", partial(run_sweep, model, 96)
        for member_count in (8, 40):
            yield f"{name}/spectrum/vmap-{member_count}", partial(run_vmap, model, member_count)
        stable_model = model if name == "map" else model._replace(value=0.5)
        for mode in ("grad", "jvp"):
            yield f"{name}/spectrum/{mode}", partial(run_derivative, stable_model, mode)


def generate_special_cases() -> Iterator[tuple[str, Case]]:
    """Yield the cases that select a method or a failure path which `MODELS` does not reach."""
    henon, short_run = lj.systems.henon, {"duration": 20, "transient": 4}
    yield from {
        "map/spectrum-ensemble/eager": lambda: lj.spectrum(henon(), tolerance=4e-5),
        "map/spectrum-partial/eager": partial(run_eager, MODELS["map-network"], k=4),
        "map/spectrum-float32/sweep": partial(run_sweep, MODELS["map"], 96, dtype="float32"),
        "map/spectrum-divergent/sweep": lambda: lj.sweep(henon(), {"a": [0.2, 1.0, 1.4, 3.0]}),
        # Without `duration`, a stiff flow restarts with the Rosenbrock method.
        "flow-stiff/spectrum-default/eager": lambda: lj.spectrum(lj.systems.van_der_pol(1000.0)),
        "flow-diffrax/spectrum/eager": lambda: lj.spectrum(
            build_lorenz(solver=diffrax.Dopri5()), **short_run
        ),
        "flow-where/spectrum/eager": lambda: lj.spectrum(
            build_discontinuous(compute_piecewise_field), **short_run
        ),
        "hamiltonian-splitting/spectrum/eager": lambda: lj.spectrum(
            lj.systems.henon_heiles().replace(dt=0.1), **short_run
        ),
        "hamiltonian-collocation/spectrum/eager": lambda: lj.spectrum(
            lj.systems.double_pendulum().replace(dt=0.05), **short_run
        ),
    }.items()


def generate_analysis_cases() -> Iterator[tuple[str, Case]]:
    for name, interval in (("map", 1), ("flow-adaptive", 0.25)):
        model = MODELS[name]
        run = partial(run_analysis, model)
        windows = {"duration": 40 * interval, "interval": interval, "transient": 20 * interval}
        for analysis in (lj.local_exponents, lj.trajectory):
            yield f"{name}/{analysis.__name__}/eager", partial(run, analysis, **windows)
            yield f"{name}/{analysis.__name__}/jit", partial(run_jit, model, analysis, **windows)
        for kind in ("covariant", "adjoint", "backward", "forward", "singular"):
            yield f"{name}/vectors-{kind}/eager", partial(run, lj.vectors, kind=kind, **windows)
        duration = 20 * interval
        section = {"duration": 20} | ({} if name == "map" else {"period": 0.5})
        for analysis, settings in (
            (lj.ftle, {"duration": duration}),
            (lj.gali, {"duration": duration, "interval": interval}),
            (lj.sali, {"duration": duration, "interval": interval}),
            (lj.section, section),
        ):
            run_once = partial(run, analysis, **settings)
            yield f"{name}/{analysis.__name__}/eager", run_once
            yield f"{name}/{analysis.__name__}/grid", partial(run_once, grid=model.build_grid(6))
        yield f"{name}/ftle/grid-96", partial(run, lj.ftle, duration=5, grid=model.build_grid(96))
        yield f"{name}/fundamental_matrix/eager", partial(run, lj.fundamental_matrix, duration=5)
        yield (
            f"{name}/bifurcation/grid",
            partial(run, lj.bifurcation, grid=model.build_grid(6), points=10),
        )
    henon, lorenz = lj.systems.henon, lj.systems.lorenz63
    yield from {
        "map/response/eager": lambda: lj.response(henon(a=0.2), "a", duration=500),
        "flow-adaptive/response/eager": lambda: lj.response(lorenz(), "rho", duration=50),
        "map/local_exponents-along/eager": lambda: lj.local_exponents(
            henon(), along=lj.trajectory(henon(), duration=60), transient=10
        ),
        "map/ftle/jit": partial(run_jit, MODELS["map"], lj.ftle, duration=20),
        "flow-adaptive/ftle-backward/eager": lambda: lj.ftle(
            lj.systems.double_gyre(), duration=5, backward=True
        ),
        "flow-adaptive/section-surface/eager": lambda: lj.section(
            lorenz(), duration=20, surface=lambda t, x, p: x[2] - 27
        ),
    }.items()


def generate_arrays(value: object, name: str = "result") -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array of a result or a pytree, named by its attribute path."""
    if attributes := RECORDED_ATTRIBUTES.get(type(value).__name__):
        for attribute in ("status", *attributes):
            yield from generate_arrays(getattr(value, attribute), f"{name}.{attribute}")
    elif isinstance(value, str):
        yield name, np.asarray(str(value))
    else:
        for path, leaf in jax.tree.leaves_with_path(value):
            yield name + jax.tree_util.keystr(path), np.asarray(leaf)


def build_array_record(array: np.ndarray) -> ArrayRecord:
    is_numeric = array.dtype.kind in "biufc"
    content = array.tobytes() if is_numeric else "\n".join(map(str, array.flat)).encode()
    return ArrayRecord(
        dtype=str(array.dtype) if is_numeric else "str",
        shape=list(array.shape),
        digest=hashlib.sha256(content).hexdigest()[:32],
        leading_values=[str(value) for value in array.flat[:LEADING_VALUE_COUNT].tolist()],
    )


def record_case(case: Case) -> dict[str, ArrayRecord]:
    with warnings.catch_warnings(action="ignore"):
        return {name: build_array_record(array) for name, array in generate_arrays(case())}


def describe_difference(expected: ArrayRecord | None, actual: ArrayRecord | None) -> str:
    if expected is None or actual is None:
        return "is not in the record" if expected is None else "is missing"
    for key in ("dtype", "shape"):
        if expected[key] != actual[key]:
            return f"{key} was {expected[key]}, is {actual[key]}"
    old_values, new_values = expected["leading_values"], actual["leading_values"]
    if old_values == new_values:
        return f"differs after the first {LEADING_VALUE_COUNT} values"
    if expected["dtype"] in ("str", "bool"):
        return f"was {old_values}, is {new_values}"
    differences = [
        abs(complex(old) - complex(new))
        for old, new in zip(old_values, new_values, strict=True)
        if old != new
    ]
    return f"largest difference in the leading values is {np.max(differences):.3g}"


def get_versions() -> dict[str, str]:
    libraries = ("jax", "jaxlib", "numpy", "diffrax")
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return versions | {"lyapjax": lj.__version__, "python": platform.python_version()}


def read_record(path: Path) -> dict:
    record = json.loads(path.read_text())
    if record.get("format") != FORMAT_VERSION:
        sys.exit(f"{path} has format {record.get('format')!r}, expected {FORMAT_VERSION}.")
    return record


def write_record(path: Path, cases: dict[str, Case]) -> int:
    """Add `cases` to the record at `path`, keeping its other cases. Return the failure count."""
    recorded = read_record(path)["cases"] if path.exists() else {}
    record = {"format": FORMAT_VERSION, "versions": get_versions(), "cases": recorded}
    temporary_path = path.with_name(f"{path.name}.tmp")
    failure_count = 0
    for name, case in cases.items():
        start_time = time.perf_counter()
        try:
            recorded[name] = record_case(case)
        except Exception as error:
            failure_count += 1
            print(f"{name}: raised {error!r}", flush=True)
            continue
        print(f"{name}: {time.perf_counter() - start_time:.1f} s", flush=True)
        temporary_path.write_text(json.dumps(record, indent=1))
        temporary_path.replace(path)
    return failure_count


def check_record(path: Path, cases: dict[str, Case]) -> int:
    """Print each of `cases` that differs from the record at `path`. Return the failure count."""
    record = read_record(path)
    for library, version in get_versions().items():
        if (recorded_version := record["versions"].get(library)) != version:
            print(f"Note: {library} was {recorded_version}, is {version}.")
    failure_count = 0
    for name, case in cases.items():
        problems = find_problems(case, record["cases"].get(name))
        failure_count += bool(problems)
        for problem in problems:
            print(f"{name}: {problem}", flush=True)
    return failure_count


def find_problems(case: Case, expected: dict[str, ArrayRecord] | None) -> list[str]:
    if expected is None:
        return ["is not in the record"]
    try:
        actual = record_case(case)
    except Exception as error:
        return [f"raised {error!r}"]
    return [
        f"{name}: {describe_difference(expected.get(name), actual.get(name))}"
        for name in expected | actual
        if expected.get(name) != actual.get(name)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["write", "check"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--match", default="", metavar="REGEX", help="select cases by name")
    arguments = parser.parse_args()
    all_cases = [*generate_spectrum_cases(), *generate_special_cases(), *generate_analysis_cases()]
    cases = {name: case for name, case in all_cases if re.search(arguments.match, name)}
    if not cases:
        parser.error(f"--match {arguments.match!r} selects no case")
    print(f"Running {len(cases)} cases with {Path(lj.__file__).parent}.", flush=True)
    run_command = write_record if arguments.command == "write" else check_record
    failure_count = run_command(arguments.file, cases)
    print(f"{failure_count} of {len(cases)} cases failed.")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
