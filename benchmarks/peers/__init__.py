"""Adapters for the other tools, with one module for each, named after the package that it imports.

An adapter's `list_*_candidates` and `list_*_methods` functions offer the settings to try on one
type of problem, and its `build_*_call` functions return calls with fixed settings.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from types import ModuleType

DISPLAY_NAMES = {
    "jitcdde": "JiTCDDE",
    "jitcode": "JiTCODE",
    "numbacs": "NumbaCS",
    "sklearn": "scikit-learn",
    "torch": "PyTorch",
    "tsdynamics": "TSDynamics",
}


@functools.cache
def load_peer(package: str) -> ModuleType | None:
    """Return the adapter for `package`, or None with a message if it is not installed."""
    if importlib.util.find_spec(package) is None:
        print(f"Skipping the peer `{package}`, which is not installed.", file=sys.stderr)
        return None
    return importlib.import_module(f"{__name__}.{package}")


def get_display_name(package: str) -> str:
    return DISPLAY_NAMES.get(package, package)
