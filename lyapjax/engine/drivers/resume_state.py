"""The state at the end of an average, from which a longer one continues."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from jaxtyping import Float

from lyapjax.core.typing import AnyArray, FloatScalar
from lyapjax.engine.qr.state import OrbitState
from lyapjax.statistics.growth_series import GrowthSeries
from lyapjax.steppers.base import AbstractStepper


class ResumeState(NamedTuple):
    """Checkpoints store every leaf, under the names in `storage.schema_v1`."""

    weights: Float[AnyArray, " n"]
    solver_settings: AnyArray
    orbit: OrbitState
    series: GrowthSeries
    start_time: FloatScalar
    """The orbit's clock at the end of the transient."""

    @classmethod
    def init(cls, stepper: AbstractStepper, orbit: OrbitState, block_count: int) -> ResumeState:
        """Return the state of an empty average that starts at `orbit`."""
        series = GrowthSeries.empty(stepper.layout.tangent_count, stepper.dtype, block_count)
        return cls(stepper.weights, stepper.solver_settings, orbit, series, orbit.clock)

    def configure_stepper(self, stepper: AbstractStepper) -> AbstractStepper:
        """Return `stepper` with the weights and the solver settings that the average ended with."""
        return dataclasses.replace(
            stepper, weights=self.weights, solver_settings=self.solver_settings
        )
