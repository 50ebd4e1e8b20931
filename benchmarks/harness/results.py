"""The JSON file of a run."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

from benchmarks.harness.benchmark import UsageError
from benchmarks.harness.timing import Sample

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The raw times of one `Variant`, whose fields of the same names are documented there."""

    tool: str
    samples: list[Sample]
    first_call_seconds: float | None = None
    settings: str = ""
    error: float | None = None
    workload_fraction: float = 1.0
    credited_core_count: int | None = None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def warm_seconds(self) -> list[float]:
        """The time of each sample, extrapolated to the whole workload on the credited cores."""
        times = [sample.wall_seconds for sample in self.samples]
        if core_count := self.credited_core_count:
            times = [min(x.wall_seconds, x.cpu_seconds / core_count) for x in self.samples]
        return [seconds / self.workload_fraction for seconds in times]

    @property
    def best_seconds(self) -> float:
        return min(self.warm_seconds)


@dataclasses.dataclass(frozen=True)
class Row:
    title: str
    measurements: list[Measurement]


@dataclasses.dataclass(frozen=True)
class Results:
    suite: str
    options: dict[str, bool]
    machine: dict[str, str | int]
    versions: dict[str, str]
    source_digest: str
    commit: str | None
    rows: dict[str, Row] = dataclasses.field(default_factory=dict)
    """The completed benchmarks, by name."""

    def list_differences(self, other: Results) -> list[str]:
        """Return the fields that prevent the rows of two runs from sharing one file."""
        names = "suite", "options", "machine", "versions", "source_digest"
        return [name for name in names if getattr(self, name) != getattr(other, name)]


def write_json(path: Path, content: object) -> None:
    """Replace `path` atomically, so that an interrupted write leaves the previous file intact."""
    text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary_path.write_text(text, encoding="utf-8")
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_results(path: Path, results: Results) -> None:
    """Write `results`, with each sample as the list [wall seconds, CPU seconds]."""
    write_json(path, {"format": FORMAT_VERSION, **dataclasses.asdict(results)})


def read_results(path: Path) -> Results:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if (version := content.pop("format")) != FORMAT_VERSION:
            raise ValueError(f"its format is {version}, expected {FORMAT_VERSION}")
        rows = {
            name: Row(row["title"], [decode_measurement(item) for item in row["measurements"]])
            for name, row in content.pop("rows").items()
        }
        return Results(**content, rows=rows)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot read {path} as the output of `run`: {error}") from error


def decode_measurement(fields: dict) -> Measurement:
    return Measurement(**fields | {"samples": [Sample(*pair) for pair in fields["samples"]]})
