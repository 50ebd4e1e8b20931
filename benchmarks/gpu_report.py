"""Run the GPU tests, the accelerator benchmark and a kernel benchmark, and write one JSON report.

    python benchmarks/gpu_report.py OUTPUT_DIRECTORY [--kernel-script PATH] [--timeout SECONDS]

`--kernel-script` names a script that is called as `python PATH VARIANT` and prints one timing.
The report is rewritten after each stage, so an interrupted run keeps its completed stages.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(REPOSITORY_ROOT))

from benchmarks.harness.results import write_json  # noqa: E402

FORMAT_VERSION = 1
KERNEL_VARIANTS = ("cuda", "mosaic", "loop:1", "loop:5", "reduce:25")
MAX_OUTPUT_CHARACTERS = 6000


def run_stage(arguments, timeout):
    """Run Python with `arguments`. The exit code in the result is None after a timeout."""
    start = time.perf_counter()
    # Test workers share the device, so none may preallocate its memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    try:
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=REPOSITORY_ROOT,
            env=environment,
            timeout=timeout,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        exit_code, output = process.returncode, process.stdout
    except subprocess.TimeoutExpired as error:
        exit_code, output = None, error.stdout or b""
    return {
        "exit_code": exit_code,
        "seconds": round(time.perf_counter() - start, 1),
        "output": output.decode(errors="replace")[-MAX_OUTPUT_CHARACTERS:],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--kernel-script", type=Path)
    parser.add_argument("--timeout", type=float, default=240, help="of each stage, in seconds")
    arguments = parser.parse_args()
    output_directory = arguments.output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)

    (test_path,) = (REPOSITORY_ROOT / "tests").rglob("test_accelerators.py")
    stages = {
        "tests": ["-m", "pytest", "-q", "--tb=short", str(test_path)],
        "accelerator": ["benchmarks/accelerator.py", str(output_directory)],
    }
    if arguments.kernel_script:
        script = str(arguments.kernel_script.resolve())
        stages |= {f"kernel {variant}": [script, variant] for variant in KERNEL_VARIANTS}

    report = {"format": FORMAT_VERSION, "stages": {}}
    for name, stage_arguments in stages.items():
        result = report["stages"][name] = run_stage(stage_arguments, arguments.timeout)
        print(f"{name}: exit code {result['exit_code']}\n{result['output']}", flush=True)
        if name == "accelerator" and (path := output_directory / "accelerator.json").exists():
            report["accelerator"] = json.loads(path.read_text())
        write_json(output_directory / "gpu-report.json", report)
    return any(result["exit_code"] != 0 for result in report["stages"].values())


if __name__ == "__main__":
    sys.exit(main())
