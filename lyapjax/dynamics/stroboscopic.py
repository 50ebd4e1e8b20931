"""The stroboscopic (time-T) map of a flow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from lyapjax.core.tracers import get_namespace, is_traced
from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.dynamics.derived_map import DerivedMap
from lyapjax.dynamics.system import TIME_RTOL, System
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import (
    as_setting,
    trace_setting,
)
from lyapjax.steppers.base import AbstractStepper, Accuracy
from lyapjax.steppers.stroboscopic import StroboscopicStepper

if TYPE_CHECKING:
    from jaxtyping import Float, PyTree


def stroboscopic_map(flow: System, period: FloatScalar | Callable[[PyTree], FloatScalar]) -> System:
    """Return the stroboscopic map, which advances a flow by one `period` in each iteration.

    Its time counts periods from the flow's `t0`, so its exponents are `period` times the flow's.

    Args:
        flow: Any continuous-time system, including one with delays, events, inputs or noise.
        period: The time between two samples, usually the period of the forcing: a positive number,
            or a function of `params` that returns one.

    Returns:
        A discrete-time system. Its `replace` also accepts the settings of the flow, such as `dt`.

    Example:
        >>> import lyapjax as lj
        >>> decay = lj.Flow(lambda t, x, p: -x, x0=1.0)
        >>> lj.spectrum(lj.stroboscopic_map(decay, 2.0), duration=10).exponents.round(3)
        array([-2.])
    """
    return StroboscopicMap.from_flow(flow, period=period)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StroboscopicMap(DerivedMap):
    """The system that `stroboscopic_map` returns."""

    _: dataclasses.KW_ONLY
    period: PyTree

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(period=as_setting("period", self.period))
        if not callable(self.period):
            _check_period(self.period)

    @property
    def time_left(self) -> float | None:
        if (flow_time := self.flow.time_left) is None:
            return None
        period = self.period(self.params) if callable(self.period) else self.period
        xp = get_namespace(flow_time, period)
        return xp.floor(flow_time / period * (1 + TIME_RTOL)) - self.t0

    def count_tangents(self, variables: int, k: int | None) -> int:
        return self.flow.count_tangents(variables, k)

    def check_restartable(self, what: str) -> None:
        self.flow.check_restartable(what)

    def stepper(
        self, form: StateStructure, start: Float[AnyArray, " n"], k: int, accuracy: Accuracy
    ) -> AbstractStepper:
        inner, dtype = self._bind_flow().stepper(form, start, k, accuracy), start.dtype
        period = trace_setting("period", self.period, self.params, dtype)
        _check_period(period.evaluate_constant())
        origin = trace_setting("origin", as_setting("t0", self.flow.t0), None, dtype)
        # The engine replaces these fields in the outer stepper, so the inner one keeps no copy.
        moved_fields: dict[str, Any] = dict.fromkeys(["equations", "weights", "solver_settings"])
        return StroboscopicStepper(
            equations=inner.equations.with_parts(period=period, origin=origin),
            layout=inner.layout,
            time_unit=dtype.type(1),
            weights=inner.weights,
            solver_settings=inner.solver_settings,
            flow_template=dataclasses.replace(inner, **moved_fields),
            forcing=inner.forcing,
        )


def _check_period(period: FloatScalar) -> None:
    if np.shape(period) or not (is_traced(period) or 0 < period < math.inf):
        raise ValueError(f"`period` must be one positive number, not {period}.")
