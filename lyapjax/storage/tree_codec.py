"""Building blocks for storing a tree of objects as a JSON header and named arrays.

In the header, an array is the node `{"array": name}`, and an instance of a registered class is
`{"kind": stored_name, "fields": ...}`. Each file format defines its own nodes for containers.
Decoding constructs only registered classes, so it executes no code from the file.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lyapjax.core.typing import Json


class StoredClass(NamedTuple):
    """A class, and the names under which files store its attributes."""

    cls: type
    attributes: Mapping[str, str]
    """The attribute for each stored field name, in the order of the file."""

    def get_fields(self, instance: object) -> dict[str, object]:
        """Return the attributes of `instance`, keyed by their stored names."""
        return {name: getattr(instance, attribute) for name, attribute in self.attributes.items()}

    def get_arguments(self, fields: Mapping[str, object]) -> dict[str, Any]:
        """Return the stored `fields` as keyword arguments of the constructor."""
        return {self.attributes[name]: value for name, value in fields.items()}


class ClassRegistry(dict[str, StoredClass]):
    """The classes that a file format can hold, by stored name."""

    def find_name(self, cls: type) -> str | None:
        """Return the stored name of exactly `cls`, or None if it is not registered."""
        return next((name for name, stored in self.items() if stored.cls is cls), None)


class ArrayTable(dict[str, np.ndarray]):
    """The arrays of a tree that is being encoded, by their names in the archive."""

    def add_array(self, name: str, value: object) -> Json:
        """Store `value` and return its node. Underscores are appended to a `name` that is taken."""
        while name in self:
            name += "_"
        self[name] = np.asarray(value)
        return {"array": name}


def keep_names(*names: str) -> dict[str, str]:
    """Return `StoredClass.attributes` for fields that are stored under their attribute names."""
    return {name: name for name in names}
