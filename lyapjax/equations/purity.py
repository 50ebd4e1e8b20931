"""Detection of stateful functions, whose state a single trace would freeze for the whole run."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

import jax

from lyapjax.compiler.constant_cache import iterate_constants
from lyapjax.compiler.jaxprs import (
    ClosedJaxpr,
)
from lyapjax.compiler.program import Program
from lyapjax.core.tracers import is_traced, to_numpy

_MAX_CACHED_HASHES = 4096
_ALLOWS_IMPURE_FUNCTIONS = contextvars.ContextVar("allows_impure_functions", default=False)
_repeatable_hashes: set[int] = set()


@contextlib.contextmanager
def allow_impure_functions() -> Iterator[None]:
    """Suspend the checks, for an analysis whose purpose is to report such a function."""
    token = _ALLOWS_IMPURE_FUNCTIONS.set(True)
    try:
        yield
    finally:
        _ALLOWS_IMPURE_FUNCTIONS.reset(token)


def check_repeatable(program: Program, retrace: Callable[[], ClosedJaxpr]) -> None:
    """Raise `ValueError` if a second trace of a new `program` has different constants."""
    if _ALLOWS_IMPURE_FUNCTIONS.get() or hash(program) in _repeatable_hashes:
        return
    pairs = zip(iterate_constants(program.jaxpr), iterate_constants(retrace()), strict=False)
    if not all(_is_equal(*pair) for pair in pairs):
        raise ValueError(
            "Two calls of the function used different constants, as with `np.random` or a counter. "
            "It is traced once, so every step would reuse the same values. Use `RandomMap` or "
            "`StochasticFlow` for noise, and keep anything else that changes in `x`."
        )
    if len(_repeatable_hashes) >= _MAX_CACHED_HASHES:
        _repeatable_hashes.clear()
    _repeatable_hashes.add(hash(program))


def check_unmodified(paths: Sequence[jax.tree_util.KeyPath]) -> None:
    """Raise `ValueError` if there are `paths` in `params` that the function reads and assigns."""
    if paths and not _ALLOWS_IMPURE_FUNCTIONS.get():
        raise ValueError(
            f"The function modifies `params{jax.tree_util.keystr(paths[0])}`, but every step would "
            "start from its first value. For dropout in a Flax NNX module, call `model.eval()`, or "
            "pass the key of a `RandomMap` as `rngs`. Keep any other state that changes in `x`."
        )


def _is_equal(first: object, second: object) -> bool:
    if first is second or is_traced((first, second)):
        return True
    return bool(to_numpy(first).tobytes() == to_numpy(second).tobytes())
