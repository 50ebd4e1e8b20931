"""The state that the QR loop carries between cycles, and the results that it reports per window.

Two units of time occur. *System time* is the `t` of the equations. A *time unit* is
`stepper.time_unit` of system time. It is one step if the step size is fixed, so that counting in
time units accumulates no rounding error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.core.tracers import get_namespace
from lyapjax.core.typing import AnyArray, BoolScalar, FloatScalar, IntScalar
from lyapjax.engine.qr.factorization import TangentValues, make_generic_frame
from lyapjax.engine.qr.monitors import AbstractMonitor, init_monitor
from lyapjax.engine.qr.triangular_factor import TriangularFactor
from lyapjax.steppers.base import AbstractStepper, PhasePoint

if TYPE_CHECKING:
    from jaxtyping import Float, Int

UNLIMITED_STEPS = np.int32(2**31 - 1024)
"""A step limit that is never reached, because the loop's int32 counter saturates below it."""
MAX_TOTAL_STEPS = 1e13
"""The limit on the steps of one orbit. More would take days on any machine."""

_INITIAL_QR_INTERVAL = np.int32(2)
_CLIPPING_PRIMITIVES = frozenset(
    "abs clamp cond ge gt le lt max min reduce_max reduce_min sign sort".split()
)
"""The JAX primitives with which equations can set a variable to exactly zero."""
_MAX_CACHED_FRAME_SIZE = 4096
"""The element count up to which the initial tangents of a seed are cached."""


class QRSchedule(NamedTuple):
    """The counters that control the loop. All lanes of a batch share them."""

    qr_interval: Int[AnyArray, ""] | np.integer
    """The number of steps between two QR factorizations."""
    cycle_count: Int[AnyArray, ""] | np.integer
    countdown: Int[AnyArray, ""] | np.integer
    """The number of cycles until the monitor next acts."""


class WindowSums(NamedTuple):
    """The floating-point sums over a window, or the rounding errors of those sums."""

    elapsed: Float[AnyArray, ""]
    growth: TangentValues


class Amplification(NamedTuple):
    """The largest growth of any earlier perturbation, in e-folds."""

    current: FloatScalar
    peak: FloatScalar
    """The maximum over the window ends since the transient."""


class OrbitState(NamedTuple):
    """An orbit with its tangents, immediately after a QR factorization.

    The shapes are those of one orbit outside the compiled loop. An ensemble or a batch adds a
    leading axis (see `MEMBER_AXES`). Inside `run_in_layout`, an array may be a tuple of scalars.
    """

    point: PhasePoint
    t0: Float[AnyArray, ""]
    clock: Float[AnyArray, ""]
    """The system time from `t0` to the start of the current window."""
    clock_compensation: Float[AnyArray, ""]
    """The rounding error of `clock`, for Kahan summation."""
    previous_step_count: Float[AnyArray, ""]
    """The steps before the current window. It is a float because it can exceed int32."""
    step_count: Int[AnyArray, ""] | np.integer
    """The steps in the current window."""
    elapsed: Float[AnyArray, ""]
    """The time units covered in the current window."""
    growth: Float[AnyArray, " k"]
    """The sum of ln Rᵢᵢ over the factorizations of the current window."""
    rank_deficient_count: Float[AnyArray, " k"]
    """The number of those factorizations in which Rᵢᵢ was at the level of rounding error."""
    compensation: WindowSums | None
    """The rounding errors of `elapsed` and `growth`. None in float64, where they are negligible."""
    monitor: AbstractMonitor | None
    failure: Int[AnyArray, ""] | np.integer
    """A `Status` code, which is zero while the orbit has not failed."""
    schedule: QRSchedule
    amplification: Amplification | None = None
    """It is tracked only in a traced run."""
    triangular_factor: TriangularFactor | None = None
    """The off-diagonal part of R, which only Lyapunov vectors and alignment indices need."""
    has_tiny_state: BoolScalar | None = None
    """Whether a non-zero variable has come close to underflow, which distinguishes underflow from
    clipping to zero. None if the equations cannot clip."""

    @classmethod
    def init(
        cls,
        stepper: AbstractStepper,
        state: Float[AnyArray, " n"],
        t0: Float[AnyArray, ""],
        tangents: Float[AnyArray, "k n"],
    ) -> Self:
        """Return the orbit at its start, given `tangents` with orthonormal rows."""
        dtype, k = state.dtype, stepper.layout.tangent_count
        zero, zero_count, zero_sums = dtype.type(0), np.int32(0), np.zeros(k, dtype)
        can_clip = k > 0 and not stepper.hints.primitives.isdisjoint(_CLIPPING_PRIMITIVES)
        return cls(
            point=stepper.init(state, t0, tangents / stepper.weights),
            t0=t0,
            clock=zero,
            clock_compensation=zero,
            previous_step_count=zero,
            step_count=zero_count,
            elapsed=zero,
            growth=zero_sums,
            rank_deficient_count=zero_sums,
            compensation=None if dtype == np.float64 else WindowSums(zero, zero_sums),
            monitor=init_monitor(stepper, state),
            failure=zero_count,
            schedule=QRSchedule(_INITIAL_QR_INTERVAL, cycle_count=zero_count, countdown=zero_count),
            has_tiny_state=np.False_ if can_clip else None,
        )

    @property
    def total_step_count(self) -> Float[AnyArray, ""]:
        """The steps since the start of the orbit."""
        return self.previous_step_count + self.step_count.astype(self.previous_step_count.dtype)

    def get_time(self, stepper: AbstractStepper) -> Float[AnyArray, ""]:
        """Return the current system time as a float."""
        return self.t0 + (self.clock + self.elapsed * stepper.time_unit)

    def get_equation_time(
        self, stepper: AbstractStepper
    ) -> Float[AnyArray, ""] | Int[AnyArray, ""]:
        """Return the current time in the type that the equations take.

        For a map that is an integer, because float32 cannot count past 2**24.
        """
        if not stepper.traits.is_discrete:
            return self.get_time(stepper)
        integer_type = np.int64 if self.clock.dtype == np.float64 else np.int32
        terms = self.clock, self.clock_compensation, self.elapsed
        return sum((x.astype(integer_type) for x in terms), start=self.t0.astype(integer_type))

    def map_members(self, function: Callable[[Any], object]) -> Self:
        """Apply `function` to each array that the members of an ensemble do not share."""
        member_fields = {name: getattr(self, name) for name in _MEMBER_FIELDS}
        return self._replace(**jax.tree.map(function, member_fields))

    def reset_monitor(self, stepper: AbstractStepper) -> Self:
        """Discard the peak amplification and the step error that were measured in a transient."""
        orbit = self
        if self.amplification is not None:
            current = self.amplification.current
            orbit = orbit._replace(amplification=Amplification(current, peak=current))
        if stepper.traits.is_discrete:
            return orbit
        monitor, cycle_count, countdown = jax.tree.map(
            get_namespace(self).zeros_like,
            (self.monitor, self.schedule.cycle_count, self.schedule.countdown),
        )
        schedule = QRSchedule(self.schedule.qr_interval, cycle_count, countdown)
        return orbit._replace(monitor=monitor, schedule=schedule)


_MEMBER_FIELDS = [name for name in OrbitState._fields if name != "schedule"]
MEMBER_AXES = OrbitState._make(0 if name in _MEMBER_FIELDS else None for name in OrbitState._fields)
"""The `vmap` axes of an ensemble: every field but `schedule` has a leading axis of members."""


class WindowResults(NamedTuple):
    """The results of consecutive windows. An ensemble has its members on a second axis."""

    elapsed: Float[AnyArray, " windows"]
    """The length of each window, in time units."""
    step_count: Float[AnyArray, " windows"]
    states: Float[AnyArray, "windows variables"]
    """The user's variables at the end of each window."""
    growth: Float[AnyArray, "windows k"]
    rank_deficient_count: Float[AnyArray, "windows k"]
    tangents: Float[AnyArray, "windows k*(n+k)"] | None = None
    """The flattened tangents followed by the flattened U, if the orbit has a `TriangularFactor`."""

    @staticmethod
    def get_row_width(stepper: AbstractStepper, orbit: OrbitState | None = None) -> int:
        """Return the length of the row that `encode_window_row` makes for `orbit`."""
        n, k = stepper.layout.state_size, stepper.layout.tangent_count
        width = 2 + stepper.traits.variable_count + 2 * k
        has_tangents = orbit is not None and orbit.triangular_factor is not None
        return width + k * (n + k) if has_tangents else width

    @classmethod
    def from_rows(cls, stepper: AbstractStepper, rows: Float[AnyArray, "*windows width"]) -> Self:
        """Return views of the columns of `rows`, which come from `encode_window_row`.

        The loop writes a single table, because XLA does not fuse writes to several arrays.
        """
        states_end = 2 + stepper.traits.variable_count
        growth_end = states_end + stepper.layout.tangent_count
        counts_end = cls.get_row_width(stepper)
        return cls(
            states=rows[..., 2:states_end],
            growth=rows[..., states_end:growth_end],
            rank_deficient_count=rows[..., growth_end:counts_end],
            tangents=rows[..., counts_end:] if rows.shape[-1] > counts_end else None,
            elapsed=rows[..., 0],
            step_count=rows[..., 1],
        )


def encode_window_row(stepper: AbstractStepper, orbit: OrbitState) -> Float[jax.Array, " width"]:
    """Return the results of the current window as one row, for `WindowResults.from_rows`."""
    state = orbit.point.state[: stepper.traits.variable_count]
    columns = [orbit.elapsed, orbit.step_count, state, orbit.growth, orbit.rank_deficient_count]
    if orbit.triangular_factor is not None:
        columns += [orbit.point.tangents, orbit.triangular_factor.upper]
    dtype = orbit.elapsed.dtype
    return jnp.concatenate([leaf.astype(dtype).reshape(-1) for leaf in jax.tree.leaves(columns)])


def run_in_layout[Output](
    stepper: AbstractStepper,
    function: Callable[[OrbitState], tuple[OrbitState, Output]],
    orbit: OrbitState,
) -> tuple[OrbitState, Output]:
    """Call `function` on `orbit` in the stepper's layout, and convert the new orbit to arrays."""
    final_orbit, output = function(jax.tree.map(stepper.layout.split, orbit))
    final_orbit = jax.tree.map(
        lambda old, new: jnp.asarray(new, old.dtype).reshape(old.shape), orbit, final_orbit
    )
    return final_orbit, output


def make_random_tangents(
    stepper: AbstractStepper, seed: IntScalar, dtype: np.dtype
) -> Float[AnyArray, "k n"]:
    """Return the orthonormal initial tangents that `seed` selects."""
    n, k = stepper.layout.state_size, stepper.layout.tangent_count
    if isinstance(seed, int | np.integer) and k * n <= _MAX_CACHED_FRAME_SIZE:
        return _get_cached_frame(seed, k, n, dtype).copy()
    return make_generic_frame(seed, k, n, dtype, get_namespace(seed))


_get_cached_frame = functools.lru_cache(maxsize=32)(make_generic_frame)
