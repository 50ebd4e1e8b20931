"""The names under which files store the result classes and their fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lyapjax.storage.tree_codec import ClassRegistry, StoredClass, keep_names

_RESULT_FIELDS = keep_names("status_code")
_GRID_FIELDS = _RESULT_FIELDS | keep_names("axes")
_SPECTRUM_FIELDS = _RESULT_FIELDS | keep_names(
    "exponents",
    "error",
    "running",
    "running_times",
    "duration",
    "transient",
    "members",
    "verdict_code",
    "variables",
    "partial_sum_error",
    "reason_code",
)

# For each stored class name, the attribute for each stored field name. All keys are part of format
# 1 and must never change: to rename an attribute, change only its value here.
_STORED_FIELDS = {
    "Spectrum": _SPECTRUM_FIELDS,
    "Sweep": _SPECTRUM_FIELDS | keep_names("axes"),
    "LocalExponents": _RESULT_FIELDS | keep_names("times", "states", "exponents"),
    "Vectors": _RESULT_FIELDS
    | keep_names("times", "states", "vectors", "exponents", "error", "kind"),
    "Response": _RESULT_FIELDS
    | keep_names("value", "error", "scale", "is_smooth", "exponents", "names"),
    "Trajectory": _GRID_FIELDS | keep_names("times", "states"),
    "FTLE": _GRID_FIELDS | keep_names("exponents", "duration"),
    "AlignmentIndex": _GRID_FIELDS | keep_names("name", "times", "log10_by_order"),
    "Section": _GRID_FIELDS | keep_names("states"),
    "Bifurcation": _GRID_FIELDS | keep_names("points", "sweep", "name"),
}

RESULT_CLASSES = ClassRegistry()
"""Each class is added when its module is imported."""


def register_result[Class: type](stored_name: str) -> Callable[[Class], Class]:
    """Return a class decorator that makes a result loadable under `stored_name`."""

    def register(cls: Class) -> Class:
        RESULT_CLASSES[stored_name] = StoredClass(cls, _STORED_FIELDS[stored_name])
        return cls

    return register


class StoredRecord(NamedTuple):
    stored_name: str
    fields: dict[str, object]
    """The values by stored field name."""


class Storable:
    """The base of the classes that `register_result` accepts."""

    def _to_record(self) -> StoredRecord:
        """Return what a file stores. A subclass is stored as its nearest registered base."""
        for cls in type(self).__mro__:
            if stored_name := RESULT_CLASSES.find_name(cls):
                return StoredRecord(stored_name, RESULT_CLASSES[stored_name].get_fields(self))
        raise TypeError(f"{type(self).__name__} cannot be saved: it is not a registered result.")
