"""Variants whose workload is a whole Python process."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping

from benchmarks.harness.benchmark import Variant

# Unlike `ru_maxrss`, VmHWM does not inherit the peak of the parent process. It requires Linux.
_PRINT_METRICS = """
status = open('/proc/self/status').read()
metrics['peak_mib'] = int(status.split('VmHWM:')[1].split()[0]) / 1024
import json; print(json.dumps(metrics))
"""


def run_python(*arguments: str, environment: Mapping[str, str] | None = None) -> str:
    """Run this interpreter with `arguments`, and return its standard output."""
    command = [sys.executable, *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command} exited with code {process.returncode}:\n{process.stderr}")
    return process.stdout


def build_process_variant(tool: str, program: str) -> Variant:
    """Return a variant that runs `program` once and records its peak memory.

    The program may add further figures to the dictionary `metrics`.
    """
    source = f"metrics = {{}}\n{program}\n{_PRINT_METRICS}"
    return Variant(
        tool, lambda: run_python("-c", source), is_repeated=False, extract_metrics=json.loads
    )
