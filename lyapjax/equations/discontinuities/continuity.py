"""Deciding which switches of a function make it jump, by evaluating it across their surfaces.

States, times, parameters and constants are all pseudo-random. So the decision depends only on the
traced program, and holds for every cell of a sweep and for traced parameters. A switch counts as
continuous only on evidence: it was crossed where it affects the result, with never a jump.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lyapjax.compiler.program import Program
from lyapjax.equations.discontinuities.branches import Operands
from lyapjax.equations.discontinuities.switch_search import PiecewiseFunction, Switch

_MIN_ROUNDS, _MAX_ROUNDS = 2, 12
"""Each round draws new parameters."""
_MIN_SEGMENTS, _MAX_SEGMENTS = 8, 256
_OPERATIONS_PER_BATCH = 2e6
"""The cost of one batched evaluation, which sets the number of segments within those limits."""
_MIN_CONTINUOUS_CROSSINGS = 3
"""The number of crossings without a jump after which a switch counts as continuous."""
_UNDECIDED_PRIORITY = 4
"""The weight with which an undecided switch is chosen for a test. The others have weight 1."""
_MAX_DECADES = 15
"""States range over this many powers of ten on either side of 1, since the units are unknown."""
_NEAR_ULPS, _FAR_ULPS = 4, (32, 77)
"""The distances from a surface at which the result is evaluated."""
_SERIES_ERROR = 1e-3
"""The relative jump that is ignored where a series replaces a formula near a singularity."""
_EXTRA_BISECTIONS = 56
"""Iterations beyond the mantissa's bits, so that a feature of size 1 is resolved on any segment."""
_NO_ELEMENT = -1
_UNSAFE_PRIMITIVES = frozenset(["pure_callback", "while"])
"""At arbitrary arguments, these might raise an error or never return."""


class _Sample(NamedTuple):
    """Arrays with one row for each segment."""

    result: np.ndarray
    modes: np.ndarray
    """A column for each element of each switch."""


type _Sampler = Callable[..., _Sample]
"""Takes the states, and optionally the element whose mode is perturbed at each."""


class _Crossings(NamedTuple):
    """For each segment, the test results at the point where one element changes its mode."""

    element: np.ndarray
    state: np.ndarray
    has_jump: np.ndarray
    is_continuous: np.ndarray


class _Prober:
    """Evaluates a function on batches of random segments of the state space."""

    def __init__(self, function: PiecewiseFunction, cost: float) -> None:
        self._function = function
        self._random = np.random.default_rng(0)
        time, state, *self._parameter_types = function.jaxpr.in_avals
        self._dtype = state.dtype
        segment_count = int(
            np.clip(_OPERATIONS_PER_BATCH / (cost + 1), _MIN_SEGMENTS, _MAX_SEGMENTS)
        )
        self._shape = segment_count, state.size
        types = [
            jax.ShapeDtypeStruct((segment_count,), np.int32),
            jax.ShapeDtypeStruct((segment_count,), time.dtype),
            jax.ShapeDtypeStruct(self._shape, state.dtype),
            [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self._parameter_types],
        ]
        # Compiled ahead of time, it executes immediately even while the user's `jit` is tracing.
        self._compiled = jax.jit(jax.vmap(self._evaluate, (0, 0, 0, None))).lower(*types).compile()
        sizes = [switch.size for switch in function.switches]
        self.switch_indices = np.repeat(np.arange(len(sizes)), sizes)
        guards = [switch.is_singularity_guard for switch in function.switches]
        self._is_singularity_guard = np.repeat(guards, sizes)

    def _evaluate(
        self, perturbed: jax.Array, t: jax.Array, x: jax.Array, parameters: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        modes = [jnp.zeros(0, x.dtype)]

        def choose_mode(switch: Switch, operands: Operands) -> jax.Array:
            mode = switch.branches.select_mode(operands)
            elements = sum(map(len, modes)) + np.arange(switch.size).reshape(switch.shape)
            modes.append(mode.reshape(-1))
            return jnp.where(elements == perturbed, switch.branches.perturb_mode(mode), mode)

        result = self._function.evaluate([t, x, *parameters], self._function.switches, choose_mode)
        return result.reshape(-1), jnp.concatenate(modes)

    def draw_sampler(self, *, is_positive: bool) -> _Sampler:
        """Return the function at new times and parameters."""
        segment_count = self._shape[0]
        times = (10 ** self._random.uniform(-2, 4, segment_count)).astype(self._dtype)
        with jax.ensure_compile_time_eval():
            parameters = [self._draw_parameter(aval, is_positive) for aval in self._parameter_types]

        def sample(states: np.ndarray, perturbed: np.ndarray | int = _NO_ELEMENT) -> _Sample:
            elements = np.broadcast_to(perturbed, segment_count).astype(np.int32)
            return _Sample(*map(np.asarray, self._compiled(elements, times, states, parameters)))

        return sample

    def _draw_parameter(self, aval: jax.core.ShapedArray, is_positive: bool) -> jax.Array:
        if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return jnp.zeros(aval.shape, aval.dtype)
        if not jnp.issubdtype(aval.dtype, jnp.inexact):
            return jax.device_put(self._random.integers(0, 3, aval.shape).astype(aval.dtype))
        is_matrix = aval.ndim > 1
        values = self._random.uniform(0.1 if is_positive and not is_matrix else -2, 2, aval.shape)
        values = values / np.sqrt(max(aval.shape[-1], 1)) if is_matrix else values
        return jax.device_put(np.asarray(values).astype(aval.dtype))

    def draw_segments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return both ends. Half the segments have a size near 1, and a quarter are positive."""
        rows = np.arange(self._shape[0])[:, None]
        decades = self._random.uniform(-1, 1, rows.shape) * np.where(rows % 2, _MAX_DECADES, 1.5)
        ends = self._random.normal(size=(2, *self._shape)) * 10**decades
        start, end = np.where(rows % 8 < 2, np.abs(ends), ends).astype(self._dtype)
        return start, end

    def cross_switches(
        self, sample: _Sampler, start: np.ndarray, end: np.ndarray, priorities: np.ndarray
    ) -> _Crossings:
        """On each segment, test one element, preferring the switches of high `priorities`."""
        rows = np.arange(len(start))
        first, last = sample(start), sample(end)
        scores = self._random.random((len(start), len(priorities))) * priorities
        scores = scores[:, self.switch_indices] + 1e-6 * self._random.random(first.modes.shape)
        element = np.argmax(scores * (first.modes != last.modes), axis=1)

        def get_mode(evaluated: _Sample) -> np.ndarray:
            return evaluated.modes[rows, element]

        state, resolution = _bisect(start, end, lambda x: get_mode(sample(x)) == get_mode(first))
        resolution *= self._random.uniform(1, 2, state.shape).astype(self._dtype)
        before, after = _sample_both_sides(sample, state, resolution)
        is_resolved = get_mode(before[0]) != get_mode(after[0])
        for side in (before, after):
            is_resolved &= get_mode(side[0]) == get_mode(side[-1])
        # The interval around a singularity may hold only one floating-point number.
        is_guard = self._is_singularity_guard[element]
        is_resolved |= is_guard & (get_mode(first) != get_mode(last))
        # Another factor, such as a second switch, may hide the jump at this point.
        is_affected = np.zeros(first.result.shape, bool)
        for x, evaluated in ((start, first), (end, last)):
            is_affected |= (sample(x, element).result != evaluated.result) & np.isfinite(
                evaluated.result
            )
        jump = np.abs(after[0].result - before[0].result)
        is_affected &= np.isfinite(jump)
        # The rounding of a period, as in sin(x % 2π), is far below the effect of a mode change.
        effect = np.abs(sample(state, element).result - sample(state).result)
        tolerance = np.where(
            is_guard[:, None], _SERIES_ERROR, _estimate_rounding_error(np.ones_like(jump))
        )
        has_jump = _find_jumps(before, after, tolerance) & (is_affected | (effect > 0))
        has_jump &= ~(jump < _estimate_rounding_error(effect))
        has_jump = is_resolved & has_jump.any(axis=1)
        return _Crossings(element, state, has_jump, is_resolved & is_affected.any(axis=1))


def _estimate_rounding_error(values: np.ndarray) -> np.ndarray:
    """Return the rounding error that is tolerated in results of the magnitude of `values`."""
    return _NEAR_ULPS**2 * np.finfo(values.dtype).eps * values


def _bisect(
    start: np.ndarray, end: np.ndarray, is_before: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first point of each segment at which `is_before` fails, and its signed error."""
    limits, direction = np.finfo(start.dtype), end - start
    iteration_count = limits.nmant + _EXTRA_BISECTIONS
    for _ in range(iteration_count):
        midpoint = start / 2 + end / 2
        is_midpoint_before = is_before(midpoint)[:, None]
        start, end = (
            np.where(is_midpoint_before, midpoint, start),
            np.where(is_midpoint_before, end, midpoint),
        )
    return end, np.copysign(limits.eps * end, direction) + direction * 0.5**iteration_count


def _sample_both_sides(
    sample: _Sampler, state: np.ndarray, resolution: np.ndarray
) -> tuple[list[_Sample], list[_Sample]]:
    """Return the samples before and after `state`, from the nearest to the farthest."""
    offsets = [ulps * resolution for ulps in (_NEAR_ULPS, *_FAR_ULPS)]
    return [sample(state - x) for x in offsets], [sample(state + x) for x in offsets]


def _find_jumps(before: list[_Sample], after: list[_Sample], tolerance: np.ndarray) -> np.ndarray:
    """Return where the result changes more across the surface than over far longer distances."""
    variation = sum(np.abs(x.result - side[0].result) for side in (before, after) for x in side[1:])
    size = np.maximum(np.abs(before[0].result), np.abs(after[0].result))
    return np.abs(after[0].result - before[0].result) > variation + tolerance * size


def find_jumping_switches(function: PiecewiseFunction, program: Program) -> frozenset[Switch]:
    """Return the candidates of `function`, made from `program`, that were not shown continuous."""
    if program.jaxpr.effects or program.primitives & _UNSAFE_PRIMITIVES:
        return function.jump_candidates
    prober = _Prober(function, program.cost)
    is_candidate = np.array([switch in function.jump_candidates for switch in function.switches])
    has_jump = np.zeros(len(is_candidate), bool)
    crossing_counts = np.zeros(len(is_candidate), int)

    def get_undecided() -> np.ndarray:
        return is_candidate & ~has_jump & (crossing_counts < _MIN_CONTINUOUS_CROSSINGS)

    for round_index in range(_MAX_ROUNDS):
        sample = prober.draw_sampler(is_positive=round_index % 3 != 1)
        start, end = prober.draw_segments()
        # The second pass starts on surfaces, and so finds narrow intervals such as |x - 1| < 1e-9.
        for _ in range(2):
            priorities = np.where(get_undecided(), _UNDECIDED_PRIORITY, 1)
            with np.errstate(all="ignore"):
                crossings = prober.cross_switches(sample, start, end, priorities)
            indices = prober.switch_indices[crossings.element]
            has_jump[indices[crossings.has_jump]] = True
            np.add.at(crossing_counts, indices[crossings.is_continuous], 1)
            start = crossings.state
        if has_jump[is_candidate].all():
            break
        if round_index + 1 >= _MIN_ROUNDS and not get_undecided().any():
            break
    is_jumping = is_candidate & (has_jump | get_undecided())
    return frozenset(function.switches[index] for index in np.flatnonzero(is_jumping))
