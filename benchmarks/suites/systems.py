"""Spectra of systems beyond the headline: long and short runs, and `jit` and `vmap`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import jax

import lyapjax as lj
from benchmarks.harness.benchmark import TUNED, Benchmark, Options, Variant
from benchmarks.harness.timing import with_x64
from benchmarks.problems import known_spectra, spectra
from benchmarks.problems.models import ASSORTED
from benchmarks.suites import matching

_PEERS = {"tsdynamics": (), "lyapax": (), "pynamicalsys": ()}
_TRANSIENT_STEP_COUNT = 100
_SHORT_FRACTION = 0.01
_BATCH_SIZE = 16


def list_benchmarks() -> Iterator[Benchmark]:
    for name, (model, k, step_count) in ASSORTED.items():
        title = f"{model.title}, k = {k}, {step_count:,} steps"
        lengths = step_count * model.dt, _TRANSIENT_STEP_COUNT * model.dt
        problem = spectra.SpectrumProblem(title, model, *lengths, leading_count=k)
        yield Benchmark(name, title, functools.partial(_build_variants, problem))
    for k in (1, 4):
        build = functools.partial(matching.match_delay_spectrum, k, {"jitcdde": ()})
        yield Benchmark(f"mackey-glass-{k}", known_spectra.build_mackey_glass(k).title, build)
    title = known_spectra.build_van_der_pol().title
    yield Benchmark("van-der-pol", title, matching.match_stiff_spectrum)


def _build_variants(problem: spectra.SpectrumProblem, options: Options) -> Iterator[Variant]:
    """Yield the long runs, and then other forms at the settings that were selected for them."""
    label = "defaults"
    for variant in matching.match_spectrum(problem, _PEERS, options):
        yield variant
        label = variant.settings if variant.tool == TUNED else label
        # `call` binds the duration as the only argument of the tool's function.
        (duration,) = variant.call.args
        call = functools.partial(
            variant.call.func, duration * options.select_size(_SHORT_FRACTION, 0.5)
        )
        yield dataclasses.replace(
            variant, tool=f"{variant.tool}, short", call=call, error=None, is_warm=False
        )

    problem = problem.shrink() if options.is_quick else problem
    model = problem.model
    system = model.build_system(**spectra.list_solver_settings(model)[label])

    def compute_exponents(x0: jax.Array, fraction: float) -> jax.Array:
        duration = round(problem.duration * fraction / model.dt) * model.dt
        shared = {"transient": problem.transient, "k": problem.k, "progress": False}
        return lj.spectrum(system, x0, duration=duration, **shared).exponents

    states = model.build_initial_states(_BATCH_SIZE)
    for form, function, x0 in [
        ("jit", lambda x0: compute_exponents(x0, 1), model.x0),
        ("jit, short", lambda x0: compute_exponents(x0, _SHORT_FRACTION), model.x0),
        ("vmap", jax.vmap(lambda x0: compute_exponents(x0, 1 / _BATCH_SIZE)), states),
    ]:
        yield Variant(f"lyapjax, {form}", functools.partial(with_x64(jax.jit(function)), x0), label)
