"""A primitive for a linear map whose transpose is given explicitly.

With `custom_jvp`, JAX transposes the tangent computation itself, which it cannot do for a loop of
unknown length. `custom_vjp` does not support forward mode. A JVP rule that applies this primitive
supports both modes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

if TYPE_CHECKING:
    from jaxtyping import PyTree

type LinearFunction = Callable[[int, PyTree, PyTree], PyTree]
"""A function of (member_count, residuals, vector) that is linear in `vector`.

`member_count` is the product of the sizes of the `vmap` axes over which `residuals` are batched.
"""

type _Leaves = Sequence[jax.Array]
type _FlatFunction = Callable[[int, _Leaves, _Leaves], list[jax.Array]]

# Its operands are `residual_count` leaves of the residuals, followed by the leaves of the vector.
_linear_map_p = Primitive("linear_map")
_linear_map_p.multiple_results = True


def apply_linear_map(
    forward: LinearFunction,
    backward: LinearFunction,
    residuals: PyTree,
    vector: PyTree,
    like: PyTree,
) -> PyTree:
    """Apply `forward`, whose transpose is `backward`, to `vector`.

    The result has the structure, the shapes and the dtypes of `like`.
    """
    residual_leaves, residual_tree = jax.tree.flatten(residuals)
    input_leaves, input_tree = jax.tree.flatten(vector)
    output_leaves, output_tree = jax.tree.flatten(like)

    def flatten_function(function: LinearFunction, tree: jax.tree_util.PyTreeDef) -> _FlatFunction:
        def call(member_count: int, residuals: _Leaves, vector: _Leaves) -> list[jax.Array]:
            arguments = map(jax.tree.unflatten, (residual_tree, tree), (residuals, vector))
            return jax.tree.leaves(function(member_count, *arguments))

        return call

    results = _linear_map_p.bind(
        *residual_leaves,
        *input_leaves,
        forward=flatten_function(forward, input_tree),
        backward=flatten_function(backward, output_tree),
        residual_count=len(residual_leaves),
        output_types=_make_types(output_leaves),
    )
    return jax.tree.unflatten(output_tree, results)


def _make_types(
    arrays: Iterable[jax.Array | ShapedArray], batch_shape: tuple[int, ...] = ()
) -> tuple[ShapedArray, ...]:
    return tuple(ShapedArray((*batch_shape, *array.shape), array.dtype) for array in arrays)


def _evaluate(
    *operands: jax.Array, forward: _FlatFunction, residual_count: int, **_: object
) -> list[jax.Array]:
    return forward(1, operands[:residual_count], operands[residual_count:])


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero],
    *operands: jax.Array | ad.UndefinedPrimal,
    forward: _FlatFunction,
    backward: _FlatFunction,
    residual_count: int,
    output_types: tuple[ShapedArray, ...],
) -> list[jax.Array | None]:
    residuals, vector = operands[:residual_count], operands[residual_count:]
    input_types = [x.aval if isinstance(x, ad.UndefinedPrimal) else jax.typeof(x) for x in vector]
    results = _linear_map_p.bind(
        *residuals,
        *map(ad.instantiate_zeros, cotangents),
        forward=backward,
        backward=forward,
        residual_count=residual_count,
        output_types=_make_types(input_types),
    )
    vector_cotangents = [
        result if ad.is_undefined_primal(leaf) else None
        for result, leaf in zip(results, vector, strict=True)
    ]
    return [None] * residual_count + vector_cotangents


def _batch(
    operands: _Leaves,
    batch_axes: Sequence[int | None],
    *,
    forward: _FlatFunction,
    backward: _FlatFunction,
    residual_count: int,
    output_types: tuple[ShapedArray, ...],
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(operands, batch_axes, strict=True))
    batch_size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    axes = [None if axis is None else 0 for axis in batch_axes]
    residual_axes, input_axes = axes[:residual_count], axes[residual_count:]
    residual_batch_size = batch_size if 0 in residual_axes else 1

    def apply_batched(
        function: _FlatFunction,
        vector_axes: int | list[int | None],
        member_count: int,
        residuals: _Leaves,
        vector: _Leaves,
    ) -> list[jax.Array]:
        apply_to_member = functools.partial(function, member_count * residual_batch_size)
        in_axes = residual_axes, vector_axes
        return jax.vmap(apply_to_member, in_axes)(list(residuals), list(vector))

    def apply_backward(member_count: int, residuals: _Leaves, vector: _Leaves) -> list[jax.Array]:
        cotangents = apply_batched(backward, 0, member_count, residuals, vector)
        # An unbatched input is broadcast over the batch, and the transpose of that is a sum.
        return [
            cotangent.sum(0) if axis is None else cotangent
            for cotangent, axis in zip(cotangents, input_axes, strict=True)
        ]

    results = _linear_map_p.bind(
        *operands,
        forward=functools.partial(apply_batched, forward, input_axes),
        backward=apply_backward,
        residual_count=residual_count,
        output_types=_make_types(output_types, (batch_size,)),
    )
    return results, [0] * len(results)


def _compute_jvp(
    primals: _Leaves, tangents: Sequence[jax.Array | ad.Zero], **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Differentiate the map for a second derivative, in which the residuals may have tangents."""
    residual_count = params["residual_count"]
    perturbed = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    if min(perturbed) >= residual_count:
        vector = map(ad.instantiate_zeros, tangents[residual_count:])
        outputs = _linear_map_p.bind(*primals, **params)
        return outputs, _linear_map_p.bind(*primals[:residual_count], *vector, **params)

    def evaluate_perturbed(*values: jax.Array) -> list[jax.Array]:
        operands = list(primals)
        for index, value in zip(perturbed, values, strict=True):
            operands[index] = value
        return _evaluate(*operands, **params)

    return jax.jvp(
        evaluate_perturbed, [primals[i] for i in perturbed], [tangents[i] for i in perturbed]
    )


_linear_map_p.def_impl(_evaluate)
_linear_map_p.def_abstract_eval(lambda *_, output_types, **__: output_types)
mlir.register_lowering(_linear_map_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_linear_map_p] = _compute_jvp
ad.primitive_transposes[_linear_map_p] = _transpose
batching.primitive_batchers[_linear_map_p] = _batch
