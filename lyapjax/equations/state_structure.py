"""Conversion between the user's state, a real or complex pytree, and one real vector."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Self

import jax
import numpy as np

from lyapjax.core.formatting import format_value
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray
from lyapjax.core.validation import check_finite_numbers

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree


def is_array_literal(node: object) -> bool:
    """Return whether `node` is a scalar, or nested lists or tuples that form one array."""
    return _get_literal_shape(node) is not None


def _get_literal_shape(node: object) -> tuple[int, ...] | None:
    # The exact type is tested because a named tuple is a pytree node, not an array literal.
    if type(node) is not list and type(node) is not tuple:
        return () if np.isscalar(node) or getattr(node, "shape", None) == () else None
    item_shapes = {_get_literal_shape(item) for item in node} or {()}
    item_shape = item_shapes.pop()
    is_ragged = bool(item_shapes)
    return None if is_ragged or item_shape is None else (len(node), *item_shape)


def as_state(x0: object, name: str = "x0") -> PyTree[AnyArray]:
    """Return `x0` as a pytree of finite arrays, in which a list or tuple of numbers is one array.

    Concrete leaves become read-only copies in float64 or complex128.
    """

    def convert_leaf(leaf: object) -> AnyArray:
        array = check_finite_numbers(name, leaf)
        if not isinstance(array, np.ndarray):
            return array
        array = array.astype(complex if np.iscomplexobj(array) else float)
        array.flags.writeable = False
        return array

    state = jax.tree.map(convert_leaf, x0, is_leaf=is_array_literal)
    if not any(leaf.size for leaf in jax.tree.leaves(state)):
        raise ValueError(
            f"`{name}` is empty: {format_value(x0)}. Pass a state with at least one variable."
        )
    return state


@dataclasses.dataclass(frozen=True)
class StateStructure:
    """The pytree structure of a state, and the shape and the type of each leaf.

    In the flat vector, the leaves follow each other in row-major order. A complex leaf contributes
    all its real parts, and then all its imaginary parts.
    """

    tree: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    is_complex: tuple[bool, ...]

    @classmethod
    def from_state(cls, state: PyTree[AnyArray]) -> Self:
        leaves, tree = jax.tree.flatten(state)
        shapes = tuple(leaf.shape for leaf in leaves)
        return cls(tree, shapes, tuple(leaf.dtype.kind == "c" for leaf in leaves))

    @property
    def size(self) -> int:
        """The number of real variables."""
        leaves = zip(self.shapes, self.is_complex, strict=True)
        return sum(math.prod(shape) * (2 if is_complex else 1) for shape, is_complex in leaves)

    def append_array(self, shape: tuple[int, ...]) -> StateStructure:
        """Return the structure of a pair of this state and a real array of `shape`."""
        tree = jax.tree.structure((self._make_placeholder(), _ShapePlaceholder(shape)))
        return StateStructure(tree, (*self.shapes, shape), (*self.is_complex, False))

    def repeat(self, state_count: int) -> StateStructure:
        """Return the structure of a tuple of `state_count` such states."""
        tree = jax.tree.structure((self._make_placeholder(),) * state_count)
        return StateStructure(tree, self.shapes * state_count, self.is_complex * state_count)

    def flatten(
        self, state: PyTree, dtype: np.dtype, batch_shape: tuple[int, ...] = ()
    ) -> Float[AnyArray, "*batch n"]:
        """Return the real vector of `state`, whose leaves have the leading axes `batch_shape`.

        `state` may be the result of the user's function, so it is checked against this structure.
        """
        xp = get_namespace(state)
        try:
            leaves = [xp.asarray(leaf) for leaf in self.tree.flatten_up_to(state)]
        except (TypeError, ValueError):
            leaves = []
        is_numeric = all(leaf.dtype.kind not in "OUS" for leaf in leaves)
        if (
            tuple(leaf.shape[len(batch_shape) :] for leaf in leaves) != self.shapes
            or not is_numeric
        ):
            actual = jax.tree.map(lambda leaf: _ShapePlaceholder(np.shape(leaf)), state)
            raise ValueError(
                f"The function returned {actual}, but `x0` is {self._make_placeholder()}. "
                "Return one value for each variable, with the structure of `x0`."
            )
        real_arrays = []
        for leaf, is_complex in zip(leaves, self.is_complex, strict=True):
            if leaf.dtype.kind == "c" and not is_complex:
                raise TypeError(
                    f"The function returned complex values ({leaf.dtype}) for a real `x0`. "
                    "Pass a complex `x0`, or return the real part."
                )
            real_arrays += [xp.real(leaf), xp.imag(leaf)] if is_complex else [leaf]
        segments = [array.astype(dtype).reshape(*batch_shape, -1) for array in real_arrays]
        return xp.concatenate(segments, -1)

    def unflatten(self, vectors: Float[AnyArray, "*batch n"]) -> PyTree[AnyArray]:
        """Invert `flatten`. Each leaf of the result has the leading axes of `vectors`."""
        offset = 0

        def read_array(shape: tuple[int, ...]) -> AnyArray:
            nonlocal offset
            start, offset = offset, offset + math.prod(shape)
            return vectors[..., start:offset].reshape(vectors.shape[:-1] + shape)

        def read_complex_array(shape: tuple[int, ...]) -> AnyArray:
            real, imaginary = read_array(shape), read_array(shape)
            return jax.lax.complex(real, imaginary) if is_traced(vectors) else real + 1j * imaginary

        leaves = [
            read_complex_array(shape) if is_complex else read_array(shape)
            for shape, is_complex in zip(self.shapes, self.is_complex, strict=True)
        ]
        return self.tree.unflatten(leaves)

    def _make_placeholder(self) -> PyTree[_ShapePlaceholder]:
        return self.tree.unflatten(map(_ShapePlaceholder, self.shapes))


def flatten_series(states: PyTree[AnyArray], dtype: np.dtype) -> Float[AnyArray, "samples n"]:
    """Return the real vectors of `states`, whose leaves have one leading axis."""
    structure = StateStructure.from_state(jax.tree.map(lambda leaf: leaf[0], states))
    return structure.flatten(states, dtype, batch_shape=jax.tree.leaves(states)[0].shape[:1])


@dataclasses.dataclass(frozen=True, repr=False)
class _ShapePlaceholder:
    """A pytree leaf that describes an array in an error message."""

    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"an array of shape {self.shape}" if self.shape else "a scalar"
