"""`study`: concurrent execution of the experiments, and output of the results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import platform
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax

from lyapjax.core.cpu_count import count_usable_cpus
from lyapjax.core.progress import Progress
from lyapjax.core.validation import check_choice
from lyapjax.engine.execution.threads import bind_context
from lyapjax.storage.files import as_path, write_atomically
from lyapjax.surrogates.loading import load
from lyapjax.surrogates.replication.directory import StudyDirectory, write_json
from lyapjax.surrogates.replication.experiments import (
    EXTENSIONS,
    Experiment,
    count_steps,
    run_configuration,
    run_extension,
)
from lyapjax.surrogates.replication.protocol import PRESETS, StudyProtocol
from lyapjax.surrogates.replication.records import MachineRecord, StudyResults
from lyapjax.surrogates.replication.report import render_report
from lyapjax.surrogates.replication.timing import measure_engine_cost, measure_prediction_cost
from lyapjax.surrogates.tuning import suppress_optuna_logging
from lyapjax.version import __version__

_MAX_WORKER_COUNT = 8
_PROGRESS_INTERVAL_SECONDS = 0.5


def study(
    folder: str | os.PathLike[str],
    preset: str = "full",
    *,
    progress: bool | None = None,
    **changes: Any,
) -> StudyResults:
    """Run or resume the study, write results.json and report.html, and return the results.

    Args:
        folder: The output directory. It is created if it does not exist.
        preset: "full" takes about 80 minutes on two cores, and "quick" about two minutes.
        changes: Overrides of the preset: `systems`, `algorithms`, `histories`, `examples`,
            `trials`, `shuffles`, `sizes`, `budget`, `tree`, `beyond` or `seed`.

    Returns:
        A dict with the contents of results.json.
    """
    check_choice("preset", preset, PRESETS)
    field_names = [field.name for field in dataclasses.fields(StudyProtocol)]
    for name in changes:
        check_choice("setting", name, field_names)
    protocol = dataclasses.replace(PRESETS[preset], **changes)
    protocol.create_model("tree")  # Reports a missing scikit-learn before any file is written.
    directory = StudyDirectory(as_path("folder", folder), protocol)

    results = _compute_results(protocol, directory, progress)
    write_json(directory.path / "results.json", results)
    report = render_report(results, protocol, directory)
    with write_atomically(directory.path / "report.html") as file:
        file.write(report.encode())
    return results


def _compute_results(
    protocol: StudyProtocol, directory: StudyDirectory, progress: bool | None
) -> StudyResults:
    configurations = [
        run_configuration(protocol, configuration, directory)
        for configuration in protocol.configurations
    ]
    extensions = [
        run_extension(protocol, system_name, key, directory)
        for system_name in protocol.beyond
        for key in EXTENSIONS
    ]
    experiments: list[Experiment[Any]] = [*configurations, *extensions]
    with suppress_optuna_logging(), contextlib.closing(Progress(progress)) as progress_bar:
        records = _run_concurrently(experiments, count_steps(protocol), progress_bar)

    # Run times are measured last and sequentially, so that nothing competes for the cores.
    for record in records:
        if (model_path := directory.get_model_path(record["name"])).exists():
            measure = functools.partial(measure_prediction_cost, load(model_path), record["system"])
            record.update(directory.run_step(f"{record['name']}-cost", measure))
    return {
        "protocol": dataclasses.asdict(protocol),
        "machine": directory.run_step("machine", _describe_machine),
        "configurations": records[: len(configurations)],
        "beyond": records[len(configurations) :],
        "engine": {
            name: directory.run_step(f"{name}-cost", functools.partial(measure_engine_cost, name))
            for name in dict.fromkeys(protocol.systems + protocol.beyond)
        },
    }


def _run_concurrently[Record](
    experiments: Sequence[Experiment[Record]], step_count: int, progress_bar: Progress
) -> list[Record]:
    """Run one experiment per core, since a small network cannot use more. XLA releases the GIL."""
    stop_event = threading.Event()
    finished_steps: list[None] = []  # A counter, because `append` is atomic and `+=` is not.

    def run_until_stopped(experiment: Experiment[Record]) -> Record | None:
        try:
            while not stop_event.is_set():
                finished_steps.append(next(experiment))
        except StopIteration as stop:
            return stop.value
        except Exception:
            stop_event.set()
            raise
        return None

    with ThreadPoolExecutor(min(count_usable_cpus(), _MAX_WORKER_COUNT)) as pool:
        futures = [pool.submit(bind_context(run_until_stopped), item) for item in experiments]
        try:
            while wait(futures, timeout=_PROGRESS_INTERVAL_SECONDS).not_done:
                progress_bar.report("study", len(finished_steps) / step_count)
        finally:
            stop_event.set()  # After Ctrl-C, each worker finishes and stores its current step.
    # An experiment returns None only if another has failed, and then `result` raises that error.
    return [record for future in futures if (record := future.result()) is not None]


def _describe_machine() -> MachineRecord:
    return {
        "lyapjax": __version__,
        "jax": jax.__version__,
        "device": jax.devices()[0].device_kind,
        "processor": platform.machine(),
        "cores": count_usable_cpus(),
    }
