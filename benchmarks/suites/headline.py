"""The README's problems: lyapjax at its defaults and tuned, against peers at matched accuracy."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from benchmarks.harness.benchmark import Benchmark, Options, Variant
from benchmarks.problems import known_spectra, spectra
from benchmarks.suites import matching

_LYAPAX_BATCHES = [
    f"{form}, RK4 at 0.01, QR every 1"
    for form in ("jit and vmap of 256", "jit and vmap of 64", "jit and vmap of 16", "jit")
]

# The fastest peers and their best settings in an exhaustive search, which `--search` repeats.
_SHORTLISTS: dict[str, matching.Shortlist] = {
    "lorenz": {
        "lyapjax": ["Tsit5 at 0.03", "RK4 at 0.01"],
        "lyapax": ["jit, RK4 at 0.01, QR every 1", "jit, RK4 at 0.01, QR every 0.5"],
        "tsdynamics": ["dop853 at 1e-05, QR every 0.5"],
        "heyoka": ["tolerance 0.0001, QR every 1"],
        "numba": [],
    },
    "local": {
        "lyapjax": ["RK4 at 0.01"],
        "lyapax": ["jit, RK4 at 0.01, QR every 0.04"],
        "tsdynamics": ["dop853 at 1e-05, QR every 0.04"],
        "numba": [],
    },
    "henon": {"lyapax": ["jit, QR every 8"], "tsdynamics": ["QR every 8"]},
    "lorenz96-40": {
        "lyapjax": ["Tsit5 at 0.04"],
        "lyapax": ["jit, RK4 at 0.02, QR every 2"],
        "tsdynamics": ["tsit5 at 1e-05, QR every 1"],
        "jitcode": ["dop853 at 1e-06, QR every 2"],
    },
    "lorenz96-400": {"lyapjax": ["RK4 at 0.02"], "lyapax": ["jit, RK4 at 0.02, QR every 1"]},
    "lorenz96-10000": {"lyapjax": ["RK4 at 0.04"], "lyapax": ["jit, RK4 at 0.04, QR every 1"]},
    "tolerance": {
        "lyapjax": ["Tsit5 at 0.02"],
        "lyapax": _LYAPAX_BATCHES,
        "heyoka": ["tolerance 0.0001, QR every 1, batches of 32"],
    },
    "sweep": {
        "lyapjax": ["Tsit5 at 0.03"],
        "lyapax": _LYAPAX_BATCHES,
        "heyoka": [f"tolerance {x}, QR every 1, batches of 32" for x in ("0.0001", "1e-06")],
        "numba": [],
    },
    "mackey-glass": {"lyapjax": ["dt = 17 / 6", "dt = 17 / 8"], "jitcdde": []},
    "double-gyre": {"numbacs": ["rtol"], "tsdynamics": ["tsit5, rtol"]},
}


def list_benchmarks() -> Iterator[Benchmark]:
    for name, problem in spectra.PROBLEMS.items():
        build = functools.partial(matching.match_spectrum, problem, _SHORTLISTS[name])
        yield Benchmark(name, problem.title, build)
    build = functools.partial(matching.match_delay_spectrum, 4, _SHORTLISTS["mackey-glass"])
    yield Benchmark("mackey-glass", known_spectra.build_mackey_glass(4).title, build)
    yield Benchmark("double-gyre", "A 1000 × 500 FTLE field of the double gyre", _match_field)


def _match_field(options: Options) -> Iterator[Variant]:
    problem = matching.build_field_problem(1e-4, options)
    return matching.match_diagram(problem, _SHORTLISTS["double-gyre"], options)
