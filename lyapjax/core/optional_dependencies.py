"""Optional dependencies, and the extra that installs each."""

import importlib
from types import ModuleType

_DISTRIBUTIONS = {"sklearn": "scikit-learn", "xarray": "xarray"}
"""The distribution that each extra installs. An extra is named after its top-level package."""


def import_optional(module: str, needed_by: str) -> ModuleType:
    """Import `module`, or raise an `ImportError` that names `needed_by` and the missing extra."""
    extra = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{needed_by} needs {_DISTRIBUTIONS[extra]}. "
            f'In a clone of lyapjax, run: pip install ".[{extra}]"',
            name=extra,
        ) from error
