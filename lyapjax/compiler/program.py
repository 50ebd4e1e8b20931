"""A traced function that is compared by its operations, and the static properties of one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from lyapjax.compiler.cache_key import UncacheableError, make_cache_key
from lyapjax.compiler.derivative_overrides import (
    DerivativeOverride,
    find_derivative_overrides,
    has_user_rule,
    trace_rule,
)
from lyapjax.compiler.interpreter import get_threefry_setting
from lyapjax.compiler.jaxprs import (
    Atom,
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    find_used_inputs,
    get_array_type,
    get_array_types,
    get_constants,
    get_input_variables,
    get_open_jaxpr,
    iterate_eqns,
)
from lyapjax.compiler.scalarizer import can_scalarize
from lyapjax.core.tracers import to_numpy

_MAX_RULE_DEPTH = 3
"""The depth of nested custom rules in a key. The second derivative of an exponent uses three."""
_PERIODIC_PRIMITIVES = frozenset("cos floor rem round sin tan".split())
_FREE_PRIMITIVES = frozenset("dynamic_slice jit reshape slice squeeze".split())
_EXPENSIVE_PRIMITIVES = frozenset(
    "sin cos tan tanh exp log logistic pow fft erf_inv random_bits random_fold_in".split()
)
_EXPENSIVE_ELEMENT_COST = 20
"""The cost of one element of an expensive primitive, in additions."""
_MATMUL_SPEEDUP = 4
"""The number of multiply-adds of a matrix kernel that cost as much as one addition."""
_MAX_CACHED_ELEMENTS = 1e5
"""A larger matrix exceeds the CPU's cache, so a product costs at least one load per element."""


@dataclasses.dataclass(frozen=True)
class FunctionProperties:
    """What is known about a function f(t, x) without evaluating it."""

    input_size: int
    """The length of the vector `x`."""
    output_shape: tuple[int, ...]
    time_dtype: np.dtype
    """An integer type for a map, whose time is the iteration index."""
    float_types: frozenset[np.dtype]
    """The floating-point types of the result and of all intermediate values."""
    reads_time: bool
    reads_state: bool
    has_phases: bool
    """Whether it may apply a periodic function, such as `sin`, a remainder or a complex `exp`."""
    has_callback: bool
    """Whether its result may come from a host callback, whose code cannot be analyzed."""
    has_derivative_overrides: bool
    """Whether its JVP may differ from the slope of its values."""


class Program:
    """A jaxpr of (t, x, *parameters) that is hashable, so that it can be a static argument.

    The Python function is not a suitable key for JAX's compilation cache. It would give an
    outdated result after a global that it reads has changed, and recompile for every new lambda.
    """

    def __init__(self, jaxpr: ClosedJaxpr, source: object) -> None:
        """Wrap `jaxpr`, which was traced or derived from `source`: a function or a program."""
        self.jaxpr = jaxpr
        self._source = source  # The key may hold its id, which must not be reused.
        self._key = _KeyBuilder(jaxpr, source).make_key(jaxpr)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)

    @functools.cached_property
    def properties(self) -> FunctionProperties:
        time_type, state_type, *_ = self.jaxpr.in_avals
        has_complex_exp = "exp" in self.primitives and any(
            dtype.kind == "c" for dtype in self.float_types
        )
        callbacks = {name for name in self.primitives if name.endswith("_callback")}
        return FunctionProperties(
            input_size=state_type.size,
            output_shape=self.jaxpr.out_avals[0].shape,
            time_dtype=time_type.dtype,
            float_types=self.float_types,
            reads_time=self.reads_time,
            reads_state=self.reads_state,
            has_phases=has_complex_exp or bool(self.primitives & _PERIODIC_PRIMITIVES),
            has_callback=bool(callbacks - {"debug_callback"}),
            has_derivative_overrides=bool(self.derivative_overrides),
        )

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        """The names of the primitives at any depth."""
        return frozenset(eqn.primitive.name for eqn in iterate_eqns(self.jaxpr))

    @functools.cached_property
    def float_types(self) -> frozenset[np.dtype]:
        """The floating-point types of the result and of all intermediate values."""
        variables = [variable for eqn in iterate_eqns(self.jaxpr) for variable in eqn.outvars]
        dtypes = {aval.dtype for aval in [*self.jaxpr.out_avals, *map(get_array_type, variables)]}
        return frozenset(dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact))

    @functools.cached_property
    def cost(self) -> float:
        """The approximate number of arithmetic operations in one evaluation."""
        return sum(map(_estimate_cost, iterate_eqns(self.jaxpr)))

    @functools.cached_property
    def is_scalarizable(self) -> bool:
        """Whether the whole program can be rewritten as scalar arithmetic."""
        return all(
            eqn.primitive.name in ("jit", "custom_jvp_call") or can_scalarize(eqn)
            for eqn in iterate_eqns(self.jaxpr)
        )

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether the JVP with respect to the state does not depend on the state."""
        evaluate = jaxpr_as_fun(self.jaxpr)

        def compute_jvp(arguments: list[jax.Array], tangent: jax.Array) -> list[jax.Array]:
            t, x, *parameters = arguments
            return jax.jvp(lambda x: evaluate(t, x, *parameters), (x,), (tangent,))[1]

        types = list(self.jaxpr.in_avals)
        jvp_jaxpr = jax.make_jaxpr(compute_jvp)(types, types[1])
        _, reads_state, *_ = find_used_inputs(jvp_jaxpr)[len(jvp_jaxpr.consts) :]
        return not reads_state

    @functools.cached_property
    def derivative_overrides(self) -> frozenset[DerivativeOverride]:
        """The operations on the state that can make the JVP differ from the function's slope."""
        return frozenset(find_derivative_overrides(self.jaxpr))

    @functools.cached_property
    def reads(self) -> list[bool]:
        """For each argument, whether the result depends on it."""
        return find_used_inputs(self.jaxpr)[len(self.jaxpr.consts) :]

    @property
    def reads_time(self) -> bool:
        return self.reads[0]

    @property
    def reads_state(self) -> bool:
        return self.reads[1]

    @property
    def reads_parameters(self) -> list[bool]:
        return self.reads[2:]


class _KeyBuilder:
    """Converts the jaxpr `root` to nested tuples that do not depend on the names of variables."""

    def __init__(self, root: ClosedJaxpr, source: object) -> None:
        self._root = root
        self._source = source
        self._enclosing_rules: list[Hashable] = []

    def make_key(self, value: object) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._make_jaxpr_key(value)
        if isinstance(value, tuple | list):
            return tuple(map(self.make_key, value))
        if isinstance(value, dict):
            return self.make_key(list(value.items()))
        if isinstance(value, jax.core.Tracer):
            return object()  # Its value is unknown, so the program equals no other.
        if isinstance(value, np.ndarray | jax.Array):
            return value.shape, value.dtype, to_numpy(value).tobytes()
        if callable(value) or hasattr(value, "call_wrapped") or not _is_hashable(value):
            # Such an object is new in every trace, so the key uses the function that created it.
            return _make_identity_key(self._source)
        return value

    def _make_jaxpr_key(self, jaxpr: Jaxpr | ClosedJaxpr) -> Hashable:
        open_jaxpr = get_open_jaxpr(jaxpr)
        variable_indices: dict[Var, int] = {}

        def make_atom_key(atom: Atom) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, self.make_key(to_numpy(atom.val))
            return variable_indices.setdefault(atom, len(variable_indices))

        inputs = [(make_atom_key(each), each.aval) for each in get_input_variables(open_jaxpr)]
        eqns = [
            (
                eqn.primitive,
                *map(make_atom_key, [*eqn.invars, *eqn.outvars]),
                self._make_parameter_key(eqn),
            )
            for eqn in open_jaxpr.eqns
        ]
        # The constants of the root are arguments of the compiled code. Nested ones are embedded.
        constants = () if jaxpr is self._root else get_constants(jaxpr)
        outputs = map(make_atom_key, open_jaxpr.outvars)
        return *inputs, *eqns, *outputs, *map(self.make_key, constants)

    def _make_parameter_key(self, eqn: JaxprEqn) -> Hashable:
        """Return a key for the parameters of `eqn` and for the Python code that they refer to."""
        key = self.make_key(eqn.params), get_threefry_setting(eqn)
        if eqn.primitive.name in ("pure_callback", "io_callback"):
            return key, _make_callback_key(eqn.params["callback"])
        if not has_user_rule(eqn) or len(self._enclosing_rules) >= _MAX_RULE_DEPTH:
            return key
        if key in self._enclosing_rules:  # A rule usually calls its own function.
            return key
        self._enclosing_rules.append(key)
        rule_key = self.make_key(trace_rule(eqn))
        self._enclosing_rules.pop()
        return key, rule_key


def _make_callback_key(callback: object) -> Hashable:
    """Return a key for a host callback, which may have captured values during the trace."""
    function = getattr(callback, "callback_func", callback)
    try:
        return make_cache_key(function)
    except UncacheableError:
        return _make_identity_key(function)


def _make_identity_key(value: object) -> Hashable:
    return value if _is_hashable(value) else id(value)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _estimate_cost(eqn: JaxprEqn) -> float:
    """Return the cost of `eqn` in additions, without that of its nested jaxprs."""
    name = eqn.primitive.name
    max_size = max((math.prod(aval.shape) for aval in get_array_types(eqn)), default=0)
    if name == "dot_general":
        (contracted_axes, _), _ = eqn.params["dimension_numbers"]
        left, _, result = get_array_types(eqn)
        term_count = math.prod(left.shape[axis] for axis in contracted_axes)
        load_cost = max_size if max_size > _MAX_CACHED_ELEMENTS else 0
        return max(math.prod(result.shape) * term_count / _MATMUL_SPEEDUP, load_cost)
    if name in _FREE_PRIMITIVES:
        return 0
    return max_size * (_EXPENSIVE_ELEMENT_COST if name in _EXPENSIVE_PRIMITIVES else 1)
