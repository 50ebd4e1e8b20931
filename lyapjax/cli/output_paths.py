"""Validation of the output paths of `lyapjax spectrum` and `lyapjax sweep`."""

from __future__ import annotations

import argparse
import contextlib
import os
import stat
import sys
from pathlib import Path

from lyapjax.results.saving import check_suffix
from lyapjax.storage.archive import check_archive_path
from lyapjax.storage.files import as_path, check_distinct, is_same_file, resolve_path

_CHECKPOINT_PATTERNS = "checkpoint.json", "part-*.npz", "notes-*", "group-*"


def check_output_paths(arguments: argparse.Namespace) -> None:
    """Raise `ValueError` if an output cannot be written, or would overwrite a file in use."""
    outputs = {
        f"--{name}": as_path(f"--{name}", path)
        for name in ("save", "plot")
        if (path := getattr(arguments, name))
    }
    if "--plot" in outputs:
        from lyapjax.cli.figures import check_figure_path

        check_figure_path(outputs["--plot"])
    if "--save" in outputs:
        check_suffix(outputs["--save"])
        check_archive_path(outputs["--save"])
    model_file = arguments.system.rpartition(":")[0]
    check_distinct(outputs | ({"the model file": Path(model_file)} if model_file else {}))
    for option, path in outputs.items():
        if _is_standard_output(path):
            raise ValueError(
                f"{option} ({path}) is also the standard output, which would be lost. "
                "Pass different paths."
            )
        if arguments.checkpoint is not None:
            _check_outside_checkpoint(option, path, as_path("--checkpoint", arguments.checkpoint))


def _is_standard_output(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It may have no descriptor.
        status = os.fstat(sys.stdout.fileno())
        return stat.S_ISREG(status.st_mode) and os.path.samestat(status, path.stat())
    return False


def _check_outside_checkpoint(option: str, path: Path, checkpoint: Path) -> None:
    target, directory = resolve_path(path), resolve_path(checkpoint)
    is_checkpoint_entry = any(
        is_same_file(entry.parent, directory) and any(map(entry.match, _CHECKPOINT_PATTERNS))
        for entry in (target, *target.parents)
    )
    if is_checkpoint_entry or directory.is_relative_to(target):
        raise ValueError(
            f"{option} ({path}) is a path that --checkpoint ({checkpoint}) uses, so one would "
            "overwrite the other. Pass different paths."
        )
