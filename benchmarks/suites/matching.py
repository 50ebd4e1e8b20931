"""Variants of lyapjax and its peers at matched accuracy, shared by several suites."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from benchmarks.harness.benchmark import BASELINE, DEFAULTS, TUNED, Options, Variant
from benchmarks.harness.selection import (
    Accuracy,
    Candidate,
    select_coarsest_levels,
    select_fastest_candidate,
)
from benchmarks.peers import get_display_name, load_peer
from benchmarks.problems import diagrams, known_spectra, spectra

type Shortlist = Mapping[str, Sequence[str]]
"""The tools to run, each with the settings to try first. An empty sequence means all settings."""

SPECTRUM_PEERS = "tsdynamics", "lyapax", "heyoka", "jitcode", "pynamicalsys", "numba"
_DIAGRAM_ADAPTERS = {
    diagrams.FieldProblem: "list_field_methods",
    diagrams.SectionProblem: "list_section_methods",
    diagrams.BifurcationProblem: "list_bifurcation_methods",
}


def match_spectrum(
    problem: spectra.SpectrumProblem, shortlist: Shortlist, options: Options
) -> Iterator[Variant]:
    if options.is_quick:
        problem = problem.shrink()
    assess = spectra.build_criterion(problem)
    yield _build_default_variant(spectra.build_call(problem), problem.duration, assess)
    candidates = {} if problem.model.is_map else {"lyapjax": spectra.list_candidates(problem)}
    for package in SPECTRUM_PEERS:
        if (package in shortlist or options.is_exhaustive) and (peer := load_peer(package)):
            candidates[package] = peer.list_spectrum_candidates(problem)
    yield from _select_variants(
        candidates, problem.duration, assess, shortlist, options, problem.is_divisible
    )


def match_delay_spectrum(k: int, shortlist: Shortlist, options: Options) -> Iterator[Variant]:
    problem = known_spectra.build_mackey_glass(k)
    if options.is_quick:
        problem = problem.shrink()
    assess = problem.assess
    yield _build_default_variant(known_spectra.build_call(problem), problem.duration, assess)
    candidates = {"lyapjax": known_spectra.list_delay_candidates(problem)}
    for package in ("jitcdde", "tsdynamics"):
        if (package in shortlist or options.is_exhaustive) and (peer := load_peer(package)):
            candidates[package] = peer.list_delay_candidates(problem)
    yield from _select_variants(candidates, problem.duration, assess, shortlist, options)


def match_stiff_spectrum(options: Options) -> Iterator[Variant]:
    problem = known_spectra.build_van_der_pol()
    if options.is_quick:
        problem = problem.shrink()
    assess = problem.assess
    yield _build_default_variant(known_spectra.build_call(problem), problem.duration, assess)
    if peer := load_peer("tsdynamics"):
        candidates = {"tsdynamics": peer.list_stiff_candidates(problem)}
        yield from _select_variants(candidates, problem.duration, assess, {}, options)


def match_diagram(
    problem: diagrams.FieldProblem | diagrams.SectionProblem | diagrams.BifurcationProblem,
    shortlist: Shortlist,
    options: Options,
) -> Iterator[Variant]:
    """Yield lyapjax and the peers in `shortlist`, whose values are labels of methods."""
    (method,) = problem.list_methods()
    error = problem.compute_error(method.run(None, False))
    yield Variant(DEFAULTS, functools.partial(method.run, None, True), error=error)
    criterion = problem.compute_error, problem.max_error, options
    yield from select_coarsest_levels(TUNED, [method], *criterion)
    for package, labels in shortlist.items():
        if not (peer := load_peer(package)):
            continue
        methods = getattr(peer, _DIAGRAM_ADAPTERS[type(problem)])(problem)
        if labels and not options.is_exhaustive:
            methods = [method for method in methods if method.label in labels]
        for variant in select_coarsest_levels(get_display_name(package), methods, *criterion):
            yield dataclasses.replace(
                variant,
                workload_fraction=problem.peer_fraction,
                is_credited_with_all_cores=problem.is_divisible,
            )


def build_field_problem(max_error: float, options: Options) -> diagrams.FieldProblem:
    shape, probe_count = options.select_size(((1000, 500), 60), ((20, 10), 2))
    return diagrams.FieldProblem(shape, probe_count, max_error)


def _build_default_variant(
    run: Callable[[float], object], duration: float, assess: Callable[[object, float], Accuracy]
) -> Variant:
    """Return lyapjax at its defaults, whose error is recorded but not limited."""
    call = functools.partial(run, duration)
    return Variant(DEFAULTS, call, error=assess(call(), 1.0).error, is_warm=True)


def _select_variants(
    candidates: Mapping[str, Iterable[Candidate]],
    duration: float,
    assess: Callable[[object, float], Accuracy],
    shortlist: Shortlist,
    options: Options,
    is_divisible: bool = False,
) -> Iterator[Variant]:
    for package, offered in candidates.items():
        variant = select_fastest_candidate(
            {"lyapjax": TUNED, "numba": BASELINE}.get(package) or get_display_name(package),
            offered,
            duration,
            assess,
            options,
            shortlist=shortlist.get(package, ()),
            is_divisible=is_divisible and package != "lyapjax",
        )
        if variant:
            yield variant
