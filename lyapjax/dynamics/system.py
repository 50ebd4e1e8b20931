"""The base class of all dynamical systems."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ClassVar, Self

import jax
import numpy as np

from lyapjax.core.formatting import format_unknown_name, format_value
from lyapjax.core.immutable import copy_as_immutable
from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.core.validation import (
    check_real,
)
from lyapjax.equations.state_structure import StateStructure, as_state
from lyapjax.steppers.base import AbstractStepper, Accuracy

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree

type UserFunction = Callable[..., PyTree]
"""A function that JAX can trace. Each system class documents its signature."""

_MAX_ITERATION = 2**53
"""The largest iteration number up to which float64 represents every integer."""
_INPUT_TRANSIENT_DIVISOR = 10
"""The default transient of a driven system is the length of its input divided by this."""
TIME_RTOL = 1e-12
"""The relative rounding error that is allowed when a run is compared with the input's length."""


@dataclasses.dataclass(frozen=True, eq=False)
class System(abc.ABC):
    """The base class of all dynamical systems, such as `Flow` and `Map`.

    A system is an immutable pytree whose leaves are its parameters, its initial state and its
    numeric settings, so it can be passed through `jit`, `vmap` and `grad`. `replace` returns a
    modified copy.

    To define a new type of system, subclass this as a frozen dataclass and implement `stepper`.
    The analysis functions call the other methods, whose defaults suit an undriven system.
    """

    function: UserFunction
    params: PyTree = None
    x0: PyTree = None
    t0: float = dataclasses.field(default=0.0, kw_only=True)

    _static_fields: ClassVar[tuple[str, ...]] = ("function",)
    """The fields that belong to the pytree structure. All others are its children."""
    counts_iterations: ClassVar[bool] = False
    """Whether time is discrete and counts iterations, as for a map."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                f"Expected a function f(t, x, params), not {format_value(self.function)}."
            )
        x0 = None if self.x0 is None else as_state(self.x0)
        self._set_fields(x0=x0, t0=check_real("t0", self.t0))
        # Copying makes the system independent of later changes to the caller's objects.
        for name in self._get_child_fields():
            self._set_fields(**{name: jax.tree.map(copy_as_immutable, getattr(self, name))})
        self.length("t0", self.t0)
        if self.counts_iterations and not is_traced(self.t0) and np.abs(self.t0) > _MAX_ITERATION:
            raise ValueError(
                f"Iterations cannot be counted exactly from `t0` = {self.t0:g}. Pass a `t0` of at "
                "most 2**53 in magnitude."
            )

    @abc.abstractmethod
    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        """Return the object that advances the state and its tangent vectors.

        Args:
            form: The pytree structure of the state, which converts it to and from a real vector.
            start: The flattened initial state. Its dtype is the precision of the run.
            k: The number of tangent vectors.
            accuracy: The relative error per step that the analysis requests, which applies unless
                the system has its own `rtol`.
        """

    @property
    def step(self) -> float | None:
        """The fixed step size, which is 1 for a map, or None if the system does not specify one."""
        return 1.0

    def start(self, x0: PyTree = None) -> PyTree[AnyArray]:
        """Return the validated initial state: `x0`, or the system's own `x0` if that is None."""
        if x0 is None and self.x0 is None:
            raise ValueError("There is no initial state. Pass `x0`, here or to the system.")
        return as_state(self.x0 if x0 is None else x0)

    def length[Time: FloatScalar | None](self, name: str, value: Time) -> Time:
        """Validate and return the time `value` of the argument `name`. A map needs an integer."""
        if self.counts_iterations and value is not None and not is_traced(value) and value % 1:
            raise ValueError(
                f"A map counts whole iterations, so `{name}` cannot be {value:g}. Pass an integer."
            )
        return value

    @property
    def time_left(self) -> float | None:
        """The time from `t0` to the end of the input, or None if there is no limit."""
        return None

    def allot(
        self, duration: float | None, transient: float | None
    ) -> tuple[float | None, float | None]:
        """Return `duration` and `transient`, with defaults that fit within `time_left`.

        If `time_left` is None, both are returned unchanged. Otherwise the transient defaults to at
        most a tenth of `time_left`, and the duration to the remainder.

        Raises:
            ValueError: If their sum exceeds `time_left`.
        """
        time_left = self.time_left
        if time_left is None:
            return duration, transient
        xp = get_namespace(time_left, duration, transient)
        if transient is None:
            transient = xp.minimum(
                time_left / _INPUT_TRANSIENT_DIVISOR,
                xp.maximum(time_left - (0 if duration is None else duration), 0),
            )
            if self.step:
                transient = self.step * xp.floor(transient / self.step)
        if duration is None:
            duration = time_left - transient
        if xp is not np:
            return duration, transient
        if duration <= 0 or duration + transient > time_left * (1 + TIME_RTOL):
            raise ValueError(
                f"The inputs last for {max(float(time_left), 0):g} from `t0`, which is too short "
                f"for `duration` = {duration:g} after `transient` = {transient:g}. Pass more "
                "`inputs`, or shorten the run."
            )
        return float(duration), float(transient)

    def count_tangents(self, variables: int, k: int | None) -> int:
        """Return the number of exponents to compute for a state of `variables` real numbers.

        That is `k`, or the system's default if `k` is None.

        Raises:
            ValueError: If the system has fewer than `k` exponents.
        """
        if k is not None and k > variables:
            raise ValueError(
                f"`k` = {k} is more than the {variables} variables. Pass `k` ≤ {variables}."
            )
        return k or variables

    def prepared(
        self, x0: PyTree, seed: IntScalar, accuracy: Accuracy, interval: FloatScalar | None
    ) -> System:
        """Return the system with the settings that depend on the call, such as an automatic step.

        Args:
            x0: The initial state of the call.
            seed: The `seed` of the call, which a system with noise adds to its own.
            accuracy: The relative error per step that the analysis requests.
            interval: The time between two outputs, or None if the call has none.
        """
        return self

    def covering(self, others: Iterable[System]) -> System:
        """Return the system with step settings that also suit `others`, for use in one grid.

        `others` have the same type as this system, and differ from it only in numeric values.
        """
        return self

    def stepping(self) -> dict[str, object]:
        """Return the settings that affect a run but are not in the equations, such as `dt`.

        A checkpoint stores them, and can be resumed only with the same values.
        """
        solver = getattr(self, "solver", None)
        settings = {name: getattr(self, name, None) for name in ("t0", "dt", "rtol", "atol")}
        return {"solver": solver and type(solver).__name__, **settings}

    def check_restartable(self, what: str) -> None:
        """Raise `TypeError` if an orbit cannot be restarted from a state alone, as with a delay.

        `what` names the feature that needs the restart, for the error message.
        """
        return

    def replace(self, **changes: PyTree) -> Self:
        """Return a copy with some fields or parameters changed.

        Each keyword is a field of the system, as in `dt=0.01`, or a key of `params` if that is a
        dict, as in `rho=30`. A field takes precedence over a parameter of the same name.
        """
        field_names = [field.name for field in dataclasses.fields(self)]
        params = changes.get("params", self.params)
        parameter_names = [str(key) for key in params] if isinstance(params, dict) else []
        for name in [name for name in changes if name not in field_names]:
            if name not in parameter_names:
                known_names = parameter_names + field_names
                raise ValueError(format_unknown_name("setting or parameter", name, known_names))
            params = changes["params"] = {**params, name: changes.pop(name)}
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        arguments = [getattr(self.function, "__name__", type(self.function).__name__)]
        with np.printoptions(threshold=8, edgeitems=2):
            for field in dataclasses.fields(self):
                value = getattr(self, field.name)
                if field.name != "function" and value is not None:
                    arguments.append(f"{field.name}={getattr(value, '__name__', value)}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _check_callable(self, name: str, usage: str) -> None:
        """Raise `TypeError`, which shows the signature `usage`, unless field `name` is callable."""
        if not callable(value := getattr(self, name)):
            raise TypeError(f"`{name}` must be a function {usage}, not {format_value(value)}.")

    def _set_fields(self, **values: object) -> None:
        """Assign fields of the frozen instance during its construction."""
        vars(self).update(values)

    def _flatten(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], tuple[object, ...]]:
        children = [
            (jax.tree_util.GetAttrKey(name), getattr(self, name))
            for name in self._get_child_fields()
        ]
        return children, tuple(getattr(self, name) for name in self._static_fields)

    @classmethod
    def _unflatten(cls, static_values: tuple[object, ...], children: Iterable[PyTree]) -> Self:
        # JAX passes placeholder children, which the validation in `__post_init__` would reject.
        system = object.__new__(cls)
        names = [*cls._static_fields, *cls._get_child_fields()]
        system._set_fields(**dict(zip(names, [*static_values, *children], strict=True)))
        return system

    @classmethod
    def _get_child_fields(cls) -> list[str]:
        names = (field.name for field in dataclasses.fields(cls))
        return [name for name in names if name not in cls._static_fields]
