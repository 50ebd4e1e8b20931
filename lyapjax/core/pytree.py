"""Frozen dataclasses that are registered as JAX pytrees."""

import dataclasses
from typing import Any, dataclass_transform

import jax


def static(**field_options: Any) -> Any:
    """Declare a field that belongs to the tree structure, and hence to JAX's cache keys."""
    return dataclasses.field(metadata={"static": True}, **field_options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree[Class: type](cls: Class) -> Class:
    """Make `cls` a frozen dataclass whose fields are pytree children unless they are `static`."""
    dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(cls)
