"""The base class of the maps that are derived from a flow."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from lyapjax.core.formatting import format_value
from lyapjax.core.typing import AnyArray, FloatScalar, IntScalar
from lyapjax.dynamics.system import System
from lyapjax.steppers.base import Accuracy

if TYPE_CHECKING:
    from jaxtyping import PyTree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DerivedMap(System):
    """A map whose iterations are segments of an orbit of `flow`.

    The map holds the `function`, `params` and `x0`, so that they can be varied as for any system.
    `flow` supplies the remaining settings, and its own `params` is None.
    """

    _: dataclasses.KW_ONLY
    flow: System

    counts_iterations: ClassVar[bool] = True

    @classmethod
    def from_flow(cls, flow: object, **settings: PyTree) -> Self:
        """Return the map of `flow`. `settings` are the additional fields of the subclass."""
        if not isinstance(flow, System) or flow.counts_iterations:
            raise TypeError(f"Expected a flow, such as Flow(f, x0=...), not {format_value(flow)}.")
        return cls(flow.function, flow.params, flow.x0, flow=flow.replace(params=None), **settings)

    def replace(self, **changes: PyTree) -> Self:
        """Return a copy with some fields or parameters changed, including the flow's, like `dt`."""
        flow_only_names = _get_field_names(self.flow) - _get_field_names(self)
        flow_changes = {name: changes.pop(name) for name in flow_only_names if name in changes}
        return super().replace(**{"flow": self.flow.replace(**flow_changes)} | changes)

    def start(self, x0: PyTree = None) -> PyTree[AnyArray]:
        return self.flow.start(super().start(x0))

    def prepared(
        self, x0: PyTree, seed: IntScalar, accuracy: Accuracy, interval: FloatScalar | None
    ) -> System:
        return self._with_flow(self._bind_flow().prepared(x0, seed, accuracy, None))

    def covering(self, others: Iterable[Any]) -> System:
        return self._with_flow(self._bind_flow().covering(other._bind_flow() for other in others))

    def stepping(self) -> dict[str, object]:
        return self.flow.stepping() | {"first iteration": self.t0}

    def _bind_flow(self) -> System:
        """Return `flow` with this map's `function` and `params`."""
        return self.flow.replace(function=self.function, params=self.params)

    def _with_flow(self, flow: System) -> Self:
        return self.replace(flow=flow.replace(params=None))


def _get_field_names(system: System) -> set[str]:
    return {field.name for field in dataclasses.fields(system)}
