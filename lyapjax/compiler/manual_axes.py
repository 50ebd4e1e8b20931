"""Calls inside a `jax.shard_map` that checks varying manual axes (`check_vma=True`).

That check types each value by the mesh axes over which it varies, and requires a loop's carry to
keep its type. The loops here start from constants and replay programs that were traced without a
mesh, so they cannot pass it. They never communicate between devices, though. A call can therefore
run with these types erased, if every result is declared to vary over the axes of all its inputs.
"""

import functools
from collections.abc import Callable

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from lyapjax.compiler.jax_settings import apply_jax_settings, get_jax_setting

_CHECK_SETTING = "check_vma"

# An identity that sets the varying axes. Unlike `jax.lax.pcast`, its transpose is not a `psum`.
_retype_p = Primitive("lyapjax_set_varying_axes")


def support_shard_map[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function without collectives so that it can be called inside `jax.shard_map`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not get_jax_setting(_CHECK_SETTING):
            return function(*args, **kwargs)

        def compute() -> R:
            keywords = {name: erase_varying_axes(value) for name, value in kwargs.items()}
            return function(*map(erase_varying_axes, args), **keywords)  # type: ignore[arg-type]

        return _call_with_erased_axes(compute)

    return call


def erase_varying_axes[Tree](tree: Tree) -> Tree:
    """Return `tree` with no varying axes in its types. Valid only below `support_shard_map`.

    A loop or a custom derivative records the types of its operands, and is differentiated later,
    when the check is enabled again. Values must therefore pass through here before they enter one.
    """

    def is_varying(leaf: object) -> bool:
        return isinstance(leaf, jax.core.Tracer) and bool(_get_varying_axes(leaf))

    # With the check enabled, a caller has bypassed the decorator, and the types must be kept.
    if get_jax_setting(_CHECK_SETTING) or not any(map(is_varying, jax.tree.leaves(tree))):
        return tree
    if isinstance(tree, dict):  # `jax.tree.map` would sort the keys, which order the grid axes.
        return {key: erase_varying_axes(value) for key, value in tree.items()}  # type: ignore[return-value]
    return jax.tree.map(lambda x: _retype_p.bind(x, axes=frozenset()) if is_varying(x) else x, tree)


def _call_with_erased_axes[R](compute: Callable[[], R]) -> R:
    # The constants of the jaxpr are all the tracers in use, including those in closures.
    with apply_jax_settings({_CHECK_SETTING: False}, mesh=None):
        jaxpr, shapes = jax.make_jaxpr(compute, return_shape=True)()
    axes = frozenset().union(*map(_get_varying_axes, jaxpr.consts))

    def erase_input_axes(value: jax.Array) -> jax.Array:
        # `pcast` makes the gradient of a replicated input the sum over the devices.
        missing_axes = tuple(axes - _get_varying_axes(value))
        return _retype_p.bind(jax.lax.pcast(value, missing_axes, to="varying"), axes=frozenset())

    @jax.jit  # An eager `shard_map` would keep one device's copy of each value without axes.
    def evaluate(inputs: list[jax.Array]) -> list[jax.Array]:
        outputs = jax.core.eval_jaxpr(jaxpr.jaxpr, list(map(erase_input_axes, inputs)))
        return [_retype_p.bind(output, axes=axes) for output in outputs]

    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(list(jaxpr.consts)))


def _get_varying_axes(value: jax.Array) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying


def _compute_type(aval: jax.core.ShapedArray, *, axes: frozenset[str]) -> jax.core.ShapedArray:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    return aval.update(
        sharding=sharding, manual_axis_type=aval.manual_axis_type.update(varying=axes)
    )


def _transpose_retype(
    cotangent: jax.Array, value: ad.UndefinedPrimal, *, axes: frozenset[str]
) -> list[jax.Array]:
    return [_retype_p.bind(cotangent, axes=value.aval.manual_axis_type.varying)]


_retype_p.def_abstract_eval(_compute_type)
ad.deflinear2(_retype_p, _transpose_retype)
batching.defvectorized(_retype_p)
mlir.register_lowering(_retype_p, lambda context, value, *, axes: [value])
