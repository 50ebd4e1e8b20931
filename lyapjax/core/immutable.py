"""Copies of NumPy arrays that neither the caller nor lyapjax can modify."""

import numpy as np


def copy_as_immutable[Leaf](leaf: Leaf) -> Leaf | np.ndarray:
    """Return an immutable copy of a NumPy array, and any other pytree leaf unchanged.

    A read-only flag is not sufficient, since the array may be a view of a writable one. The copy
    is backed by a `bytes` object, which also identifies arrays that need no further copy.
    """
    if not isinstance(leaf, np.ndarray) or _is_immutable(leaf):
        return leaf
    if type(leaf) is not np.ndarray and not isinstance(leaf, np.memmap):
        return leaf.copy()  # A buffer would lose the attributes of the subclass, such as a mask.
    if leaf.dtype.hasobject:
        return leaf.copy()
    # The memory order is kept because it determines the summation order of NumPy's products.
    if leaf.flags.f_contiguous and not leaf.flags.c_contiguous:
        return np.ndarray(leaf.shape, leaf.dtype, leaf.tobytes("F"), order="F")
    return np.ndarray(leaf.shape, leaf.dtype, leaf.tobytes())


def _is_immutable(array: object) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return isinstance(array, bytes)
