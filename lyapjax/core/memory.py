"""The memory limit, which is checked before a large allocation."""

import os

import numpy as np

_LIMIT_VARIABLE = "LYAPJAX_MEMORY_GIB"
_DEFAULT_LIMIT_GIB = 8


def require_memory(element_count: float, dtype: np.dtype, description: str, remedy: str) -> None:
    """Raise `ValueError` if `element_count` values of `dtype` exceed the memory limit.

    The message has `description` as its subject. `remedy` is a sentence without its full stop.
    """
    setting = os.environ.get(_LIMIT_VARIABLE, _DEFAULT_LIMIT_GIB)
    try:
        limit_gib = float(setting)
    except ValueError:
        raise ValueError(
            f"{_LIMIT_VARIABLE} must be a number of GiB, such as 32, not {setting!r}."
        ) from None
    required_gib = element_count * dtype.itemsize / 2**30
    if required_gib > limit_gib:
        raise ValueError(
            f"{description} would need {required_gib:.3g} GiB of memory, over the limit of "
            f"{limit_gib:g} GiB. {remedy}, or raise the limit with the environment variable "
            f"{_LIMIT_VARIABLE}."
        )
