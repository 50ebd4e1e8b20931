"""Two representations of a state and its tangents, since XLA's best code depends on the size.

Callers treat a vector as a pytree and access its elements with `jax.tree.map`, so that the same
code serves both layouts.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lyapjax.core.typing import AnyArray

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PyTree

_MAX_SCALAR_STATE_SIZE = 3
"""The largest number of variables for which `ScalarLayout` is the default."""

type Vector = jax.Array | tuple[jax.Array, ...]
"""A state or one tangent: an array in `ArrayLayout`, and a tuple of scalars in `ScalarLayout`."""


@dataclasses.dataclass(frozen=True)
class AbstractLayout(abc.ABC):
    """The representation of `state_size` variables and `tangent_count` tangent vectors."""

    state_size: int
    tangent_count: int

    @abc.abstractmethod
    def split(self, array: Float[AnyArray, "*k n"]) -> PyTree[Array]:
        """Convert one vector, or a matrix with a vector in each row, to this layout."""

    @abc.abstractmethod
    def map_tangents(self, function: Callable[..., PyTree], *rows: PyTree) -> PyTree:
        """Map `function` over the tangent axis of `rows`, like `jax.vmap`."""

    def join(self, value: PyTree[Array]) -> Float[Array, "*k n"]:
        """Invert `split`."""
        return jnp.asarray(value)

    def apply_jvp(
        self, function: Callable[[Array], Array], state: Vector, tangents: PyTree[Array]
    ) -> tuple[PyTree[Array], PyTree[Array]]:
        """Return `function(state)` and its JVP along each tangent, without forming the Jacobian."""
        value, jvp = jax.linearize(lambda x: self.split(function(self.join(x))), state)
        return value, self.map_tangents(jvp, tangents) if self.tangent_count else tangents


class ScalarLayout(AbstractLayout):
    """Tuples of scalars, which XLA keeps in registers and vectorizes across an ensemble."""

    def split(self, array: Float[AnyArray, "*k n"]) -> PyTree[Array]:
        return tuple(map(self.split, array)) if array.ndim else array

    def map_tangents(self, function: Callable[..., PyTree], *rows: PyTree) -> PyTree:
        return tuple(map(function, *rows))


class ArrayLayout(AbstractLayout):
    """Arrays with one tangent in each row, which XLA vectorizes along the variables."""

    def split(self, array: Float[AnyArray, "*k n"]) -> PyTree[Array]:
        return array

    def map_tangents(self, function: Callable[..., PyTree], *rows: PyTree) -> PyTree:
        if self.tangent_count != 1:
            return jax.vmap(function)(*rows)
        # XLA multiplies a large matrix by shape (n,) faster than by shape (1, n).
        vectors = jax.tree.map(lambda row: row[0], rows)
        return jax.tree.map(lambda result: result[None], function(*vectors))


def choose_layout(state_size: int, tangent_count: int) -> AbstractLayout:
    layout_class = ScalarLayout if state_size <= _MAX_SCALAR_STATE_SIZE else ArrayLayout
    return layout_class(state_size, tangent_count)


def sum_elements(function: Callable[..., ArrayLike], *vectors: PyTree[Array]) -> Array:
    """Return the sum of the elementwise `function` of `vectors`."""
    return reduce_elements(operator.add, jnp.sum, jax.tree.map(function, *vectors))


def find_max_element(tree: PyTree[Array]) -> Array:
    """Return the largest element of `tree`, or NaN if it contains one."""
    return reduce_elements(jnp.maximum, jnp.max, tree)


def reduce_elements(
    combine: Callable[[Array, Array], Array], reduce: Callable[[Array], Array], tree: PyTree[Array]
) -> Array:
    """Apply `reduce` to each non-scalar leaf of `tree`, and fold the scalars with `combine`."""
    scalars = [reduce(leaf) if jnp.ndim(leaf) else leaf for leaf in jax.tree.leaves(tree)]
    return functools.reduce(combine, scalars)


def select_tree[Tree](condition: ArrayLike, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `jnp.where` with a scalar `condition` to each pair of leaves."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
